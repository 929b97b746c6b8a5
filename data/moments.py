"""A moment is a run of a user's simultaneous events. With `--ties file`, every event is a moment of its own."""

from collections.abc import Callable

import numpy as np


def tied_events(owners: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Mark each event that has the owner and the time of the one before it."""
    tied = np.zeros(len(times), bool)
    tied[1:] = (owners[1:] == owners[:-1]) & (times[1:] == times[:-1])
    return tied


def moment_starts(tied: np.ndarray) -> np.ndarray:
    """Return, for each event, the index of the first event of its moment."""
    return np.maximum.accumulate(np.where(tied, 0, np.arange(len(tied))))


def canonical_order(tied: np.ndarray, keys_at: Callable[[np.ndarray], list[np.ndarray]]) -> np.ndarray:
    """Return the permutation that sorts the events of each moment by their keys, the first key foremost.

    `keys_at(indices)` hashes the text of those events' cells, so the order depends on no file and no vocabulary.
    """
    order, accompanied = np.arange(len(tied)), tied.copy()
    accompanied[:-1] |= tied[1:]
    members = np.flatnonzero(accompanied)
    if len(members):
        order[members] = members[np.lexsort([*reversed(keys_at(members)), np.cumsum(~tied[members])])]
    return order
