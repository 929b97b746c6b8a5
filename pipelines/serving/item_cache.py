"""The finished vectors of the items that a ranker has met, so that it composes each only once."""

import threading
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...modules.ops.fused import take

_BYTES = 256 << 20


class ItemCache:
    """This cache of item vectors takes memory only as it fills, and starts over when full. Threads may share it."""

    def __init__(self, compose: Callable[[np.ndarray], Tensor], items: int, dim: int, device: torch.device) -> None:
        self._compose, self._lock = compose, threading.Lock()
        self._vectors = torch.empty(1 + min(items, _BYTES // (4 * dim)), dim, device=device)
        self._slots, self._used = np.zeros(items, np.int32), 1

    def __call__(self, items: np.ndarray) -> Tensor:
        """Map distinct indices to [U, D]."""
        if len(items) >= len(self._vectors):
            return self._compose(items)
        with self._lock:
            if not (slots := self._slots[items]).all():
                self._add(items, items[slots == 0])
                slots = self._slots[items]
            return take(self._vectors, torch.from_numpy(slots).to(self._vectors.device))

    def _add(self, items: np.ndarray, new: np.ndarray) -> None:
        if self._used + len(new) > len(self._vectors):
            self._slots, self._used, new = np.zeros_like(self._slots), 1, items
        start, self._used = self._used, self._used + len(new)
        self._vectors[start : self._used] = self._compose(new)
        self._slots[new] = np.arange(start, self._used)
