"""The one evaluator: the metrics of any systems' scores, over all ranks, with intervals and a paired gain."""

import pkgutil
from collections import Counter
from collections.abc import Mapping
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from ...data.batch import Batch
from ...data.errors import TrainingFailed
from ...data.schema import Schema
from ...modules.metrics import Measured, Ranking, Rows
from ...modules.registry import REQUEST_METRICS, ROW_METRICS
from ..runtime.world import World
from .results import ADAPTED, BASE, GAIN, Z95, Estimate, Scores

Slice = tuple[str, str]
"""A kind of slice, and one of its labels."""
ALL: Slice = ("", "all")


class Metrics(Protocol):
    """This is a family of metrics, which gathers batches on each rank."""

    def update(self, scores: Mapping[str, Tensor], batch: Batch, slices: Mapping[str, np.ndarray]) -> None:
        """Add a batch. `scores` is by system, and `slices` gives each request's label in each kind of slice."""
        ...

    def merge(self, other: Self) -> None:
        """Add what another rank has gathered."""
        ...

    def compute(self) -> dict[Slice, Scores]:
        """Return the metrics of every slice that has any."""
        ...


class RequestMeans:
    """These metrics are means over requests.

    Only counts, sums and sums of squares are kept, so memory does not grow with the requests.
    """

    def __init__(self) -> None:
        self._systems: list[str] = []
        self._moments: dict[Slice, np.ndarray] = {}

    def update(self, scores: Mapping[str, Tensor], batch: Batch, slices: Mapping[str, np.ndarray]) -> None:
        metrics, by_system, usable = list(map(pkgutil.resolve_name, REQUEST_METRICS.values())), {}, np.zeros(0, bool)
        for system, own in scores.items():
            ranking = Ranking(own.double().nan_to_num(), batch.labels, batch.mask)
            usable = ranking.rankable.cpu().numpy()
            by_system[system] = torch.stack([metric(ranking) for metric in metrics], 1).cpu().numpy()[usable]
            if system == ADAPTED and BASE in by_system:
                by_system[GAIN] = by_system[ADAPTED] - by_system[BASE]
        self._systems, values = list(by_system), np.stack(list(by_system.values()), 1)
        parts = {ALL: values} if len(values) else {}
        for kind, labels in slices.items():
            parts |= {(kind, str(label)): values[labels[usable] == label] for label in np.unique(labels[usable])}
        self._add({key: np.stack([(part**power).sum(0) for power in range(3)]) for key, part in parts.items()})

    def _add(self, moments: Mapping[Slice, np.ndarray]) -> None:
        for key, own in moments.items():
            self._moments[key] = self._moments.get(key, 0) + own

    def merge(self, other: Self) -> None:
        self._add(other._moments)

    def compute(self) -> dict[Slice, Scores]:
        results = {}
        for key, (counts, total, squares) in self._moments.items():
            count = int(counts[0, 0])
            margin = Z95 * np.sqrt(np.maximum(squares - total**2 / count, 0) / max(count - 1, 1) / count)
            systems = {
                system: {
                    metric: Estimate(mean=total[s, m] / count, margin=margin[s, m] if count > 1 else None)
                    for m, metric in enumerate(REQUEST_METRICS)
                }
                for s, system in enumerate(self._systems)
            }
            results[key] = Scores(requests=count, systems=systems)
        return results


class RowMetrics:
    """These metrics cover all candidates together, and so keep their scores. A request's rows count as one draw."""

    def __init__(self, loss: str) -> None:
        self._loss, self._systems = loss, list[str]()
        self._parts: list[list[np.ndarray]] = []

    def update(self, scores: Mapping[str, Tensor], batch: Batch, slices: Mapping[str, np.ndarray]) -> None:
        self._systems = list(scores)
        flat = [tensor[batch.mask].double() for tensor in (batch.labels, *scores.values())]
        self._parts.append([tensor.cpu().numpy() for tensor in (batch.mask.sum(1), *flat)])

    def merge(self, other: Self) -> None:
        self._parts += other._parts

    def compute(self) -> dict[Slice, Scores]:
        if not any(len(sizes) for sizes, *_ in self._parts):
            return {}
        sizes, labels, *scores = map(np.concatenate, zip(*self._parts, strict=True))
        measured: dict[str, dict[str, Measured]] = {}
        for system, own in zip(self._systems, scores, strict=True):
            rows = Rows(own, np.exp(-np.logaddexp(0, -own)) if self._loss == "binary" else own, labels)
            measured[system] = {
                name: pkgutil.resolve_name(path)(rows) for name, path in ROW_METRICS[self._loss].items()
            }
            if system == ADAPTED and BASE in measured:
                pairs = zip(measured[ADAPTED].items(), measured[BASE].values(), strict=True)
                measured[GAIN] = {name: Measured(a.value - b.value, a.errors - b.errors) for (name, a), b in pairs}
        request = np.repeat(np.arange(len(sizes)), sizes)

        def estimate(value: float, errors: np.ndarray) -> Estimate:
            margin = Z95 * float(np.linalg.norm(np.bincount(request, errors)))
            return Estimate(mean=value, margin=margin if len(sizes) > 1 else None)

        systems = {system: {name: estimate(*m) for name, m in own.items()} for system, own in measured.items()}
        return {ALL: Scores(requests=len(sizes), systems=systems)}


class Evaluator:
    """An evaluator gathers the metrics that suit a schema.

    A system named `adapted` after one named `base` adds their `gain`.
    """

    def __init__(self, schema: Schema) -> None:
        loss = schema.objective.loss
        self._families: list[Metrics] = []
        if loss == "listwise" or (loss == "binary" and schema.group):
            self._families.append(RequestMeans())
        if loss in ROW_METRICS:
            self._families.append(RowMetrics(loss))
        self.counts = Counter[str]()

    def update(
        self, scores: Mapping[str, Tensor], batch: Batch, slices: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """Add a batch, as `Metrics.update` does."""
        self.counts["requests"] += len(batch.mask)
        self.counts["not finite"] += sum(int((batch.mask & ~own.isfinite()).sum()) for own in scores.values())
        for family in self._families:
            family.update(scores, batch, slices or {})

    def compute(self, world: World) -> dict[Slice, Scores]:
        """Merge all ranks' evaluators into this one, and return the metrics by slice. Every rank must call it."""
        first, *others = world.gather(self)
        for other in others:
            first.counts += other.counts
            for family, theirs in zip(first._families, other._families, strict=True):
                family.merge(theirs)
        self.counts = first.counts
        if self.counts["not finite"]:
            raise TrainingFailed("the model gives scores that are NaN or infinite; lower the learning rates")
        results: dict[Slice, Scores] = {}
        for family in first._families:
            for key, scores in family.compute().items():
                earlier = results[key].systems if key in results else {}
                systems = {system: earlier.get(system, {}) | own for system, own in scores.systems.items()}
                results[key] = Scores(requests=scores.requests, systems=systems)
        return results
