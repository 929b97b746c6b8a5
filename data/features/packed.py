"""Encode the transformed features of a wide table, whose hashed values share one field."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ..catalogue import Catalogue
from ..io.cells import Cells
from ..jagged import Jagged
from ..requests import NUMBERS, Values
from ..schema import PACKED, Feature, Schema
from ..tally import add_to
from .buckets import normalised
from .columns import read_labels, read_values
from .timeline import usual_times
from .transformer import Transformer

KEYS = f"{PACKED}.keys"


def history_arrays(schema: Schema) -> dict[str, str]:
    """Name, by column, the catalogue's arrays that hold its values for all prepared rows in order of time."""
    used = {name for transform in schema.temporal for name in (schema.time, *transform.columns)}
    names = {c.name: f"{PACKED}.history{number}" for number, c in enumerate(schema.columns) if c.name in used}
    if any(transform.statistic == "rate" for transform in schema.temporal):
        names[schema.objective.label] = f"{PACKED}.labels"
    return names


def indices_of(keys: Any, known: np.ndarray, first: int) -> Any:
    """Number keys from `first` by the feature's sorted `known` keys, whose first stands for the unknown value."""
    if isinstance(keys, Jagged):
        return Jagged(indices_of(keys.values, known, first), keys.offsets)
    at = np.minimum(known[1:].searchsorted(keys) + 1, len(known) - 1)
    return (first + at * (known[at] == keys)).astype(np.int32)


class PackedEncoder:
    """This encoder gives raw rows the values that training saw, and counts those that it did not in `tally`."""

    def __init__(self, schema: Schema, catalogue: Catalogue, tally: Counter[str]) -> None:
        self._schema, self._tally, self._keys = schema, tally, catalogue.array(KEYS)
        self._temporal = list({transform.source: transform for transform in schema.temporal}.values())
        self.history = {column: catalogue.array(name) for column, name in history_arrays(schema).items()}
        used = {name for f in schema.features if f.transform for name in f.transform.columns} | self.history.keys()
        self.columns = [column.name for column in schema.columns if column.name in used]

    @cached_property
    def _history_end(self) -> float:
        return usual_times(self.history[str(self._schema.time)])[-1]

    def __call__(self, table: pa.Table) -> Values:
        """Encode every row. Temporal features see the prepared rows, and the earlier rows of `table`."""
        names = table.column_names
        return self.encode(cache(lambda name: self.read(name, table[name] if name in names else pa.nulls(len(table)))))

    def read(self, name: str, cells: Cells) -> Any:
        """Read one of the `columns`, or the label, as `encode` takes it."""
        schema = self._schema
        if name == schema.objective.label:
            return read_labels(cells, schema.objective)
        return read_values(cells, schema.column(name), schema.separator)

    def encode(self, column: Callable[[str], Any], features: Sequence[Feature] | None = None) -> Values:
        """Encode rows whose columns are read already, for all features or for some."""
        schema = self._schema
        transformer = Transformer(schema, column, history=self.history)
        values: Values = {}
        matrices: dict[str, list[np.ndarray]] = {PACKED: [], NUMBERS: []}
        for feature in schema.features if features is None else features:
            assert feature.transform
            indices = self._counted(feature, transformer.keys(feature.transform))
            if feature.multi:
                values[feature.key] = indices
            else:
                matrices[PACKED].append(indices)
            if feature.knots:
                matrices[NUMBERS].append(normalised(transformer.numbers(feature.transform), feature.knots))
        for statistic in self._temporal:
            times, since = column(str(schema.time)), self._history_end
            given = times[~np.isnan(column(schema.objective.label))] if statistic.statistic == "rate" else times
            starts, first_given = times - (statistic.window or 0), np.nanmin(given, initial=np.inf)
            add_to(
                self._tally,
                f"unknown pasts of {statistic.source}",
                int(((starts > since) & (starts < first_given)).sum()),
            )
        return values | {key: np.stack(columns, 1) for key, columns in matrices.items() if columns}

    def indices(self, feature: Feature, keys: Any) -> Any:
        """Return the indices of a feature's keys."""
        return indices_of(keys, self._keys[feature.first : feature.first + feature.size], feature.first)

    def _counted(self, feature: Feature, keys: Any) -> Any:
        indices = self.indices(feature, keys)
        if not (feature.derived or feature.multi):
            add_to(self._tally, f"unknown values of {feature.source}", int((indices == feature.first).sum()))
        return indices
