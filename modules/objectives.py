"""Losses. Each maps [..., C] scores, labels and the mask of real candidates to each candidate's part of the loss."""

import pkgutil
from collections.abc import Callable, Mapping

from torch import Tensor
from torch.nn import functional

from ..data.batch import Batch
from ..data.requests import FURTHER_LABELS, WEIGHT
from ..data.schema import Schema
from .ops.fused import shared_logsumexp, take
from .registry import LOSSES

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
_KINDS = ("listwise", "binary", "numeric")


def softmax(scores: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Return the cross-entropy over each request's candidates. A request weighs 1, however many positives it has."""
    losses = -scores.masked_fill(~mask, -1e9).log_softmax(-1)
    return losses * (labels / labels.sum(-1, keepdim=True).clamp(min=1))


def mean_bce(scores: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Return the binary cross-entropy as a mean over each request, as Ada-Ranker does."""
    return log_loss(scores, labels, mask) / mask.sum(-1, keepdim=True).clamp(min=1)


def log_loss(scores: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Return the binary cross-entropy."""
    return functional.binary_cross_entropy_with_logits(scores, labels.expand_as(scores), reduction="none") * mask


def squared_error(scores: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Return the squared error, at the curvature of a log loss at even odds so that the same penalties suit both."""
    return (scores - labels).square() / 8 * mask


def losses_of(listwise: str) -> dict[str, Loss]:
    """Import the loss of each kind of objective, given the name of the listwise one."""
    return {kind: pkgutil.resolve_name(LOSSES[listwise if kind == "listwise" else kind]) for kind in _KINDS}


def labels_of(batch: Batch, number: int) -> Tensor:
    """Return the [T, C] labels of one objective. Those of a later objective than the first may be NaN."""
    return (batch.targets or {})[FURTHER_LABELS][..., number - 1] if number else batch.labels


def summed_loss(outputs: Tensor, batch: Batch, schema: Schema, losses: Mapping[str, Loss]) -> Tensor:
    """Sum the losses of all objectives over a batch, for [T, C, members, objectives] outputs.

    A logged request's label teaches twice: its order within the request, and its own value, which calibrates it.
    """
    terms, weights = [], (batch.targets or {}).get(WEIGHT)
    for number, objective in enumerate(schema.objectives):
        scores, labels = outputs[..., number].movedim(2, 0), labels_of(batch, number)
        mask = batch.mask & ~labels.isnan() if number else batch.mask
        labels = labels.nan_to_num() if number else labels
        if objective.loss == "listwise" or objective.listwise:
            terms.append(losses["listwise"](scores, _gains(labels.float(), objective.loss), mask))
        if objective.loss != "listwise":
            values = (labels - objective.mean) / objective.std if objective.loss == "numeric" else labels
            terms.append(losses[objective.loss](scores, values.float(), mask))
    total = sum(terms[1:], start=terms[0])
    return (total if weights is None else total * weights[..., 0]).sum() / outputs.shape[2]


def catalogue_loss(users: Tensor, items: Tensor, ids: Tensor, batch: Batch, l2: float) -> Tensor:
    """Sum an estimate of the cross-entropy over all items, for [T, D] users and the batch's [U, D] items.

    A shared negative stands for 1 / chance items like it, so the sum under the softmax is that of the whole catalogue
    on average. Each request also pays `l2` for the vectors of its positive's id and of a mean negative's.
    """
    assert batch.negatives is not None
    (drawn, log_chances, avoided), positives = batch.negatives, batch.candidates[:, 0]
    logits = (users * take(items, positives)).sum(1).float()
    others = shared_logsumexp(users, take(items, drawn), -log_chances, avoided)
    squares, real = ids.square().sum(1, keepdim=True), log_chances.isfinite()
    penalties = take(squares, positives)[:, 0] + (take(squares, drawn)[:, 0] * real).sum() / real.sum()
    return ((functional.softplus(others - logits) + l2 * penalties) * batch.mask[:, 0]).sum()


def _gains(labels: Tensor, loss: str) -> Tensor:
    """Grades count in proportion, and so little that the predicted grade stays calibrated."""
    return labels / labels.sum(-1, keepdim=True).clamp(min=1e-9) * 0.05 if loss == "numeric" else labels
