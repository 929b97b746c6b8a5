"""The compiled loops of the history statistics, which go through all families in one call.

A request has few candidates and many families, so a call for each family would cost more than the work itself.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numba.typed.typedlist import List

from ..compiled import njit
from ..hashing import mix, slot_of
from ..requests import RANK_BOUND
from .timeline import LAST, Timeline, build_timeline, read_timeline, visits_before

NOTHING, BY_USER, BY_ITEM, BY_CONTEXT, BY_ATTRIBUTE = range(5)
_PRIOR_EVENTS = 4
"""A mean is drawn towards the training mean as by so many events."""
_NEVER_VISITED = 10
_RECENT_KEYS = 256

Compiled = Any
"""This is a list that compiled code reads without converting its elements."""
Columns = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""The fields of `Subjects`, with the context as a matrix that has a row for each feature."""


class Grouping(NamedTuple):
    """This says how one family groups events, and what it adds up."""

    first: int
    last: int
    """What its key is made of. `first` is `NOTHING` unless the family is a pair."""
    context: int
    """The row of the subjects' context, if `last` is that."""
    values: np.ndarray
    offsets: np.ndarray
    """Each item's values, if `last` is an attribute. There are no offsets if every item has one."""
    columns: np.ndarray
    rates: np.ndarray
    """The fields of its `Totals`."""
    priors: np.ndarray
    """The training mean of each signal that it follows."""
    half_lives: int
    time_scale: float
    never: float
    start: int
    stop: int
    """Where its statistics stand among all."""


def compiled_list(elements: Iterable[Any]) -> Compiled:
    """Make a list of at least one element. Numba's own constructor would be compiled afresh in every process."""
    first, *others = elements
    made = _list_of(first)
    for element in others:
        _append(made, element)
    return made


@njit(cache=True)
def _list_of(first: Any) -> Compiled:
    made = List()
    made.append(first)
    return made


@njit(cache=True)
def _append(made: Compiled, element: Any) -> None:
    made.append(element)


@njit(nogil=True, cache=True)
def keys_and_owners(grouping: Grouping, subjects: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return the subjects' keys in a family, and whose each is. An item with several values has a key for each."""
    users, items, indices, _, context = subjects
    first, last, values, offsets = grouping.first, grouping.last, grouping.values, grouping.offsets
    count = len(users)
    for index in indices[: len(indices) if len(offsets) else 0]:
        count += offsets[index + 1] - offsets[index] - 1
    keys, owners, filled = np.empty(count, np.uint64), np.empty(count, np.int64), 0
    for subject, index in enumerate(indices):
        start, stop = (offsets[index], offsets[index + 1]) if len(offsets) else (np.int64(index), np.int64(index) + 1)
        for at in range(start, stop):
            if last == BY_ATTRIBUTE:
                key = np.uint64(values[at])
            elif last == BY_CONTEXT:
                key = np.uint64(context[grouping.context, subject])
            else:
                key = users[subject] if last == BY_USER else items[subject]
            if first != NOTHING:
                key = mix(mix(users[subject] if first == BY_USER else items[subject], 0), key)
            keys[filled], owners[filled] = key, subject
            filled += 1
    return keys, owners


@njit(nogil=True, cache=True)
def _taken(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Indexing by an array would take far longer to compile."""
    taken = np.empty(len(rows))
    for at, row in enumerate(rows):
        taken[at] = values[row]
    return taken


@njit(nogil=True, cache=True)
def timelines_of_user(groupings: Compiled, events: Columns, amounts: np.ndarray) -> Compiled:
    """Build the timelines of the families that involve the user, in their order."""
    timelines = List()
    for grouping in groupings:
        if grouping.first == BY_USER or grouping.last == BY_USER:
            keys, owners = keys_and_owners(grouping, events)
            none = np.zeros((0, len(grouping.rates)), np.float32)
            times = _taken(events[3], owners)
            timelines.append(build_timeline(keys, times, none, amounts, owners, grouping.columns, grouping.rates))
    return timelines


@njit(nogil=True, cache=True)
def describe(
    groupings: Compiled, of_users: Compiled, shared: Compiled, candidates: Columns, shared_times: np.ndarray
) -> np.ndarray:
    """Return the [candidates, statistics] matrix. The first family is the user.

    `shared` has a timeline for each family without a user, and then again for each further part of the events.
    """
    result = np.zeros((len(shared_times), groupings[len(groupings) - 1].stop), np.float32)
    all_visits, own, other, others = np.zeros(0), 0, 0, len(groupings) - len(of_users)
    for grouping in groupings:
        keys, owners = keys_and_owners(grouping, candidates)
        with_user = grouping.first == BY_USER or grouping.last == BY_USER
        keys, times, firsts, places = _once_each(keys, candidates[3] if with_user else shared_times, owners)
        found = np.empty((len(keys), grouping.stop - grouping.start), np.float32)
        totals, visits, latest = read_timeline(of_users[own] if with_user else shared[other], keys, times)
        if with_user:
            all_visits = all_visits if own else _taken(visits, places)
            _set_visits(grouping, of_users[0], candidates[0], all_visits, visits, latest, firsts, found)
            own += 1
        else:
            for part in range(other + others, len(shared), others):
                _add_part(shared[part], keys, times, totals, latest)
            other += 1
        _set_totals(grouping, totals, times, latest, found)
        _spread(found, places, owners, grouping.start, result)
    return result


@njit(nogil=True, cache=True)
def describe_after(
    groupings: Compiled,
    events: Columns,
    amounts: np.ndarray,
    shared: Compiled,
    candidates: Columns,
    shared_times: np.ndarray,
) -> np.ndarray:
    """Describe candidates given their user's events. Handing the timelines through Python would be slow."""
    return describe(groupings, timelines_of_user(groupings, events, amounts), shared, candidates, shared_times)


@njit(nogil=True, cache=True)
def _once_each(
    keys: np.ndarray, moments: np.ndarray, owners: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Drop most repeats of a key at a time, since a request's candidates share their user and many attributes.

    Return the keys that are left, their times and owners, and where each given key is among them.
    """
    kept, times, firsts = np.empty_like(keys), np.empty(len(keys)), np.empty_like(owners)
    places, recent, count = np.empty_like(owners), np.full(_RECENT_KEYS, -1, np.int32), 0
    for row, key in enumerate(keys):
        slot, time = slot_of(key, _RECENT_KEYS), moments[owners[row]]
        if recent[slot] < 0 or kept[recent[slot]] != key or times[recent[slot]] != time:
            kept[count], times[count], firsts[count], recent[slot] = key, time, owners[row], count
            count += 1
        places[row] = recent[slot]
    return kept[:count], times[:count], firsts[:count], places


@njit(nogil=True, cache=True)
def _add_part(part: Timeline, keys: np.ndarray, times: np.ndarray, totals: np.ndarray, latest: np.ndarray) -> None:
    """The totals of a family without a user add up over parts of the events, since none is of the last alone."""
    more, _, later = read_timeline(part, keys, times)
    for row in range(len(keys)):
        latest[row] = max(latest[row], later[row])
        for total in range(totals.shape[1]):
            totals[row, total] += more[row, total]


@njit(inline="always", cache=True)
def _log1p(value: Any) -> np.float32:
    """This is several times quicker than `log1p`, and ranks need no more precision near zero."""
    return np.log(np.float32(1 + value)) if value else np.float32(0)


@njit(nogil=True, cache=True, error_model="numpy")
def _set_totals(grouping: Grouping, totals: np.ndarray, times: np.ndarray, latest: np.ndarray, out: np.ndarray) -> None:
    """Write the counts, the means and the time since the last event."""
    priors, rates, width = grouping.priors, grouping.rates, 1 + len(grouping.priors)
    for row in range(len(out)):
        out[row, 0] = _log1p(totals[row, 0])
        for decayed in range(grouping.half_lives):
            out[row, 1 + decayed] = _log1p(totals[row, width + decayed])
        count, column = 0, 1 + grouping.half_lives
        while count < len(rates):
            weight = np.float32(1e-3 if rates[count] == LAST else _PRIOR_EVENTS)
            share = np.float32(1) / (totals[row, count] + weight)
            for signal in range(len(priors)):
                out[row, column + signal] = (totals[row, count + 1 + signal] + weight * priors[signal]) * share
            count, column = count + width + (0 if count else grouping.half_lives), column + len(priors)
        out[row, column] = _log1p(grouping.time_scale * min(times[row] - latest[row], grouping.never))


@njit(nogil=True, cache=True)
def _set_visits(
    grouping: Grouping,
    of_user: Timeline,
    users: np.ndarray,
    all_visits: np.ndarray,
    visits: np.ndarray,
    latest: np.ndarray,
    owners: np.ndarray,
    out: np.ndarray,
) -> None:
    """A visit is a distinct time at which the user has events, such as a basket."""
    if grouping.last == BY_USER:
        for row in range(len(out)):
            out[row, -1] = _log1p(visits[row])
        return
    before_latest = visits_before(of_user, users, owners, latest)
    for row, owner in enumerate(owners):
        out[row, -2] = _log1p(all_visits[owner] - before_latest[row] - 1) if visits[row] else _NEVER_VISITED
        out[row, -1] = visits[row] / max(all_visits[owner], 1)


@njit(nogil=True, cache=True, error_model="numpy")
def _spread(found: np.ndarray, places: np.ndarray, owners: np.ndarray, start: int, out: np.ndarray) -> None:
    """Give each owner its keys' statistics, from column `start` on. An item with several values gets their mean."""
    # Unsigned indices need no check for a negative one, so the loops vectorise.
    first, offset, width = 0, np.uint64(start), np.uint64(found.shape[1])
    for row, owner in enumerate(owners):
        place = places[row]
        for column in range(width):
            out[owner, offset + column] += found[place, column]
        if row + 1 == len(owners) or owners[row + 1] != owner:
            for column in range(width if row > first else np.uint64(0)):
                out[owner, offset + column] /= np.float32(row + 1 - first)
            first = row + 1


@njit(nogil=True, cache=True, fastmath={"nnan", "nsz"})
def to_ranks(raw: np.ndarray, knots: np.ndarray, slopes: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """Map each column in place, so that its knots are evenly spaced between the bounds.

    `knots` and `slopes` are [most pieces, columns], and a piece that a column lacks has no slope.
    """
    zero, one, bound = np.float32(0), np.float32(1), np.float32(RANK_BOUND)
    reached = np.empty(raw.shape[1], np.float32)
    for row in range(len(raw)):
        reached[:] = 0
        for piece in range(len(knots)):
            for column in range(len(reached)):
                reached[column] += min(
                    max((raw[row, column] - knots[piece, column]) * slopes[piece, column], zero), one
                )
        for column in range(len(reached)):
            raw[row, column] = bound * (2 * reached[column] - pieces[column]) / max(pieces[column], one)
    return raw
