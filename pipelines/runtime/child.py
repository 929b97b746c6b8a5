"""The program of a rank that `launch` starts. It reports through files in a private temporary folder."""

import pickle
import sys
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path

from ...data.errors import QuorankError, TrainingFailed
from ...slurm.environment import Place
from ...slurm.signals import deferring_signals
from .launch import call_as
from .processes import begin_as_child, exit_now


def main(folder: Path, rank: int, ranks: int) -> None:
    """Run the job pickled in `folder` as one rank, write its result or error there, and exit."""
    function, arguments, trainer, defers = pickle.loads((folder / "job").read_bytes())
    with deferring_signals() if defers else nullcontext():
        begin_as_child()
        try:
            result = call_as(Place(rank, ranks, rank, ranks, f"file://{folder}/store"), function, arguments, trainer)
        except Exception as error:
            if not isinstance(error, QuorankError | TrainingFailed):
                error = TrainingFailed(f"rank {rank} failed:\n{traceback.format_exc()}")
            (folder / f"error-{rank}").write_bytes(pickle.dumps(error))
            with suppress(FileExistsError):
                (folder / "error").hardlink_to(folder / f"error-{rank}")
            exit_now(1)
        if rank == 0:
            (folder / "result").write_bytes(pickle.dumps(result))
        exit_now(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
