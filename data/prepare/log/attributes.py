"""Turn columns about items, users and context into fields. Buckets and counts come from training events only."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import cast, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...catalogue import Catalogue
from ...dataset import Dataset
from ...errors import QuorankError
from ...io.cells import BRACKETED, Cells, are_numbers, as_text, category_text, is_list, numbers_of, share_like
from ...io.source import Source
from ...schema import Field, Kind, Owner
from ...vocabulary import UNKNOWN, Vocabulary

_BUCKETS = 32
_KINDS = [kind for kind in get_args(Kind) if kind != "id"]


@dataclass(frozen=True)
class Attribute:
    """A column that the user asked for, or left to us."""

    owner: Owner
    column: str
    kind: Kind | None = None
    asked_for: bool = True

    @classmethod
    def parse(cls, owner: Owner, spec: str) -> "Attribute":
        column, _, kind = spec.rpartition(":")
        return cls(owner, column, cast(Kind, kind)) if kind in _KINDS else cls(owner, spec)

    @classmethod
    def of(cls, field: Field) -> "Attribute":
        return cls(field.owner, field.column, field.kind)

    @property
    def name(self) -> str:
        """Safe as a file, module and setting name."""
        return f"{self.owner}_" + re.sub(r"[\W_]+", "_", self.column.lower()).strip("_")


def _infer_kind(values: Cells, separator: str) -> Kind:
    if is_list(values):
        return "multi"
    text = category_text(values, "a feature column").drop_null()
    if pc.any(pc.match_substring(text, separator)).as_py() or share_like(text, BRACKETED) > 0.9:
        return "multi"
    numeric = pa.types.is_temporal(values.type) or pa.types.is_floating(values.type) or are_numbers(text)
    return "numeric" if numeric and pc.count_distinct(text).as_py() > _BUCKETS else "categorical"


def _quantiles(values: np.ndarray, weights: np.ndarray) -> tuple[float, ...]:
    usable = np.isfinite(values) & (weights > 0)
    if not usable.any():
        return ()
    levels = np.arange(1, _BUCKETS) / _BUCKETS
    return tuple(
        np.unique(np.quantile(values[usable], levels, weights=weights[usable], method="inverted_cdf")).tolist()
    )


@dataclass(frozen=True)
class FieldMaker:
    catalogue: Catalogue
    separator: str
    earlier: Catalogue | None
    """A field that it has keeps its kind, buckets and indices."""

    def add(self, feature: Attribute, values: Cells, events: np.ndarray) -> str:
        """Add a field whose cell `i` has `events[i]` training events. Return a line for the report."""
        name, label = feature.name, f"{feature.owner} column {feature.column!r}"
        if name in self.catalogue.fields:
            raise QuorankError(f"two {feature.owner} columns are named like {feature.column!r}; use only one")
        cell = values.type.value_type if is_list(values) else values.type
        if pa.types.is_nested(cell) or pa.types.is_binary(cell) or pa.types.is_large_binary(cell):
            if feature.asked_for:
                raise QuorankError(f"{label} has type {values.type}; a feature holds text, numbers or lists of them")
            return f"{label} is not used: it has type {values.type}"
        earlier = self.earlier if self.earlier and name in self.earlier.fields else None
        field = earlier.fields[name] if earlier else self._fit(feature, values, events)
        vocabulary, size = None, len(field.edges) + 2
        if field.kind != "numeric":
            tokens = field.tokens(values)[0].drop_null()
            vocabulary = (earlier.vocabulary(name) if earlier else Vocabulary.empty()).extended(tokens)
            size = len(vocabulary.ids) + 1
            if not feature.asked_for and (size == 1 or size > max(len(tokens) / 2, _BUCKETS)):
                return f"{label} is not used: its values are hardly ever shared"
        cells = field.encode(values, vocabulary)
        counts = np.bincount(cells.values, events[cells.row_of_value], minlength=size)
        self.catalogue.add(field, counts, vocabulary, None if feature.owner == "context" else cells)
        return f"{label}: {field.kind}, {size - 1:,} values"

    def _fit(self, feature: Attribute, values: Cells, events: np.ndarray) -> Field:
        kind, edges = feature.kind or _infer_kind(values, self.separator), ()
        if kind == "numeric":
            weights = events if feature.owner == "context" else np.minimum(events, 1)
            edges = _quantiles(numbers_of(values, f"column {feature.column!r}"), weights)
        return Field(
            name=feature.name,
            owner=feature.owner,
            kind=kind,
            column=feature.column,
            edges=edges,
            separator=self.separator,
        )


def by_index(values: Cells, indices: np.ndarray, size: int) -> Cells:
    """Put each value at its index, a later one over an earlier one, and nulls elsewhere."""
    row_of = np.full(size, -1)
    row_of[indices] = np.arange(len(indices))
    row_of[UNKNOWN] = -1
    return values.take(pa.array(row_of, mask=row_of < 0))


@dataclass(frozen=True)
class AttributeFile:
    """A row for each item, or for each user. Prepared data keeps a copy, for a later --append."""

    label: str
    features: list[Attribute]
    table: pa.Table
    """The column `id`, and one for each feature under its field's name."""

    @classmethod
    def read(
        cls, source: Source, key: str, features: list[Attribute], stored: "AttributeFile | None"
    ) -> "AttributeFile":
        read = source.read([key, *(feature.column for feature in features)])
        ids = as_text(read[key], f"{source.location}: column {key!r}")
        table = pa.table({"id": ids, **{feature.name: read[feature.column] for feature in features}})
        table = table.filter(table["id"].is_valid())
        _check_repeats(source.location, table, features)
        if stored is not None:
            try:
                table = pa.concat_tables([stored.table, table.cast(stored.table.schema)])
            except pa.ArrowException as error:
                raise QuorankError(
                    f"{source.location} does not have the earlier file's column types: {error}"
                ) from error
        return cls(PurePosixPath(source.location).name, features, table)

    @classmethod
    def stored(cls, data: Dataset, owner: Owner) -> "AttributeFile | None":
        if not (data.folder / f"{owner}s.parquet").exists():
            return None
        table = pq.ParquetFile(data.folder / f"{owner}s.parquet").read()
        return cls(
            f"the earlier {owner} file", [Attribute.of(data.catalogue.fields[n]) for n in table.column_names[1:]], table
        )

    def add_fields(self, maker: FieldMaker, owner: Owner, folder: Path) -> list[str]:
        counts, ids = maker.catalogue.counts(owner), self.table["id"]
        indices = maker.catalogue.vocabulary(owner).encode(ids)
        described, trained = np.count_nonzero(counts[np.unique(indices)]), np.count_nonzero(counts)
        if trained and not described:
            example = f"are its ids, such as {ids[0]}, spelled the same?" if len(ids) else "it has no ids"
            raise QuorankError(f"{self.label} describes no {owner} of the log; {example}")
        notes = [f"{self.label} describes {described:,} of the {trained:,} {owner}s with training events"]
        notes += [maker.add(f, by_index(self.table[f.name], indices, len(counts)), counts) for f in self.features]
        latest = len(indices) - 1 - np.unique(indices[::-1], return_index=True)[1]
        used = [name for name in self.table.column_names if name in ("id", *maker.catalogue.fields)]
        pq.write_table(self.table.select(used).take(latest), folder / f"{owner}s.parquet", compression="zstd")
        return notes


def _check_repeats(location: str, table: pa.Table, features: list[Attribute]) -> None:
    first = np.asarray(pc.index_in(table["id"], table["id"].combine_chunks()))
    repeats = np.flatnonzero(first != np.arange(len(table)))
    for one, other in zip(table.take(first[repeats]).to_pylist(), table.take(repeats).to_pylist(), strict=True):
        for feature in (feature for feature in features if repr(one[feature.name]) != repr(other[feature.name])):
            raise QuorankError(
                f"{location} gives {feature.owner} {one['id']} two values of {feature.column!r}, "
                f"{one[feature.name]!r} and {other[feature.name]!r}; keep one row for each {feature.owner}"
            )
