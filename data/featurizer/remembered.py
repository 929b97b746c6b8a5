"""Read a few Python values quickly. Each Arrow call costs as much as looking hundreds of values up in a dictionary."""

import re
import struct
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import QuorankError
from ..features.columns import MISSING, text_key

_MOST_REMEMBERED = 500_000
_PLAIN_TEXT = re.compile(r"(?!.*\.0)[!-~]([ -~]{0,62}[!-~])?")
"""Short text that `as_text` leaves as it is."""
_NUMBERS = {int, float}
_FEW = 64


class Remembered:
    """This remembers what a column's reader made of each value, since a service meets the same ones again and again.

    The reader must read each value apart from the others. Threads may share it.
    """

    def __init__(self, read: Callable[[list[Any]], np.ndarray], dtype: type, most: int = 0) -> None:
        self._read, self._dtype, self._most = read, np.dtype(dtype), most or _MOST_REMEMBERED
        # True and 1.0 equal 1 as keys, but are spelled otherwise.
        self._of_ids: dict[Any, bytes] = {}
        self._of_booleans: dict[Any, bytes] = {}

    def __call__(self, values: Sequence[Any]) -> np.ndarray:
        """Return what the reader would, in an array that cannot be written to."""
        types = set(map(type, values))
        types.discard(NoneType)
        if len(types) > 1 or not types <= {int, str, bool}:
            return self._read(list(values)).astype(self._dtype)
        known = self._of_booleans if bool in types else self._of_ids
        try:
            return np.frombuffer(b"".join(map(known.__getitem__, values)), self._dtype)
        except KeyError:
            return self._with_new(values, known)

    def _with_new(self, values: Sequence[Any], known: dict[Any, bytes]) -> np.ndarray:
        # Another thread may empty `known` meanwhile.
        found = {value: known.get(value, b"") for value in values}
        new = [value for value, result in found.items() if not result]
        results = self._read(new).astype(self._dtype).view(f"V{self._dtype.itemsize}").tolist() if new else []
        found.update(zip(new, results, strict=True))
        if len(known) > self._most:
            known.clear()
        known.update(found)
        return np.frombuffer(b"".join(map(found.__getitem__, values)), self._dtype)


def cells_of(values: Sequence[Any], name: str) -> pa.Array:
    """Turn a column of Python values into Arrow."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
        raise QuorankError(f"the values of {name!r} must be of one type: {error}") from error


def plain_numbers(values: Sequence[Any]) -> np.ndarray | None:
    """Read values as `numbers_of` does, or return None unless each is an integer, a float or None."""
    types = set(map(type, values))
    try:
        if types <= _NUMBERS:
            return np.frombuffer(struct.pack(f"{len(values)}d", *values))
        return np.array(values, np.float64) if types <= {*_NUMBERS, NoneType} else None
    except (struct.error, OverflowError):
        return None


def plain_keys(values: Sequence[Any], exact: bool) -> np.ndarray | None:
    """Hash a few values as `keys_of` does, or return None unless they are integers, or text that needs no mending."""
    given = [value for value in values if value is not None]
    integers = all(type(value) is int and abs(value) < 1 << 63 for value in given)
    if len(given) > _FEW or not (integers or all(type(v) is str and _PLAIN_TEXT.fullmatch(v) for v in given)):
        return None
    keys = {value: text_key(str(value) if exact else str(value).lower()) for value in given}
    return np.array([keys.get(value, MISSING) for value in values], np.uint64)
