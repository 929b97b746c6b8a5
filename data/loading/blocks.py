"""A block in memory, with its targets in one epoch's order."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from ..jagged import Jagged, ranges
from ..requests import Requests, RequestSet, stored_features, take_values
from ..settings import MAX_HISTORY
from .sampler import Sampler, Seen


class Block(Protocol):
    """A block gives the requests of any range of its targets."""

    def requests(self, start: int, stop: int) -> Requests:
        """Return the requests of the targets from `start` up to `stop`."""
        ...


@dataclass(frozen=True)
class EventOrder:
    """An event order says which training events are an epoch's targets, and how they share sequences."""

    max_history: int
    shared: bool = False
    """Cut each user's events into windows, so that one causal pass scores all targets of a window."""
    per_user: int | None = None
    """Take a fresh sample of this many targets a user on average, recent ones more often. None takes all."""
    share: float = 1.0
    """Take only this share of a block's targets: those of its first users, who are a random sample."""

    def lay_out(self, lengths: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each target's row, and the start and end of its history. The target is the event at the end."""
        targets = np.maximum(lengths - 1, 0)
        targets = np.diff(np.minimum(targets.cumsum(), math.ceil(self.share * targets.sum())), prepend=0)
        if self.shared:
            return self._windows(targets, rng)
        row, end = np.repeat(np.arange(len(lengths)), targets), ranges(np.ones_like(targets), targets)
        chosen = np.arange(len(row))
        if self.per_user is not None:
            priority = rng.exponential(size=len(row)) * (lengths[row] - end) ** 2.0
            chosen = np.argsort(priority, kind="stable")[: len(lengths) * self.per_user]
        chosen = rng.permutation(chosen)
        return row[chosen], np.maximum(end[chosen] - self.max_history, 0), end[chosen]

    def _windows(self, targets: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        width = self.max_history
        windows = -(-targets // width)
        # The fewest windows that cover a user leave some slack; shifting the cuts by it varies the histories.
        shift = rng.integers(0, windows * width - targets + 1)
        row = np.repeat(np.arange(len(targets)), windows)
        cut = ranges(np.zeros_like(windows), windows) * width - shift[row]
        order = rng.permutation(len(row))
        row, cut = row[order], cut[order]
        start = np.maximum(cut, 0)
        size = np.minimum(cut + width, targets[row]) - start
        return np.repeat(row, size), np.repeat(start, size), ranges(start + 1, size)


class EventBlock:
    """This block holds users' sequences. Each target is an event among freshly drawn negatives."""

    def __init__(self, table: pa.Table, order: EventOrder, sampler: Sampler, key: int) -> None:
        self._events = Jagged.from_arrow(table["items"])
        self._users, self._features = np.asarray(table["user"]), stored_features(table)
        self._seen = Seen(self._events)
        self._row, self._start, self._end = order.lay_out(self._events.lengths, np.random.default_rng(key))
        self._shared, self._sampler, self._key = order.shared, sampler, key

    def requests(self, start: int, stop: int) -> Requests:
        row, first, end = self._row[start:stop], self._start[start:stop], self._end[start:stop]
        closes = np.ones(len(row), bool)
        if self._shared:
            closes[:-1] = (row[1:] != row[:-1]) | (first[1:] != first[:-1])
        event = self._events.offsets[row] + end
        draw = self._sampler.draw(self._seen, row, self._events.values[event], self._key, event)
        lengths = end[closes] - first[closes]
        history = ranges(event[closes] - lengths, lengths)
        rows = {"request": event, "event": history}
        return Requests(
            sequences=Jagged.from_lengths(self._events.values[history], lengths),
            sequence=np.cumsum(closes) - closes,
            end=end - first,
            user=self._users[row],
            candidates=draw.candidates,
            labels=draw.labels,
            source=draw.source,
            past_events=end,
            features={scope: take_values(values, rows[scope]) for scope, values in self._features.items()},
            fallbacks=draw.fallbacks,
        )


class RequestBlock:
    """This block gives the first `count` stored requests, in file order or shuffled by `key`."""

    def __init__(self, table: pa.Table, max_history: int, key: int | None = None, count: int | None = None) -> None:
        self._stored, self._max_history = RequestSet.from_arrow(table), max_history
        count = len(self._stored) if count is None else count
        self._order = np.arange(count) if key is None else np.random.default_rng(key).permutation(count)

    def requests(self, start: int, stop: int, max_history: int | None = None) -> Requests:
        return self._stored.take(self._order[start:stop], max_history or self._max_history)[0]


@dataclass(frozen=True)
class ResampledBlock:
    """This block gives stored requests, each with its first positive among another sampler's negatives."""

    block: RequestBlock
    sampler: Sampler
    key: int

    def requests(self, start: int, stop: int) -> Requests:
        stored, rows = self.block.requests(start, stop), np.arange(stop - start)
        seen = Seen(self.block.requests(start, stop, MAX_HISTORY).sequences)
        draw = self.sampler.draw(seen, rows, stored.candidates[rows, stored.labels.argmax(1)], self.key, start + rows)
        return replace(stored, candidates=draw.candidates, labels=draw.labels, source=draw.source)
