"""The linear model that judges features. It is fitted on eight folds at once, one in each lane of a vector."""

import copy
from typing import NamedTuple, Self

import numpy as np
from numba import njit

FOLDS = 8
_kernel = njit(nogil=True, cache=True, error_model="numpy", fastmath=True)


class Coded(NamedTuple):
    """A coded feature gives its value in each row as a number below `size`."""

    ids: np.ndarray
    size: int


class FoldModel:
    """This is penalised logistic or least-squares regression on one-hot features, fitted once for each fold.

    It takes Newton steps on one feature at a time. Rows after the first `training` never train. They are the
    validation split.
    """

    def __init__(self, labels: np.ndarray, folds: np.ndarray, binary: bool, features: list[Coded], l2: float) -> None:
        self.labels, self.folds, self.binary, self.l2 = labels.astype(np.float32), folds, binary, l2
        self.training = len(folds)
        self._in_train = (folds[:, None] != np.arange(FOLDS)).astype(np.float32)
        self._features = [Coded(np.zeros(len(labels), np.int32), 1), *features]
        self._weights = [np.zeros((feature.size, FOLDS), np.float32) for feature in self._features]
        self._logits = np.zeros((self.training, FOLDS), np.float32)
        self._gradient, self._curvature = self._derivatives()

    def _derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        labels = self.labels[: self.training, None]
        if not self.binary:
            return (labels - self._logits) / 4, np.full_like(self._logits, 0.25)
        probability = 0.5 + 0.5 * np.tanh(0.5 * self._logits)
        return labels - probability, probability * (1 - probability)

    def refitted(self, sweeps: int, added: Coded | None = None, l2: float | None = None) -> Self:
        """Return a copy that has trained for `sweeps` more passes, with the `added` feature or a new `l2` if given."""
        model = copy.copy(self)
        model.l2, model._logits = l2 or self.l2, self._logits.copy()
        model._weights = [weights.copy() for weights in self._weights]
        if added is not None:
            model._features = [*self._features, added]
            model._weights.append(np.zeros((added.size, FOLDS), np.float32))
        for _ in range(sweeps):
            gradient = model._gradient * self._in_train
            # The floor keeps a step short where the loss is nearly straight.
            curvature = np.maximum(model._curvature * self._in_train, np.abs(gradient) * (0.3 if self.binary else 0.0))
            for index in range(len(model._features) - 1, -1, -1):
                penalty = np.float32(model.l2 if index else 1e-3)
                _newton(model._features[index].ids, model._weights[index], model._logits, gradient, curvature, penalty)
            model._gradient, model._curvature = model._derivatives()
        return model

    def losses(self) -> np.ndarray:
        """Return the loss of each training row, under the fold that did not train on it."""
        logits = self._logits[np.arange(self.training), self.folds].astype(np.float64)
        labels = self.labels[: self.training]
        return np.logaddexp(0, logits) - labels * logits if self.binary else (labels - logits) ** 2 / 8

    def validation_scores(self) -> np.ndarray:
        """Return the score of each validation row, averaged over the folds."""
        pairs = zip(self._features, self._weights, strict=True)
        return np.sum([weights.mean(1)[feature.ids[self.training :]] for feature, weights in pairs], 0)

    def promise(self, candidate: Coded) -> float:
        """Estimate the fall in held-out loss from fitting only the candidate's weights, on as many rows as it has."""
        ids = candidate.ids[: self.training]
        return _loss_gain(ids, candidate.size, self.folds, self._in_train, self._gradient, self._curvature, self.l2)


@njit(inline="always", cache=True)
def _sums(ids: np.ndarray, size: int, rows: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    sums = np.zeros((size, 2 * FOLDS), np.float32)
    for row in range(rows):
        value = np.uint32(ids[row])
        for lane in range(FOLDS):
            sums[value, lane] += first[row, lane]
            sums[value, FOLDS + lane] += second[row, lane]
    return sums


@_kernel
def _newton(
    ids: np.ndarray,
    weights: np.ndarray,
    logits: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
    l2: np.float32,
) -> None:
    steps = _sums(ids, len(weights), len(logits), gradient, curvature)
    for value in range(len(weights)):
        for lane in range(FOLDS):
            steps[value, lane] = (steps[value, lane] - l2 * weights[value, lane]) / (steps[value, FOLDS + lane] + l2)
            weights[value, lane] += steps[value, lane]
    for row in range(len(logits)):
        value = np.uint32(ids[row])
        for lane in range(FOLDS):
            logits[row, lane] += steps[value, lane]
            gradient[row, lane] -= curvature[row, lane] * steps[value, lane]


@_kernel
def _loss_gain(
    ids: np.ndarray,
    size: int,
    folds: np.ndarray,
    in_train: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
    l2: float,
) -> float:
    sums = np.zeros((size, 2 * FOLDS), np.float32)
    for row in range(len(ids)):
        value = np.uint32(ids[row])
        for lane in range(FOLDS):
            sums[value, lane] += gradient[row, lane] * in_train[row, lane]
            sums[value, FOLDS + lane] += curvature[row, lane] * in_train[row, lane]
    slope, total_curvature = 0.0, 1e-12
    for row in range(len(ids)):
        value, lane = np.uint32(ids[row]), np.uint32(folds[row])
        weight = sums[value, lane] / (sums[value, FOLDS + lane] + np.float32(l2))
        slope += gradient[row, lane] * weight
        total_curvature += curvature[row, lane] * weight * weight
    return slope * abs(slope) / (2 * total_curvature)
