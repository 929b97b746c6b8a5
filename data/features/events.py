"""The rules for a user's events that preparing and ranking share."""

from collections.abc import Iterable
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import QuorankError
from ..hashing import combined, numbered
from ..io.cells import Cells, numbers_of
from ..io.lists import is_list, split_cells
from ..jagged import Jagged, list_lengths
from ..moments import moment_starts
from ..schema import PREFIXES, Feature
from .columns import MISSING, keys_of

_EXACT_IN_FLOAT32 = 2**24


def cell_keys(cells: Cells, name: str) -> np.ndarray:
    """Hash each cell, which may hold a list, to 64 bits. The missing values of a list do not count."""
    if not is_list(cells):
        return keys_of(cells, name, exact=True)
    inner = keys_of(pc.list_flatten(cells), name, exact=True)
    lists = Jagged.from_lengths(inner, list_lengths(cells)).keep(inner != MISSING)
    keys, rows = np.full(len(cells), MISSING), lists.row_of_value
    places = np.arange(len(rows)) - lists.offsets[rows]
    np.add.at(keys, rows, combined(lists.values, places.astype(np.uint64)))
    return keys


def value_keys(feature: Feature, cells: Cells, rounded: bool = False) -> np.ndarray:
    """Hash each cell of a feature by its value, so that the numbers `31` and `31.00` have one key.

    If they are `rounded`, so have `0.1` and the float32 that a file holds for it. Whole numbers stay apart.
    """
    what = f"{PREFIXES[feature.scope]} column {feature.column!r}"
    if pa.types.is_nested(cells.type.value_type if is_list(cells) else cells.type):
        raise QuorankError(f"{what} has type {cells.type}; a feature holds text, numbers or lists of them")
    if feature.kind == "numeric":
        numbers = np.array(numbers_of(cells, what))
        if rounded:
            small = abs(numbers) < _EXACT_IN_FLOAT32
            numbers[small] = numbers[small].astype(np.float32)
        numbers += 0.0  # This turns -0.0 into 0.0.
        return np.where(np.isnan(numbers), MISSING, ~numbers.view(np.uint64))
    return cell_keys(split_cells(cells, feature.separator, what) if feature.kind == "multi" else cells, feature.column)


def duplicate_events(pairs: np.ndarray, times: np.ndarray, features: Iterable[tuple[Feature, Cells]]) -> np.ndarray:
    """Mark each event that has the time, the features and the 64-bit key of user and item of an earlier one."""
    return copies(event_marks(pairs, features), times)


def event_marks(pairs: np.ndarray, features: Iterable[tuple[Feature, Cells]]) -> np.ndarray:
    """Hash all that tells events of one time apart: the 64-bit key of user and item, and the features."""
    return reduce(combined, [value_keys(feature, cells, rounded=True) for feature, cells in features], pairs)


def copies(marks: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Find the events that have the mark and the time of an earlier one."""
    numbers = numbered(combined(marks, times.view(np.uint64)))[0]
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


def exact_times(cells: Cells, times: np.ndarray) -> np.ndarray:
    """Return the `times` that were read from cells, or for timestamps their own ticks, which may be finer."""
    return np.asarray(cells.cast(pa.int64()).fill_null(0)) if pa.types.is_timestamp(cells.type) else times


def event_gaps(times: Jagged, tied: np.ndarray) -> np.ndarray:
    """Measure the time to each event from the moment before its own. `tied` marks the events that continue one."""
    rows = times.row_of_value
    return time_gaps(times, rows, moment_starts(tied) - times.offsets[rows], times.values)
