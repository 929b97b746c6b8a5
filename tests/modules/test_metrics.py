import itertools
import math
import pkgutil

import numpy as np
import pytest
import torch

from quorank.modules.metrics import Ranking
from quorank.modules.registry import REQUEST_METRICS

METRICS = ("gauc", "ndcg", "mrr", "hit@1", "hit@5", "hit@10")


def request_metrics(scores, labels, mask):
    return torch.stack(
        [pkgutil.resolve_name(REQUEST_METRICS[name])(Ranking(scores, labels, mask)) for name in METRICS], 1
    )


def by_enumeration(scores, labels):
    """The mean over every order that the scores allow."""
    results = []
    for order in itertools.permutations(range(len(scores))):
        if any(scores[a] < scores[b] for a, b in itertools.pairwise(order)):
            continue
        hits = [place for place, index in enumerate(order) if labels[index]]
        misses = [place for place, index in enumerate(order) if not labels[index]]
        ideal = sum(1 / math.log2(place + 2) for place in range(len(hits)))
        results.append(
            [
                np.mean([hit < miss for hit in hits for miss in misses]),
                sum(1 / math.log2(place + 2) for place in hits) / ideal,
                1 / (hits[0] + 1),
                *(hits[0] < k for k in (1, 5, 10)),
            ]
        )
    return np.mean(results, axis=0)


def test_metrics_equal_the_mean_over_all_orders_of_ties():
    rng = np.random.default_rng(0)
    scores, labels = torch.tensor(rng.integers(0, 3, (80, 7))).float(), torch.tensor(rng.random((80, 7)) < 0.3).float()
    mask = torch.tensor(rng.random((80, 7)) < 0.8)
    usable, result = Ranking(scores, labels, mask).rankable, request_metrics(scores, labels, mask)
    assert 40 < usable.sum() < 80
    for row in usable.nonzero()[:, 0]:
        expected = by_enumeration(scores[row][mask[row]].tolist(), labels[row][mask[row]].tolist())
        np.testing.assert_allclose(result[row], expected, atol=1e-12)


@pytest.mark.parametrize("place", [0, 99])
def test_constant_scores_are_chance_wherever_the_positive_stands(place):
    labels = torch.zeros(1, 100)
    labels[0, place] = 1
    result = dict(zip(METRICS, request_metrics(torch.ones(1, 100), labels, labels >= 0)[0].tolist(), strict=True))
    assert result["gauc"] == pytest.approx(0.5)
    assert result["hit@10"] == pytest.approx(0.1)
