"""Metrics of a wide table's rows, with intervals."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from ..data.batch import Batch
from ..data.errors import TrainingFailed
from ..data.statistics import auc
from ..data.table.schema import Schema
from ..modules.metrics import METRICS, rankable, request_metrics
from .evaluation.results import Z95, Estimate
from .runtime.world import World


class Measured(NamedTuple):
    value: float
    errors: np.ndarray
    """Each request's part of the value's error. Those of two models subtract, which pairs their comparison."""

    def estimate(self) -> Estimate:
        return Estimate(
            mean=self.value, margin=Z95 * float(np.linalg.norm(self.errors)) if len(self.errors) > 1 else None
        )

    def minus(self, other: "Measured") -> "Measured":
        return Measured(self.value - other.value, self.errors - other.errors)


def mean_of(values: np.ndarray, counted: np.ndarray | None = None) -> tuple[float, np.ndarray]:
    weights = np.full(len(values), 1 / len(values)) if counted is None else counted / counted.sum()
    return float(mean := values @ weights), (values - mean) * weights


def require_finite(scores: torch.Tensor) -> None:
    if not scores.isfinite().all():
        raise TrainingFailed("the model gives scores that are NaN or infinite; lower the learning rates")


def measure(world: World, schema: Schema, scored: Iterable[tuple[Batch, torch.Tensor]]) -> dict[str, Measured]:
    """Over all ranks' batches. The first metric is the one that training stops by."""
    parts = []
    for batch, scores in scored:
        arrays = [scores[batch.mask].double(), batch.labels[batch.mask].double(), batch.mask.sum(1)]
        if schema.group and schema.target.task == "binary":
            ranked = request_metrics(scores.double().nan_to_num(), batch.labels, batch.mask).nan_to_num()
            arrays += [ranked, rankable(batch.labels, batch.mask)]
        parts.append([array.cpu().numpy() for array in arrays])
    if not (parts := [part for share in world.gather(parts) for part in share]):
        return {}
    scores, labels, sizes, *grouped = map(np.concatenate, zip(*parts, strict=True))
    require_finite(torch.from_numpy(scores))
    by_row, request = _row_metrics(scores, labels, schema), np.repeat(np.arange(len(sizes)), sizes)
    by_request = {name: (value, np.bincount(request, errors)) for name, (value, errors) in by_row.items()}
    if grouped and grouped[1].any():
        by_request = {
            name: mean_of(grouped[0][:, METRICS.index(name)], grouped[1]) for name in METRICS[:2]
        } | by_request
    return {name: Measured(*pair) for name, pair in by_request.items()}


def _row_metrics(scores: np.ndarray, labels: np.ndarray, schema: Schema) -> Mapping[str, tuple[float, np.ndarray]]:
    if schema.target.task == "binary":
        first = {"auc": auc(scores, labels), "log_loss": mean_of(np.logaddexp(0, scores) - labels * scores)}
        scores = np.exp(-np.logaddexp(0, -scores))
    else:
        variance = labels.var() or 1.0
        unexplained, errors = mean_of((scores - labels) ** 2 / variance)
        first = {"r2": (1 - unexplained, unexplained * mean_of((labels - labels.mean()) ** 2 / variance)[1] - errors)}
    return first | {"mse": mean_of((scores - labels) ** 2), "mae": mean_of(np.abs(scores - labels))}
