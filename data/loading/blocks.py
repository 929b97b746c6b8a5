"""A block in memory, with its targets in one epoch's order."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from ..jagged import Jagged, offsets_of, ranges
from ..moments import moment_starts
from ..requests import Requests, RequestSet, UserEvents, stored_features, take_values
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
    user_events: bool = False
    """Give each request its `user_events`."""
    later_events: bool = False
    """Let those reach past the request, for a sampler that avoids all of a user's items."""
    chosen: np.ndarray | None = None
    """Take only these of a block's targets, by their numbers."""

    def lay_out(self, earlier: Jagged, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each target among the events, and where in its row its history starts.

        `earlier` has a row for each user, and counts each event's predecessors. An event with any is a target.
        """
        targets = np.flatnonzero(earlier.values)
        targets = targets if self.chosen is None else targets[self.chosen]
        targets = targets[: math.ceil(self.share * len(targets))]
        row, end = earlier.row_of_value[targets], earlier.values[targets]
        if self.shared:
            chosen, start = self._windows(row, end, len(earlier), rng)
            return targets[chosen], start
        chosen = np.arange(len(row))
        if self.per_user is not None:
            priority = rng.exponential(size=len(row)) * (earlier.lengths[row] - end) ** 2.0
            chosen = np.argsort(priority, kind="stable")[: len(earlier) * self.per_user]
        chosen = rng.permutation(chosen)
        return targets[chosen], np.maximum(end[chosen] - self.max_history, 0)

    def _windows(
        self, row: np.ndarray, end: np.ndarray, users: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Put each target into the window where its history ends. Return their shuffled order and window starts."""
        width, longest = self.max_history, np.zeros(users, np.int64)
        np.maximum.at(longest, row, end)
        windows = -(-longest // width)
        # The fewest windows that cover a user leave some slack; shifting the cuts by it varies the histories.
        shift = rng.integers(0, windows * width - longest + 1)[row]
        window = (end - 1 + shift) // width
        sizes = np.bincount(offsets_of(windows)[row] + window, minlength=windows.sum())
        order = rng.permutation(len(sizes))
        chosen = ranges(offsets_of(sizes)[order], sizes[order])
        return chosen, np.maximum(window * width - shift, 0)[chosen]


class EventBlock:
    """This block holds users' sequences. Each target is an event, whose item is its request's only candidate."""

    def __init__(self, table: pa.Table, order: EventOrder, key: int) -> None:
        self._events = events = Jagged.from_arrow(table["items"])
        self._users, self._features = np.asarray(table["user"]), stored_features(table)
        tied = np.zeros(len(events.values), bool)
        if "tied" in table.column_names:
            tied = Jagged.from_arrow(table["tied"]).values
        rows = events.row_of_value
        earlier = Jagged(moment_starts(tied) - events.offsets[rows], events.offsets)
        self._event, self._start = order.lay_out(earlier, np.random.default_rng(key))
        self._row, self._end = rows[self._event], earlier.values[self._event]
        moment_sizes = np.bincount(earlier.values + events.offsets[rows])
        self._stop = self._end + moment_sizes[self._end + events.offsets[self._row]]
        self._order = order

    def requests(self, start: int, stop: int) -> Requests:
        row, first, end = self._row[start:stop], self._start[start:stop], self._end[start:stop]
        closes = np.ones(len(row), bool)
        if self._order.shared:
            closes[:-1] = (row[1:] != row[:-1]) | (first[1:] != first[:-1])
        event, user_events = self._event[start:stop], None
        if self._order.user_events:
            user_events = UserEvents.of(self._events, row, end, self._stop[start:stop], self._order.later_events)
        lengths = end[closes] - first[closes]
        history = ranges(self._events.offsets[row[closes]] + first[closes], lengths)
        rows = {"request": event, "event": history}
        return Requests(
            sequences=Jagged.from_lengths(self._events.values[history], lengths),
            sequence=np.cumsum(closes) - closes,
            end=end - first,
            user=self._users[row],
            candidates=self._events.values[event, None],
            labels=np.ones((len(event), 1), np.int8),
            source=np.zeros(len(event), np.int8),
            past_events=end,
            features={scope: take_values(values, rows[scope]) for scope, values in self._features.items()},
            user_events=user_events,
        )


class RequestBlock:
    """This block gives the `chosen` stored requests, or all, in file order or shuffled by `key`."""

    def __init__(
        self,
        table: pa.Table,
        max_history: int,
        key: int | None = None,
        chosen: np.ndarray | None = None,
        user_events: bool = False,
    ) -> None:
        self._stored, self._max_history, self._user_events = RequestSet.from_arrow(table), max_history, user_events
        chosen = np.arange(len(self._stored)) if chosen is None else chosen
        self._order = chosen if key is None else np.random.default_rng(key).permutation(chosen)

    def requests(self, start: int, stop: int, max_history: int | None = None) -> Requests:
        return self._stored.take(self._order[start:stop], max_history or self._max_history, self._user_events)[0]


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
        labels = draw.labels * (stored.labels > 0).any(1, keepdims=True)
        features = {scope: values for scope, values in stored.features.items() if scope != "candidate"}
        return replace(stored, candidates=draw.candidates, labels=labels, source=draw.source, features=features)
