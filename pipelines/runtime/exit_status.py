"""What becomes of each kind of failure."""

import sys
import traceback
from collections.abc import Callable

from ...data.errors import QuorankError, TrainingFailed
from ...slurm.signals import Interrupted

FAILED, USER_ERROR, RESUMABLE = 1, 2, 75
_WRONG_PATH = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)


def status_of(work: Callable[[], int | None]) -> int:
    """Run `work` and return the process's exit status. An expected failure is printed without a traceback."""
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
