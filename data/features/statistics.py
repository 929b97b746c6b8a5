"""History statistics: what the strictly earlier events say of a candidate's user, item and attributes.

A *family* is what the events are grouped by: the user, the item, one of its attributes, or a pair such as the user and
the item. `prepare`, `rank` and the Python classes all compute them here.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from ..catalogue import Catalogue
from ..hashing import combined
from ..jagged import Jagged
from ..requests import STATISTICS
from ..schema import ITEM, USER, Family, Statistics
from .families import (
    BY_ATTRIBUTE,
    BY_CONTEXT,
    BY_ITEM,
    BY_USER,
    NOTHING,
    Columns,
    Compiled,
    Grouping,
    compiled_list,
    describe,
    describe_after,
    keys_and_owners,
    timelines_of_user,
    to_ranks,
)
from .subjects import Subjects
from .timeline import LAST, State, Timeline, Totals

Timelines = Mapping[Family, Timeline]


def _further_means(family: Family) -> list[str]:
    return [kind for kind, of in (("recent", (ITEM,)), ("last", (USER, ITEM))) if family in ((USER,), of)]


class HistoryStatistics:
    """Builds the timelines of events, and reads candidates' statistics from them."""

    def __init__(self, spec: Statistics, catalogue: Catalogue) -> None:
        self.spec, self._catalogue = spec, catalogue
        self._rates = [np.log(2) / half_life for half_life in spec.half_lives]
        self._priors = np.array([signal.mean for signal in spec.signals], np.float32)
        self._signals = {family: self._signals_of(family) for family in spec.families}
        lasts = dict.fromkeys(family[-1] for family in spec.families if family[-1] not in (USER, ITEM))
        self.contexts = [name for name in lasts if catalogue.features[name].scope == "event"]
        """The event features that families group by."""
        self._groupings, start = dict[Family, Grouping](), 0
        for family in spec.families:
            self._groupings[family] = self._grouping(family, start)
            start = self._groupings[family].stop
        self._compiled = compiled_list(self._groupings.values())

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

    def _grouping(self, family: Family, start: int) -> Grouping:
        ids, last = {USER: BY_USER, ITEM: BY_ITEM}, family[-1]
        kind = ids.get(last, BY_CONTEXT if last in self.contexts else BY_ATTRIBUTE)
        values, offsets = np.zeros(0, np.int32), np.zeros(0, np.int64)
        values.flags.writeable = offsets.flags.writeable = False  # As the catalogue's are, so that all have one type.
        if kind == BY_ATTRIBUTE:
            values = self._catalogue.array(f"{last}.values")
            offsets = self._catalogue.array(f"{last}.offsets") if self._catalogue.features[last].multi else offsets
        return Grouping(
            ids[family[0]] if len(family) > 1 else NOTHING,
            kind,
            self.contexts.index(last) if kind == BY_CONTEXT else 0,
            values,
            offsets,
            *self._totals_of(family),
            priors=self._priors[self._signals[family]],
            half_lives=len(self._rates),
            time_scale=16 * float(self._rates[0]),
            never=float(self.spec.never),
            start=start,
            stop=start + len(self._names_of(family)),
        )

    def _columns(self, subjects: Subjects) -> Columns:
        """Bring them to one set of types, since Numba would compile the loops again for each other."""
        context = np.empty((len(self.contexts), len(subjects.time)), np.int32)
        for row, name in enumerate(self.contexts):
            context[row] = subjects.context[name]
        users, items, indices, times, _ = subjects
        return users.astype(np.uint64), items.astype(np.uint64), indices.astype(np.int32), times.astype(float), context

    def timelines(
        self, events: Subjects, amounts: np.ndarray, of_users: bool, start: Mapping[Family, State] | None = None
    ) -> Timelines:
        """Add up the families that involve the user, whose events must each ascend in time, or the other families."""
        if not of_users:
            order = np.argsort(events.time, kind="stable")
            events, amounts = events.take(order), amounts[order]
        result, columns = {}, self._columns(events)
        for family, grouping in self._groupings.items():
            if (USER in family) == of_users:
                keys, rows = keys_and_owners(grouping, columns)
                totals, earlier = Totals(grouping.columns, grouping.rates), start[family] if start else None
                result[family] = Timeline.build(keys, columns[3][rows], amounts, totals, earlier, rows)
        return result

    def compiled(self, parts: Sequence[Timelines], of_users: bool) -> Compiled:
        """List the timelines of one side as the loops read them. The items' events may be in several `parts`."""
        families = [family for family in self.spec.families if (USER in family) == of_users]
        return compiled_list(part[family] for part in parts for family in families)

    def of_users(self, events: Subjects, amounts: np.ndarray) -> Compiled:
        """Do what `timelines` and `compiled` do for the families that involve the user, in one call."""
        return timelines_of_user(self._compiled, self._columns(events), amounts)

    def read(self, of_users: Compiled, shared: Compiled, candidates: Subjects, shared_times: np.ndarray) -> np.ndarray:
        """Return the [candidates, statistics] matrix before its normalisation. Counts and times are logarithms.

        The families without a user are read at `shared_times`.
        """
        return describe(self._compiled, of_users, shared, self._columns(candidates), shared_times.astype(float))

    def read_after(
        self, events: Subjects, amounts: np.ndarray, shared: Compiled, candidates: Subjects, shared_times: np.ndarray
    ) -> np.ndarray:
        """Do what `of_users` and `read` do, in one call."""
        past, offered = self._columns(events), self._columns(candidates)
        return describe_after(self._compiled, past, amounts, shared, offered, shared_times.astype(float))

    def raw(self, timelines: Timelines, candidates: Subjects) -> np.ndarray:
        """Read every family at the candidates' own times."""
        of_users, shared = self.compiled([timelines], of_users=True), self.compiled([timelines], of_users=False)
        return self.read(of_users, shared, candidates, candidates.time)

    def ranks(self, timelines: Timelines, candidates: Subjects) -> np.ndarray:
        """Return the candidates' statistics as a model reads them."""
        return self.normalised(self.raw(timelines, candidates))

    def normalised(self, raw: np.ndarray) -> np.ndarray:
        """Turn each statistic into a centred rank, in place."""
        return to_ranks(raw, *self._pieces)

    @cached_property
    def _pieces(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        knots = [np.array(own, np.float32) for own in self.spec.knots]
        counts = np.array([len(own) - 1 for own in knots])
        starts = Jagged.from_lengths(np.concatenate([own[:-1] for own in knots]), counts)
        slopes = Jagged.from_lengths(np.concatenate([1 / np.diff(own) for own in knots]), counts)
        return starts.padded(0).T.copy(), slopes.padded(0).T.copy(), counts.astype(np.float32)

    def names(self) -> list[str]:
        """Name the columns of `raw`."""
        return [f"{' and '.join(family)}: {name}" for family in self.spec.families for name in self._names_of(family)]

    def _names_of(self, family: Family) -> list[str]:
        signals = [self.spec.signals[number].name for number in self._signals[family]]
        names = ["count", *(f"count with a half-life of {half_life:.3g}" for half_life in self.spec.half_lives)]
        names += [f"{kind} {name}" for kind in ("mean", *_further_means(family)) for name in signals]
        visits = ["visits"] if family == (USER,) else ["visits since", "share of visits"] if USER in family else []
        return [*names, "time since", *visits]

    def save_state(self, timelines: Timelines, last_events: np.ndarray) -> None:
        """Store where the families without a user stand, and the keys of the events at the very end."""
        self._catalogue.save(f"{STATISTICS}.last_events", np.sort(last_events))
        for family, timeline in timelines.items():
            for name, array in timeline.state()._asdict().items():
                self._catalogue.save(f"{STATISTICS}.{self.spec.families.index(family)}.{name}", array)

    def stored_state(self) -> dict[Family, State]:
        """Return what `save_state` stored, from which `timelines` can go on."""
        return {
            family: State(*(self._catalogue.array(f"{STATISTICS}.{number}.{name}") for name in State._fields))
            for number, family in enumerate(self.spec.families)
            if USER not in family
        }

    def not_stored(self, events: Subjects, amounts: np.ndarray) -> np.ndarray:
        """Find the events that come after the stored state, or at its very end and are not in it."""
        stored = self._catalogue.array(f"{STATISTICS}.last_events")
        last = np.flatnonzero(events.time == self.spec.until)
        lacking = last[~np.isin(event_keys(events.take(last), amounts[last]), stored)] if len(last) else last
        return np.concatenate([lacking, np.flatnonzero(events.time > self.spec.until)])


def event_keys(events: Subjects, amounts: np.ndarray) -> np.ndarray:
    """Give each of the events of one time a 64-bit key. Their users must be keys of the real ids."""
    keys = combined(events.user, events.item)
    for column in amounts.T[1:]:
        keys = combined(keys, np.ascontiguousarray(column).view(np.uint32).astype(np.uint64))
    return keys
