"""A fair sample of requests that pass by in parts."""

import numpy as np

from ...data.hashing import key_of, uniforms
from ...data.requests import Requests, RequestSet
from ..explanation.edits import subset


class Sample:
    """A sample keeps the requests whose keys have the lowest hashes, so it does not depend on how they are parted."""

    def __init__(self, size: int, max_history: int) -> None:
        self.size, self._max_history = size, max_history
        self._parts, self._hashes, self._highest = list[Requests](), np.zeros(0), 1.0

    def add(self, requests: RequestSet, keys: np.ndarray) -> None:
        """Offer requests, with an integer for each."""
        hashes = uniforms(key_of("sample"), keys.astype(np.int64))
        chosen = np.flatnonzero((hashes < self._highest) & (requests.candidates.lengths > 0))
        if len(chosen := chosen[np.argsort(hashes[chosen], kind="stable")[: self.size]]):
            self._parts.append(requests.take(chosen, self._max_history)[0])
            self._hashes = np.append(self._hashes, hashes[chosen])
        if len(self._hashes) > 2 * self.size:
            self._trim()

    def _trim(self) -> None:
        kept = np.argsort(self._hashes, kind="stable")[: self.size]
        self._parts, self._hashes = [subset(Requests.concat(self._parts), kept)], self._hashes[kept]
        if len(kept) == self.size:
            self._highest = self._hashes[-1]

    def requests(self) -> Requests:
        """Return the sample, in the order of its hashes. It must have kept some request."""
        self._trim()
        return self._parts[0]
