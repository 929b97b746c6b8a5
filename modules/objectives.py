"""Losses. Each maps [T, C] scores, labels and the mask of real candidates to the sum over the T requests."""

from torch import Tensor
from torch.nn import functional


def softmax(scores: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Sum the cross-entropy over each request's candidates. A request weighs 1, however many positives it has."""
    losses = -scores.masked_fill(~mask, -1e9).log_softmax(1)
    return (losses * (labels / labels.sum(1, keepdim=True).clamp(min=1))).sum()


def mean_bce(scores: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Sum each request's mean binary cross-entropy, as Ada-Ranker does."""
    losses = functional.binary_cross_entropy_with_logits(scores, labels, reduction="none")
    return (losses * (mask / mask.sum(1, keepdim=True).clamp(min=1))).sum()


def log_loss(scores: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Sum the binary cross-entropy of every candidate."""
    return (functional.binary_cross_entropy_with_logits(scores, labels, reduction="none") * mask).sum()


def squared_error(scores: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Sum the squared errors, at the curvature of a log loss at even odds so that the same penalties suit both."""
    return ((scores - labels).square() / 8 * mask).sum()
