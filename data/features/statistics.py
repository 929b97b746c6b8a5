"""History statistics: what the strictly earlier events say of a candidate's user, item and attributes.

A *family* is what the events are grouped by: the user, the item, one of its attributes, or a pair such as the user and
the item. `prepare`, `rank` and the Python classes all compute them here.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import njit

from ..catalogue import Catalogue
from ..hashing import combined
from ..jagged import Jagged
from ..requests import NUMBERS, RANK_BOUND, STATISTICS, Values
from ..schema import ITEM, USER, Family, Schema, Scope, Statistics
from .timeline import LAST, State, Timeline, Totals

_PRIOR_EVENTS = 4
"""A mean is drawn towards the training mean as by so many events."""

Timelines = Mapping[Family, Timeline]


class Subjects(NamedTuple):
    """Events, or the candidates to describe."""

    user: np.ndarray
    item: np.ndarray
    """64-bit keys of the real ids, so that an id which training never saw is still itself."""
    item_index: np.ndarray
    time: np.ndarray
    context: Mapping[str, np.ndarray]
    """By event feature that requests have too, an index in that feature's vocabulary."""

    def take(self, rows: np.ndarray) -> "Subjects":
        """Take the given rows."""
        context = {name: indices[rows] for name, indices in self.context.items()}
        return Subjects(self.user[rows], self.item[rows], self.item_index[rows], self.time[rows], context)


def context_indices(schema: Schema, catalogue: Catalogue, scope: Scope, values: Values) -> dict[str, np.ndarray]:
    """Make `Subjects.context` from the features of events or of requests."""
    context = {}
    for name, of_request in schema.shared_context.items():
        if scope == "event":
            context[name] = values[name].values
        else:
            theirs, translated = (
                catalogue.vocabulary(of_request),
                np.zeros(catalogue.features[of_request].size, np.int32),
            )
            translated[theirs.indices] = catalogue.vocabulary(name).encode(theirs.ids)
            context[name] = translated[values[of_request].values]
    return context


def amounts_of(spec: Statistics, events: Values, count: int) -> np.ndarray:
    """Return what each event adds to the totals: a 1, and then each of its signals."""
    amounts = np.ones((count, 1 + len(spec.signals)), np.float32)
    for column, signal in enumerate(spec.signals, 1):
        if signal.number is None:
            amounts[:, column] = np.isin(events[signal.feature].values, signal.indices)
        else:
            amounts[:, column] = events[NUMBERS][:, signal.number]
    return amounts


def _further_means(family: Family) -> list[str]:
    return [kind for kind, of in (("recent", (ITEM,)), ("last", (USER, ITEM))) if family in ((USER,), of)]


class HistoryStatistics:
    """Builds the timelines of events, and reads candidates' statistics from them."""

    def __init__(self, spec: Statistics, catalogue: Catalogue) -> None:
        self.spec, self._catalogue = spec, catalogue
        self._rates = [np.log(2) / half_life for half_life in spec.half_lives]
        self._priors = np.array([signal.mean for signal in spec.signals], np.float32)
        self._signals = {family: self._signals_of(family) for family in spec.families}
        self._totals = {family: self._totals_of(family) for family in spec.families}

    def _signals_of(self, family: Family) -> np.ndarray:
        """An event's type is followed only for the user, the item and their pair, and its labels for all."""
        own = set(family) <= {USER, ITEM}
        return np.array([n for n, signal in enumerate(self.spec.signals) if own or not signal.is_type], np.int64)

    def _totals_of(self, family: Family) -> Totals:
        """Each is a count and then the sums of the signals: of all events, of recent ones, and of the last."""
        summed = [0, *(1 + self._signals[family])]
        totals = [(column, 0.0) for column in summed] + [(0, rate) for rate in self._rates]
        rates = {"recent": self._rates[1 if USER in family else 2], "last": LAST}
        totals += [(column, rates[kind]) for kind in _further_means(family) for column in summed]
        return Totals(np.array([column for column, _ in totals]), np.array([rate for _, rate in totals]))

    def _keys(self, family: Family, subjects: Subjects) -> tuple[np.ndarray, Jagged | None]:
        """Return the keys, and if a subject may have several, which of them are whose."""
        last, several = family[-1], None
        if last in (USER, ITEM):
            keys = subjects.user if last == USER else subjects.item
        elif last in subjects.context:
            keys = subjects.context[last].astype(np.uint64)
        else:
            cells = self._catalogue.cells(last, subjects.item_index)
            keys, several = cells.values.astype(np.uint64), cells if self._catalogue.features[last].multi else None
        if len(family) > 1:
            first = subjects.user if family[0] == USER else subjects.item
            keys = combined(first if several is None else first[several.row_of_value], keys)
        return keys, several

    def timelines(
        self, events: Subjects, amounts: np.ndarray, of_users: bool, start: Mapping[Family, State] | None = None
    ) -> Timelines:
        """Add up the families that involve the user, whose events must each ascend in time, or the other families."""
        if not of_users:
            order = np.argsort(events.time, kind="stable")
            events, amounts = events.take(order), amounts[order]
        result = {}
        for family in self.spec.families:
            if (USER in family) == of_users:
                keys, several = self._keys(family, events)
                rows = slice(None) if several is None else several.row_of_value
                earlier = start[family] if start else None
                result[family] = Timeline.build(keys, events.time[rows], amounts[rows], self._totals[family], earlier)
        return result

    def raw(self, timelines: Timelines, candidates: Subjects, shared_times: np.ndarray | None = None) -> np.ndarray:
        """Return the [candidates, statistics] matrix before its normalisation. Counts and times are logarithms.

        The families without a user are read at `shared_times`, if those differ from the candidates' own.
        """
        of_user = timelines[USER,].before(candidates.user, candidates.time)
        columns = []
        for family in self.spec.families:
            keys, several = self._keys(family, candidates)
            rows = slice(None) if several is None else several.row_of_value
            times = (candidates.time if USER in family or shared_times is None else shared_times)[rows]
            totals, visits, latest = of_user if family == (USER,) else timelines[family].before(keys, times)
            waited = np.minimum(times - latest, self.spec.never)
            parts = [*self._of_totals(family, totals), np.log1p(16 * self._rates[0] * waited)[:, None]]
            if family == (USER,):
                parts.append(np.log1p(visits)[:, None])
            elif USER in family:
                # A visit is a distinct time at which the user has events, such as a basket.
                until_then = timelines[USER,].before(candidates.user[rows], np.nextafter(latest, np.inf))[1]
                since = np.where(visits > 0, np.log1p(of_user[1][rows] - until_then), 10)
                parts.append(np.stack([since, visits / np.maximum(of_user[1][rows], 1)], 1))
            own = np.concatenate(parts, 1, dtype=np.float32)
            if several is not None and len(own):
                own = np.add.reduceat(own, several.offsets[:-1]) / several.lengths[:, None].astype(np.float32)
            columns.append(own)
        return np.concatenate(columns, 1)

    def names(self) -> list[str]:
        """Name the columns of `raw`."""
        names = []
        for family in self.spec.families:
            signals = [self.spec.signals[number].name for number in self._signals[family]]
            own = ["count", *(f"count with a half-life of {half_life:.3g}" for half_life in self.spec.half_lives)]
            own += [f"{kind} {name}" for kind in ("mean", *_further_means(family)) for name in signals]
            own += [
                "time since",
                *(["visits"] if family == (USER,) else ["visits since", "share of visits"] if USER in family else []),
            ]
            names += [f"{' and '.join(family)}: {name}" for name in own]
        return names

    def _of_totals(self, family: Family, totals: np.ndarray) -> Iterator[np.ndarray]:
        priors, width = self._priors[self._signals[family]], 1 + len(self._signals[family])
        decayed = width + len(self._rates)
        yield np.log1p(np.concatenate([totals[:, :1], totals[:, width:decayed]], 1))
        rates = self._totals[family].rates
        for start in (0, *range(decayed, len(rates), width)):
            weight = 1e-3 if rates[start] == LAST else _PRIOR_EVENTS
            yield (totals[:, start + 1 : start + width] + weight * priors) / (totals[:, start, None] + weight)

    @cached_property
    def _knots(self) -> Jagged:
        knots = self.spec.knots
        return Jagged.from_lengths(np.concatenate(knots, dtype=np.float32), np.array([len(own) for own in knots]))

    def ranks(self, timelines: Timelines, candidates: Subjects, shared_times: np.ndarray | None = None) -> np.ndarray:
        """Return the candidates' statistics as a model reads them: each as a centred rank."""
        return _ranks(self.raw(timelines, candidates, shared_times), self._knots.values, self._knots.offsets)

    def save_state(self, timelines: Timelines, last_events: np.ndarray) -> None:
        """Store where the families without a user stand, and the keys of the events at the very end."""
        self._catalogue.save(f"{STATISTICS}.last_events", np.sort(last_events))
        for family, timeline in timelines.items():
            for name, array in timeline.state()._asdict().items():
                self._catalogue.save(f"{STATISTICS}.{self.spec.families.index(family)}.{name}", array)

    def timelines_from_state(self, events: Subjects, amounts: np.ndarray) -> Timelines:
        """Go on from the stored state with those of the events that it lacks."""
        stored, last = (
            self._catalogue.array(f"{STATISTICS}.last_events"),
            np.flatnonzero(events.time == self.spec.until),
        )
        lacking = last[~np.isin(event_keys(events.take(last), amounts[last]), stored)]
        new = np.concatenate([lacking, np.flatnonzero(events.time > self.spec.until)])
        start = {
            family: State(*(self._catalogue.array(f"{STATISTICS}.{number}.{name}") for name in State._fields))
            for number, family in enumerate(self.spec.families)
            if USER not in family
        }
        return self.timelines(events.take(new), amounts[new], of_users=False, start=start)


def event_keys(events: Subjects, amounts: np.ndarray) -> np.ndarray:
    """Give each of the events of one time a 64-bit key. Their users must be keys of the real ids."""
    keys = combined(events.user, events.item)
    for column in amounts.T[1:]:
        keys = combined(keys, np.ascontiguousarray(column).view(np.uint32).astype(np.uint64))
    return keys


@njit(nogil=True, cache=True)
def _ranks(raw: np.ndarray, knots: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Map each column in place, so that its knots are evenly spaced between the bounds."""
    for row in range(len(raw)):
        for column in range(raw.shape[1]):
            value, first, pieces = raw[row, column], offsets[column], offsets[column + 1] - offsets[column] - 1
            reached = 0.0
            for knot in range(first, first + pieces):
                reached += min(max((value - knots[knot]) / (knots[knot + 1] - knots[knot]), 0.0), 1.0)
            raw[row, column] = RANK_BOUND * (2 * reached / pieces - 1) if pieces else 0.0
    return raw
