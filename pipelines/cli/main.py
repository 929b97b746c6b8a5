"""The entry point, and what becomes of each kind of failure."""

import io
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import cast

from ...data.errors import QuorankError, TrainingFailed
from ...slurm.signals import Interrupted, deferring_signals
from ..processes import exit_now

FAILED, USER_ERROR, RESUMABLE = 1, 2, 75
_WRONG_PATH = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)


def run(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    started = time.monotonic()

    def work() -> int | None:
        with deferring_signals() if arguments[:1] in (["train"], ["tune"]) else nullcontext():
            from . import commands
            from .parser import parse

            command = parse(arguments)
            command.started = started
            return getattr(commands, command.command)(command)

    return status_of(work)


def status_of(work: Callable[[], int | None]) -> int:
    try:
        return work() or 0
    except (QuorankError, TrainingFailed, Interrupted, OSError) as error:
        print(f"quorank: {error}", file=sys.stderr)
        if isinstance(error, Interrupted):
            return RESUMABLE
        return USER_ERROR if isinstance(error, (QuorankError, *_WRONG_PATH)) else FAILED
    except Exception:
        traceback.print_exc()
        return FAILED
    except KeyboardInterrupt:
        return 130


def main() -> None:
    # Every rank would repeat DDP's advice on its own options, which is not for our users.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    if "torch" in sys.modules:
        exit_now(status)
    sys.exit(status)
