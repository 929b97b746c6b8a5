"""Negatives that a whole batch shares, so that one matrix product scores them for every request."""

import numpy as np
import torch

from ..batch import SharedNegatives
from ..devices import send
from ..hashing import key_of, uniforms
from ..integer_ops import marked
from ..loading.pools import Pools
from ..requests import Requests


class SharedSampler:
    """This sampler makes half of its draws by popularity, and half uniformly over the items with training events."""

    def __init__(self, pools: Pools, counts: np.ndarray, draws: int, repeats: bool) -> None:
        """Unless users come back to items (`repeats`), what a user has had is no negative, as it is never offered."""
        everything = slice(pools.offsets[-2], pools.offsets[-1])
        self._items, self._accept, self._alias = (part[everything] for part in (pools.items, pools.accept, pools.alias))
        self._counts, self._events, self._half, self._repeats = counts, counts.sum(), -(-draws // 2), repeats

    def items(self, key: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted items that `key` draws, and their log chances. A small catalogue is taken whole."""
        size, half = len(self._items), self._half
        if size <= 2 * half:
            return np.asarray(self._items), np.zeros(size, np.float32)
        popular, uniform = (uniforms(key, np.arange(2 * half)) * size).astype(np.int64).reshape(2, half)
        accepted = uniforms(key_of(key, "alias"), np.arange(half)) < self._accept[popular]
        items = np.union1d(np.where(accepted, self._items[popular], self._alias[popular]), self._items[uniform])
        log_missed = half * (np.log1p(-self._counts[items] / self._events) + np.log1p(-1 / size))
        return items, np.log(-np.expm1(log_missed)).astype(np.float32)

    def draw(self, requests: Requests, key: int, device: torch.device) -> SharedNegatives:
        """Draw a step's negatives, as vocabulary indices. A request avoids all items of its own moment.

        The host picks the few items, which are the same on every rank. The device marks who avoids them.
        """
        (drawn, log_chances), events = self.items(key), requests.user_events
        assert events is not None
        items, had = send(drawn, device), send(events.items, device)
        columns = torch.searchsorted(items, had)
        columns = torch.where(items[columns.clamp(max=len(items) - 1)] == had, columns, len(items))
        starts = events.end if self._repeats else events.start
        avoided = marked(columns, send(starts, device), send(events.stop, device), len(items))
        return SharedNegatives(items, send(log_chances, device), avoided)
