"""Turn columns about items, users and context into fields. Buckets and counts come from training events only."""

import re
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..catalogue import Catalogue
from ..errors import QuorankError
from ..fields import Field, Kind, Owner, is_list, labels_of, numbers_of
from ..source import Source
from ..vocabulary import Column, Vocabulary, as_text

_BUCKETS = 32
_KINDS = [kind for kind in get_args(Kind) if kind != "id"]


@dataclass(frozen=True)
class Feature:
    """A column that the user asked for, or left to us."""

    owner: Owner
    column: str
    kind: Kind | None = None
    asked_for: bool = True

    @classmethod
    def parse(cls, owner: Owner, spec: str) -> "Feature":
        column, _, kind = spec.rpartition(":")
        return cls(owner, column, kind) if kind in _KINDS else cls(owner, spec)

    @property
    def name(self) -> str:
        """Safe as a file, module and setting name."""
        return f"{self.owner}_" + re.sub(r"[\W_]+", "_", self.column.lower()).strip("_")


def _infer_kind(values: Column, separator: str) -> Kind:
    if is_list(values):
        return "multi"
    text = labels_of(values, "a feature column").drop_null()
    if pc.any(pc.match_substring(text, separator)).as_py():
        return "multi"
    if pc.count_distinct(text).as_py() <= _BUCKETS or pc.any(pc.match_substring_regex(text, r"^0\d+$")).as_py():
        return "categorical"
    try:
        numbers_of(values, "")
    except QuorankError:
        return "categorical"
    return "numeric"


def _quantiles(values: np.ndarray, weights: np.ndarray) -> tuple[float, ...]:
    usable = np.isfinite(values) & (weights > 0)
    if not usable.any():
        return ()
    levels = np.arange(1, _BUCKETS) / _BUCKETS
    return tuple(
        np.unique(np.quantile(values[usable], levels, weights=weights[usable], method="inverted_cdf")).tolist()
    )


def add_field(catalogue: Catalogue, feature: Feature, values: Column, events: np.ndarray, separator: str) -> str:
    """Add a field whose cell `i` has `events[i]` training events. Return a line for the report."""
    if feature.name in catalogue.fields:
        raise QuorankError(f"two {feature.owner} columns are both named like {feature.column!r}; use or keep only one")
    kind = feature.kind or _infer_kind(values, separator)
    field = Field(name=feature.name, owner=feature.owner, kind=kind, column=feature.column, separator=separator)
    if kind == "numeric":
        weights = events if feature.owner == "context" else np.minimum(events, 1)
        field = field.model_copy(
            update={"edges": _quantiles(numbers_of(values, f"column {feature.column!r}"), weights)}
        )
        vocabulary, size = None, len(field.edges) + 2
    else:
        tokens = field.tokens(values)[0].drop_null()
        vocabulary = Vocabulary.of(pc.unique(tokens).sort())
        size = len(vocabulary.ids) + 1
        if not feature.asked_for and (size == 1 or size > max(len(tokens) / 2, _BUCKETS)):
            return f"{feature.owner} column {feature.column!r} is not used: its values are hardly ever shared"
    cells = field.encode(values, vocabulary)
    counts = np.bincount(cells.values, events[cells.row_of_value], minlength=size)
    catalogue.add(field, counts, vocabulary, None if feature.owner == "context" else cells)
    return f"{feature.owner} column {feature.column!r}: {kind}, {size - 1:,} values"


class AttributeFile:
    """A file with one row for each item, or for each user."""

    def __init__(self, source: Source, id_column: str, features: list[Feature]) -> None:
        self._location = source.location
        self.features = features
        self._table = source.read([id_column, *(feature.column for feature in features)])
        self.ids = as_text(self._table[id_column], f"{source.location}: column {id_column!r}")

    def add_fields(self, catalogue: Catalogue, owner: str, separator: str) -> list[str]:
        counts = catalogue.counts(owner)
        indices = catalogue.vocabulary(owner).encode(self.ids)
        described = np.count_nonzero(counts[np.unique(indices)])
        if described == 0:
            example = self.ids[0] if len(self.ids) else "it has no rows"
            raise QuorankError(
                f"{self._location} describes no {owner} of the log; are its ids ({example}) spelled the same?"
            )
        row_of = np.full(len(counts), -1)
        row_of[indices] = np.arange(len(indices))
        row_of[0] = -1
        notes = [
            f"{self._location} describes {described:,} of {np.count_nonzero(counts):,} {owner}s with training events"
        ]
        for feature in self.features:
            column = self._table[feature.column]
            self._check_repeats(feature, column, indices, row_of)
            notes.append(
                add_field(catalogue, feature, column.take(pa.array(row_of, mask=row_of < 0)), counts, separator)
            )
        return notes

    def _check_repeats(self, feature: Feature, column: Column, indices: np.ndarray, row_of: np.ndarray) -> None:
        repeats = np.flatnonzero((row_of[indices] != np.arange(len(indices))) & (indices > 0))
        kept = column.take(row_of[indices[repeats]]).to_pylist()
        for row, one, other in zip(repeats, column.take(repeats).to_pylist(), kept, strict=True):
            if repr(one) != repr(other):
                raise QuorankError(
                    f"{self._location} gives {feature.owner} {self.ids[row]} two values of {feature.column!r}, "
                    f"{one!r} and {other!r}; keep one row for each {feature.owner}"
                )
