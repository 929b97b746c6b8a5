"""The history statistics of requests in a user's files, from their log or from the histories that they carry."""

from collections import Counter

import numpy as np

from ..catalogue import Catalogue
from ..features.statistics import HistoryStatistics
from ..features.subjects import Subjects, context_translations
from ..jagged import ranges
from ..requests import STATISTICS, RequestSet, Values
from ..schema import Schema
from ..tally import add_to
from .histories import Past
from .item_pasts import ItemPasts
from .logged_histories import LoggedHistories

_CANDIDATES_AT_ONCE = 1 << 14


class RequestStatistics:
    """Describes candidates by their user's past, and by the items' past that the model carries or a log gives."""

    def __init__(self, schema: Schema, catalogue: Catalogue, log: LoggedHistories | None) -> None:
        assert schema.statistics is not None
        self._spec, self._logged = schema.statistics, log is not None
        self._statistics = HistoryStatistics(self._spec, catalogue)
        self._items, self._translations = ItemPasts(self._statistics, log), context_translations(schema, catalogue)

    def _clocks(self, moments: np.ndarray, tally: Counter[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return when each request reads the items' side, and whether that is before the stored state's end."""
        shared_moments = self._items.clock(moments)
        early = shared_moments <= self._spec.until
        if not self._logged:
            add_to(tally, "unknown item pasts", int(early.sum()))
        return shared_moments, early

    def _context(self, values: Values, owner: np.ndarray) -> dict[str, np.ndarray]:
        return {name: ours[values[theirs].values][owner] for name, (theirs, ours) in self._translations.items()}

    def __call__(
        self, requests: RequestSet, past: Past, items: np.ndarray, moments: np.ndarray, tally: Counter[str]
    ) -> Values:
        """Describe the candidates, whose 64-bit keys are `items`. A request with no time has an infinite moment."""
        statistics, owner = self._statistics, requests.candidates.row_of_value
        own_moments, following = np.where(np.isinf(moments), 0, moments), np.isinf(moments) & (requests.past_events > 0)
        last = past.events.time[past.offsets[requests.sequence[following] + 1] - 1]
        own_moments[following] = last + self._spec.usual_gap
        shared_moments, early = self._clocks(moments, tally)

        users = np.unique(requests.sequence)
        chosen = ranges(past.offsets[users], past.offsets[users + 1] - past.offsets[users])
        of_users = statistics.of_users(past.events.take(chosen), past.amounts[chosen])
        context = self._context(requests.features["request"], owner)
        keys = past.users[requests.sequence[owner]]
        candidates = Subjects(keys, items, requests.candidates.values, own_moments[owner], context)
        ranks = np.empty((len(items), len(self._spec.knots)), np.float32)
        for is_early in np.unique(early[owner]):
            rows, shared = np.flatnonzero(early[owner] == is_early), self._items.timelines(bool(is_early))
            for start in range(0, len(rows), _CANDIDATES_AT_ONCE):
                part = rows[start : start + _CANDIDATES_AT_ONCE]
                raw = statistics.read(of_users, shared, candidates.take(part), shared_moments[owner[part]])
                ranks[part] = statistics.normalised(raw)
        return {STATISTICS: ranks}

    def one(
        self, past: Past, moment: float, items: np.ndarray, indices: np.ndarray, values: Values, tally: Counter[str]
    ) -> np.ndarray:
        """Return the [candidates, statistics] of one request, whose own features are `values`, far more quickly."""
        statistics, owner, times = self._statistics, np.zeros(len(items), np.int64), past.events.time
        shared_moment, early = self._clocks(np.array([moment], float), tally)
        if moment == np.inf:
            moment = times[-1] + self._spec.usual_gap if len(times) else 0.0
        candidates = Subjects(
            past.users[owner], items, indices, np.full(len(items), moment), self._context(values, owner)
        )
        shared = self._items.timelines(bool(early[0]))
        raw = statistics.read_after(past.events, past.amounts, shared, candidates, shared_moment[owner])
        return statistics.normalised(raw)
