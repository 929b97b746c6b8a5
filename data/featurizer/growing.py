"""Arrays to which rows are added at a cost that, on average, does not depend on how many they have."""

import numpy as np

from ..jagged import Jagged
from ..requests import Values


class GrowingArray:
    """This array keeps spare room at its end."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self._room = array, array[:0]

    def extend(self, rows: np.ndarray, start: int | None = None) -> np.ndarray:
        """Write rows at the end, or over all from `start` on, and return the whole. Its type widens to fit them."""
        start, dtype = len(self.array) if start is None else start, np.result_type(self.array, rows)
        stop = start + len(rows)
        if stop >= len(self._room) or dtype != self._room.dtype:
            self._room = np.empty((stop + stop // 2 + 1024, *rows.shape[1:]), dtype)
            self._room[:start] = self.array[:start]
        self._room[start:stop] = rows
        self.array = self._room[:stop]
        return self.array


class GrowingValues:
    """This holds arrays and jagged arrays that have a row for each event."""

    def __init__(self, values: Values) -> None:
        self.values = dict(values)
        self._flat = {key: GrowingArray(v.values if isinstance(v, Jagged) else v) for key, v in values.items()}
        self._offsets = {key: GrowingArray(v.offsets) for key, v in values.items() if isinstance(v, Jagged)}

    def extend(self, more: Values) -> None:
        """Add rows to all of them."""
        for key, rows in more.items():
            if offsets := self._offsets.get(key):
                ends = rows.offsets[1:] + offsets.array[-1]
                self.values[key] = Jagged(self._flat[key].extend(rows.values), offsets.extend(ends))
            else:
                self.values[key] = self._flat[key].extend(rows)
