"""Child processes that never outlive their parent, and never miss a signal."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NoReturn

from ...slurm.signals import STOP_SIGNALS


def start_child(
    stack: ExitStack, module: str, arguments: Sequence[object], env: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Start `python -m module` with the given arguments. `stack` kills the child when it closes."""
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    env = {"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **env}
    # It inherits the blocked signals, and so survives one that comes before its handler is in place.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        child = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=env, process_group=0))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    stack.callback(child.kill)
    return child


def begin_as_child() -> None:
    """Make this process exit when its parent does, and unblock stop signals.

    Call it once any signal handlers are in place.
    """

    def die_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def exit_now(status: int) -> NoReturn:
    """Exit without the interpreter's teardown, which is slow with torch loaded and may wait for a dead peer."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
