"""Find out which of the requests to be judged a model has trained on, by reading its training data."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from ...data.dataset import CLEAN_LOG, TRAIN, Dataset
from ...data.features.store import FOLDER, ColumnStore
from ...data.jagged import Jagged
from ...data.prepare.table.overlap import find_overlap
from ...data.schema import USER, Schema

Columns = Callable[[str], Any]
"""Gives a wide table's column, or its first label, by name and as a `ColumnStore` holds it."""


class UserRows(NamedTuple):
    """This describes each user's rows in one split of a log. Times are infinite for a user who has none."""

    sizes: np.ndarray
    first: np.ndarray
    last: np.ndarray

    @classmethod
    def read(cls, data: Dataset, split: int) -> "UserRows":
        """Go through the events and logged requests of prepared data."""
        users = data.schema.feature(USER).size
        rows = cls(np.zeros(users, np.int64), np.full(users, np.inf), np.full(users, -np.inf))
        with pq.ParquetFile(data.files.path(CLEAN_LOG)) as file:
            for batch in file.iter_batches(columns=["user", "time", "split"]):
                chosen = np.asarray(batch["split"]) == split
                user, time = np.asarray(batch["user"])[chosen], np.asarray(batch["time"])[chosen].astype(np.float64)
                np.add.at(rows.sizes, user, 1)
                np.minimum.at(rows.first, user, time)
                np.maximum.at(rows.last, user, time)
        return rows


def column_store(data: Dataset) -> ColumnStore:
    """Open the cleaned columns of a prepared table, after checking them."""
    for name in data.files.names(FOLDER):
        data.files.path(name)
    return ColumnStore(data.folder)


def read_columns(schema: Schema) -> list[str]:
    """Name the columns that a wide table's features are made of."""
    used = {name for feature in schema.features if feature.transform for name in feature.transform.columns}
    return [column.name for column in schema.columns if column.name in used]


def copies_of_training_rows(trained: Dataset, judged: Columns) -> np.ndarray:
    """Mark the judged rows that a table's training split has too, if more do than chance explains."""
    store, schema = column_store(trained), trained.schema
    training = np.flatnonzero(store.read("split") == TRAIN)

    def both(names: list[str]) -> Iterator[Any]:
        for name in names:
            parts = [store.column(schema, name).take(training), judged(name)]
            yield Jagged.concat(parts) if isinstance(parts[0], Jagged) else np.concatenate(parts)

    return find_overlap(both(read_columns(schema)), [], list(both([schema.objective.label])), len(training)).copies


def begin_alike(trained: Dataset, other: Columns) -> bool:
    """Tell whether one of two tables has the other's rows as its first, as after `prepare --append`."""
    store, schema = column_store(trained), trained.schema
    for name in (schema.objective.label, *read_columns(schema)):
        one, two = (c.values if isinstance(c, Jagged) else c for c in (store.column(schema, name), other(name)))
        if not np.array_equal(one[: len(two)], two[: len(one)], equal_nan=one.dtype.kind == "f"):
            return False
    return True
