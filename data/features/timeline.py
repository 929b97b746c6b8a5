"""Running totals of events by key, which can be read as they stood just before any moment.

History statistics and a wide table's temporal features are both read from these.
"""

from typing import NamedTuple

import numpy as np

from ..compiled import njit
from ..hashing import Integer, slot_of

LAST = np.inf
"""The rate of a total that holds only the events of the latest time."""
_TOGETHER = 512


def usual_times(times: np.ndarray) -> np.ndarray:
    """Return ascending times without their strays: the few at either end that a long silence parts from the rest.

    It only searches them, so a server can ask after every event.
    """
    outer = 1 + len(times) // 100
    if len(times) < 20 or times[outer] == times[-1 - outer]:
        return times
    start, last = outer, len(times) - 1 - outer
    # Only a gap of over an eightieth of the span can matter, and one of these points then falls into it.
    after = times.searchsorted(np.linspace(times[start], times[last], 83)[1:-1]).clip(start + 1, last)
    silence = max(4 * (times[after] - times[after - 1]).max(), (times[last] - times[start]) / 20)
    while (reached := times.searchsorted(times[start] - silence)) < start:
        start = reached
    while (reached := times.searchsorted(times[last] + silence, "right") - 1) > last:
        last = reached
    return times[start : last + 1]


class Totals(NamedTuple):
    """What a timeline adds up: for each total, a column of the events' amounts and the rate at which it decays."""

    columns: np.ndarray
    rates: np.ndarray


class State(NamedTuple):
    """Each key's totals as they stood at its latest event, from which a timeline can go on."""

    keys: np.ndarray
    times: np.ndarray
    totals: np.ndarray


class Timeline(NamedTuple):
    """A row for each key and each distinct time at which it has events, by key and then by time."""

    slots: np.ndarray
    """A hash table of the keys' numbers."""
    keys: np.ndarray
    offsets: np.ndarray
    times: np.ndarray
    totals: np.ndarray
    """[rows, totals], with all of the key's events up to and at the row's time."""
    rates: np.ndarray

    @classmethod
    def build(
        cls,
        keys: np.ndarray,
        times: np.ndarray,
        amounts: np.ndarray,
        totals: Totals,
        start: State | None = None,
        rows: np.ndarray | None = None,
    ) -> "Timeline":
        """Add up events, whose times must ascend within each 64-bit key. The totals have the type of `amounts`.

        Each event has the next row of `amounts`, unless `rows` says which.
        """
        earlier = np.zeros((0, len(totals.rates)), amounts.dtype)
        rows = np.arange(len(keys)) if rows is None else rows
        if start is not None:
            keys, times = np.concatenate([start.keys, keys]), np.concatenate([start.times, times])
            earlier = np.array(start.totals)
        return build_timeline(keys, times, earlier, amounts, rows, *totals)

    def state(self) -> State:
        """Return where every key stands at the end."""
        last = self.offsets[1:] - 1
        return State(self.keys, self.times[last], self.totals[last])

    def before(self, keys: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Read each key's events strictly before its moment.

        Return their totals decayed to that moment, how many distinct times they have, and the latest one or -inf.
        """
        return read_timeline(self, keys, moments)


@njit(inline="always", cache=True)
def _slot(slots: np.ndarray, keys: np.ndarray, key: Integer) -> np.int64:
    """The slot that holds a key's number, or the free one where it belongs."""
    slot = slot_of(key, len(slots))
    while slots[slot] >= 0 and keys[slots[slot]] != key:
        slot = slot + 1 if slot + 1 < len(slots) else np.int64(0)
    return slot


@njit(nogil=True, cache=True)
def _group(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Number the keys, and order the events by key with a stable counting sort."""
    slots, distinct = np.full(min(4 * len(keys) + 1, 1024), -1, np.int32), np.empty(len(keys), np.uint64)
    numbers, count = np.empty(len(keys), np.int32), 0
    for event in range(len(keys)):
        # The table grows with the distinct keys, so that few of them stay in the cache.
        if 2 * count >= len(slots):
            slots = np.full(4 * len(slots), -1, np.int32)
            for number in range(count):
                slots[_slot(slots, distinct, distinct[number])] = number
        slot = _slot(slots, distinct, keys[event])
        if slots[slot] < 0:
            slots[slot], distinct[count] = count, keys[event]
            count += 1
        numbers[event] = slots[slot]
    offsets = np.zeros(count + 1, np.int64)
    for number in numbers:
        offsets[number + 1] += 1
    offsets = np.cumsum(offsets)
    order, free = np.empty(len(keys), np.int64), offsets.copy()
    for event in range(len(keys)):
        order[free[numbers[event]]] = event
        free[numbers[event]] += 1
    return slots, distinct[:count].copy(), offsets, order


@njit(nogil=True, cache=True)
def build_timeline(
    keys: np.ndarray,
    times: np.ndarray,
    earlier: np.ndarray,
    amounts: np.ndarray,
    amount_rows: np.ndarray,
    columns: np.ndarray,
    rates: np.ndarray,
) -> Timeline:
    """Do what `Timeline.build` says. The first events stand for the `earlier` totals, and the others have `amounts`."""
    slots, distinct, offsets, order = _group(keys)
    row_offsets, row_times = np.zeros(len(offsets), np.int64), times[order]
    # Gathered in a loop of its own, the waits for memory overlap.
    added = np.zeros((len(order), amounts.shape[1]), amounts.dtype)
    for at, event in enumerate(order):
        for column in range(amounts.shape[1] if event >= len(earlier) else 0):
            added[at, column] = amounts[amount_rows[event - len(earlier)], column]
    totals, running, rows = np.empty((len(order), len(rates)), amounts.dtype), np.empty(len(rates)), 0
    for key in range(len(offsets) - 1):
        running[:] = 0
        for at in range(offsets[key], offsets[key + 1]):
            event, time = order[at], row_times[at]
            if at == offsets[key] or time > row_times[rows - 1]:
                if at > offsets[key]:
                    _decay(running, rates, time - row_times[rows - 1], 0.0)
                row_times[rows] = time
                rows += 1
            for total in range(len(rates)):
                running[total] += earlier[event, total] if event < len(earlier) else added[at, columns[total]]
                totals[rows - 1, total] = running[total]
        row_offsets[key + 1] = rows
    return Timeline(slots, distinct, row_offsets, row_times[:rows], totals[:rows], rates)


@njit(inline="always", cache=True)
def _decay(totals: np.ndarray, rates: np.ndarray, elapsed: float, of_last: float) -> None:
    rate, factor = 0.0, 1.0
    for total in range(len(rates)):
        if rates[total] != rate:
            rate = rates[total]
            factor = of_last if rate == LAST else np.exp(-min(rate * elapsed, 60.0))
        totals[total] *= factor


@njit(nogil=True, cache=True)
def read_timeline(
    timeline: Timeline, keys: np.ndarray, moments: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each loop takes one step for many queries, so that their waits for memory overlap."""
    slots, known, offsets, times, totals, rates = timeline
    result = np.zeros((len(keys), totals.shape[1]), totals.dtype)
    visits, latest = np.zeros(len(keys)), np.full(len(keys), -np.inf)
    for start in range(0, len(keys), _TOGETHER):
        count = min(_TOGETHER, len(keys) - start)
        first, sizes = np.zeros(count, np.int64), np.zeros(count, np.int64)
        for query in range(count):
            number = slots[_slot(slots, known, keys[start + query])]
            if number >= 0:
                first[query], sizes[query] = offsets[number], offsets[number + 1] - offsets[number]
        ends = _search(times, first, sizes, moments[start:])
        for query in np.flatnonzero(ends > first):
            visits[start + query], latest[start + query] = ends[query] - first[query], times[ends[query] - 1]
            for total in range(len(rates)):
                result[start + query, total] = totals[ends[query] - 1, total]
        for query in range(start, start + count):
            if visits[query]:
                _decay(result[query], rates, moments[query] - latest[query], 1.0)
    return result, visits, latest


@njit(nogil=True, cache=True)
def visits_before(timeline: Timeline, keys: np.ndarray, owners: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Count the distinct times of `keys[owners]` that are strictly before their moments."""
    first, sizes = np.zeros(len(owners), np.int64), np.zeros(len(owners), np.int64)
    for query, owner in enumerate(owners):
        number = timeline.slots[_slot(timeline.slots, timeline.keys, keys[owner])]
        if number >= 0 and moments[query] > -np.inf:
            first[query], sizes[query] = (
                timeline.offsets[number],
                timeline.offsets[number + 1] - timeline.offsets[number],
            )
    return _search(timeline.times, first, sizes, moments) - first


@njit(nogil=True, cache=True)
def _search(times: np.ndarray, first: np.ndarray, sizes: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Find in each range of ascending times the first that is not before its moment. `sizes` is used up."""
    low, searching, left = first.copy(), np.flatnonzero(sizes), np.count_nonzero(sizes)
    while left:
        count, left = left, 0
        for query in searching[:count]:
            # A branch on the comparison would be mispredicted half of the time.
            low[query] += (times[low[query] + sizes[query] // 2] < moments[query]) * ((sizes[query] + 1) // 2)
            sizes[query] //= 2
            searching[left] = query
            left += sizes[query] > 0
    return low
