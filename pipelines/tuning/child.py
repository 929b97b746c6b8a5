"""The program of a worker that `tune` starts."""

import sys
from pathlib import Path

from ...slurm.signals import deferring_signals
from ..runtime.exit_status import status_of
from ..runtime.processes import begin_as_child, exit_now


def main(folder: Path, started: float, threads: int) -> None:
    """Run one worker, and exit with its status."""
    with deferring_signals():
        begin_as_child()
        from .worker import work

        exit_now(status_of(lambda: work(folder, started, threads)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
