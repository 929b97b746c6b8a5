"""The best items of the whole catalogue: retrieve by dot product, then let the head and the adapter reorder."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from ...data.jagged import Jagged
from ...data.requests import PADDING, Requests
from ...data.schema import ITEM
from ...data.vocabulary import UNKNOWN
from .scorer import Scorer
from .search import ExactSearch, Search, Top

REORDERED = 100
"""So many retrieved items are reordered, unless more are asked for. Stage 2 trains on lists of this length."""


def exact_search(scorer: Scorer, most: int | None = None) -> ExactSearch:
    """Make a search over all items that have an index, or over the `most` with the most training events."""
    counts = scorer.collator.catalogue.counts(ITEM)[1:]
    if most is None or len(counts) <= most:
        return ExactSearch(scorer.item_vectors, np.arange(1, len(counts) + 1))
    return ExactSearch(scorer.item_vectors, np.sort(np.argsort(-counts, kind="stable")[:most]) + 1)


def with_candidates(requests: Requests, items: np.ndarray) -> Requests:
    """Give requests the [T, K] `items` as candidates. Those that were among their positives stay positives."""
    positives = Jagged.from_padded(requests.candidates, (requests.labels > 0) & (requests.candidates != PADDING))
    labels = np.zeros(items.shape, np.int8)
    for column in positives.padded(PADDING).T:
        labels |= (items == column[:, None]) & (items != PADDING)
    return replace(offered(requests, items), labels=labels)


def top_items(
    scorer: Scorer,
    search: Search,
    requests: Requests,
    k: int,
    adapt: bool,
    excluded: Jagged | None,
    allowed: np.ndarray | None = None,
) -> Top:
    """Return each request's best `k` items, but for its `excluded` ones. The requests' own candidates do not count."""
    reorders = not scorer.spec.is_dot or (adapt and scorer.models[0].adapter is not None)
    found = search(query_vectors(scorer, requests), max(k, REORDERED) if reorders else k, excluded, allowed)
    return reordered(scorer, requests, found.items, k, adapt) if reorders else found


def reordered(scorer: Scorer, requests: Requests, items: np.ndarray, k: int, adapt: bool) -> Top:
    """Return the best `k` of each request's [T, K] retrieved `items`, by the whole model."""
    return Top.of(items, listed_scores(lambda own: scorer.score(offered(requests, own), adapt)[:, 0], items), k)


def offered(requests: Requests, items: np.ndarray) -> Requests:
    """Give requests the [T, K] `items` as candidates, without the labels and weights of those that they had."""
    features = {scope: values for scope, values in requests.features.items() if scope != "candidate"}
    return replace(
        requests, candidates=items.astype(np.int32), labels=np.zeros(items.shape, np.int8), features=features
    )


def query_vectors(scorer: Scorer, requests: Requests) -> Tensor:
    """Return the requests' user vectors, whatever candidates they have."""
    return scorer.user_vectors(offered(requests, np.full((len(requests), 1), UNKNOWN)))


def listed_scores(score: Callable[[np.ndarray], np.ndarray], items: np.ndarray) -> np.ndarray:
    """Score [T, K] `items`, padded on the right, by a function that gives the scores of those that are no padding."""
    # A model cannot score a request that has no candidate.
    filled = items.copy()
    filled[:, 0] = np.maximum(filled[:, 0], UNKNOWN)
    scores = np.zeros(items.shape, np.float32)
    scores[filled != PADDING] = score(filled)
    scores[items == PADDING] = -np.inf
    return scores
