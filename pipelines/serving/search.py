"""Find the items whose vectors have the highest dot products with a query's. T is queries, and K items of each."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ...data.jagged import Jagged
from ...data.requests import PADDING
from ...modules.ops.fused import sampled_dot
from ...modules.ops.products import all_dots

_ITEMS_AT_ONCE = 1 << 15
_MOST_BYTES_HELD = 1 << 30


class Top(NamedTuple):
    """This holds each query's best items, best first. Where too few were left, `PADDING` and -inf follow them."""

    items: np.ndarray
    """[T, K] vocabulary indices."""
    scores: np.ndarray

    @classmethod
    def empty(cls, queries: int, k: int) -> "Top":
        """Make lists that hold no item."""
        return cls(np.full((queries, k), PADDING), np.full((queries, k), -np.inf, np.float32))

    @classmethod
    def of(cls, items: np.ndarray, scores: np.ndarray, k: int) -> "Top":
        """Keep the best `k` of [T, C] items, or all if they are fewer. An item that scores -inf is left out."""
        best, columns = torch.from_numpy(scores).topk(min(k, scores.shape[1]))
        found = np.take_along_axis(items, columns.numpy(), 1)
        return cls(np.where(best.numpy() == -np.inf, PADDING, found), best.numpy())

    def put(self, rows: np.ndarray, other: "Top") -> None:
        """Fill empty rows with other lists, which may be shorter."""
        width = other.items.shape[1]
        self.items[rows, :width], self.scores[rows, :width] = other


class Search(Protocol):
    """A search finds the best of its items."""

    def __call__(self, queries: Tensor, k: int, excluded: Jagged | None, allowed: np.ndarray | None = None) -> Top:
        """Search for [T, width] queries, each without its own `excluded` items.

        `allowed` is a mask over all vocabulary indices.
        """
        ...


class ExactSearch:
    """This search scores every item. It holds their vectors, or if those are too large composes them for each call."""

    def __init__(self, vectors_of: Callable[[np.ndarray], Tensor], items: np.ndarray) -> None:
        """`items` are sorted. With sharded tables every rank must build a search, and call it, together."""
        self._vectors_of, self.items, self._held = vectors_of, items, None
        first = vectors_of(items[:1])
        if len(items) * first.nbytes <= _MOST_BYTES_HELD:
            held = first.new_empty(len(items), first.shape[1])
            for start in range(0, len(items), _ITEMS_AT_ONCE):
                held[start : start + _ITEMS_AT_ONCE] = vectors_of(items[start : start + _ITEMS_AT_ONCE])
            self._held = held

    def parts(self) -> Iterable[tuple[np.ndarray, Tensor]]:
        """Give all items with their vectors, some thousands at a time."""
        for start in range(0, len(self.items), _ITEMS_AT_ONCE):
            items, held = self.items[start : start + _ITEMS_AT_ONCE], self._held
            yield items, self._vectors_of(items) if held is None else held[start : start + _ITEMS_AT_ONCE]

    @cached_property
    def _row_of(self) -> np.ndarray:
        rows = np.zeros(self.items[-1] + 1, np.int64)
        rows[self.items] = np.arange(len(self.items))
        return rows

    def vectors(self, items: np.ndarray) -> Tensor:
        """Return the vectors of some of its items."""
        return self._vectors_of(items) if self._held is None else self._held[self._row_of[items]]

    def scores(self, queries: Tensor, items: np.ndarray) -> np.ndarray:
        """Score each query's own row of [T, C] `items`. `PADDING` scores -inf."""
        filled = np.maximum(items, self.items[0])
        if self._held is None:
            distinct, rows = np.unique(filled, return_inverse=True)
            vectors = self._vectors_of(distinct)
        else:
            vectors, rows = self._held, self._row_of[filled]
        scores = sampled_dot(queries, vectors, torch.from_numpy(rows).to(queries.device))
        return np.where(items == PADDING, np.float32(-np.inf), scores.cpu().numpy())

    def __call__(self, queries: Tensor, k: int, excluded: Jagged | None, allowed: np.ndarray | None = None) -> Top:
        device = queries.device
        best = queries.new_full((len(queries), k), -torch.inf)
        found = torch.full(best.shape, PADDING, device=device)
        for items, vectors in self.parts():
            barred = None
            if allowed is not None:
                kept = allowed[items]
                # Copying a vector costs more than scoring it once.
                if 2 * np.count_nonzero(kept) < len(items):
                    items, vectors = items[kept], vectors[np.flatnonzero(kept)]
                else:
                    barred = torch.from_numpy(np.where(kept, np.float32(0), np.float32(-np.inf))).to(device)
            if not len(items):
                continue
            # A CPU is quickest when the scores fit its cache.
            step = max((1 << 28 if device.type == "cuda" else 1 << 21) // len(items), 1)
            indices = torch.from_numpy(items.astype(np.int64, copy=False)).to(device)
            for start in range(0, len(queries), step):
                rows = slice(start, min(start + step, len(queries)))
                scores = all_dots(queries[rows], vectors)
                if barred is not None:
                    scores += barred
                if excluded is not None:
                    scores[_positions(excluded, rows, items)] = -torch.inf
                values, columns = _highest(scores, min(k, len(items)), best[rows, -1:])
                best[rows], order = torch.cat([best[rows], values], 1).topk(k)
                found[rows] = torch.cat([found[rows], indices[columns]], 1).gather(1, order)
        return Top(found.masked_fill(best == -torch.inf, PADDING).cpu().numpy(), best.cpu().numpy())


class ListSearch(NamedTuple):
    """This search looks for each query only among its own row of [T, C] distinct `items`."""

    exact: ExactSearch
    items: np.ndarray

    def __call__(self, queries: Tensor, k: int, excluded: Jagged | None, allowed: np.ndarray | None = None) -> Top:
        return best_permitted(Top(self.items, self.exact.scores(queries, self.items)), k, excluded, allowed)


def best_permitted(scored: Top, k: int, excluded: Jagged | None, allowed: np.ndarray | None = None) -> Top:
    """Keep the best `k` of each row's items that are allowed and not excluded. The rows need not be in order."""
    barred = np.zeros(scored.items.shape, bool) if allowed is None else ~allowed[scored.items]
    if excluded is not None and len(excluded.values):
        pairs = np.sort((excluded.row_of_value << 32) + excluded.values)
        own = (np.arange(len(barred))[:, None] << 32) + scored.items
        barred |= pairs[np.minimum(pairs.searchsorted(own), len(pairs) - 1)] == own
    return Top.of(scored.items, np.where(barred, np.float32(-np.inf), scored.scores), k)


def _positions(listed: Jagged, rows: slice, items: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the row and the column of each item that some rows list and that is among the sorted `items`."""
    offsets = listed.offsets[rows.start : rows.stop + 1]
    values = listed.values[offsets[0] : offsets[-1]]
    near = np.flatnonzero((values >= items[0]) & (values <= items[-1]))
    columns = items.searchsorted(values[near])
    among = items[columns] == values[near]
    owners = offsets.searchsorted(near[among] + offsets[0], "right") - 1
    return torch.from_numpy(owners), torch.from_numpy(columns[among])


def _highest(scores: Tensor, k: int, floor: Tensor) -> tuple[Tensor, Tensor]:
    """Do as `topk`, unsorted, but for scores that are not above their row's [T, 1] `floor`.

    The best k lie in the k groups of highest maximum, and a maximum is far cheaper.
    """
    size = math.isqrt(scores.shape[1] // k)
    if size < 3:
        return scores.topk(k, sorted=False)
    groups, device = scores.shape[1] // size, scores.device
    maxima = scores[:, : size * groups].unflatten(1, (size, groups)).amax(1)
    chosen = maxima.topk(min(k, int((maxima > floor).sum(1).max())), sorted=False).indices
    members = (chosen[:, None] + groups * torch.arange(size, device=device)[:, None]).flatten(1)
    left_over = torch.arange(size * groups, scores.shape[1], device=device).expand(len(scores), -1)
    columns = torch.cat([members, left_over], 1)
    values, order = scores.gather(1, columns).topk(min(k, columns.shape[1]), sorted=False)
    return values, columns.gather(1, order)
