"""Read a few Python values quickly. Each Arrow call costs as much as looking hundreds of values up in a dictionary."""

import re
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import NoneType
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ..errors import QuorankError
from ..features.columns import MISSING, text_key

T = TypeVar("T")
_MOST_REMEMBERED, _MOST_SINGLES, _LONGEST_REMEMBERED = 500_000, 200_000, 200
_PLAIN_TEXT = re.compile(r"(?!.*\.0)[!-~]([ -~]{0,62}[!-~])?")
"""Short text that `as_text` leaves as it is."""
_NUMBERS = {int, float}
_REMEMBERED = {int, str, bool}
_FEW = 64


class Remembered:
    """This remembers what a column's reader made of each value, since a service meets the same ones again and again.

    The reader must read each value apart from the others. Threads may share it.
    """

    def __init__(self, read: Callable[..., np.ndarray], dtype: type, most: int = 0) -> None:
        self._read, self._dtype, self._most = read, np.dtype(dtype), most or _MOST_REMEMBERED
        # True equals 1 as a key, but is spelled otherwise.
        self._known: dict[bool, dict[Any, bytes]] = {False: {}, True: {}}

    def __call__(self, values: Sequence[Any], *more: Any) -> np.ndarray:
        """Return what the reader would for the values and any `more` arguments. It cannot be written to."""
        types = set(map(type, values))
        types.discard(NoneType)
        if len(types) > 1 or not types <= _REMEMBERED:
            return self._read(list(values), *more).astype(self._dtype)
        known = self._known[bool in types]
        try:
            return np.frombuffer(b"".join(map(known.__getitem__, values)), self._dtype)
        except KeyError:
            if len(known) > self._most:
                # Other threads may still be reading the old one.
                known = self._known[bool in types] = {}
        new = list(set(values).difference(known))
        if str in types and max(map(len, filter(None, new)), default=0) > _LONGEST_REMEMBERED:
            return self._read(list(values), *more).astype(self._dtype)
        if new:
            results, size = self._read(new, *more).astype(self._dtype).tobytes(), self._dtype.itemsize
            known.update({value: results[size * n : size * (n + 1)] for n, value in enumerate(new)})
        return np.frombuffer(b"".join(map(known.__getitem__, values)), self._dtype)


def remembering(read: Callable[[Any], T]) -> Callable[[Any], T]:
    """Do as `Remembered` does for a reader of one value. A value that is new costs far less here."""
    cached = lru_cache(_MOST_SINGLES)(read)

    def remembered(value: Any) -> T:
        is_plain = type(value) is int or (type(value) is str and len(value) <= _LONGEST_REMEMBERED)
        return cached(value) if is_plain else read(value)

    return remembered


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


def plain_texts(values: Sequence[Any]) -> list[str | None] | None:
    """Spell a few values as `as_text` does, or return None unless they are integers, or text that needs no mending."""
    given = [value for value in values if value is not None] if len(values) <= _FEW else [None]
    integers = all(type(value) is int and abs(value) < 1 << 63 for value in given)
    if integers or all(type(value) is str and _PLAIN_TEXT.fullmatch(value) for value in given):
        return [None if value is None else str(value) for value in values]
    return None


def plain_keys(values: Sequence[Any], exact: bool) -> np.ndarray | None:
    """Hash such values as `keys_of` does."""
    if (texts := plain_texts(values)) is None:
        return None
    return np.array([MISSING if own is None else text_key(own if exact else own.lower()) for own in texts], np.uint64)
