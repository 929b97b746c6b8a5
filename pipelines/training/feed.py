"""A stage's training batches."""

import time
from collections.abc import Generator
from dataclasses import dataclass
from itertools import chain, pairwise

import torch

from ...data.batch import Batch
from ...data.collate import IdDropout
from ...data.hashing import key_of
from ...data.loading.blocks import EventOrder
from ...data.loading.sampler import training_sampler
from ...data.loading.stream import prefetch, stored_stream, training_stream
from ..runs.run import Run
from ..runtime.world import World
from ..serving.scorer import build_collator
from ..settings import Stage


@dataclass
class Step:
    """A step holds this rank's batch, and the number of requests that all ranks have together."""

    batch: Batch
    global_size: int
    fallbacks: int
    following: Batch | None = None
    """The next step's, already on its way to the device."""
    waited: float = 0.0
    """Seconds that training stood still for this batch."""


class Feed:
    """A feed makes this rank's batches for one stage."""

    def __init__(self, run: Run, world: World, stage: Stage, causal: bool) -> None:
        settings, data = run.settings, run.data
        self._world, self._data, self._seed = world, settings.data, key_of(settings.seed, stage)
        self._shown = data.manifest.logged and settings.base.train_on != "events"
        self._collator = build_collator(run.spec, data.catalogue, run.folder)
        self.batch_size, history = run.batch_size(stage), settings.data.max_history
        share, stored = (self.batch_size, self._seed, world.rank, world.ranks), run.stores_requests(stage)
        # FiLM makes each request's encoding its own, so only stage 1 shares sequences.
        self._shared = causal and stage == "base" and not stored
        if stored:
            self._stream = stored_stream(data, run.split_of(stage), history, settings.data.sample, *share)
        else:
            order = EventOrder(history, self._shared, settings.targets_per_user(stage), settings.data.sample)
            sampler = training_sampler(data, settings.data.negatives)
            self._stream = training_stream(data, order, sampler, *share)
        self.steps_per_epoch = self._stream.steps_per_epoch

    def make(self, step: int) -> Step:
        """Make the batch of one step, in host memory."""
        requests = self._stream.requests(step)
        dropout = IdDropout(
            key_of(self._seed, "hide", step), self._data.hide_rare, self._data.hide_history, self._shown
        )
        batch = self._collator(requests, self._shared, dropout)
        if self._world.device.type == "cuda":
            with torch.cuda.device(self._world.device):  # Or this thread would open a context on GPU 0.
                batch = batch.map(lambda tensor: tensor.pin_memory())
        return Step(batch, self._stream.global_size(step), requests.fallbacks)

    def _to_device(self, step: Step) -> Step:
        if self._world.device.type != "cpu":
            step.batch = step.batch.map(lambda tensor: tensor.to(self._world.device, non_blocking=True))
        return step

    def steps(self, start: int, stop: int) -> Generator[Step, None, None]:
        """Yield the steps from `start` up to `stop`, made ahead of their use and moved to the device."""
        asked = time.perf_counter()
        made = map(self._to_device, prefetch(self.make, range(start, stop), self._data.workers))
        for step, following in pairwise(chain(made, [None])):
            assert step is not None
            step.following, step.waited = following and following.batch, time.perf_counter() - asked
            yield step
            asked = time.perf_counter()
