"""A fair sample of requests that pass by in batches."""

import numpy as np

from ...data.hashing import key_of, uniforms
from ...data.jagged import Jagged
from ...data.requests import PADDING, Requests, RequestSet
from ...data.settings import MAX_HISTORY


def subset(requests: Requests, chosen: np.ndarray) -> Requests:
    """Make a batch of some of a batch's requests."""
    mask = requests.candidates != PADDING
    unpadded = RequestSet(
        requests.sequences,
        requests.sequence,
        requests.end,
        requests.user,
        Jagged.from_padded(requests.candidates, mask),
        requests.labels[mask],
        requests.source,
        requests.past_events,
        requests.features,
    )
    return unpadded.take(chosen, MAX_HISTORY)[0]


class Sample:
    """A sample keeps the requests whose keys have the lowest hashes, so it does not depend on how they are batched."""

    def __init__(self, size: int) -> None:
        self._size, self._parts, self._hashes = size, list[Requests](), np.zeros(0)
        self._highest = 1.0

    def add(self, requests: Requests, keys: np.ndarray) -> None:
        """Offer a batch, with an integer for each request."""
        hashes = uniforms(key_of("sample"), keys.astype(np.int64))
        if len(chosen := np.flatnonzero(hashes < self._highest)):
            self._parts.append(subset(requests, chosen))
            self._hashes = np.append(self._hashes, hashes[chosen])
        if len(self._hashes) > 4 * self._size:
            self._trim()

    def _trim(self) -> None:
        kept = np.argsort(self._hashes, kind="stable")[: self._size]
        self._parts, self._hashes = [subset(Requests.concat(self._parts), kept)], self._hashes[kept]
        if len(kept) == self._size:
            self._highest = self._hashes[-1]

    def requests(self) -> Requests:
        """Return the sample, in the order of its hashes. At least one request must have been offered."""
        self._trim()
        return self._parts[0]
