"""Choose and fit a log's history statistics, and compute them for its logged requests."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...catalogue import Catalogue
from ...dataset import TRAIN
from ...features.buckets import fit_edges
from ...features.columns import id_keys
from ...features.statistics import HistoryStatistics, Timelines, event_keys
from ...features.subjects import Subjects, amounts_of, context_indices
from ...features.timeline import usual_times
from ...io.cells import NO, YES
from ...requests import STATISTICS, Values, take_values
from ...schema import GAP, ITEM, USER, Family, Schema, Scope, Signal, Statistics
from .splitting import EVENT, request_column

_MOST_ATTRIBUTES, _MOST_LABELS, _MOST_TYPES = 6, 8, 7
_FITTED_ROWS, _PIECES = 50_000, 7

Block = tuple[pa.Table, dict[Scope, Values]]
"""A block of the clean log, with the features of all its rows."""


def _signals(schema: Schema, catalogue: Catalogue) -> list[Signal]:
    """An event's numbers and yes-or-no columns are its labels. The values of its first other column are its types."""
    labels, types, number = [], [], 0
    for feature in schema.of("event"):
        counts = catalogue.counts(feature.name)
        if feature.numbers and feature.column != GAP:
            labels.append(Signal(name=feature.column, feature=feature.name, number=number))
        elif feature.kind == "categorical":
            vocabulary = catalogue.vocabulary(feature.name)
            words = pc.utf8_lower(vocabulary.ids).to_pylist() if len(vocabulary.ids) <= len(YES + NO) else [""]
            if set(words) <= {*YES, *NO}:
                yes = vocabulary.indices[np.isin(words, YES)].tolist()
                labels.append(
                    Signal(
                        name=feature.column, feature=feature.name, indices=yes, mean=counts[yes].sum() / counts.sum()
                    )
                )
            elif not types:
                commonest = np.argsort(-counts, kind="stable")[: min(_MOST_TYPES, np.count_nonzero(counts))].tolist()
                types = [
                    Signal(
                        name=f"{feature.column} {index}",
                        feature=feature.name,
                        indices=(index,),
                        mean=counts[index] / counts.sum(),
                        is_type=True,
                    )
                    for index in commonest
                ]
        number += feature.numbers
    return labels[:_MOST_LABELS] + types


def _families(schema: Schema) -> list[Family]:
    attributes = sorted((f for f in schema.of("item") if f.name != ITEM and f.size > 2), key=lambda f: -f.size)
    families: list[Family] = [(USER,), (ITEM,), (USER, ITEM)]
    for feature in attributes[:_MOST_ATTRIBUTES]:
        families += [(feature.name,), (USER, feature.name)]
    for name in schema.shared_context:
        families += [(USER, name), (ITEM, name)]
    return families


class LoggedStatistics:
    """Holds the timelines of the items in memory, and builds those of each block's users as it comes."""

    def __init__(
        self, schema: Schema, catalogue: Catalogue, blocks: Callable[[], Iterator[Block]], earlier: Statistics | None
    ) -> None:
        """Fit the statistics, and store the state that an export goes on from. `blocks` reads the clean log.

        The `earlier` statistics of data that is appended to stay as they were fitted, so that a run can go on.
        """
        self._schema, self._catalogue = schema, catalogue
        self._keys = {owner: np.zeros(catalogue.features[owner].size, np.uint64) for owner in (USER, ITEM)}
        for owner, keys in self._keys.items():
            keys[catalogue.vocabulary(owner).indices] = id_keys(
                catalogue.vocabulary(owner).ids, catalogue.features[owner]
            )
        self.spec = (
            earlier.model_copy()
            if earlier
            else Statistics(families=_families(schema), signals=_signals(schema, catalogue))
        )

        subjects, amounts, training = zip(*map(self._events, blocks()), strict=True)
        context = {name: np.concatenate([part.context[name] for part in subjects]) for name in schema.shared_context}
        user, item, index, time = (np.concatenate([part[n] for part in subjects]) for n in range(4))
        events = Subjects(user, item, index, time, context)
        amounts, training = np.concatenate(amounts), np.concatenate(training)
        if earlier is None:
            self._fit_times(events.user[training], events.time[training])
        # One mistyped year would otherwise put every later request before the end of the stored state.
        times = usual_times(np.sort(events.time))
        self.spec.until, self.spec.silence = float(times[-1]), float(np.diff(times).max(initial=0))

        self._statistics = HistoryStatistics(self.spec, catalogue)
        self.spec.names = self._statistics.names()
        self._of_items = self._statistics.timelines(events, amounts, of_users=False)
        state, last = self._of_items, np.flatnonzero(events.time == self.spec.until)
        if len(past := np.flatnonzero(events.time <= self.spec.until)) < len(amounts):
            state = self._statistics.timelines(events.take(past), amounts[past], of_users=False)
        self._statistics.save_state(state, event_keys(events.take(last), amounts[last]))
        if earlier is None:
            self._fit_knots(blocks())

    def _fit_times(self, users: np.ndarray, times: np.ndarray) -> None:
        """The half-lives run from a few of a user's usual gaps to an eighth of the log, whatever the unit of time."""
        gaps = np.diff(times)[users[1:] == users[:-1]]
        span = float(np.ptp(usual_times(np.sort(times)))) or 1.0
        self.spec.usual_gap = float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else span
        longest = span / 8
        shortest = min(4 * self.spec.usual_gap, longest / 16)
        self.spec.half_lives, self.spec.never = (shortest, (shortest * longest) ** 0.5, longest), 4 * span

    def _fit_knots(self, blocks: Iterator[Block]) -> None:
        """Blocks hold random users, so the first ones are a fair sample."""
        sample = []
        for block in blocks:
            shown = (request_column(block[0]) != EVENT) & (np.asarray(block[0]["split"]) == TRAIN)
            sample.append(self._statistics.raw(self._timelines(block), self._subjects(block, shown, "request")))
            if sum(map(len, sample)) >= _FITTED_ROWS:
                break
        for column in np.concatenate(sample).T:
            ends = np.quantile(column, [0.001, 0.999], method="nearest").tolist() if len(column) else [0.0]
            # Nearer knots would only magnify rounding.
            knots = np.unique(np.round([*ends, *fit_edges(column, _PIECES)], 3))
            self.spec.knots.append(knots.tolist())

    def _subjects(self, block: Block, chosen: np.ndarray, scope: Scope) -> Subjects:
        (table, features), rows = block, np.flatnonzero(chosen)
        user, item, time = (np.asarray(table[name])[rows] for name in ("user", "item", "time"))
        if scope == "request":
            # A request's context is that of its first row.
            request = request_column(table)[rows]
            rows = rows[np.searchsorted(request, request)]
        context = context_indices(self._schema, self._catalogue, scope, take_values(features[scope], rows))
        return Subjects(self._keys[USER][user], self._keys[ITEM][item], item, time.astype(np.float64), context)

    def _events(self, block: Block) -> tuple[Subjects, np.ndarray, np.ndarray]:
        is_event = request_column(block[0]) == EVENT
        amounts = amounts_of(self.spec, block[1]["event"], len(is_event))[is_event]
        return self._subjects(block, is_event, "event"), amounts, (np.asarray(block[0]["split"]) == TRAIN)[is_event]

    def _timelines(self, block: Block) -> Timelines:
        events, amounts, _ = self._events(block)
        return {**self._of_items, **self._statistics.timelines(events, amounts, of_users=True)}

    def __call__(self, block: Block) -> Values:
        """Return the statistics of a block's rows. Those of its events are zero."""
        shown = request_column(block[0]) != EVENT
        candidates = self._subjects(block, shown, "request")
        waits = candidates.time - self.spec.until
        # A request that comes ages after the log is a stray too.
        self.spec.silence = float(waits[waits < self.spec.never].max(initial=self.spec.silence))
        ranks = self._statistics.ranks(self._timelines(block), candidates)
        every = np.zeros((len(shown), ranks.shape[1]), np.float32)
        every[shown] = ranks
        return {STATISTICS: every}
