"""Encode the cells of a log model's ids and features, and count those that it does not know."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pyarrow as pa

from ..catalogue import Catalogue
from ..features.kinds import encode_features, kind_of
from ..io.cells import Cells
from ..jagged import Jagged
from ..requests import Values
from ..schema import GAP, ITEM, USER, Feature, Schema, Scope
from ..tally import add_all
from ..vocabulary import UNKNOWN
from .ids import IdLookup

Matches = dict[str, tuple[np.ndarray, np.ndarray]]
"""By column, how many values each cell has, and how many of those the model knows."""


class CellEncoder:
    """A cell encoder gives ids and features the indices and numbers that `prepare` gave them."""

    def __init__(self, schema: Schema, catalogue: Catalogue, tally: Counter[str]) -> None:
        self.schema, self.tally, self._catalogue = schema, tally, catalogue
        self.features: dict[Scope, list[Feature]] = {s: schema.of(s) for s in ("request", "event", "candidate")}
        self.columns_of: dict[str, list[str]] = {
            s: [f.column for f in of if f.column != GAP] for s, of in self.features.items()
        }
        """By scope, the columns that `prepare` was given as features."""
        self.has_gaps = any(feature.column == GAP for feature in schema.features)

    @cached_property
    def items(self) -> IdLookup:
        """Look item ids up."""
        return IdLookup(self._catalogue.vocabulary(ITEM), self.schema.feature(ITEM).codes)

    @cached_property
    def users(self) -> IdLookup:
        """Look user ids up."""
        return IdLookup(self._catalogue.vocabulary(USER), self.schema.feature(USER).codes)

    def encode(self, scope: Scope, cells: Callable[[str], Cells], gaps: np.ndarray | None = None) -> Values:
        """Encode the features of one scope, and count their values."""
        values, matches = self.matched(scope, cells, gaps)
        self.count_values(scope, matches, slice(None))
        return values

    def encode_one(self, feature: Feature, cells: Cells) -> Values:
        """Encode one feature, and count its values."""
        values = encode_features([feature], self._catalogue, lambda _: cells)
        if kind_of(feature.kind).has_vocabulary:
            matches = {feature.column: matches_of(feature, cells, values[feature.key])}
            self.count_values(feature.scope, matches, slice(None))
        return values

    def matched(self, scope: Scope, cells: Callable[[str], Cells], gaps: np.ndarray | None) -> tuple[Values, Matches]:
        """Encode the features of one scope, and say how many of each cell's values are known."""
        features, columns = self.features[scope], {column: cells(column) for column in self.columns_of[scope]}
        values = encode_features(
            features, self._catalogue, lambda f: pa.array(gaps) if f.column == GAP else columns[f.column]
        )
        named = (feature for feature in features if kind_of(feature.kind).has_vocabulary)
        return values, {f.column: matches_of(f, columns[f.column], values[f.key]) for f in named}

    def count_values(self, scope: Scope, matches: Matches, cells: np.ndarray | slice) -> None:
        """Add the values of the chosen cells to the tally."""
        for column, (given, known) in matches.items():
            self.count(scope, column, int(given[cells].sum()), int(known[cells].sum()))

    def count(self, scope: Scope, column: str, given: int, known: int) -> None:
        """Add so many of a column's values to the tally."""
        counts = [(f"unknown values of {column}", given - known)]
        if scope != "request":
            counts += (f"{scope} values of {column}", given), (f"known {scope} values of {column}", known)
        add_all(self.tally, counts)


def matches_of(feature: Feature, cells: Cells, indices: Jagged) -> tuple[np.ndarray, np.ndarray]:
    """Count how many values each cell has, and how many of those have `indices` that the model knows."""
    known = indices.values != UNKNOWN
    given = known = indices.keep(known).lengths if feature.multi else known
    # Reading the cells again is needless if each is either known or null.
    if feature.multi or np.count_nonzero(known) + cells.null_count < len(cells):
        tokens, lengths = kind_of(feature.kind).tokens(feature, cells)
        filled = np.asarray(tokens.is_valid())
        given = Jagged.from_lengths(filled, lengths).keep(filled).lengths
    return given, known
