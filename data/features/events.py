"""The rules for a user's events that preparing and ranking share."""

from collections.abc import Iterable
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..hashing import combined, numbered
from ..io.cells import Cells, is_list
from ..jagged import Jagged
from .columns import keys_of


def cell_keys(cells: Cells, name: str) -> np.ndarray:
    """Hash each cell, which may hold a list, to 64 bits."""
    if is_list(cells):
        cells = pc.binary_join(cells.cast(pa.list_(pa.string())), "\x1f")
    return keys_of(cells, name, exact=True)


def duplicate_events(pairs: np.ndarray, times: np.ndarray, features: Iterable[Cells]) -> np.ndarray:
    """Mark each event that has the time, the features and the 64-bit key of user and item of an earlier one."""
    columns = [pairs, times.view(np.uint64), *(cell_keys(cells, "an event feature") for cells in features)]
    numbers = numbered(reduce(combined, columns))[0]
    return np.diff(np.maximum.accumulate(numbers), prepend=-1) == 0


def events_before(times: Jagged, rows: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Count the ascending times of each given row that are strictly earlier than its moment, by binary search."""
    low, high = times.offsets[rows], times.offsets[rows + 1]
    while (searching := np.flatnonzero(low < high)).size:
        middle = (low[searching] + high[searching]) // 2
        earlier = times.values[middle] < moments[searching]
        low[searching[earlier]], high[searching[~earlier]] = middle[earlier] + 1, middle[~earlier]
    return low - times.offsets[rows]


def time_gaps(times: Jagged, rows: np.ndarray, ends: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Measure the time to each moment from the last of its row's first `ends` events, or give NaN if there is none."""
    gaps, some = np.full(len(rows), np.nan), ends > 0
    gaps[some] = moments[some] - times.values[times.offsets[rows[some]] + ends[some] - 1]
    return gaps


def event_gaps(times: Jagged) -> np.ndarray:
    """Measure the time to each event from the one before it in its row."""
    rows = times.row_of_value
    return time_gaps(times, rows, np.arange(len(rows)) - times.offsets[rows], times.values)
