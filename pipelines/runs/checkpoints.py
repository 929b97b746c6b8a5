"""Sharded checkpoints: written by all ranks in the background, checksummed, and published by a rename."""

import pickle
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from ...data.errors import DamagedError, QuorankError, TrainingFailed
from ...modules.embeddings.tables import held_rows
from ..runtime.world import World
from .checkpoint_writer import Parts, Planner, Writer
from .migrations import migrate_weight_name
from .progress import RETRAIN, CheckpointManifest, Progress, damage, list_checkpoints, remove_unfinished
from .staging import Staging

# TorchRec hands out sharded tensors, so this notice is not ours or our users' to act on.
warnings.filterwarnings("ignore", "Please use DTensor instead")

State = dict[str, Tensor]
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta",
        "TensorProperties", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "bfloat16", "bool", "float16", "float32", "float64", "int32", "int64", "uint8"},
}  # fmt: skip


def all_finite(state: State) -> bool:
    """Tell whether all the values that this rank holds are finite."""
    sums = [part.detach().sum().float() for tensor in state.values() for _, part in held_rows(tensor)]
    return bool(torch.stack(sums).isfinite().all())


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise QuorankError(f"the checkpoint's metadata refers to {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """The stock reader unpickles whatever the metadata file holds."""

    def __init__(self, path: Path, resized: State | None = None) -> None:
        super().__init__(path)
        self._resized = resized or {}

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        # Loading copies where the stored chunks overlap the target's, once it believes that the sizes agree.
        for name, tensor in self._resized.items():
            metadata.state_dict_metadata[name].size = tensor.size()
        return metadata


def _cause(error: dcp.CheckpointException) -> str:
    rank, (cause, _trace) = next(iter(error.failures.items()))
    while not isinstance(cause, OSError) and cause.__context__ is not None:
        cause = cause.__context__
    return f"rank {rank}: {cause}"


def _damage(path: Path, world: World | None) -> str | None:
    """The ranks share the reading."""
    if world is None:
        return damage(path)
    return next(filter(None, world.gather(damage(path, world.rank, world.ranks))), None)


def _require_intact(path: Path, world: World | None = None) -> None:
    if problem := _damage(path, world):
        raise DamagedError(f"{problem}; {RETRAIN}")


def load(path: Path, state: State, world: World | None = None, any_rows: bool = False) -> None:
    """Fill `state` in place, resharding as needed. Without a world, this process loads alone.

    With `any_rows` a table may have more or fewer rows than the stored one, and those in both are filled.
    """
    reader = _Reader(path, {name: t for name, t in state.items() if any_rows and name.startswith("tables.")})
    _require_intact(path, world)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            stored = {migrate_weight_name(name): name for name in _Reader(path).read_metadata().state_dict_metadata}
            state = {stored.get(name, name): tensor for name, tensor in state.items()}
            dcp.load(state, storage_reader=reader, process_group=world and world.control, no_dist=world is None)
    except dcp.CheckpointException as error:
        raise QuorankError(f"{path} cannot be loaded: {_cause(error)}") from error


def stored_names(path: Path, world: World) -> set[str]:
    """Name the tensors of a checkpoint."""
    _require_intact(path, world)
    return set(map(migrate_weight_name, _Reader(path).read_metadata().state_dict_metadata))


def read_state(path: Path) -> State:
    """Read every tensor of a checkpoint, whole, into this process."""
    _require_intact(path)
    stored = cast(dict[str, dcp.TensorStorageMetadata], _Reader(path).read_metadata().state_dict_metadata)
    state = {
        migrate_weight_name(name): torch.empty(meta.size, dtype=meta.properties.dtype) for name, meta in stored.items()
    }
    load(path, state)
    return state


class Checkpoints:
    """This class writes a run's checkpoints in the background, and finds the one to resume from."""

    def __init__(self, folder: Path, world: World, keep: int, run: str | None = None) -> None:
        """Each checkpoint is marked with `run`, the id of the run that it belongs to."""
        self._folder, self._world, self._keep, self._run = folder, world, keep, run
        # The background thread's collectives must not interleave with training's.
        self._group: Any = dist.new_group(backend="gloo", timeout=world.timeout)
        self._pending: Future[None] | None = None
        self._staging = Staging(world.device)

    def resumable(self) -> tuple[Path | None, Progress]:
        """Find the newest checkpoint that is intact, along with the bests it names. Later ones are set aside."""
        names = list_checkpoints(self._folder) if self._world.rank == 0 else []
        for name in reversed(self._world.gather(names)[0]):
            path = self._folder / name
            problem = _damage(path, self._world)
            if problem is None:
                progress = CheckpointManifest.read(path).progress
                bests = [self._folder / best for best in sorted(progress.needed_checkpoints()) if best != name]
                problem = next(filter(None, (_damage(best, self._world) for best in bests)), None)
                if problem is None:
                    return path, progress
            self._world.say(f"{problem}. Setting {name} aside and using the checkpoint before it.")
            if self._world.rank == 0:
                path.rename(path.with_name(f"{name}.unusable-{time.time_ns()}"))
        return None, Progress()

    def save(self, name: str, state: State, progress: Progress) -> None:
        """Copy the state to host memory, then write it while training goes on."""
        self.wait()
        writer = Writer(self._folder / name, progress.model_copy(deep=True), self._keep, self._run)
        if self._world.rank > 0:
            # What all ranks hold alike is staged and written by the first.
            state = {name: tensor for name, tensor in state.items() if hasattr(tensor, "local_shards")}
        parts = {(name, first): part for name, tensor in state.items() for first, part in held_rows(tensor)}
        # When no step is left there is nothing to overlap with, so a CPU's own memory is written at once.
        ended = [stage.ended for stage in progress.stages.values()]
        in_place = self._world.device.type == "cpu" and bool(ended) and all(ended)
        if not in_place:
            parts = dict(zip(parts, self._staging.start(list(parts.values())), strict=True))
        background = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending = background.submit(self._write, state, parts, writer)
        background.shutdown(wait=False)
        if in_place:
            self.wait()

    def _write(self, state: State, parts: Parts, writer: Writer) -> None:
        self._staging.wait()
        dcp.save(state, storage_writer=writer, planner=Planner(parts), process_group=self._group)

    @property
    def has_failed(self) -> bool:
        """Tell whether this rank has seen the background write fail. It fails on all, but not at the same moment."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Wait for the background write, if there is one, and raise `TrainingFailed` if it fails."""
        pending, self._pending = self._pending, None
        try:
            if pending is not None:
                pending.result()
        except dcp.CheckpointException as error:
            # Every rank has stopped writing by now, and a full disk needs the room.
            if self._world.rank == 0:
                remove_unfinished(self._folder)
            raise TrainingFailed(f"a checkpoint could not be written to {self._folder}: {_cause(error)}") from error
