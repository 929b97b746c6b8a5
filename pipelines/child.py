"""The program of a rank that `launch` starts. It reports through files in a private temporary folder."""

import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NoReturn

from ..data.errors import QuorankError, TrainingFailed
from ..slurm.environment import Place
from ..slurm.signals import STOP_SIGNALS, deferring_signals
from .launch import call_as


def _exit(status: int) -> NoReturn:
    """Skip the interpreter's teardown, which is slow with torch loaded and may wait for a dead peer."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(folder: Path, rank: int, ranks: int) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    function, arguments, trainer, defers = pickle.loads((folder / "job").read_bytes())
    with deferring_signals() if defers else nullcontext():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            result = call_as(Place(rank, ranks, rank, ranks, f"file://{folder}/store"), function, arguments, trainer)
        except Exception as error:
            if not isinstance(error, QuorankError | TrainingFailed):
                error = TrainingFailed(f"rank {rank} failed:\n{traceback.format_exc()}")
            (folder / f"error-{rank}").write_bytes(pickle.dumps(error))
            with suppress(FileExistsError):
                (folder / "error").hardlink_to(folder / f"error-{rank}")
            _exit(1)
        if rank == 0:
            (folder / "result").write_bytes(pickle.dumps(result))
        _exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
