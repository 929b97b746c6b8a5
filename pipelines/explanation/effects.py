"""How far each feature and each past event moves the scores of a batch."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from ...data.jagged import Jagged
from ...data.requests import PADDING, Requests, Values
from ...data.schema import Scope
from ..serving.exported_model import ExportedModel
from .causes import Cause, causes_of
from .edits import subset, unpadded, with_events
from .typical import typical_owners, typical_values

if TYPE_CHECKING:
    from ..serving.scorer import Scorer

_POSITIONS_AT_ONCE = 1 << 15
DRAWS = 4
"""A feature is replaced by so many typical values in turn."""
MOST_EVENTS = 50
"""So many of a request's latest events are explained."""
Order = Callable[[np.ndarray], np.ndarray]
"""Turns the scorer's [candidates, objectives] into one score for each candidate."""


class Effects:
    """An effect is a candidate's score, less what it would score without one cause."""

    def __init__(self, model: ExportedModel) -> None:
        self._model, self._spec, self._catalogue = model, model.manifest.spec, model.catalogue
        self.causes = causes_of(self._spec)
        self._history = self._spec.max_history if self._spec.schema.has_history else 0

    @cached_property
    def _typical(self) -> dict[Scope, Values]:
        scopes: tuple[Scope, ...] = ("request", "event", "candidate")
        return {scope: typical_values(self._spec.schema, self._catalogue, scope, DRAWS) for scope in scopes}

    @cached_property
    def _scorers(self) -> dict[str, list["Scorer"]]:
        """By cause, scorers for which all items or users have no id, or one typical value of an attribute."""
        from .scorers import with_donors, without_ids  # A table needs none, and so needs no torch.

        scorers = {}
        for cause in (cause for cause in self.causes if not cause.in_requests):
            scorer, (feature,) = self._model.scorer, cause.features
            if cause.is_id:
                scorers[cause.name] = [without_ids(scorer, feature)]
            else:
                donors = typical_owners(self._catalogue, feature, DRAWS)
                scorers[cause.name] = [with_donors(scorer, feature, donor) for donor in donors[:, None]]
        return scorers

    def batch_size(self, candidates: int) -> int:
        """Say how many requests of so many candidates are scored at once."""
        return max(_POSITIONS_AT_ONCE // (self._history + candidates * max(len(self.causes) // 8, 1)), 1)

    def _scores(self, variants: Iterable[Requests], like: Requests, adapt: bool, order: Order) -> Iterator[np.ndarray]:
        """Score batches that are no larger than `like`. Small ones share a call, which costs little more."""
        variants, together = iter(variants), max(self.batch_size(like.candidates.shape[1]) // len(like), 1)
        while some := list(islice(variants, together)):
            sizes = [np.count_nonzero(requests.candidates != PADDING) for requests in some]
            scores = order(self._model.ranking_scorer.score_all(unpadded(Requests.concat(some)), adapt))
            yield from np.split(scores, np.cumsum(sizes)[:-1])

    def _without(self, cause: Cause, requests: Requests) -> Iterator[Requests]:
        for draw in range(_draws(cause)):
            yield cause.replaced(requests, self._typical[cause.scope], np.full(cause.rows_in(requests), draw))

    def __call__(self, requests: Requests, adapt: bool, order: Order) -> tuple[np.ndarray, np.ndarray]:
        """Return the effects as [candidates, causes], and as [candidates, events] from the latest event back."""
        (scores,) = self._scores([requests], requests, adapt, order)
        variants = (own for cause in self.causes if cause.in_requests for own in self._without(cause, requests))
        altered, of_causes = self._scores(variants, requests, adapt, order), []
        # The two scorers round differently, which would pass for a small effect.
        in_torch = order(self._model.scorer.score(requests, adapt)) if self._history else scores
        for cause in self.causes:
            if cause.in_requests:
                of_causes.append(scores - np.mean(list(islice(altered, _draws(cause))), 0))
            else:
                others = [order(scorer.score(requests, adapt)) for scorer in self._scorers[cause.name]]
                of_causes.append(np.mean(in_torch - others, 0))

        candidates = Jagged.from_lengths(scores, np.count_nonzero(requests.candidates != PADDING, 1))
        having = [np.flatnonzero(requests.end > back) for back in range(min(requests.end.max(), MOST_EVENTS))]
        variants = (_without_event(subset(requests, rows), back) for back, rows in enumerate(having))
        of_events = np.zeros((len(scores), len(having)))
        for back, others in enumerate(self._scores(variants, requests, adapt, order)):
            places = candidates.locate(having[back]).values
            of_events[places, back] = scores[places] - others
        return self._relative(np.stack(of_causes, 1), candidates), self._relative(of_events, candidates)

    def _relative(self, effects: np.ndarray, candidates: Jagged) -> np.ndarray:
        """A plain log's scores compare only within a request, so what moves all of its candidates alike is nothing."""
        if self._spec.schema.objective.loss != "listwise":
            return effects
        sizes = candidates.lengths[:, None]
        means = np.add.reduceat(effects, candidates.offsets[:-1]) / sizes * (sizes > 1)
        return effects - means[candidates.row_of_value]


def _draws(cause: Cause) -> int:
    """History statistics have only one replacement."""
    return DRAWS if cause.features else 1


def _without_event(requests: Requests, back: int) -> Requests:
    kept = np.ones(len(requests.sequences.values), bool)
    kept[requests.sequences.offsets[1:] - 1 - back] = False
    return with_events(requests, kept)
