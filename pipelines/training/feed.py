"""A stage's training batches. The host slices prepared columns, and the device makes a batch of them."""

import time
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise

import torch
from torch import Tensor

from ...data.batch import Batch
from ...data.collate import Collator, IdDropout
from ...data.devices import SideStream
from ...data.hashing import key_of
from ...data.loading.blocks import EventOrder
from ...data.loading.pools import Pools
from ...data.loading.stream import prefetch, stored_stream, training_stream
from ...data.requests import Requests
from ...data.sampling.lists import ListSampler
from ...data.sampling.shared import SharedSampler
from ...data.schema import ITEM
from ...data.shapes import LENGTH, NEGATIVES, SEQUENCES, WIDTH, FixedShapes
from ...modules.encoders.base import CausalEncoder
from ...modules.model import Model
from ..runs.run import Run
from ..runtime.world import World
from ..serving.retrieval import REORDERED, exact_search, with_candidates
from ..serving.scorer import Scorer, build_collator
from ..settings import Stage

_RETRIEVED_EVERY = 4
"""In stage 2 of a model of the whole catalogue, one step in so many trains on retrieved lists."""
_MOST_SEARCHED = 1 << 16
"""Those lists come from this many most frequent items, which bounds the cost of a step."""
_USUAL_STEPS = 8


@dataclass
class Step:
    """A step holds this rank's batch, and the number of requests that all ranks have together."""

    batch: Batch
    global_size: int
    fallbacks: Tensor | None = None
    following: Batch | None = None
    """The next step's, already on the device."""
    waited: float = 0.0
    """Seconds that training stood still for this batch."""


class RetrievedLists:
    """This puts each event among the items that a frozen base retrieves. If it is not one, it teaches nothing."""

    def __init__(self, model: Model, collator: Collator, repeats: bool) -> None:
        self._scorer, self._repeats = Scorer([model], collator, collator.device), repeats
        self._search = exact_search(self._scorer, _MOST_SEARCHED)

    def __call__(self, requests: Requests) -> Requests:
        """Give requests their lists. Every rank must call this, from the thread that trains."""
        assert requests.user_events is not None
        excluded = None if self._repeats else requests.user_events.seen
        return with_candidates(requests, self._search(self._scorer.user_vectors(requests), REORDERED, excluded).items)


def compiles(run: Run, world: World) -> bool:
    """Tell whether steps have fixed shapes and are compiled. A super-network has another graph at each step."""
    return run.settings.trainer.compiles(world.device.type) and not run.settings.table.supernet


class Feed:
    """A feed makes this rank's batches for one stage. Each is a function of the seed and the step."""

    def __init__(self, run: Run, world: World, stage: Stage, model: Model) -> None:
        settings, data, device = run.settings, run.data, world.device
        self._data, self._seed, self._side = settings.data, key_of(settings.seed, stage), SideStream(device)
        self._device, self._shown = device, data.manifest.logged and settings.base.train_on != "events"
        self._collator = build_collator(run.spec, data.catalogue, run.rows, device=device, ranks=world.ranks)
        self.batch_size, history, stored = run.batch_size(stage), settings.data.max_history, run.stores_requests(stage)
        # FiLM makes each request's encoding its own, so only stage 1 shares sequences.
        encoder = model.network.encoder
        causal = isinstance(encoder, CausalEncoder) and not model.network.interaction.reads_history
        self._shared = causal and stage == "base" and not stored

        self._lists, self._negatives, self._retrieved = None, None, None
        retrieves, repeats = run.spec.retrieves and not stored, data.manifest.repeats
        if retrieves and stage == "base":
            pools, counts = Pools.read(data.files.path("pools")), data.catalogue.counts(ITEM)
            self._negatives = SharedSampler(pools, counts, settings.data.shared_negatives, repeats)
        elif retrieves and settings.adapter.schedule == "frozen":
            self._retrieved = RetrievedLists(model, self._collator, repeats)
        if not stored and not (self._negatives and run.spec.is_dot):
            self._lists = ListSampler(data, settings.data.negatives, device)

        share, mix = (self.batch_size, self._seed, world.rank, world.ranks), run.mix(stage)
        if stored:
            self._stream = stored_stream(data, run.split_of(stage), history, settings.data.sample, *share, mix)
        else:
            per_user, later = settings.targets_per_user(stage), self._lists is not None
            order = EventOrder(history, self._shared, per_user, settings.data.sample, True, later)
            self._stream = training_stream(data, order, *share, mix)
        self.steps_per_epoch = self._stream.steps_per_epoch
        fixed, self._shapes = compiles(run, world), dict[bool, FixedShapes]()
        # Only a CPU gains from a pass for each length, and only if the encoder would otherwise compute on padding.
        self._one_bucket = fixed or device.type != "cpu" or (encoder is not None and encoder.packs)
        if fixed and self.steps_per_epoch:
            self._shapes = self._usual_shapes(run, world.ranks, stored)

    def _usual_shapes(self, run: Run, ranks: int, stored: bool) -> dict[bool, FixedShapes]:
        """Measure the stage's first steps, with and without retrieved lists, even if it resumes later."""
        usual: dict[bool, list[Batch]] = {}
        for step in range(_USUAL_STEPS):
            usual.setdefault(self._retrieves_at(step), []).append(self.make(step).batch)
        requests = -(-self.batch_size // ranks) + 1
        limits = {"request": requests, SEQUENCES: requests, LENGTH: self._data.max_history}
        limits[NEGATIVES] = self._data.shared_negatives + 1
        if run.spec.schema.has_history:
            limits["item"] = run.data.catalogue.features[ITEM].size
        shapes = {}
        for retrieved, batches in usual.items():
            width = run.data.manifest.most_candidates if stored else batches[0].mask.shape[1]
            shapes[retrieved] = FixedShapes(self._collator.fields, limits | {WIDTH: width}, batches)
        return shapes

    def load(self, step: int) -> Requests:
        """Slice a step's requests from the prepared blocks. This is the host's part of a batch."""
        return self._stream.requests(step)

    def make(self, step: int) -> Step:
        """Make the batch of one step, on the device."""
        return self._collated(step, self.load(step))

    def _retrieves_at(self, step: int) -> bool:
        return self._retrieved is not None and step % _RETRIEVED_EVERY == 1

    def _collated(self, step: int, requests: Requests) -> Step:
        candidates = fallbacks = None
        if self._retrieved and self._retrieves_at(step):
            requests = self._retrieved(requests)
        elif self._lists:
            candidates, fallbacks = self._lists.draw(requests, key_of(self._seed, "lists", step))
        shared = self._negatives and self._negatives.draw(requests, key_of(self._seed, "negatives", step), self._device)
        hidden = IdDropout(key_of(self._seed, "hide", step), self._data.hide_rare, self._data.hide_history, self._shown)
        batch = self._collator(requests, self._shared, hidden, True, candidates, shared, self._one_bucket)
        if self._shapes:
            batch = self._shapes[self._retrieves_at(step)](batch)
        return Step(batch, self._stream.global_size(step), fallbacks)

    def _made_ahead(self, step: int) -> Step | Requests:
        """Retrieval may exchange rows between ranks, so it is left to the training thread."""
        with self._side.running():
            return self.load(step) if self._retrieves_at(step) else self.make(step)

    def _received(self, step: int, made: Step | Requests) -> Step:
        if isinstance(made, Requests):
            return self._collated(step, made)
        self._side.hand_over([made.batch, made.fallbacks])
        return made

    def steps(self, start: int, stop: int) -> Generator[Step, None, None]:
        """Yield the steps from `start` up to `stop`. Threads make them ahead of their use, on a side stream."""
        asked = time.perf_counter()
        # A team of threads for each worker would only take the model's cores.
        ahead = prefetch(self._made_ahead, range(start, stop), self._data.workers, partial(torch.set_num_threads, 1))
        made = (self._received(step, own) for step, own in enumerate(ahead, start))
        for step, following in pairwise(chain(made, [None])):
            assert step is not None
            step.following, step.waited = following and following.batch, time.perf_counter() - asked
            yield step
            asked = time.perf_counter()
