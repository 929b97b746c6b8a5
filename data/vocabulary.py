"""The map from a user's own ids to indices. Ids are compared as text, so 7 and "7" match and "007" does not."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .errors import QuorankError

UNKNOWN = 0
"""The index of every id that is missing or not in the vocabulary."""

Cells: TypeAlias = pa.Array | pa.ChunkedArray


def as_text(ids: Cells, what: str) -> Cells:
    """Spell ids as text in one way: no surrounding blanks, one Unicode form, 12 for 12.0. An empty one is null."""
    if pa.types.is_floating(ids.type):
        # Dataframes turn integer ids into floats as soon as one is missing.
        values = np.asarray(ids)
        missing = np.isnan(values)
        exact = (np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)) & (values == np.round(values))
        if not (exact | missing).all():
            bad = values[~(exact | missing)][0]
            raise QuorankError(f"{what} holds {bad}, a float that cannot be an exact id; save ids as integers or text")
        ids = pa.array(np.where(missing, 0, values).astype(np.int64), mask=missing)
    try:
        text = ids.cast(pa.large_string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise QuorankError(f"{what} has type {ids.type}; ids must be integers or text") from error
    if pa.types.is_integer(ids.type):
        return text
    text = pc.utf8_trim(pc.utf8_trim_whitespace(text), "\0 ")
    if pc.any(pc.ends_with(text, ".0")).as_py():
        text = pc.replace_substring_regex(text, r"^(0|-?[1-9]\d{0,14})\.0$", r"\1")
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.utf8_normalize(text, "NFC")
    return pc.if_else(pc.equal(text, ""), None, text)


@dataclass(frozen=True)
class Vocabulary:
    ids: pa.Array
    """Sorted."""
    indices: np.ndarray

    @classmethod
    def empty(cls) -> Self:
        return cls(pa.array([], pa.large_string()), np.zeros(0, np.int32))

    def extended(self, text: Cells) -> Self:
        """Known ids keep their indices. New ones follow them, in sorted order."""
        new = pc.unique(text).drop_null()
        new = new.filter(pa.array(self.encode(new) == UNKNOWN)).sort()
        ids = pa.concat_arrays([self.ids, new])
        indices = np.concatenate([self.indices, np.arange(len(self.ids), len(ids), dtype=np.int32) + 1])
        order = np.asarray(pc.sort_indices(ids)) if len(self.ids) else np.arange(len(ids))
        return type(self)(ids.take(order), indices[order])

    @classmethod
    def read(cls, path: Path) -> Self:
        table = pq.ParquetFile(path).read()
        return cls(table["id"].cast(pa.large_string()).combine_chunks(), np.asarray(table["index"]))

    def write(self, path: Path) -> None:
        pq.write_table(pa.table({"id": self.ids, "index": self.indices}), path, compression="zstd")

    def encode(self, text: Cells) -> np.ndarray:
        """Return the index of each id from `as_text`, by binary search."""
        if len(self.ids) == 0 or len(text) == 0:
            return np.full(len(text), UNKNOWN, np.int32)
        text = text.fill_null("")
        at = np.minimum(np.asarray(pc.search_sorted(self.ids, text)), len(self.ids) - 1)
        return np.where(np.asarray(pc.equal(self.ids.take(at), text)), self.indices[at], np.int32(UNKNOWN))
