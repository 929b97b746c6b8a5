"""Any step's requests, by random access, and a prefetcher that runs ahead of the consumer."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

import numpy as np

from ..dataset import Dataset, Split
from ..hashing import key_of
from ..requests import Requests
from .blocks import Block, EventBlock, EventOrder, RequestBlock, ResampledBlock
from .epoch import EpochPlan
from .replay import Mix
from .sampler import Sampler

T = TypeVar("T")
S = TypeVar("S")


class Stream:
    """A stream gives one rank's part of every global batch. A batch is a pure function of the seed and the step."""

    def __init__(
        self,
        load: Callable[[int, int], Block],
        targets: np.ndarray,
        batch_size: int,
        seed: int | None,
        rank: int,
        ranks: int,
    ) -> None:
        """`load(epoch, block)` reads a block that gives `targets[block]`. With no seed, blocks keep file order."""
        self._targets, self._batch_size, self._seed, self._rank, self._ranks = targets, batch_size, seed, rank, ranks
        self._plan = lru_cache(maxsize=2)(self._make_plan)
        self.steps_per_epoch = self._plan(0).steps
        self._block = lru_cache(maxsize=2 * (self._plan(0).lanes // ranks + 2))(load)
        self._loading = threading.Lock()

    def _make_plan(self, epoch: int) -> EpochPlan:
        blocks = np.flatnonzero(self._targets)
        if self._seed is not None:
            blocks = np.random.default_rng(key_of(self._seed, epoch)).permutation(blocks)
        return EpochPlan(blocks, self._targets[blocks], self._batch_size)

    def global_size(self, step: int) -> int:
        """Count a step's requests over all ranks."""
        epoch, step = divmod(step, self.steps_per_epoch)
        return self._plan(epoch).batch_size(step)

    def requests(self, step: int) -> Requests:
        """Return this rank's requests of a step. Steps count on across epochs.

        A rank with no targets gets no requests, and still takes the step.
        """
        epoch, step = divmod(step, self.steps_per_epoch)
        plan = self._plan(epoch)
        pieces = list(plan.pieces(step, self._rank, self._ranks)) or [
            next(plan.pieces(step, 0, 1))._replace(start=0, stop=0)
        ]
        parts = []
        for piece in pieces:
            with self._loading:
                block = self._block(epoch, piece.block)
            parts.append(block.requests(piece.start, piece.stop))
        return Requests.concat(parts)


def training_stream(
    data: Dataset,
    order: EventOrder,
    batch_size: int,
    seed: int,
    rank: int = 0,
    ranks: int = 1,
    mix: Mix | None = None,
) -> Stream:
    """Stream training events, each as a request whose only candidate is its item."""

    def load(epoch: int, block: int) -> Block:
        table, key = data.read_block("train", block), key_of(seed, epoch, block)
        own = replace(order, chosen=mix.chosen(table, block, key, order.shared)) if mix else order
        return EventBlock(table, own, key)

    sizes = mix.sizes if mix else data.sizes("train")
    return Stream(load, sizes.sampled(order.per_user, order.share), batch_size, seed, rank, ranks)


def stored_stream(
    data: Dataset,
    split: Split,
    max_history: int,
    share: float,
    batch_size: int,
    seed: int,
    rank: int = 0,
    ranks: int = 1,
    mix: Mix | None = None,
) -> Stream:
    """Stream a split's stored requests for training: all of them, or those of an update's `mix`."""
    targets = (mix.sizes if mix else data.sizes(split)).sampled(share=share)

    def load(epoch: int, block: int) -> Block:
        table, key = data.read_block(split, block), key_of(seed, epoch, block)
        chosen = mix.chosen(table, block, key)[: targets[block]] if mix else np.arange(targets[block])
        return RequestBlock(table, max_history, key, chosen)

    return Stream(load, targets, batch_size, seed, rank, ranks)


def held_out_stream(
    data: Dataset,
    split: Split,
    max_history: int,
    batch_size: int,
    limit: int | None = None,
    resampler: Sampler | None = None,
    rank: int = 0,
    ranks: int = 1,
    user_events: bool = False,
) -> Stream:
    """Stream a held-out split. Users are stored in random order, so the first `limit` requests are a fair sample."""

    def load(_epoch: int, block: int) -> Block:
        stored = RequestBlock(data.read_block(split, block), max_history, user_events=user_events)
        return stored if resampler is None else ResampledBlock(stored, resampler, key_of(split, block))

    targets = data.sizes(split).targets
    if limit is not None:
        targets = np.diff(np.minimum(np.cumsum(targets), limit), prepend=0)
    return Stream(load, targets, batch_size, None, rank, ranks)


def prefetch(
    make: Callable[[S], T], steps: Iterable[S], workers: int, start: Callable[[], None] | None = None
) -> Iterator[T]:
    """Yield `make(step)` in order, with at most two results a worker waiting. Each worker first calls `start`."""
    if workers == 0:
        yield from map(make, steps)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="loader", initializer=start)
    pending: deque[Future[T]] = deque()
    try:
        for step in steps:
            pending.append(pool.submit(make, step))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
