"""Ranking metrics for each request. Each is the exact mean over all orders of tied candidates."""

import torch
from torch import Tensor

HIT_CUTOFFS = (1, 5, 10)
METRICS = ("gauc", "ndcg", "mrr", *(f"hit@{k}" for k in HIT_CUTOFFS))


def rankable(labels: Tensor, mask: Tensor) -> Tensor:
    """[T]: whether a request has both a positive and a negative. The metrics of others mean nothing."""
    positives = ((labels > 0) & mask).sum(1)
    return (positives > 0) & (positives < mask.sum(1))


def request_metrics(scores: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Map [T, C] finite scores to [T, len(METRICS)] in float64, for any number of positives."""
    positive = ((labels > 0) & mask).double()
    keys = (-scores.double()).masked_fill(~mask, torch.inf)
    ordered = keys.sort(1).values
    # A candidate takes any of the places from `above` up to `through`, counted from 0, with equal chance.
    above, through = torch.searchsorted(ordered, keys), torch.searchsorted(ordered, keys, right=True)
    places = torch.arange(scores.shape[1], dtype=torch.float64, device=scores.device)
    positives, size = positive.sum(1), mask.sum(1)

    place_sum = ((above + through - 1) / 2 * positive).sum(1)
    gauc = 1 - (place_sum - positives * (positives - 1) / 2) / (positives * (size - positives)).clamp(min=1)

    gain = torch.cat([places.new_zeros(1), (1 / torch.log2(places + 2)).cumsum(0)])
    ndcg = ((gain[through] - gain[above]) / (through - above) * positive).sum(1) / gain[positives.long().clamp(min=1)]

    # The first positive is among the `tied` candidates that share the best positive's score.
    best = keys.masked_fill(positive == 0, torch.inf).amin(1, keepdim=True)
    start, tied = (keys < best).sum(1, keepdim=True), (keys == best).sum(1, keepdim=True)
    hazard = ((keys == best) * positive).sum(1, keepdim=True) / (start + tied - places).clamp(min=1)
    found_by = 1 - (1 - (hazard * (places >= start)).clamp(max=1)).cumprod(1)
    mrr = (found_by.diff(dim=1, prepend=found_by.new_zeros(len(found_by), 1)) / (places + 1)).sum(1)
    hits = [found_by[:, min(k, scores.shape[1]) - 1] for k in HIT_CUTOFFS]
    return torch.stack([gauc, ndcg, mrr, *hits], 1)
