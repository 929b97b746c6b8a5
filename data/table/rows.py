"""A table's rows as a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..jagged import Jagged


@dataclass(frozen=True)
class Rows:
    ids: np.ndarray
    """[rows, single-valued features] indices."""
    numbers: np.ndarray
    """[rows, numeric sources] normalised."""
    bags: list[Jagged]
    """The indices of each multi-valued feature."""

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(self.ids.take(rows, 0), self.numbers.take(rows, 0), [bag.take(rows) for bag in self.bags])

    @staticmethod
    def concat(parts: Sequence["Rows"]) -> "Rows":
        bags = [Jagged.concat(same) for same in zip(*(part.bags for part in parts), strict=True)]
        return Rows(np.concatenate([p.ids for p in parts]), np.concatenate([p.numbers for p in parts]), bags)

    def to_arrow(self) -> dict[str, pa.Array]:
        lists = [Jagged.from_lengths(m.ravel(), np.full(len(m), m.shape[1])) for m in (self.ids, self.numbers)]
        names = ["ids", "numbers", *(f"bag{place}" for place in range(len(self.bags)))]
        return {name: values.to_arrow() for name, values in zip(names, [*lists, *self.bags], strict=True)}

    @staticmethod
    def from_arrow(table: pa.Table) -> "Rows":
        ids, numbers = (Jagged.from_arrow(table[name]).values.reshape(len(table), -1) for name in ("ids", "numbers"))
        return Rows(ids, numbers, [Jagged.from_arrow(table[n]) for n in table.column_names if n.startswith("bag")])
