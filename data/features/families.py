"""The compiled loops of the history statistics, which go through all families in one call.

A request has few candidates and many families, so a call for each family would cost more than the work itself.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numba.typed.typedlist import List

from ..compiled import njit
from ..hashing import mix
from ..requests import RANK_BOUND
from .timeline import LAST, Timeline, build_timeline, read_timeline, visits_before

NOTHING, BY_USER, BY_ITEM, BY_CONTEXT, BY_ATTRIBUTE = range(5)
_PRIOR_EVENTS = 4
"""A mean is drawn towards the training mean as by so many events."""
_NEVER_VISITED = 10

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
    of_user = read_timeline(of_users[0], candidates[0], candidates[3])
    own, other, others = 0, 0, len(groupings) - len(of_users)
    for grouping in groupings:
        keys, owners = keys_and_owners(grouping, candidates)
        with_user = grouping.first == BY_USER or grouping.last == BY_USER
        times = _taken(candidates[3] if with_user else shared_times, owners)
        if with_user:
            totals, visits, latest = read_timeline(of_users[own], keys, times) if own else of_user
            _add_visits(grouping, of_users[0], candidates[0], of_user[1], visits, latest, owners, result)
            own += 1
        else:
            totals, visits, latest = read_timeline(shared[other], keys, times)
            for part in range(other + others, len(shared), others):
                _add_part(shared[part], keys, times, totals, latest)
            other += 1
        _add_totals(grouping, totals, times, latest, owners, result)
        if len(owners) > len(result):
            _average(grouping, owners, result)
    return result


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
def _add_totals(
    grouping: Grouping, totals: np.ndarray, times: np.ndarray, latest: np.ndarray, owners: np.ndarray, out: np.ndarray
) -> None:
    """Add the counts, the means and the time since the last event."""
    priors, rates, width = grouping.priors, grouping.rates, 1 + len(grouping.priors)
    for row, owner in enumerate(owners):
        out[owner, grouping.start] += _log1p(totals[row, 0])
        for decayed in range(grouping.half_lives):
            out[owner, grouping.start + 1 + decayed] += _log1p(totals[row, width + decayed])
        count, column = 0, grouping.start + 1 + grouping.half_lives
        while count < len(rates):
            weight = np.float32(1e-3 if rates[count] == LAST else _PRIOR_EVENTS)
            share = np.float32(1) / (totals[row, count] + weight)
            for signal in range(len(priors)):
                out[owner, column + signal] += (totals[row, count + 1 + signal] + weight * priors[signal]) * share
            count, column = count + width + (0 if count else grouping.half_lives), column + len(priors)
        out[owner, column] += _log1p(grouping.time_scale * min(times[row] - latest[row], grouping.never))


@njit(nogil=True, cache=True)
def _add_visits(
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
            out[row, grouping.stop - 1] = _log1p(visits[row])
        return
    before_latest = visits_before(of_user, users, owners, latest)
    for row, owner in enumerate(owners):
        since = _log1p(all_visits[owner] - before_latest[row] - 1) if visits[row] else _NEVER_VISITED
        out[owner, grouping.stop - 2] += since
        out[owner, grouping.stop - 1] += visits[row] / max(all_visits[owner], 1)


@njit(nogil=True, cache=True, error_model="numpy")
def _average(grouping: Grouping, owners: np.ndarray, out: np.ndarray) -> None:
    """An item with several values gets the mean of their statistics."""
    first = 0
    for row in range(1, len(owners) + 1):
        if row == len(owners) or owners[row] != owners[first]:
            for column in range(grouping.start, grouping.stop):
                out[owners[first], column] /= np.float32(row - first)
            first = row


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
