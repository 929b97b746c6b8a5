"""Look item and user ids up, whether they come as Arrow or as Python values."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import QuorankError
from ..io.cells import Cells, as_text
from ..vocabulary import UNKNOWN, Vocabulary
from .remembered import Remembered, plain_texts

_WORTH_DEDUPLICATING, _WORTH_ARROW = 2000, 10
_SMALL = 1 << 24


def id_array(ids: Sequence[Any]) -> pa.Array:
    """Turn Python ids, which may mix integers and text, into Arrow."""
    try:
        return pa.array(ids)
    except UnicodeError as error:
        raise QuorankError(f"an id is not valid Unicode ({error}); send ids as UTF-8") from error
    except (pa.ArrowException, OverflowError, TypeError):  # Mixed types, or integers past 64 bits.
        for value in ids:
            if not isinstance(value, int | str | None):
                raise QuorankError(f"{value!r} is not an id; ids must be integers or text") from None
        return id_array([None if value is None else str(value) for value in ids])


def ids_by_index(vocabulary: Vocabulary) -> pa.Array:
    """Return the id of each index as text, and null for the unknown index."""
    row_of = np.zeros(len(vocabulary.ids) + 1, np.int64)
    row_of[vocabulary.indices] = np.arange(len(vocabulary.ids))
    return vocabulary.ids.take(pa.array(row_of, mask=np.arange(len(row_of)) == UNKNOWN))


def as_integers(ids: pa.Array) -> pa.Array:
    """Turn text ids into 64-bit integers, if every one of them is spelled just as its integer is."""
    for kind in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            if (integers := ids.cast(kind)).cast(ids.type).equals(ids):
                return integers
    return ids


class IdLookup:
    """A lookup maps ids to their indices in a vocabulary."""

    def __init__(self, vocabulary: Vocabulary, codes: bool) -> None:
        self._vocabulary, self._codes = vocabulary, codes
        self._remembered = Remembered(self.afresh, np.int32)
        self._by_integer = np.zeros(_SMALL, np.int32)
        """One more than the index of each small integer that it has met. Only the pages in use take memory."""

    def __call__(self, ids: Cells | list[Any], column: str) -> np.ndarray:
        """Return the index of each id. `column` names them in an error."""
        if isinstance(ids, list):
            found = self._of_integers(ids, column) if ids and type(ids[0]) is int else None
            return self._remembered(ids, column) if found is None else found
        what = f"column {column!r}"
        if len(ids) < _WORTH_DEDUPLICATING or pa.types.is_nested(ids.type):
            return self._vocabulary.encode(as_text(ids, what, self._codes))
        distinct = pc.dictionary_encode(pa.chunked_array(ids).combine_chunks(), null_encoding="encode")
        return self._vocabulary.encode(as_text(distinct.dictionary, what, self._codes))[np.asarray(distinct.indices)]

    def afresh(self, ids: list[Any], column: str) -> np.ndarray:
        """Return the index of each Python id, and remember none."""
        if len(ids) < _WORTH_ARROW and (texts := plain_texts(ids)) is not None:
            return np.array([UNKNOWN if text is None else self._vocabulary.index_of(text) for text in texts])
        return self(id_array(ids), column)

    def _of_integers(self, ids: list[Any], column: str) -> np.ndarray | None:
        """An array finds small integers sooner than a dictionary does. Return None unless all ids are such."""
        try:
            numbers = np.frombuffer(struct.pack(f"{len(ids)}I", *ids), np.uint32)
            found = self._by_integer.take(numbers)
        except (struct.error, TypeError, IndexError):
            return None
        if np.count_nonzero(found) < len(ids):
            absent = (found == 0).nonzero()[0]
            new = [ids[at] for at in absent.tolist()]
            if set(map(type, new)) != {int}:
                return None
            # True and False would pass for 1 and 0, so only the dictionary holds those two.
            indices = self._remembered(new, column) if max(new) < 2 else self.afresh(new, column)
            found[absent] = indices + 1
            self._by_integer[numbers[absent]] = found[absent] * (numbers[absent] > 1)
        return found - 1
