"""One job at a time may write a run. The system releases the lock when its holder dies, so it is never stale."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ...data.errors import QuorankError
from ...slurm.jobs import current_job

LOCK = ".lock"


def _try_lock(file: TextIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise QuorankError(f"{file.name} cannot be locked ({error.strerror}); use a file system with flock") from error
    return True


def lock_holder(folder: Path) -> str | None:
    """Describe the process that holds a folder's lock, or return None if it is free."""
    if not (folder / LOCK).is_file():
        return None
    with (folder / LOCK).open() as file:
        return None if _try_lock(file, fcntl.LOCK_SH) else file.read() or "another process"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create a folder and hold its lock. If another process keeps it for a second, raise an error that names it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as file:
        # `status` may hold it for an instant.
        deadline = time.monotonic() + 1
        while not _try_lock(file, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise QuorankError(f"{folder} is being trained by {lock_holder(folder)}; wait, or choose another --out")
            time.sleep(0.1)
        job = current_job()
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}" + (f" (SLURM job {job})" if job else ""))
        file.flush()
        yield


@contextmanager
def file_lock(path: Path, wait: bool = True) -> Iterator[bool]:
    """Lock a file and yield True. Without `wait`, yield False at once if another process holds it."""
    with path.open("a") as file:
        if wait:
            fcntl.flock(file, fcntl.LOCK_EX)
        yield wait or _try_lock(file, fcntl.LOCK_EX)
