"""How the ranks write one checkpoint: into a draft, with checksums, which a rename then publishes."""

import io
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.utils.serialization import config as serialization

from ...data.errors import QuorankError
from ...data.folders import checksum, sync
from .progress import CheckpointManifest, Progress, list_checkpoints

Parts = dict[tuple[str, int], Tensor]
"""What a rank holds of each tensor, by the tensor's name and the part's first row."""
_SIDECAR = ".crc"
_PIECE, _MOST_CACHED = 1 << 18, 32 << 20


class Planner(dcp.DefaultSavePlanner):
    """This planner takes only names and shapes from the state, and the values from `parts`."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self._parts = parts

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._parts[index.fqn, index.offset[0] if index.offset else 0]


class _SummedFile(io.BufferedWriter):
    """This file is checksummed as it is written, and leaves the page cache as it goes.

    The cache holds the training data. Filling it with a large checkpoint also costs more than all the rest of a save.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.size = self.crc = self._dropped = 0

    def write(self, buffer: Any) -> int:
        data = memoryview(buffer).cast("B")
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            self.crc = zlib.crc32(piece, self.crc)
            self.size += super().write(piece)
            if self.size - self._dropped >= _MOST_CACHED:
                self.flush()
                os.fdatasync(self.fileno())
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                self._dropped = self.size
        return len(data)


class _SummedFiles(FileSystem):
    def __init__(self) -> None:
        self.checksums: dict[str, str] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with _SummedFile(path) as file:
            yield file
        self.checksums[path.name] = f"{file.size}:{file.crc:08x}"


class Writer(dcp.FileSystemWriter):
    """A writer publishes one checkpoint at `target`, and then deletes those that are no longer needed."""

    def __init__(self, target: Path, progress: Progress, keep: int, run: str | None) -> None:
        self._draft = target.with_name(f".{target.name}.tmp")
        # Copying ahead is for tensors on a GPU, and would make this thread open a context on GPU 0.
        super().__init__(self._draft, per_thread_copy_ahead=0)
        self.fs = self._files = _SummedFiles()
        self._target, self._progress, self._keep, self._run = target, progress, keep, run

    def storage_meta(self) -> None:
        """It would only record the draft's path."""

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        """Every rank would look for files that rank 0 has yet to make, and NFS would remember them as missing."""
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        """Runs on rank 0, before any rank writes."""
        self._draft.mkdir(parents=True, exist_ok=True)
        return super().prepare_global_plan(plans)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        # The file's checksum covers its tensors, so they need none of their own.
        with serialization.patch("save.compute_crc32", False):  # pyright: ignore[reportAttributeAccessIssue]
            written = super().write_data(plan, planner)
        for name in {result.storage_data.relative_path for result in written.wait()}:
            (self._draft / (name + _SIDECAR)).write_text(self._files.checksums[name])
        return written

    def finish(self, metadata: dcp.Metadata, results: Any) -> None:
        """Runs on rank 0, once every rank has written without error."""
        super().finish(metadata, results)
        files = {".metadata": checksum(self._draft / ".metadata")}
        for name in sorted({result.storage_data.relative_path for rank in results for result in rank}):
            files[name] = (self._draft / (name + _SIDECAR)).read_text()
            (self._draft / (name + _SIDECAR)).unlink()
        CheckpointManifest(progress=self._progress, files=files, run=self._run).write(self._draft)
        sync(self._draft)
        self._draft.rename(self._target)
        sync(self._target.parent)
        _prune(self._target.parent, self._keep)


def _prune(folder: Path, keep: int) -> None:
    names = list_checkpoints(folder)
    needed = set(names[-keep:])
    for name in names[-keep:]:
        try:
            needed.update(CheckpointManifest.read(folder / name).progress.needed_checkpoints())
        except QuorankError:
            continue
    for name in set(names) - needed:
        shutil.rmtree((folder / name).rename(folder / f".{name}.old.tmp"), ignore_errors=True)
