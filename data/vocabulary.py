"""The map from a user's own ids to indices. Ids are compared as text, so 7 and "7" match and "007" does not."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .io.cells import Cells

UNKNOWN = 0
"""The index of every id that is missing or not in the vocabulary."""


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary holds ids as text, each with its index."""

    ids: pa.Array
    """Sorted."""
    indices: np.ndarray

    @classmethod
    def empty(cls) -> Self:
        """Make a vocabulary that has no ids."""
        return cls(pa.array([], pa.large_string()), np.zeros(0, np.int32))

    def extended(self, text: Cells) -> Self:
        """Return a vocabulary with more ids. Known ids keep their indices, and new ones follow them in sorted order."""
        new = pc.unique(text).drop_null()
        new = new.filter(pa.array(self.encode(new) == UNKNOWN)).sort()
        ids = pa.concat_arrays([self.ids, new])
        indices = np.concatenate([self.indices, np.arange(len(self.ids), len(ids), dtype=np.int32) + 1])
        order = np.asarray(pc.sort_indices(ids)) if len(self.ids) else np.arange(len(ids))
        return type(self)(ids.take(order), indices[order])

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the vocabulary that `write` saved."""
        table = pq.ParquetFile(path).read()
        return cls(table["id"].cast(pa.large_string()).combine_chunks(), np.asarray(table["index"]))

    def write(self, path: Path) -> None:
        """Save the ids and their indices as a Parquet file."""
        pq.write_table(pa.table({"id": self.ids, "index": self.indices}), path, compression="zstd")

    def encode(self, text: Cells) -> np.ndarray:
        """Return the index of each id from `as_text`, by binary search."""
        if len(self.ids) == 0 or len(text) == 0:
            return np.full(len(text), UNKNOWN, np.int32)
        text = text.fill_null("")
        at = np.minimum(np.asarray(pc.search_sorted(self.ids, text)), len(self.ids) - 1)
        return np.where(np.asarray(pc.equal(self.ids.take(at), text)), self.indices[at], np.int32(UNKNOWN))

    def index_of(self, text: str) -> int:
        """Do the same for one id, which is not worth Arrow's calls."""
        (offsets, content), wanted = self._buffers, text.encode()
        at = bisect_left(range(len(self.indices)), wanted, key=lambda n: content[offsets[n] : offsets[n + 1]].tobytes())
        found = at < len(self.indices) and content[offsets[at] : offsets[at + 1]] == wanted
        return int(self.indices[at]) if found else UNKNOWN

    @cached_property
    def _buffers(self) -> tuple[memoryview, memoryview]:
        _, offsets, content = self.ids.cast(pa.large_string()).buffers()
        return memoryview(offsets or b"").cast("B").cast("q")[self.ids.offset :], memoryview(content or b"").cast("B")
