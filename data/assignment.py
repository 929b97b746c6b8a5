"""The row assignment: which table rows each vocabulary index reads. It belongs to a run."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import load_array, save_array
from .partition import Partition
from .vocabulary import UNKNOWN

FOLDER = "rows"
RESERVED_OWN_ROWS = 2
POPULARITY_BUCKETS = 63


def _dealt(size: int) -> np.ndarray:
    """Order `size` places so that any first few lie evenly among them, by steps of the golden section."""
    stride = round(0.618034 * size)
    while math.gcd(stride, size) > 1:
        stride += 1
    return np.arange(size) * stride % max(size, 1)


def _numbers(counts: np.ndarray, group: int) -> np.ndarray:
    """Number ids from 1. Whole groups that share a row change places, but for the first and a last short one."""
    numbers = np.arange(1, len(counts) + 1)
    moved = slice(group - 1, max(len(numbers) - (len(numbers) + 1) % group, group - 1))
    groups = numbers[moved].reshape(-1, group)
    by_events = np.argsort(-counts[moved].reshape(-1, group).sum(1), kind="stable")
    groups[by_events] = groups[_dealt(len(groups))]
    return numbers


def assign_rows(order: np.ndarray, counts: np.ndarray, own_rows: int, group: int = 1) -> np.ndarray:
    """Return [indices, 2]: each index's number for the partition, and its row in the table of own rows.

    `order` lists the indices that have training events. The others share number 0 with the unknown id, whose vector
    is trained. Own row 0 is shared by all that have none; the unknown id and the most frequent ones get the rest.

    `group` ids share a row of the first table. Ranks hold equal blocks of a sharded table, so frequent rows are dealt
    out over the whole of it.
    """
    assignment = np.zeros((len(counts), 2), np.int32)
    assignment[order, 0] = _numbers(counts[order], group)
    if own_rows:
        assignment[counts == 0, 1] = assignment[UNKNOWN, 1] = 1
        frequent = order[np.argsort(-counts[order], kind="stable")[: own_rows - RESERVED_OWN_ROWS]]
        assignment[frequent, 1] = RESERVED_OWN_ROWS + _dealt(len(frequent))
    return assignment


def with_fallbacks(assignment: np.ndarray, added: int) -> np.ndarray:
    """Add indices that read the rows of the unknown id."""
    return np.concatenate([assignment, np.tile(assignment[UNKNOWN], (added, 1))])


def extend_rows(assignment: np.ndarray, counts: np.ndarray, own_rows: int, own_events: int | None) -> np.ndarray:
    """Give the next numbers to indices that now have training events, and the next own rows to those with enough."""
    extended = with_fallbacks(assignment, len(counts) - len(assignment))
    new = np.flatnonzero((counts[1:] > 0) & (extended[1:, 0] == 0)) + 1
    extended[new, 0], extended[new, 1] = assignment[:, 0].max() + 1 + np.arange(len(new)), 0
    if own_events is not None:
        promoted = np.flatnonzero((counts >= own_events) & (extended[:, 1] == 0))
        extended[promoted, 1] = own_rows + np.arange(len(promoted))
    return extended


def assign_popularity(counts: np.ndarray) -> np.ndarray:
    """Return the [items, 2] assignment that numbers an item by its count's half-octave, or 0 if the count is 0."""
    assignment = np.zeros((len(counts), 2), np.int32)
    assignment[counts > 0, 0] = np.minimum(1 + 2 * np.log2(counts[counts > 0]), POPULARITY_BUCKETS)
    return assignment


def write_assignment(parent: Path, field: str, assignment: np.ndarray) -> None:
    """Save a field's [indices, 2] assignment under `parent`."""
    (parent / FOLDER).mkdir(exist_ok=True)
    save_array(parent / FOLDER / f"{field}.npy", assignment)


def read_assignment(parent: Path, field: str, in_memory: bool = False) -> np.ndarray:
    """Memory-map or read the assignment that `write_assignment` saved."""
    return load_array(parent / FOLDER / f"{field}.npy", in_memory)


@dataclass(frozen=True)
class RowMap:
    """A row map takes one field's vocabulary indices to the rows of its tables."""

    assignment: np.ndarray
    partition: Partition
    tables: dict[str, int]
    """This gives each table's size by name: one table for each part, then the table of own rows if there is one."""

    def rows(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Map [n] vocabulary indices to the [n] rows that they read in each table."""
        return self.split(*self.assignment.take(indices, 0).T.astype(np.int64, order="C"))

    def split(self, number: Any, own: Any) -> dict[str, Any]:
        """Map the two columns of the assignment, as arrays or tensors, to the rows that they read in each table."""
        return dict(zip(self.tables, [*self.partition.split(number), own], strict=False))
