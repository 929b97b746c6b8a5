"""Run one function on every rank: in this process, in new local ones, or as a task of srun or torchrun."""

import os
import pickle
import pkgutil
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from ...data.drafts import scratch_folder
from ...data.errors import QuorankError, TrainingFailed
from ...data.threads import thread_environment, torch_threads
from ...slurm.environment import Place, external_place
from ...slurm.signals import received_signals, signals_deferred
from ..settings import TrainerSettings
from .processes import start_child

T = TypeVar("T")
MAX_LOCAL_RANKS = 256


def check_devices(devices: int | None) -> Place | None:
    """Check --devices, and return this process's place if a launcher has already started the ranks."""
    if devices is not None and not 1 <= devices <= MAX_LOCAL_RANKS:
        raise QuorankError(f"--devices is {devices}; it must be from 1 to {MAX_LOCAL_RANKS}")
    return external_place(devices)


def count_ranks(devices: int | None, trainer: TrainerSettings) -> int:
    """Count the ranks of the whole job: a launcher's, or `devices`, or one for each GPU, or one."""
    if place := check_devices(devices):
        return place.ranks
    if devices or trainer.accelerator == "cpu":
        return devices or 1
    import torch

    return max(torch.cuda.device_count(), 1)


def on_first_process(work: Callable[[], T], trainer: TrainerSettings) -> T:
    """Call `work` in the first of a launcher's processes, and give its result or its failure to all of them.

    The others must not so much as look for what it writes: NFS remembers for a minute that a file was missing.
    """
    place = external_place()
    if place is None:
        return work()
    from .rendezvous import from_rank_0

    return from_rank_0(place, work, timedelta(minutes=trainer.timeout_minutes))


def launch(function: str, arguments: tuple[Any, ...], devices: int | None, trainer: TrainerSettings) -> Any:
    """Call `module:function` with a `World` and `arguments`, and return rank 0's result.

    The function goes by name, so that a parent of local ranks need not import torch.
    """
    place = check_devices(devices)
    if place is not None:
        return call_as(place, function, arguments, trainer)
    if (ranks := count_ranks(devices, trainer)) == 1:
        return call_as(Place(), function, arguments, trainer)
    return _spawn(ranks, function, arguments, trainer)


def call_as(place: Place, function: str, arguments: tuple[Any, ...], trainer: TrainerSettings) -> Any:
    """Join the process group at `place`, and call `module:function` with the `World` and `arguments`."""
    from .world import joined

    work = pkgutil.resolve_name(function)
    with joined(place, trainer) as world:
        return work(world, *arguments)


def _spawn(ranks: int, function: str, arguments: tuple[Any, ...], trainer: TrainerSettings) -> Any:
    defers = signals_deferred()
    with scratch_folder(Path(tempfile.gettempdir())) as folder, ExitStack() as stack:
        (folder / "job").write_bytes(pickle.dumps((function, arguments, trainer, defers)))
        env = {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo")}
        env |= thread_environment(trainer.threads or torch_threads(ranks))
        children = [start_child(stack, f"{__package__}.child", (folder, rank, ranks), env) for rank in range(ranks)]
        forwarded = False
        while None in (codes := [child.poll() for child in children]) and not any(codes):
            if received_signals and not forwarded:
                forwarded = True
                for child in children:
                    child.send_signal(received_signals[0])
            time.sleep(0.05)
        return _outcome(folder, codes)


def _outcome(folder: Path, codes: list[int | None]) -> Any:
    """Return rank 0's result, or raise the first failure, from which those of other ranks follow."""
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            hint = ", perhaps for want of memory" if code == -signal.SIGKILL else ""
            raise TrainingFailed(f"rank {rank} was killed by {signal.Signals(-code).name}{hint}")
    if (folder / "error").exists():
        raise pickle.loads((folder / "error").read_bytes())
    if any(codes):
        raise TrainingFailed(f"the ranks ended with exit codes {codes}")
    return pickle.loads((folder / "result").read_bytes())
