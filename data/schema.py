"""x"""

from typing import Literal

import numpy as np
import pyarrow.compute as pc
from pydantic import BaseModel

from .errors import QuorankError
from .features.buckets import buckets_of
from .io.cells import MAX_FIELD_VALUES, Cells, category_text, numbers_of, split_cells
from .jagged import Jagged, list_lengths
from .vocabulary import UNKNOWN, Vocabulary

Owner = Literal["item", "user", "context"]
Kind = Literal["id", "categorical", "multi", "numeric"]

ITEM = "item"
USER = "user"
POPULARITY = "popularity"
"""Not a field of the data: a second way in which a run maps items to rows, by their number of training events."""


class Field(BaseModel, frozen=True):
    name: str
    owner: Owner
    kind: Kind
    column: str = ""
    """The name in the user's files."""
    size: int = 0
    """Indices, the unknown one included."""
    trained: int = 0
    """Indices with training events."""
    edges: tuple[float, ...] = ()
    """Bucket boundaries of a numeric field."""
    separator: str = "|"

    def tokens(self, column: Cells) -> tuple[Cells, np.ndarray]:
        """Return the text values of all cells, and how many each cell has."""
        what = f"column {self.column!r}"
        if self.kind != "multi":
            return category_text(column, what), np.ones(len(column), np.int64)
        cells = split_cells(column, self.separator, what)
        lengths = list_lengths(cells)
        if lengths.max(initial=0) > MAX_FIELD_VALUES:
            raise QuorankError(f"{what} has a cell of {lengths.max()} values; the limit is {MAX_FIELD_VALUES}")
        return category_text(pc.list_flatten(cells), what), lengths

    def encode(self, column: Cells, vocabulary: Vocabulary | None) -> Jagged:
        """Return each cell's indices: at least one, and exactly one unless the field is multi-valued."""
        if vocabulary is None:
            return Jagged.singles(
                buckets_of(numbers_of(column, f"column {self.column!r}"), self.edges).astype(np.int32)
            )
        tokens, lengths = self.tokens(column)
        cells = Jagged.from_lengths(vocabulary.encode(tokens), lengths)
        return cells.keep(cells.values != UNKNOWN).fill_empty(UNKNOWN)
