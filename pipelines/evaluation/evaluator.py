"""The one evaluator: the metrics of any systems' scores, over all ranks, with intervals and a paired gain."""

import pkgutil
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...data.batch import Batch
from ...data.errors import TrainingFailed
from ...data.features.targets import predicted_labels
from ...data.requests import FURTHER_LABELS, PADDING, WEIGHT, Requests
from ...data.schema import Objective, Schema
from ...modules.metrics import Measured, Ranking, Rows
from ...modules.registry import REQUEST_METRICS, ROW_METRICS
from ..runtime.world import World
from .results import ADAPTED, BASE, GAIN, MEAN, Z95, Estimate, Scores

M = TypeVar("M", "Means", "Evaluator")
Slice = tuple[str, str]
"""A kind of slice, and one of its labels."""
ALL: Slice = ("", "all")
Pairs = Mapping[str, tuple[str, str]]
"""By the name of a paired difference, the system that it is of and an earlier one that is subtracted."""
ADAPTERS_GAIN: Pairs = {GAIN: (ADAPTED, BASE)}


class Labels(NamedTuple):
    """This holds all that the evaluator reads of a `Batch`, for scores that were made without one."""

    labels: Tensor
    mask: Tensor
    targets: dict[str, Tensor] | None

    @classmethod
    def of(cls, requests: Requests) -> "Labels":
        """Take the labels and weights of requests."""
        mask, values = torch.from_numpy(requests.candidates != PADDING), requests.features.get("candidate", {})
        targets = {key: padded(values[key], mask) for key in (FURTHER_LABELS, WEIGHT) if key in values}
        return cls(torch.from_numpy(requests.labels), mask, targets)


def padded(rows: np.ndarray, mask: Tensor) -> Tensor:
    """Lay the [candidates, columns] of all requests out as [T, C, columns]."""
    values = torch.from_numpy(rows)
    return values.new_zeros(*mask.shape, rows.shape[1]).masked_scatter_(mask[..., None], values)


def _completed(pairs: Pairs, system: str, known: Mapping[str, object]) -> list[tuple[str, str]]:
    """List the differences that a system completes, each with the system to subtract."""
    return [(name, other) for name, (own, other) in pairs.items() if own == system and other in known]


class Metrics(Protocol):
    """This is a family of metrics, which gathers batches on each rank."""

    def update(self, scores: Mapping[str, Tensor], batch: Batch | Labels, slices: Mapping[str, np.ndarray]) -> None:
        """Add a batch. `slices` gives each request's label in each kind of slice.

        `scores` has each model's [T, C, objectives], and the [T, C] by which each baseline orders the candidates.
        """
        ...

    def merge(self, other: Self) -> None:
        """Add what another rank has gathered."""
        ...

    def compute(self) -> dict[Slice, Scores]:
        """Return the metrics of every slice that has any."""
        ...


def _weights(batch: Batch | Labels) -> Tensor:
    """Return each candidate's weight, as [T, C]."""
    weights = (batch.targets or {}).get(WEIGHT)
    return batch.mask.double() if weights is None else weights[..., 0].double() * batch.mask


def _moments(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum what a weighted mean of [requests, systems, metrics] values and its error need."""
    weights, powers = weights[:, None, None], ((0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2))
    return np.stack([(weights**of_weight * values**of_value).sum(0) for of_weight, of_value in powers])


class Means:
    """These are weighted means of metrics over requests, for each system and slice.

    Only counts, sums and sums of squares are kept, so memory does not grow with the requests. A mean has an interval
    if it is over `enough` requests or more.
    """

    def __init__(self, metrics: Sequence[str], pairs: Pairs = ADAPTERS_GAIN, enough: int = 2) -> None:
        self._metrics, self._pairs, self._enough, self._systems = metrics, pairs, enough, list[str]()
        self._moments: dict[Slice, np.ndarray] = {}

    def add(self, measured: Mapping[str, np.ndarray], weights: np.ndarray, slices: Mapping[str, np.ndarray]) -> None:
        """Add each system's [requests, metrics] values. A request of weight 0 does not count."""
        by_system, usable = {}, weights > 0
        for system, own in measured.items():
            by_system[system] = own[usable]
            for name, other in _completed(self._pairs, system, by_system):
                by_system[name] = by_system[system] - by_system[other]
        self._systems, values = list(by_system), np.stack(list(by_system.values()), 1)
        parts = {ALL: np.ones(len(values), bool)} if len(values) else {}
        for kind, labels in slices.items():
            parts |= {(kind, str(label)): labels[usable] == label for label in np.unique(labels[usable])}
        self._add({key: _moments(values[chosen], weights[usable][chosen]) for key, chosen in parts.items()})

    def _add(self, moments: Mapping[Slice, np.ndarray]) -> None:
        for key, own in moments.items():
            self._moments[key] = self._moments.get(key, 0) + own

    def merge(self, other: Self) -> None:
        self._add(other._moments)

    def compute(self) -> dict[Slice, Scores]:
        results = {}
        for key, (counts, weight, total, *squared) in self._moments.items():
            count, mean = int(counts[0, 0]), total / weight
            squares = np.maximum(squared[2] - 2 * mean * squared[1] + mean**2 * squared[0], 0)
            margin = Z95 * np.sqrt(squares * count / max(count - 1, 1)) / weight
            systems = {
                system: {
                    metric: Estimate(mean=mean[s, m], margin=margin[s, m] if count >= self._enough else None)
                    for m, metric in enumerate(self._metrics)
                }
                for s, system in enumerate(self._systems)
            }
            results[key] = Scores(requests=count, systems=systems)
        return results


class RequestMeans(Means):
    """These metrics judge the order within each request. As in training, it has the mean weight of its positives."""

    def __init__(self, pairs: Pairs = ADAPTERS_GAIN, enough: int = 2) -> None:
        super().__init__(list(REQUEST_METRICS), pairs, enough)

    def update(self, scores: Mapping[str, Tensor], batch: Batch | Labels, slices: Mapping[str, np.ndarray]) -> None:
        metrics, by_system = list(map(pkgutil.resolve_name, REQUEST_METRICS.values())), {}
        positive = (batch.labels > 0) & batch.mask
        weights = (_weights(batch) * positive).sum(1) / positive.sum(1).clamp(min=1)
        for system, own in scores.items():
            ranking = Ranking((own if own.dim() == 2 else own[..., 0]).double().nan_to_num(), batch.labels, batch.mask)
            weights = weights * ranking.rankable
            by_system[system] = torch.stack([metric(ranking) for metric in metrics], 1).cpu().numpy()
        self.add(by_system, weights.cpu().numpy(), slices)


class RowMetrics:
    """Metrics of each objective over all candidates together, whose scores it keeps.

    A request's rows count as one draw. With several objectives a metric is named `METRIC/LABEL`, and the first is the
    mean of each objective's first.
    """

    def __init__(self, objectives: Sequence[Objective], pairs: Pairs = ADAPTERS_GAIN, enough: int = 2) -> None:
        self._objectives, self._pairs, self._enough, self._systems = objectives, pairs, enough, list[str]()
        self._parts: list[list[np.ndarray]] = []
        self._slices: dict[str, list[np.ndarray]] = {}

    def update(self, scores: Mapping[str, Tensor], batch: Batch | Labels, slices: Mapping[str, np.ndarray]) -> None:
        self._systems = list(scores)
        labels = batch.labels[..., None].double()
        if further := len(self._objectives) - 1:
            labels = torch.cat([labels, (batch.targets or {})[FURTHER_LABELS][..., :further].double()], 2)
        flat = [tensor[batch.mask].double() for tensor in (labels, _weights(batch), *scores.values())]
        self._parts.append([tensor.cpu().numpy() for tensor in (batch.mask.sum(1), *flat)])
        for kind, own in slices.items():
            self._slices.setdefault(kind, []).append(own)

    def merge(self, other: Self) -> None:
        self._parts += other._parts
        for kind, parts in other._slices.items():
            self._slices[kind] += parts

    def compute(self) -> dict[Slice, Scores]:
        if not any(len(sizes) for sizes, *_ in self._parts):
            return {}
        sizes, *columns = map(np.concatenate, zip(*self._parts, strict=True))
        request = np.repeat(np.arange(len(sizes)), sizes)
        results = {ALL: self._scores(request, *columns)}
        for kind, parts in self._slices.items():
            names, numbers = np.unique(np.concatenate(parts), return_inverse=True)
            for number, name in enumerate(names):
                rows = numbers[request] == number
                results[kind, str(name)] = self._scores(request[rows], *(column[rows] for column in columns))
        return {key: scores for key, scores in results.items() if scores.metrics}

    def _scores(self, request: np.ndarray, labels: np.ndarray, weights: np.ndarray, *scores: np.ndarray) -> Scores:
        measured: dict[str, dict[str, Measured]] = {}
        for system, own in zip(self._systems, scores, strict=True):
            measured[system] = self._measure(own, labels, weights)
            for pair, other in _completed(self._pairs, system, measured):
                both = zip(measured[system].items(), measured[other].values(), strict=True)
                measured[pair] = {name: Measured(a.value - b.value, a.errors - b.errors) for (name, a), b in both}
        count = int(np.count_nonzero(np.bincount(request)))

        def estimate(value: float, errors: np.ndarray) -> Estimate:
            margin = Z95 * float(np.linalg.norm(np.bincount(request, errors)))
            return Estimate(mean=value, margin=margin if count >= self._enough else None)

        systems = {system: {name: estimate(*m) for name, m in own.items()} for system, own in measured.items()}
        return Scores(requests=count, systems=systems)

    def _measure(self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict[str, Measured]:
        """Scores of one dimension are a baseline's. They only put rows in order, so they have an AUC and no more."""
        measured, firsts = {}, []
        for number, objective in enumerate(self._objectives):
            known = ~np.isnan(labels[:, number]) & (weights > 0)
            own = scores if scores.ndim == 1 else scores[:, number]
            predictions = predicted_labels(own, objective)
            rows = Rows(own[known], predictions[known], labels[known, number], weights[known])
            for position, (name, path) in enumerate(ROW_METRICS[objective.loss].items()):
                if known.any() and (scores.ndim > 1 or name == "auc") and (found := pkgutil.resolve_name(path)(rows)):
                    errors = np.zeros(len(known))
                    value, errors[known] = found
                    measured[f"{name}/{objective.label}" if self._objectives[1:] else name] = Measured(value, errors)
                    firsts += [] if position else [Measured(value, errors)]
        if measured and not firsts:
            # Labels that are all alike leave a loss in front, and models are chosen by the highest first metric.
            name, loss = next(iter(measured.items()))
            return {f"minus_{name}": Measured(-loss.value, -loss.errors)} | measured
        if len(self._objectives) == 1 or scores.ndim == 1 or not firsts:
            return measured
        values, errors = zip(*firsts, strict=True)
        return {MEAN: Measured(float(np.mean(values)), np.mean(errors, 0))} | measured


def merged(own: M, world: World) -> M:
    """Merge what every rank has gathered. All ranks must call it."""
    first, *others = world.gather(own)
    for other in others:
        first.merge(other)
    return first


class Evaluator:
    """An evaluator gathers the metrics that suit a schema.

    It adds the differences of `pairs` of systems. By default that is the `gain` of `adapted` over `base`. A metric
    has an interval if it is over `enough` requests or more.
    """

    def __init__(self, schema: Schema, pairs: Pairs = ADAPTERS_GAIN, enough: int = 2) -> None:
        objective = schema.objective
        self._families: list[Metrics] = []
        if schema.has_rivals and (objective.loss != "numeric" or objective.listwise):
            self._families.append(RequestMeans(pairs, enough))
        if objective.loss in ROW_METRICS:
            # With several objectives, their mean leads.
            self._families.insert(0 if schema.objectives[1:] else 1, RowMetrics(schema.objectives, pairs, enough))
        self.counts = Counter[str]()

    def update(
        self, scores: Mapping[str, Tensor], batch: Batch | Labels, slices: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """Add a batch, as `Metrics.update` does."""
        self.counts["requests"] += len(batch.mask)
        self.counts["not finite"] += sum(int((~own[batch.mask].isfinite()).sum()) for own in scores.values())
        for family in self._families:
            family.update(scores, batch, slices or {})

    def merge(self, other: Self) -> None:
        """Add what another rank has gathered."""
        self.counts += other.counts
        for family, theirs in zip(self._families, other._families, strict=True):
            family.merge(theirs)

    def compute(self, world: World | None = None) -> dict[Slice, Scores]:
        """Return the metrics by slice, over all ranks of a `world`. Every rank must then call it."""
        first = self if world is None else merged(self, world)
        self.counts = first.counts
        if self.counts["not finite"]:
            raise TrainingFailed("the model gives scores that are NaN or infinite; lower the learning rates")
        results: dict[Slice, Scores] = {}
        for family in first._families:
            for key, scores in family.compute().items():
                earlier = results[key].systems if key in results else {}
                systems = {system: earlier.get(system, {}) | own for system, own in scores.systems.items()}
                results[key] = Scores(
                    requests=max(scores.requests, results[key].requests if earlier else 0), systems=systems
                )
        return results
