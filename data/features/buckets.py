"""Fit bucket edges and a normalisation to numbers."""

from collections.abc import Sequence

import numpy as np

from ..vocabulary import UNKNOWN

_FIT_SAMPLE = 200_000
_KNOTS = 64
_TAIL = 0.002


def _sorted_sample(values: np.ndarray) -> np.ndarray:
    values = values[:: 1 + len(values) // _FIT_SAMPLE]
    return np.sort(values[np.isfinite(values)])


def fit_edges(values: np.ndarray, buckets: int) -> list[float]:
    """Fit bucket boundaries to the values.

    Each bucket takes an equal share of the rows that are left, so a very common value does not use them all up.
    From 8 buckets on, outliers get one more at each end: they lie three times the middle half's range beyond it.
    """
    ordered, edges, start = _sorted_sample(values), [], 0
    for left in range(buckets, 1, -1):
        if start >= len(ordered):
            break
        value = ordered[start + (len(ordered) - start) // left]
        start = ordered.searchsorted(value, "left" if value > ordered[start] else "right")
        edges += ordered[start : start + 1].tolist()
    if buckets >= 8 and len(ordered):
        low, first, third, high = np.quantile(ordered, [_TAIL, 0.25, 0.75, 1 - _TAIL])
        low, high = min(low, first - 3 * (third - first)), max(high, third + 3 * (third - first))
        edges += ordered[ordered > high][:1].tolist()
        if ordered[0] < low:
            edges.append(float(low))
    return sorted(set(edges))


def buckets_of(values: np.ndarray, edges: Sequence[float]) -> np.ndarray:
    """Number each value's bucket from 1. A missing value gets the unknown index."""
    return np.where(np.isnan(values), UNKNOWN, np.searchsorted(edges, values, side="right") + 1)


def fit_knots(values: np.ndarray) -> tuple[list[float], list[float]]:
    """Return quantiles and their centred ranks. Heavy tails and outliers cannot throw a network that reads ranks."""
    ordered = _sorted_sample(values)
    if not len(ordered):
        return [0.0], [0.0]
    knots = np.unique(ordered[np.linspace(0, len(ordered) - 1, _KNOTS).astype(np.int64)])
    ranks = (ordered.searchsorted(knots) + ordered.searchsorted(knots, "right")) / (2 * len(ordered))
    return knots.tolist(), (12**0.5 * (ranks - 0.5)).tolist()


def normalised(values: np.ndarray, knots: tuple[list[float], list[float]]) -> np.ndarray:
    """Map values to their centred ranks by interpolating between the knots. A missing value gets 0."""
    return np.where(np.isnan(values), 0, np.interp(values, *knots)).astype(np.float32)


class NumberReader:
    """This does as `buckets_of` and `normalised` do, with fewer calls, which are all that a few values cost."""

    def __init__(self, edges: Sequence[float], knots: tuple[list[float], list[float]] | None) -> None:
        # NaN sorts last, so only a missing value passes this one more edge.
        self._edges = np.array([*edges, np.nan])
        self._x, self._y = np.array(knots or ([0.0], [0.0]))
        self.numbers = np.array([*range(1, len(edges) + 2), UNKNOWN], np.int32)
        """What `buckets` gives for each bucket, and last for a missing value. A caller may number them otherwise."""

    def buckets(self, values: np.ndarray) -> np.ndarray:
        """Number each value's bucket."""
        return self.numbers.take(self._edges.searchsorted(values, "right"))

    def ranks(self, values: np.ndarray) -> np.ndarray:
        """Return each value's centred rank, which means nothing for a missing one."""
        return np.interp(values, self._x, self._y)
