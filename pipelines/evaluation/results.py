"""The result of an evaluation, and the sums that it is made from. Imports no torch."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

POPULARITY, BASE, ADAPTED, GAIN = "popularity", "base", "adapted", "gain"
CONSTANT = "constant"
NO_HISTORY = " without history"
Z95 = 1.959964


def title_of(metric: str) -> str:
    return metric.replace("_", " ") if "_" in metric or "@" in metric else metric.upper()


class Estimate(BaseModel):
    mean: float
    margin: float | None
    """Half the width of a 95% interval over requests, by the normal approximation. A lone request has none."""

    @property
    def is_positive(self) -> bool:
        """Its whole interval is."""
        return self.margin is not None and self.mean > self.margin

    def __str__(self) -> str:
        return f"{self.mean:.4f}" + ("" if self.margin is None else f" ±{self.margin:.4f}")


class Scores(BaseModel):
    requests: int
    systems: dict[str, dict[str, Estimate]]
    """By system, then metric. `gain` is adapted minus base, paired by request."""


class Evaluation(Scores):
    on: str
    """The split or file."""
    skipped: int
    """Requests without a positive or without a negative."""
    slices: dict[str, dict[str, Scores]]
    samplers: dict[str, Scores]
    """The same positives among the negatives of samplers that training never saw."""


class Sums:
    """Counts, sums and sums of squares by slice, so that memory does not grow with the requests."""

    def __init__(self, systems: Sequence[str], metrics: Sequence[str]) -> None:
        self._systems, self._metrics = systems, metrics
        self.by_slice: dict[tuple[str, str], np.ndarray] = {}

    def _add(self, key: tuple[str, str], moments: np.ndarray) -> None:
        self.by_slice[key] = self.by_slice.get(key, 0) + moments

    def add(self, values: np.ndarray, kind: str, labels: np.ndarray) -> None:
        """Add [requests, systems, metrics], each request to the slice of this kind that its label names."""
        for label in np.unique(labels):
            chosen = values[labels == label]
            self._add((kind, str(label)), np.stack([(chosen**power).sum(0) for power in range(3)]))

    def merge(self, others: Sequence["Sums"]) -> "Sums":
        merged = Sums(self._systems, self._metrics)
        for other in others:
            for key, moments in other.by_slice.items():
                merged._add(key, moments)
        return merged

    def scores(self, key: tuple[str, str]) -> Scores:
        counts, total, squares = self.by_slice[key]
        count = int(counts[0, 0])
        margin = Z95 * np.sqrt(np.maximum(squares - total**2 / count, 0) / max(count - 1, 1) / count)
        systems = {
            system: {
                metric: Estimate(mean=total[s, m] / count, margin=margin[s, m] if count > 1 else None)
                for m, metric in enumerate(self._metrics)
            }
            for s, system in enumerate(self._systems)
        }
        return Scores(requests=count, systems=systems)
