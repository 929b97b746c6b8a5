"""Judge held-out positives against the whole catalogue, as `recommend` would offer it."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch

from ...data.dataset import Dataset
from ...data.jagged import Jagged
from ...data.requests import PADDING, Requests
from ...data.schema import ITEM
from ..runtime.world import World
from ..serving.retrieval import REORDERED, exact_search, reordered, top_items, with_candidates
from ..serving.scorer import Scorer
from ..serving.search import ExactSearch
from .evaluator import ALL, Means, merged
from .results import ADAPTED, BASE, Scores

METRICS = ("ndcg@10", "hr@10", "ndcg@100", "hr@100")
EVALUATED_PAIRS = 1 << 35
_LEAST_REQUESTS = 2048
System = Callable[[Requests, Jagged | None], np.ndarray]
"""Gives each request's best `REORDERED` items, but for its excluded ones."""


def affordable_requests(data: Dataset, pairs: int) -> int:
    """Say how many requests to judge, so that a large catalogue makes about `pairs` products."""
    return max(pairs // data.schema.feature(ITEM).size, _LEAST_REQUESTS)


def model_system(scorer: Scorer, adapt: bool) -> System:
    """Make the system of a model. With sharded tables every rank must make it, and call it, together."""
    search = exact_search(scorer)
    return lambda requests, excluded: top_items(scorer, search, requests, REORDERED, adapt, excluded).items


def popularity_system(data: Dataset) -> System:
    """Make the system that offers the items with the most training events."""
    counts = data.catalogue.counts(ITEM)
    search = ExactSearch(lambda items: torch.from_numpy(counts[items, None]).float(), np.arange(1, len(counts)))
    return lambda requests, excluded: search(torch.ones(len(requests), 1), REORDERED, excluded).items


def list_metrics(hits: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Return [T, METRICS] for the [T, K] hits of ordered lists, given how many positives each request has."""
    discounts = 1 / np.log2(np.arange(hits.shape[1]) + 2)
    columns = []
    for name in METRICS:
        k = int(name.partition("@")[2])
        ideal = discounts.cumsum()[np.minimum(positives, k) - 1]
        columns.append(hits[:, :k] @ discounts[:k] / ideal if name.startswith("ndcg") else hits[:, :k].any(1))
    return np.stack(columns, 1)


def positives_of(requests: Requests) -> np.ndarray:
    """Count each request's positives."""
    return np.count_nonzero((requests.labels > 0) & (requests.candidates != PADDING), 1)


def offered_by(system: System, requests: Requests, keep_seen: bool) -> np.ndarray:
    """Return the [T, K] items that a system offers."""
    assert requests.user_events is not None
    return system(requests, None if keep_seen else requests.user_events.seen)


def metrics_of(items: np.ndarray, requests: Requests) -> np.ndarray:
    """Return [T, METRICS] for lists of [T, K] items."""
    return list_metrics(with_candidates(requests, items).labels, positives_of(requests))


def judged(system: System, requests: Requests, keep_seen: bool) -> np.ndarray:
    """Return [T, METRICS] for the lists that a system offers."""
    return metrics_of(offered_by(system, requests, keep_seen), requests)


class CatalogueMeans:
    """These are the metrics of systems among all items, on the requests that have a positive."""

    def __init__(self, systems: Mapping[str, System], keep_seen: bool, adapted: Scorer | None = None) -> None:
        """An `adapted` scorer that has the very base of the system `base` reorders its lists, and needs no search."""
        self._systems, self._keep_seen, self._adapted, self._means = systems, keep_seen, adapted, Means(METRICS)

    def update(self, requests: Requests) -> None:
        """Add a batch. With sharded tables every rank must call it together."""
        lists = {name: offered_by(system, requests, self._keep_seen) for name, system in self._systems.items()}
        if self._adapted:
            lists[ADAPTED] = reordered(self._adapted, requests, lists[BASE], REORDERED, adapt=True).items
        measured = {name: metrics_of(items, requests) for name, items in lists.items()}
        self._means.add(measured, np.minimum(positives_of(requests), 1.0), {})

    def compute(self, world: World) -> Scores | None:
        """Return the metrics over all ranks, each of which must call it."""
        return merged(self._means, world).compute().get(ALL)


def measure_catalogue(
    systems: Mapping[str, System], stream: Iterable[Requests], keep_seen: bool, world: World
) -> Scores | None:
    """Measure systems on a stream of requests, over all ranks."""
    means = CatalogueMeans(systems, keep_seen)
    for requests in stream:
        means.update(requests)
    return means.compute(world)
