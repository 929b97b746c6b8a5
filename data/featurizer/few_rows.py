"""A few rows of a wide table, featurised as a file of them would be, but without Arrow where that can be."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from ..features.buckets import NumberReader
from ..features.columns import named_like_an_id
from ..io.cells import Cells
from ..io.source import plain
from ..io.times import few_dates
from ..jagged import Jagged
from ..requests import NUMBERS, Requests, Values
from ..schema import PACKED, Column, Feature, Scope
from ..tally import add_all
from .featurizer import Featurizer
from .remembered import Remembered, cells_of, plain_keys, plain_numbers

Row = Mapping[str, Any]
Columns = dict[str, Any]
"""By name, a sequence of Python values, or Arrow."""
_LISTS = (list, tuple)
_PLAIN_TYPES = {pa.string(), pa.large_string(), pa.bool_(), pa.int32(), pa.int64(), pa.float64()}
_NO_EVENTS = Jagged(np.zeros(0, np.int32), np.zeros(2, np.int64))
_MOST_REMEMBERED = 1_000_000
"""Values of all columns together."""


def columns_of(rows: Sequence[Row], names: Sequence[str]) -> Columns:
    """Return those of the named columns that any row has. A row may leave out its empty cells."""
    try:
        if len(names) > 1:
            return dict(zip(names, zip(*map(itemgetter(*names), rows), strict=True), strict=True))
    except KeyError:
        pass
    given = set(chain.from_iterable(rows))
    return {name: [row.get(name) for row in rows] for name in names if name in given}


def as_cells(values: Any, name: str, missing: Sequence[str]) -> Cells:
    """Turn a column into Arrow. A word for none may stand among numbers."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    return cells_of([None if isinstance(v, str) and v in missing else v for v in values] if missing else values, name)


class FewRows:
    """This encodes the features that are a category or a bucket, and leaves the others to the `PackedEncoder`.

    Threads may share it.
    """

    def __init__(self, featurizer: Featurizer) -> None:
        assert featurizer.packed is not None
        self._packed, self._schema, self._tally = featurizer.packed, featurizer.schema, featurizer.tally
        self._featurizer, schema = featurizer, self._schema
        self._columns = {column.name: column for column in schema.columns}
        self._names = [*self._packed.columns, *(name for name in self._packed.history if name not in self._columns)]
        """The columns that it reads. All but the label must be given."""
        categorical = [name for name in self._packed.columns if self._columns[name].role == "categorical"]
        most = _MOST_REMEMBERED // max(2 * len(categorical), 1)
        self._keys = {name: Remembered(partial(self._keys_of, name), np.uint64, most) for name in categorical}
        self._numeric = [name for name in self._packed.columns if self._columns[name].role == "numeric"]
        self._categories: list[tuple[str, Feature, Remembered]] = []
        self._buckets: list[tuple[str, NumberReader, bool]] = []
        categories, buckets, self._others = list[Feature](), list[Feature](), list[Feature]()
        for feature in schema.features:
            transform = feature.transform
            assert transform is not None
            name, is_column = str(transform.column), not (transform.cross or transform.statistic or transform.part)
            if is_column and name in self._keys and not transform.buckets:
                categories.append(feature)
                self._categories.append(
                    (name, feature, Remembered(partial(self._indices, feature, name), np.int32, most))
                )
            elif is_column and transform.buckets:
                reader = NumberReader(schema.edges[transform.name], feature.knots)
                reader.numbers = self._packed.indices(feature, reader.numbers.astype(np.uint64))
                buckets.append(feature)
                self._buckets.append((name, reader, bool(feature.knots)))
            else:
                self._others.append(feature)
        own, every = [*categories, *buckets], [*categories, *buckets, *self._others]
        self._unknown = np.array([feature.first for feature in own], np.int32)[:, None]
        self._counted = [None if feature.derived else f"unknown values of {feature.source}" for feature in own]
        # A feature's first index tells its place in the schema.
        self._order = np.argsort([feature.first for feature in every if not feature.multi])
        self._order_of_numbers = np.argsort([feature.first for feature in every if feature.knots])

    def __call__(self, rows: Sequence[Row] | pa.Table) -> Requests | None:
        """Featurise some rows, or count nothing and return None if they lack a column or are of several groups."""
        group, count = self._featurizer.schema.group, len(rows)
        names = self._names if group is None or group in self._names else [*self._names, group]
        columns = self._of_arrow(rows, names) if isinstance(rows, pa.Table) else columns_of(rows, names)
        if not all(map(columns.__contains__, self._packed.columns)):
            return None
        if group is not None and not (group in columns and self._are_one_group(columns[group], group)):
            return None
        shape = (count, 1) if group is None else (1, count)
        zeros, candidates = np.zeros(shape[0], np.int32), np.zeros(shape, np.int32)
        features: dict[Scope, Values] = {"candidate": self._encode(columns, count)}
        return Requests(_NO_EVENTS, zeros, zeros, zeros, candidates, candidates, zeros, zeros, features)

    def _of_arrow(self, table: pa.Table, names: Sequence[str]) -> Columns:
        """Python's values stand for Arrow's only where the type tells nothing more."""
        given = dict(zip(table.column_names, table.columns, strict=True))
        columns = {name: given[name] for name in names if name in given}
        return {name: cells.to_pylist() if cells.type in _PLAIN_TYPES else cells for name, cells in columns.items()}

    def _are_one_group(self, groups: Any, name: str) -> bool:
        same = isinstance(groups, _LISTS) and set(map(type, groups)) in ({int}, {str}) and len(set(groups)) == 1
        if not same or plain_keys(groups[:1], exact=True) is None:
            return False
        return not (self._schema.missing and plain(cells_of(groups[:1], name), self._schema.missing).null_count)

    def _encode(self, columns: Columns, rows: int) -> Values:
        read = self._reader(columns, rows)
        indices = [
            remembered(values)
            if isinstance(values := columns[name], _LISTS)
            else self._packed.indices(feature, read(name))
            for name, feature, remembered in self._categories
        ]
        ranks, ranked = [], []
        for name, reader, has_rank in self._buckets:
            values = read(name)
            indices.append(reader.buckets(values))
            if has_rank:
                ranks.append(reader.ranks(values))
                ranked.append(values)
        matrix = np.array(indices, np.int32).reshape(-1, rows)
        numbers = np.where(np.isnan(ranked), 0, np.array(ranks, np.float32)).reshape(-1, rows)
        unknown = (matrix == self._unknown).sum(1).tolist()
        encoded = self._packed.encode(read, self._others) if self._others else {}
        counts = [(name, count) for name, count in zip(self._counted, unknown, strict=True) if name]
        add_all(self._tally, [("rows", rows), *counts])
        for key, own, order in ((PACKED, matrix, self._order), (NUMBERS, numbers, self._order_of_numbers)):
            if len(order):
                encoded[key] = (np.concatenate([own, encoded[key].T]) if key in encoded else own).T.take(order, 1)
        return encoded

    def _reader(self, columns: Columns, rows: int) -> Callable[[str], Any]:
        """Make a function that reads each column once, as `PackedEncoder.read` does."""
        done: dict[str, Any] = {}
        if not self._schema.missing:
            numbers = plain_numbers(list(chain.from_iterable(map(columns.__getitem__, self._numeric))))
            done = {} if numbers is None else dict(zip(self._numeric, numbers.reshape(-1, rows), strict=True))

        def read(name: str) -> Any:
            if name not in done:
                done[name] = self._read(name, columns.get(name, [None] * rows))
            return done[name]

        return read

    def _read(self, name: str, values: Any) -> Any:
        column = self._columns.get(name)
        if column is None or not isinstance(values, _LISTS):
            return self._as_a_file(name, values)
        if name in self._keys:
            return self._keys[name](values)
        found = None
        if not self._schema.missing:
            found = plain_numbers(values) if column.role == "numeric" else _seconds(values, column)
        return self._as_a_file(name, values) if found is None else found

    def _as_a_file(self, name: str, values: Any) -> Any:
        cells, missing = as_cells(values, name, self._schema.missing), self._schema.missing
        return self._packed.read(name, plain(pa.chunked_array(cells).combine_chunks(), missing) if missing else cells)

    def _keys_of(self, name: str, values: list[Any]) -> np.ndarray:
        is_plain = not (self._schema.missing or self._columns[name].booleans)
        keys = plain_keys(values, exact=named_like_an_id(name)) if is_plain else None
        return self._as_a_file(name, values) if keys is None else keys

    def _indices(self, feature: Feature, name: str, values: list[Any]) -> np.ndarray:
        return self._packed.indices(feature, self._keys_of(name, values))


def _seconds(values: Sequence[Any], column: Column) -> np.ndarray | None:
    found = few_dates(values, column.reading) if column.dates and set(map(type, values)) == {str} else None
    return None if found is None else np.array(found[0], np.int64) / 1e6
