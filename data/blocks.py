"""A block in memory, with its targets in one epoch's order."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .dataset import CONTEXT_PREFIX
from .jagged import Jagged, ranges
from .requests import Requests
from .sampler import PADDING, Sampler, Seen


class Block(Protocol):
    def requests(self, start: int, stop: int) -> Requests: ...


def _context_columns(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return {n.removeprefix(CONTEXT_PREFIX): table[n] for n in table.column_names if n.startswith(CONTEXT_PREFIX)}


def training_events(table: pa.Table) -> Jagged:
    """The users' sequences of a training block, without their held-out events."""
    return Jagged.from_arrow(table["items"]).slices(np.arange(len(table)), 0, np.asarray(table["train"]))


@dataclass(frozen=True)
class EventOrder:
    """Which training events are an epoch's targets, and how they share sequences."""

    max_history: int
    shared: bool = False
    """Cut each user's events into windows, so that one causal pass scores all targets of a window."""
    per_user: int | None = None
    """Take a fresh sample of this many targets a user on average, recent ones more often. None takes all."""

    def lay_out(self, lengths: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each target's row, and the start and end of its history. The target is the event at the end."""
        targets = np.maximum(lengths - 1, 0)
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
    """Users' sequences. Each target is an event among freshly drawn negatives."""

    def __init__(self, table: pa.Table, order: EventOrder, sampler: Sampler, key: int) -> None:
        self._events = training_events(table)
        self._users = np.asarray(table["user"])
        self._first_event = Jagged.from_arrow(table["items"]).offsets
        self._context = {n: Jagged.from_arrow(pc.list_flatten(c)) for n, c in _context_columns(table).items()}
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
        labels = np.zeros(draw.candidates.shape, np.int8)
        labels[:, 0] = 1
        return Requests(
            sequences=self._events.slices(row[closes], first[closes], end[closes]),
            sequence=np.cumsum(closes) - closes,
            end=end - first,
            user=self._users[row],
            candidates=draw.candidates,
            labels=labels,
            source=draw.source,
            past_events=end,
            context={name: cells.take(self._first_event[row] + end) for name, cells in self._context.items()},
            fallbacks=draw.fallbacks,
        )


class RequestBlock:
    """Whole requests, one a row, in file order."""

    def __init__(self, table: pa.Table, max_history: int) -> None:
        self.histories = Jagged.from_arrow(table["items"])
        self._candidates = Jagged.from_arrow(table["candidates"])
        self._labels = Jagged.from_arrow(table["labels"])
        self._users, self._sources = np.asarray(table["user"]), np.asarray(table["source"])
        self._context = {name: Jagged.from_arrow(column) for name, column in _context_columns(table).items()}
        self._lengths, self._max_history = self.histories.lengths, max_history

    def requests(self, start: int, stop: int) -> Requests:
        rows, lengths = np.arange(start, stop), self._lengths[start:stop]
        end = np.minimum(lengths, self._max_history)
        return Requests(
            sequences=self.histories.slices(rows, lengths - end, lengths),
            sequence=rows - start,
            end=end,
            user=self._users[start:stop],
            candidates=self._candidates.take(rows).padded(PADDING),
            labels=self._labels.take(rows).padded(0),
            source=self._sources[start:stop],
            past_events=lengths,
            context={name: cells.take(rows) for name, cells in self._context.items()},
        )


class ResampledBlock:
    """Held-out requests whose negatives are replaced by another sampler's."""

    def __init__(self, block: RequestBlock, sampler: Sampler, key: int) -> None:
        self._block, self._seen, self._sampler, self._key = block, Seen(block.histories), sampler, key

    def requests(self, start: int, stop: int) -> Requests:
        stored, rows = self._block.requests(start, stop), np.arange(start, stop)
        positives = stored.candidates[rows - start, stored.labels.argmax(1)]
        draw = self._sampler.draw(self._seen, rows, positives, self._key, rows)
        labels = np.zeros(draw.candidates.shape, np.int8)
        labels[:, 0] = 1
        return replace(stored, candidates=draw.candidates, labels=labels, source=draw.source, fallbacks=draw.fallbacks)
