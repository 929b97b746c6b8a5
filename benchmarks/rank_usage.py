"""Measure what a rank holds and sends in training, from outside the code that `plan` describes."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

from quorank.data import devices
from quorank.pipelines.runs.building import add_adapter, build_model
from quorank.pipelines.runs.progress import StageProgress
from quorank.pipelines.runs.run import Run
from quorank.pipelines.runtime.world import World
from quorank.pipelines.settings import Stage
from quorank.pipelines.training.feed import Feed
from quorank.pipelines.training.module import StageModule

STEPS = 3


class Usage(NamedTuple):
    held: int
    """The bytes of the fullest rank's tensors between two steps."""
    sent: float
    """The bytes that a rank sends to others in a step, on average."""


def _live_bytes() -> int:
    gc.collect()
    tensors = [own for own in gc.get_objects() if type(own) in (torch.Tensor, torch.nn.Parameter) and own.is_cpu]
    storages = [own.untyped_storage() for own in tensors if not own.is_sparse]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _usage(world: World, run: Run, stage: Stage) -> Usage:
    before, sent, exchange, reduce = _live_bytes(), [], dist.all_to_all_single, dist.all_reduce

    def all_to_all(output: Any, given: Any, received: list[int], splits: list[int], **options: Any) -> Any:
        sent.append((sum(splits) - splits[world.rank]) * given.element_size())
        return exchange(output, given, received, splits, **options)

    def all_reduce(tensor: Any, **options: Any) -> Any:
        # In a ring, all parts but a rank's own pass through it twice.
        sent.append(2 * tensor.nbytes * (world.ranks - 1) / world.ranks)
        return reduce(tensor, **options)

    model = build_model(run, world)
    if stage == "adapter":
        add_adapter(model, run)
    module, feed = StageModule(model, stage, run, StageProgress(), world), Feed(run, world, stage, model)
    with patch.object(dist, "all_to_all_single", all_to_all), patch.object(dist, "all_reduce", all_reduce):
        for step in range(STEPS):
            module.training_step(feed.make(step)).backward()
            module.on_after_backward()
    held, sent = world.gather_numbers(_live_bytes() - before, sum(sent) / STEPS).T
    return Usage(int(held.max()), float(sent.mean()))


def measure(world: World, cases: Sequence[tuple[Path, Stage]]) -> list[Usage]:
    """Take a few steps of each run's stage, with the operations that a GPU would use. Every rank must call this."""
    with patch.object(devices, "CPU_LOOPS", False):
        return [_usage(world, Run.open(folder), stage) for folder, stage in cases]
