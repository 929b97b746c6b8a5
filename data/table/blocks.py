"""A table's rows as requests: each row alone, or each group's rows together, as candidates with no history."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ..jagged import Jagged, ranges
from ..loading.blocks import order_of
from ..loading.sampler import PADDING
from ..requests import Requests
from .rows import Rows


def requests_of(rows: Rows, sizes: np.ndarray, labels: np.ndarray) -> Requests:
    mask, zeros = np.arange(sizes.max(initial=1)) < sizes[:, None], np.zeros(len(sizes), np.int64)
    padded = np.zeros(mask.shape, labels.dtype)
    padded[mask] = labels
    no_history = Jagged(zeros[:0], np.zeros(1, np.int64))
    return Requests(no_history, zeros, zeros, zeros, np.where(mask, 0, PADDING), padded, zeros, zeros, rows=rows)


class RowBlock:
    """Its first `count` requests, in file order or shuffled by `key`."""

    def __init__(self, table: pa.Table, key: int | None = None, count: int | None = None) -> None:
        self._rows, self._labels = Rows.from_arrow(table), np.asarray(table["label"])
        self._starts = np.flatnonzero(np.asarray(table["first"]))
        self._sizes = np.diff(self._starts, append=len(table))
        self._order = order_of(len(self._starts) if count is None else count, key)

    def requests(self, start: int, stop: int) -> Requests:
        chosen = self._order[start:stop]
        rows = ranges(self._starts[chosen], self._sizes[chosen])
        return requests_of(self._rows.take(rows), self._sizes[chosen], self._labels[rows])


def in_batches(
    rows: Rows, request: np.ndarray, labels: np.ndarray, budget: int, rank: int = 0, ranks: int = 1
) -> Iterator[tuple[np.ndarray, Requests]]:
    """Yield a rank's share of each batch of about `budget` ids, with the places of its rows."""
    sizes = np.bincount(request)
    members = Jagged.from_lengths(np.argsort(request, kind="stable"), sizes[sizes > 0])
    # Largest first, so that a batch's groups need little padding.
    order, start = np.argsort(-members.lengths, kind="stable"), 0
    while start < len(order):
        widest = members.offsets[order[start] + 1] - members.offsets[order[start]]
        count = ranks * max(budget // (widest * max(rows.ids.shape[1], 1)), 1)
        mine = members.take(order[start + rank : start + count : ranks])
        yield mine.values, requests_of(rows.take(mine.values), mine.lengths, labels[mine.values])
        start += count
