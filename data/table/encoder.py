"""Turn raw rows into what training saw. Everything that it needs is in the catalogue folder, which exports carry."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..catalogue import FOLDER, mapped
from ..encoding import ENOUGH_TO_JUDGE
from ..errors import QuorankError
from ..features.buckets import normalised
from ..features.columns import MISSING, keys_of, named_like_an_id, read_labels, read_values
from ..features.transformer import Transformer
from ..hashing import numbered
from ..io.source import Source
from ..jagged import Jagged
from ..settings import TextFormat
from ..transforms import Transform
from .rows import Rows
from .schema import CELL, Fitted, Schema

KEYS = f"{CELL}.keys.npy"


def history_files(schema: Schema) -> dict[str, str]:
    """By column, the file with its values for all prepared rows in order of time."""
    used = {name for feature in schema.temporal for name in (schema.time, *feature.columns)}
    files = {c.name: f"{CELL}.history{place}.npy" for place, c in enumerate(schema.columns) if c.name in used}
    rates = any(feature.statistic == "rate" for feature in schema.temporal)
    return files | {schema.target.column: f"{CELL}.labels.npy"} if rates else files


def numeric_sources(schema: Schema) -> dict[str, Transform]:
    """One for each of a row's numbers."""
    return {f.feature.source: f.feature for f in schema.fitted if f.feature.buckets and not f.derived}


def indices_of(keys: Any, known: np.ndarray, fitted: Fitted) -> Any:
    """`known` holds the feature's sorted keys, after a place for its unknown value."""
    if isinstance(keys, Jagged):
        return Jagged(indices_of(keys.values, known, fitted), keys.offsets)
    at = np.minimum(known[1:].searchsorted(keys) + 1, len(known) - 1)
    return (fitted.first + at * (known[at] == keys)).astype(np.int32)


def request_numbers(group_keys: np.ndarray) -> np.ndarray:
    """Groups in order of appearance. A row that has no group stands alone."""
    return numbered(np.where(group_keys == MISSING, np.arange(len(group_keys), dtype=np.uint64), group_keys))[0]


class TableEncoder:
    def __init__(self, parent: Path, schema: Schema) -> None:
        self.schema, self.tally = schema, Counter[str]()
        self._keys = mapped(parent / FOLDER / KEYS)
        self._history = {name: mapped(parent / FOLDER / file) for name, file in history_files(schema).items()}
        used = {name for fitted in schema.fitted for name in fitted.feature.columns} | self._history.keys()
        self.needed = [column.name for column in schema.columns if column.name in used | {schema.group}]
        self.ids = [c.name for c in schema.columns if c.role == "id" or named_like_an_id(c.name)]
        """The columns that tell a reader which row is which."""

    def open(self, location: str | Path, text: TextFormat | None, labelled: bool) -> tuple[Source, list[str]]:
        """Return the file and the columns to read: those needed, its ids, and the labels if they have a use."""
        source, label = Source(location, self.needed, text), self.schema.target.column
        optional = [*self.ids, *[label] * (label in self._history)]
        names = [*self.needed, *[label] * labelled, *filter(source.has, optional)]
        for name in names:
            source.require(name)
        return source, list(dict.fromkeys(names))

    def __call__(self, table: pa.Table) -> tuple[Rows, np.ndarray]:
        """Return the rows, and the number of each one's request."""
        schema = self.schema
        for name in set(self.needed) - set(table.column_names):
            raise QuorankError(f"the rows have no column {name!r}. Their columns are: {table.column_names}")

        @cache
        def column(name: str) -> Any:
            if name != schema.target.column:
                return read_values(table[name], schema.column(name), schema.separator)
            given = name in table.column_names
            return read_labels(table[name], schema.target) if given else np.full(len(table), np.nan)

        transformer = Transformer(schema, column, history=self._history)
        cells = [
            indices_of(transformer.keys(f.feature), self._keys[f.first : f.first + f.size], f) for f in schema.fitted
        ]
        self.tally["rows"] += len(table)
        for fitted, indices in zip(schema.fitted, cells, strict=True):
            if not (fitted.derived or fitted.multi):
                self.tally[f"unknown values of {fitted.feature.source}"] += int((indices == fitted.first).sum())
        for feature in {feature.source: feature for feature in schema.temporal}.values():
            times, since = column(str(schema.time)), self._history[str(schema.time)][-1]
            given = times[~np.isnan(column(schema.target.column))] if feature.statistic == "rate" else times
            starts, first_given = times - (feature.window or 0), np.nanmin(given, initial=np.inf)
            self.tally[f"unknown pasts of {feature.source}"] += int(((starts > since) & (starts < first_given)).sum())
        numbers = [
            normalised(transformer.numbers(f), schema.knots[name]) for name, f in numeric_sources(schema).items()
        ]
        singles = [indices for indices in cells if not isinstance(indices, Jagged)]
        rows = Rows(
            _matrix(singles, len(table), np.int32), _matrix(numbers, len(table), np.float32), cells[len(singles) :]
        )
        if schema.group is None:
            return rows, np.arange(len(table))
        return rows, request_numbers(keys_of(table[schema.group], schema.group, exact=True))


def _matrix(columns: list[np.ndarray], rows: int, dtype: type) -> np.ndarray:
    return np.stack(columns, 1) if columns else np.zeros((rows, 0), dtype)


def require_known_values(tally: Mapping[str, int], schema: Schema, location: str) -> None:
    """Fallbacks alone would give scores that look right and mean little."""
    names = schema.named("categorical")
    strange = [
        name for name in names if tally.get(f"unknown values of {name}") == tally.get("rows", 0) >= ENOUGH_TO_JUDGE
    ]
    if len(strange) > max(len(names) / 2, 1):
        raise QuorankError(f"{location}: the model knows no value of {', '.join(strange)}; spell them as in training")
