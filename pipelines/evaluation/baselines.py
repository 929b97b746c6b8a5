"""What a model must beat, and the slices in which it is judged apart."""

from collections.abc import Mapping

import numpy as np

from ...data.catalogue import Catalogue
from ...data.dataset import Dataset
from ...data.requests import PADDING, STATISTICS, Requests
from ...data.schema import ITEM, USER, Schema
from ...data.vocabulary import UNKNOWN
from .evaluator import ALL, Slice
from .results import CONSTANT, FREQUENCY, LOGGED_ORDER, POPULARITY, RECENCY, Scores

_POPULARITY_BANDS = {0: "0", 1: "1-9", 10: "10-99", 100: "100-999", 1000: "1,000+"}
_HISTORY_BANDS = {0: "0", 1: "1-4", 5: "5-19", 20: "20-99", 100: "100+"}
_BAND_FLOORS = {label: floor for bands in (_POPULARITY_BANDS, _HISTORY_BANDS) for floor, label in bands.items()}


def baseline_scores(data: Dataset, requests: Requests, as_logged: bool) -> dict[str, np.ndarray]:
    """Score requests by each baseline. Candidates that are `as_logged` stand in the order in which they were shown."""
    schema, shape, scores = data.schema, requests.candidates.shape, {}
    if schema.objective.loss != "listwise":
        priors = [objective.prior for objective in schema.objectives]
        scores[CONSTANT] = np.full((*shape, len(priors)), priors)
    if as_logged and schema.has_rivals:
        scores[LOGGED_ORDER] = np.tile(-np.arange(shape[1]), (shape[0], 1))
    if schema.has_history:
        scores[POPULARITY] = data.catalogue.counts(ITEM)[requests.candidates]
        scores[FREQUENCY], scores[RECENCY] = _own_past(data, requests)
    return scores


def _own_past(data: Dataset, requests: Requests) -> np.ndarray:
    """How often and how lately the user had each candidate: by the statistics, or else in the model's history."""
    result, values = np.zeros((2, *requests.candidates.shape)), requests.features.get("candidate", {})
    if data.schema.statistics and STATISTICS in values:
        count, waited = values[STATISTICS][:, data.schema.statistics.own_columns].T
        result[:, requests.candidates != PADDING] = count, -waited
        return result
    for position, items in enumerate(requests.sequences.padded(UNKNOWN).T, 1):
        same = (requests.candidates == items[:, None]) & (requests.candidates != UNKNOWN)
        result[0] += same
        result[1, same] = position
    return result


def slices_of(schema: Schema, catalogue: Catalogue, requests: Requests) -> dict[str, np.ndarray]:
    """Give each request its label in each kind of slice. A request's item is its first positive, if it has one."""
    if not schema.has_history:
        return {}
    items = requests.candidates[np.arange(len(requests)), requests.labels.argmax(1)]
    met = {
        owner: catalogue.counts(owner)[indices] + catalogue.counts(owner, shown=True)[indices]
        for owner, indices in ((USER, requests.user), (ITEM, items))
    }
    return {
        "candidate source": requests.source,
        "training events of the positive": _band(catalogue.counts(ITEM)[items], _POPULARITY_BANDS),
        "history length": _band(requests.past_events, _HISTORY_BANDS),
        **{owner: np.where(count > 0, "known", "new") for owner, count in met.items()},
    }


def by_kind(results: Mapping[Slice, Scores]) -> dict[str, dict[str, Scores]]:
    """Arrange an evaluator's slices by kind and then by label, with bands in ascending order."""
    slices: dict[str, dict[str, Scores]] = {kind: {} for kind, _ in results if kind != ALL[0]}
    for kind, label in sorted(results.keys() - {ALL}, key=lambda key: (_BAND_FLOORS.get(key[1], 0), key[1])):
        slices[kind][label] = results[kind, label]
    return slices


def _band(values: np.ndarray, bands: dict[int, str]) -> np.ndarray:
    return np.array(list(bands.values()))[np.searchsorted(list(bands), values, side="right") - 1]
