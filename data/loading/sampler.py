"""Candidate sets for held-out events: the event's item, then distinct negatives."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numba import njit

from ..hashing import Integer, below, mix, slot_of
from ..jagged import Jagged
from ..requests import PADDING
from .pools import Pools

_TRIES = 48
_SLOTS_PER_EVENT = 4


class Strategy(IntEnum):
    """A strategy says how negatives are drawn."""

    MIXER = 0
    """Ada-Ranker's distribution mixer. The others' negatives do not depend on the positive."""
    POPULARITY = 1
    UNIFORM = 2
    ITEM_TO_ITEM = 3


SOURCES = ("uniform", "popularity", "item-to-item")
"""Names for `Draw.source`."""
_RECENT = 5
"""Item-to-item negatives are neighbours of this many latest events."""


class Draw(NamedTuple):
    """A draw holds the candidate sets of some targets."""

    candidates: np.ndarray
    """[targets, 1 + negatives], the positive first."""
    source: np.ndarray
    fallbacks: int
    """Requests whose pool ran out, so that they took negatives from a wider one or have fewer."""

    @property
    def labels(self) -> np.ndarray:
        """Return [targets, candidates] labels, in which each target's first candidate is the positive."""
        labels = np.zeros(self.candidates.shape, np.int8)
        labels[:, 0] = 1
        return labels


class Seen:
    """This holds users' sequences, with a hash set of each for constant-time exclusion."""

    def __init__(self, sequences: Jagged) -> None:
        self.items = np.array(sequences.values, np.int32)
        self.offsets = sequences.offsets
        self.slots = _hash_sets(self.items, self.offsets)


@dataclass(frozen=True)
class Sampler:
    """A sampler draws the negatives of events."""

    pools: Pools
    negatives: int
    strategy: Strategy = Strategy.MIXER
    neighbours: np.ndarray | None = None
    """[items, k] for item-to-item sampling, with 0 where there is none."""

    def draw(self, seen: Seen, rows: np.ndarray, positives: np.ndarray, key: int, counters: np.ndarray) -> Draw:
        """Draw for targets of the given rows. A target's negatives depend only on `key` and its own counter."""
        neighbours = np.zeros((0, 1), np.int32) if self.neighbours is None else self.neighbours
        candidates = np.full((len(rows), 1 + self.negatives), PADDING, np.int32)
        candidates[:, 0] = positives
        source = np.empty(len(rows), np.int8)
        fallbacks = _draw(
            self.pools, neighbours, int(self.strategy), seen.items, seen.offsets, seen.slots,
            rows.astype(np.int64), key, counters.astype(np.int64), candidates, source,
        )  # fmt: skip
        return Draw(candidates, source, fallbacks)


@dataclass(frozen=True)
class FairSampler:
    """A fair sampler draws negatives from other users' events of the positive's own split.

    If users pick items at random, a negative then has the same law as the positive: it is as likely to lack training
    events, to be in the history, and to be of any category. Each request draws either by event or by distinct item.
    """

    pools: Pools
    """The items of the split's events. Only the last pool, which has them all, is used."""
    counts: np.ndarray
    """Each item's events in the split."""
    negatives: int
    repeats: bool
    """Whether a positive may be an item that its user has had. Only then may a negative be one."""


class EventDraws:
    """This applies a sampler to some users' events, and knows which items each event's negatives must avoid."""

    def __init__(
        self, sampler: Sampler | FairSampler, events: Jagged, tied: np.ndarray, in_split: np.ndarray | None = None
    ) -> None:
        """`tied` marks the events that continue a moment, and `in_split` those of the sampler's split, if not all."""
        self._sampler, self._items, self._user = sampler, events.values, events.row_of_value
        if isinstance(sampler, FairSampler) and sampler.repeats:
            moments = Jagged(events.values, np.append(np.flatnonzero(~tied), len(tied)))
            self._avoided, self._avoided_row = Seen(moments), np.cumsum(~tied) - 1
            self._own = Seen(events if in_split is None else events.keep(in_split))
            self._tallies = _tallies(self._own.items, self._own.offsets, self._own.slots)
        else:
            self._avoided, self._avoided_row = Seen(events), self._user
            self._own, self._tallies = self._avoided, np.zeros(0, np.int32)

    def draw(self, events: np.ndarray, key: int, counters: np.ndarray) -> Draw:
        """Draw for the events at the given indices. An event's negatives depend only on `key` and its own counter."""
        sampler, avoided, own = self._sampler, self._avoided, self._own
        if isinstance(sampler, Sampler):
            return sampler.draw(avoided, self._user[events], self._items[events], key, counters)
        candidates = np.full((len(events), 1 + sampler.negatives), PADDING, np.int32)
        candidates[:, 0] = self._items[events]
        source = np.empty(len(events), np.int8)
        fallbacks = _draw_fairly(
            sampler.pools, sampler.counts, avoided.offsets, avoided.slots, self._avoided_row[events],
            own.offsets, own.slots, self._tallies, self._user[events],
            key, counters.astype(np.int64), candidates, source,
        )  # fmt: skip
        return Draw(candidates, source, fallbacks)


@njit(inline="always", cache=True)
def _probe(slots: np.ndarray, start: Integer, size: Integer, item: Integer) -> np.int64:
    """The slot that holds `item`, or the free one where it belongs."""
    slot = slot_of(item, size)
    while slots[start + slot] != PADDING and slots[start + slot] != item:
        slot = slot + 1 if slot + 1 < size else np.int64(0)
    return start + slot


@njit(nogil=True, cache=True)
def _hash_sets(items: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    slots = np.full(_SLOTS_PER_EVENT * len(items), PADDING, np.int32)
    for row in range(len(offsets) - 1):
        start, size = _SLOTS_PER_EVENT * offsets[row], _SLOTS_PER_EVENT * (offsets[row + 1] - offsets[row])
        for at in range(offsets[row], offsets[row + 1]):
            slots[_probe(slots, start, size, items[at])] = items[at]
    return slots


@njit(inline="always", cache=True)
def _slot_in_row(offsets: np.ndarray, slots: np.ndarray, row: Integer, item: Integer) -> np.int64:
    """Probe the hash set of one row of a `Seen`, which must not be empty."""
    return _probe(slots, _SLOTS_PER_EVENT * offsets[row], _SLOTS_PER_EVENT * (offsets[row + 1] - offsets[row]), item)


@njit(nogil=True, cache=True)
def _tallies(items: np.ndarray, offsets: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Count how often each slot's item occurs in its row."""
    tallies = np.zeros(len(slots), np.int32)
    for row in range(len(offsets) - 1):
        for at in range(offsets[row], offsets[row + 1]):
            tallies[_slot_in_row(offsets, slots, row, items[at])] += 1
    return tallies


@njit(nogil=True, cache=True)
def _draw_fairly(
    pools: Pools,
    counts: np.ndarray,
    avoided_offsets: np.ndarray,
    avoided_slots: np.ndarray,
    avoided_rows: np.ndarray,
    own_offsets: np.ndarray,
    own_slots: np.ndarray,
    own_tallies: np.ndarray,
    users: np.ndarray,
    key: int,
    counters: np.ndarray,
    candidates: np.ndarray,
    source: np.ndarray,
) -> int:
    """Fill in `candidates` and `source`, and count fallbacks. `own_tallies` is empty if all own items are avoided."""
    items, starts, accept, alias, _, _ = pools
    first, size = starts[-2], starts[-1] - starts[-2]
    taken = np.empty(8 * candidates.shape[1], np.int32)
    fallbacks = 0
    for target in range(len(users)):
        stream, positive = mix(key, counters[target]), candidates[target, 0]
        popular = below(mix(stream, 0), 2) == 1
        source[target] = int(popular)

        taken[:] = PADDING
        taken[_probe(taken, 0, len(taken), positive)] = positive
        filled, failures, fell_back, tick = 1, 0, False, 0
        while filled < candidates.shape[1]:
            tick += 3
            bits = mix(stream, tick)
            at = first + below(bits, size)
            item = alias[at] if popular and (bits & np.uint64(0xFFFFFF)) * 2.0**-24 >= accept[at] else items[at]
            position = _probe(taken, 0, len(taken), item)
            avoided = avoided_slots[_slot_in_row(avoided_offsets, avoided_slots, avoided_rows[target], item)] == item
            fresh = taken[position] != item and not avoided
            if fresh and len(own_tallies):
                # The user's own events are taken out of the pool, or they would make the history's items likelier.
                own = own_tallies[_slot_in_row(own_offsets, own_slots, users[target], item)]
                if own:
                    fresh = below(mix(stream, tick + 2), counts[item]) >= own if popular else counts[item] > own
            if fresh:
                candidates[target, filled] = taken[position] = item
                filled, failures = filled + 1, 0
                continue
            failures += 1
            if failures == _TRIES:
                # A shorter set is better than one topped up with items from outside the split.
                failures, fell_back = 0, True
                if not popular:
                    break
                popular = False
        fallbacks += fell_back
    return fallbacks


@njit(nogil=True, cache=True)
def _draw(
    pools: Pools,
    neighbours: np.ndarray,
    strategy: int,
    events: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    rows: np.ndarray,
    key: int,
    counters: np.ndarray,
    candidates: np.ndarray,
    source: np.ndarray,
) -> int:
    items, starts, accept, alias, of_item, of_item_offsets = pools
    catalogue, trained = len(starts) - 2, items[starts[-2] :]
    chosen = np.empty(3, np.int64)
    taken = np.empty(8 * candidates.shape[1], np.int32)
    fallbacks = 0
    for target in range(len(rows)):
        stream = mix(key, counters[target])
        positive, first, last = candidates[target, 0], offsets[rows[target]], offsets[rows[target] + 1]
        popular, similar = strategy == Strategy.POPULARITY, strategy == Strategy.ITEM_TO_ITEM
        chosen[0], count, tick = catalogue, 1, 3
        if strategy == Strategy.MIXER:
            popular = below(mix(stream, 0), 2) == 1
            own = of_item_offsets[positive]
            chosen[0] = of_item[own + below(mix(stream, 1), of_item_offsets[positive + 1] - own)]
            wanted = min(1 + below(mix(stream, 2), 3), catalogue)
            while count < wanted:
                tick += 1
                chosen[count] = below(mix(stream, tick), catalogue)
                if chosen[count] != chosen[0] and chosen[count] != chosen[count - 1]:
                    count += 1
        source[target] = 2 if similar else int(popular)
        similar = similar and last > first
        if strategy != Strategy.MIXER:
            # A positive that could not be drawn as a negative would give itself away, so it gets none.
            at = min(np.searchsorted(trained, positive), len(trained) - 1)
            if trained[at] != positive or (
                last > first and slots[_slot_in_row(offsets, slots, rows[target], positive)] == positive
            ):
                continue

        taken[:] = PADDING
        taken[_probe(taken, 0, len(taken), positive)] = positive
        filled, failures, fell_back = 1, 0, False
        turn = below(mix(stream, 3), count)
        while filled < candidates.shape[1]:
            tick += 1
            bits = mix(stream, tick)
            if similar:
                anchor = events[last - 1 - below(bits, min(last - first, _RECENT))]
                item = neighbours[anchor, below(bits << np.uint64(32), neighbours.shape[1])]
            else:
                at = starts[chosen[turn]] + below(bits, starts[chosen[turn] + 1] - starts[chosen[turn]])
                item = alias[at] if popular and (bits & np.uint64(0xFFFFFF)) * 2.0**-24 >= accept[at] else items[at]
            position = _probe(taken, 0, len(taken), item)
            fresh = item > 0 and taken[position] != item
            if fresh and last > first:
                fresh = slots[_probe(slots, _SLOTS_PER_EVENT * first, _SLOTS_PER_EVENT * (last - first), item)] != item
            if fresh:
                candidates[target, filled] = taken[position] = item
                filled, failures, tick = filled + 1, 0, tick + 1
                turn = below(mix(stream, tick), count)
                continue
            failures += 1
            if failures == _TRIES:
                # Widen step by step: the whole catalogue, then uniformly, then a shorter set.
                failures, fell_back = 0, True
                if similar or chosen[turn] != catalogue:
                    chosen[turn], similar = catalogue, False
                elif popular:
                    popular = False
                else:
                    break
        fallbacks += fell_back
    return fallbacks
