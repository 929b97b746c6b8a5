"""Row filters such as `rating >= 4`. They are parsed here, so that users' text never becomes SQL."""

import operator
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import QuorankError
from ..fields import labels_of, numbers_of

_FORM = re.compile(r"\s*(.+?)\s*(<=|>=|==|!=|<|>|=)\s*(.+?)\s*")
_OPERATORS = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "=": operator.eq, "==": operator.eq, "!=": operator.ne,
}  # fmt: skip


@dataclass(frozen=True)
class Condition:
    column: str
    sign: str
    value: float | str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        """A value in quotes is text, even if it looks like a number."""
        match = _FORM.fullmatch(text)
        if match is None or (match[3][0] not in "'\"" and re.search(r"[<>=]", match[3])):
            raise QuorankError(
                f"--where {text!r} must be one comparison, such as 'rating >= 4'; repeat --where for more"
            )
        column, sign, value = match.groups()
        try:
            return cls(column.strip("'\""), sign, float(value))
        except ValueError:
            if sign not in ("=", "==", "!="):
                raise QuorankError(f"--where {text!r}: {sign} needs a number") from None
            return cls(column.strip("'\""), sign, value.strip("'\""))

    def holds(self, batch: pa.RecordBatch) -> np.ndarray:
        """An empty cell meets no condition."""
        cells, compare, what = batch[self.column], _OPERATORS[self.sign], f"--where column {self.column!r}"
        if not isinstance(self.value, str):
            numbers = numbers_of(cells, what)
            value = np.float32(self.value) if cells.type == pa.float32() else self.value
            return compare(numbers, value) & ~np.isnan(numbers)
        equal = pc.equal(pc.utf8_lower(labels_of(cells, what)), self.value.lower())
        return np.asarray((pc.invert(equal) if self.sign == "!=" else equal).fill_null(False))
