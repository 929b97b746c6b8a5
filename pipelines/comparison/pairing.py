"""Turn two models' scores for the same requests into paired differences, and into how alike their tops are."""

from collections.abc import Mapping

import numpy as np

from ...data.requests import PADDING, RequestSet
from ...data.schema import Schema
from ..evaluation.catalogue import METRICS
from ..evaluation.evaluator import ALL, Evaluator, Labels, Means, Slice, padded
from ..evaluation.results import Estimate, Scores
from .results import DIFFERENCE, ENOUGH_REQUESTS, FIRST, NEW, OLD, OVERLAP, Paired
from .scoring import TOP, Lists, Scored

_PAIRS = {DIFFERENCE: (NEW, OLD)}
_CANDIDATES_AT_ONCE = 1 << 16
_TOP_SHARE = 0.1
"""Where no request has rivals, the top is this share of all rows."""


def on_lists(
    schema: Schema, old: Scored, new: Scored, slices: Mapping[str, np.ndarray]
) -> tuple[dict[Slice, Scores], dict[str, Estimate]]:
    """Return the metrics of the requests' own candidates by slice, and how alike the two models' tops are."""
    evaluator, tops = Evaluator(schema, _PAIRS, ENOUGH_REQUESTS), Means([FIRST, OVERLAP])
    requests = RequestSet.without_history(new.labels.lengths, new.labels.values, new.targets)
    for chosen in requests.batches(lambda candidates: max(_CANDIDATES_AT_ONCE // candidates, 1)):
        batch, rows = requests.take(chosen, 1)
        labels, count = Labels.of(batch), len(schema.objectives)
        scores = {name: padded(own.scores[rows, :count], labels.mask) for name, own in ((OLD, old), (NEW, new))}
        evaluator.update(scores, labels, {kind: own[chosen] for kind, own in slices.items()})
        if schema.has_rivals:
            mask = labels.mask.numpy()
            best = (_best(own[..., 0].numpy(), mask) for own in scores.values())
            tops.add({NEW: _likeness(*best)}, (mask.sum(1) > 1).astype(float), {})
    if not schema.has_rivals:
        size = max(int(_TOP_SHARE * len(new.scores)), 1)
        before, now = (np.argsort(-own.scores[:, 0], kind="stable")[:size] for own in (old, new))
        return evaluator.compute(), {OVERLAP: Estimate(mean=np.isin(before, now).mean(), margin=None)}
    return evaluator.compute(), _top(tops)


def on_catalogue(old: Lists, new: Lists, old_in_new: np.ndarray) -> Paired | None:
    """Compare what the models recommend. `old_in_new` maps the old one's item indices to the new one's."""
    means, tops = Means(METRICS, _PAIRS, ENOUGH_REQUESTS), Means([FIRST, OVERLAP])
    weights = np.ones(len(new.keys))
    means.add({OLD: old.metrics, NEW: new.metrics}, weights, {})
    translated = np.where(old.top == PADDING, PADDING, old_in_new[old.top])
    tops.add({NEW: _likeness(translated, new.top)}, weights, {})
    scores = means.compute().get(ALL)
    return scores and Paired(**dict(scores), top=_top(tops))


def _best(scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the positions of each request's best `TOP` candidates, or of the better half of a shorter list."""
    best = np.argsort(np.where(mask, -scores, np.inf), 1, kind="stable")[:, :TOP]
    return np.where(np.arange(best.shape[1]) < (mask.sum(1, keepdims=True) + 1) // 2, best, PADDING)


def _likeness(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return [T, 2] for two [T, K] tops: whether their first is the same, and the share of the old that is kept."""
    listed = old != PADDING
    lost = listed & ~(old[:, :, None] == new[:, None]).any(2)
    return np.stack([old[:, 0] == new[:, 0], 1 - lost.sum(1) / np.maximum(listed.sum(1), 1)], 1)


def _top(means: Means) -> dict[str, Estimate]:
    scores = means.compute().get(ALL)
    return scores.systems[NEW] if scores else {}
