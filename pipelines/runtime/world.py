"""The ranks of one job, and this rank's device."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from ...data.drafts import scratch_folder
from ...data.errors import QuorankError
from ...data.threads import limited_threads, torch_threads
from ...slurm.environment import Place
from ..settings import TrainerSettings
from .gpus import require_usable
from .rendezvous import meet

T = TypeVar("T")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class World:
    """A world is one rank's view of its job. Every rank must call `gather`, `total` and their like together."""

    place: Place
    device: torch.device
    timeout: timedelta
    control: Any
    """This is a gloo group, so that agreeing on a flag never waits for a GPU."""

    @property
    def rank(self) -> int:
        """Return this process's rank in the whole job."""
        return self.place.rank

    @property
    def ranks(self) -> int:
        """Return the number of ranks in the whole job."""
        return self.place.ranks

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank."""
        values: list[Any] = [value] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def gather_numbers(self, *numbers: float) -> torch.Tensor:
        """Return every rank's numbers as [ranks, numbers] in float64, on every rank."""
        gathered = torch.zeros(self.ranks, len(numbers), dtype=torch.float64)
        gathered[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        return self.total(gathered)

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum of a tensor over the ranks, on the CPU of every rank."""
        tensor = tensor.to("cpu", copy=True)
        if self.ranks > 1:
            dist.all_reduce(tensor, group=self.control)
        return tensor

    @contextmanager
    def scratch(self, parent: Path) -> Iterator[Path]:
        """Yield a temporary folder that all ranks share. Rank 0 makes and removes it."""
        with scratch_folder(parent) if self.rank == 0 else nullcontext(parent) as folder:
            yield self.gather(folder)[0]

    def say(self, message: str) -> None:
        """Print a message to stderr on rank 0, without breaking a progress bar."""
        if self.rank == 0:
            tqdm.write(message, file=sys.stderr)


def _device(place: Place, accelerator: str) -> torch.device:
    gpus = 0 if accelerator == "cpu" else torch.cuda.device_count()
    if gpus == 0 and accelerator == "auto" and int(os.environ.get("SLURM_GPUS_ON_NODE", 0)):
        raise QuorankError("this job holds GPUs, but torch sees none; install torch's CUDA build, or ask for no GPUs")
    if gpus == 0 and accelerator != "cuda":
        return torch.device("cpu")
    # TorchRec takes it for granted that rank r has GPU r modulo the ranks of a node.
    if gpus < place.local_ranks or place.local_rank != place.rank % place.local_ranks:
        raise QuorankError(
            f"{place.local_ranks} ranks on this node need a GPU each, and torch sees {gpus}; under SLURM, let every "
            "task see all GPUs of its node (--gres, not --gpus-per-task) and keep the block distribution"
        )
    device = torch.device("cuda", place.local_rank)
    require_usable(device)
    return device


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel at once, and a CPU step then spends much of its time in page faults."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    mallopt(_M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def _computing_on(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    try:
        with limited_threads(threads):
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)


@contextmanager
def _yielding_threads(wanted: bool) -> Iterator[None]:
    """Threads that start in here do not preempt others on waking. gloo's would, and hold up their own rank."""
    wanted = wanted and sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
    with ExitStack() as stack:
        if wanted:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextmanager
def joined(place: Place, settings: TrainerSettings) -> Iterator[World]:
    """Join the process group, and leave the calling program's threads and random state as they were."""
    if dist.is_initialized():
        raise QuorankError("torch.distributed is already initialised; call Quorank from a process of its own")
    device, timeout = _device(place, settings.accelerator), timedelta(minutes=settings.timeout_minutes)
    threads = settings.threads or (
        min(place.cores, torch_threads()) if place.cores else torch_threads(place.local_ranks)
    )
    _keep_freed_memory()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    hook = sys.excepthook
    with _yielding_threads(device.type == "cpu" and place.ranks > 1):
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=meet(place, timeout),
            rank=place.rank,
            world_size=place.ranks,
            timeout=timeout,
            device_id=device if device.type == "cuda" else None,
        )
        sys.excepthook = hook  # torch wraps it anew on every call.
        world = World(place, device, timeout, dist.new_group(backend="gloo", timeout=timeout))
    failed = True
    try:
        with _computing_on(threads), torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield world
        world.gather_numbers(0)
        failed = False
    finally:
        # After a failure the peers may be inside a collective, and tearing down would wait for them.
        if place.ranks == 1 or not failed:
            dist.destroy_process_group()
