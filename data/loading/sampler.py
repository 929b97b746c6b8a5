"""Candidate sets for logged events: the event's item, then distinct negatives that its user has not seen."""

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
    """Ada-Ranker's distribution mixer. The others never look at the positive."""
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
    """Requests whose pool ran out, so that they took negatives from the whole catalogue or have fewer."""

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
    catalogue = len(starts) - 2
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
