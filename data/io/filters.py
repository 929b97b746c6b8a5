"""Row filters such as `rating >= 4`. They are parsed here, so that users' text never becomes SQL."""

import datetime as dt
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import QuorankError
from .cells import category_text, numbers_of, without_gaps
from .source import Source
from .times import microseconds

_COMPARISON = re.compile(r"\s*(.+?)\s*(<=|>=|==|!=|<|>|=)\s*(.+?)\s*")
_OPERATORS = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "=": operator.eq, "==": operator.eq, "!=": operator.ne,
}  # fmt: skip


@dataclass(frozen=True)
class Condition:
    """A condition compares one column with a number, a text or a date."""

    column: str
    sign: str
    value: float | str | dt.datetime

    @classmethod
    def parse(cls, text: str) -> "Condition":
        """Parse one comparison, such as `rating >= 4`. A value in quotes is text, even if it looks like a number."""
        match = _COMPARISON.fullmatch(text)
        if match is None or (match[3][0] not in "'\"" and re.search(r"[<>=]", match[3])):
            raise QuorankError(
                f"--where {text!r} must be one comparison, such as 'rating >= 4'; repeat --where for more"
            )
        column, sign, value = match.groups()
        column = column.strip("'\"")
        for number in (int, float):
            with suppress(ValueError):
                return cls(column, sign, number(value))
        if sign in ("=", "==", "!="):
            return cls(column, sign, value.strip("'\""))
        return cls(column, sign, _parse_datetime(value.strip("'\""), f"--where {text!r}: {sign} needs a number, or"))

    def _datetime_for(self, cells: pa.Array) -> dt.datetime | None:
        if isinstance(self.value, str) and (pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)):
            return _parse_datetime(self.value, f"--where column {self.column!r} holds dates; compare it with")
        return self.value if isinstance(self.value, dt.datetime) else None

    def holds(self, batch: pa.RecordBatch) -> np.ndarray:
        """Return whether each row meets the condition, as [rows]. An empty cell meets no condition."""
        cells, compare, what = batch[self.column], _OPERATORS[self.sign], f"--where column {self.column!r}"
        if moment := self._datetime_for(cells):
            times = numbers_of(_as_dates(cells, what), what)
            return compare(times, microseconds(moment)) & ~np.isnan(times)
        if isinstance(self.value, int | float):
            if pa.types.is_temporal(cells.type):
                raise QuorankError(f"{what} holds dates; compare it with a date such as 2024-05-31")
            if isinstance(self.value, int) and abs(self.value) > 2**53:  # A float would match its neighbours too.
                return _compare_integers(cells, compare, self.value, what)
            numbers = numbers_of(cells, what)
            value = np.float32(self.value) if cells.type == pa.float32() else self.value
            return compare(numbers, value) & ~np.isnan(numbers)
        equal = pc.equal(pc.utf8_lower(category_text(cells, what)), str(self.value).lower())
        return np.asarray((pc.invert(equal) if self.sign == "!=" else equal).fill_null(False))


class RowFilter:
    """A row filter applies all of the --where conditions to the columns of one source."""

    def __init__(self, where: Sequence[str], source: Source) -> None:
        self._conditions = [replace(c, column=source.require(c.column, "--where")) for c in map(Condition.parse, where)]
        self.columns = [condition.column for condition in self._conditions]

    def __call__(self, batch: pa.RecordBatch, dropped: Counter[str]) -> pa.RecordBatch:
        """Return the rows that meet every condition, and count the others in `dropped`."""
        for condition in self._conditions:
            kept = batch.filter(pa.array(condition.holds(batch)))
            dropped["no match for --where"] += len(batch) - len(kept)
            batch = kept
        return batch


def _parse_datetime(text: str, error_prefix: str) -> dt.datetime:
    try:
        return dt.datetime.fromisoformat(text)
    except ValueError:
        raise QuorankError(f"{error_prefix} a date such as 2024-05-31") from None


def _compare_integers(cells: pa.Array, compare: Callable[[Any, Any], Any], value: int, what: str) -> np.ndarray:
    try:
        exact = without_gaps(category_text(cells, what)).cast(pa.decimal256(60, 20))
        sign = pc.sign(pc.subtract(exact, pa.scalar(value, exact.type)))
    except pa.ArrowInvalid as error:
        raise QuorankError(f"{what} must hold numbers: {error}") from error
    return compare(np.asarray(sign.fill_null(0)), 0) & np.asarray(sign.is_valid())


def _as_dates(cells: pa.Array, what: str) -> pa.Array:
    if pa.types.is_temporal(cells.type):
        return cells
    try:
        return category_text(cells, what).cast(pa.timestamp("us"))
    except pa.ArrowInvalid as error:
        raise QuorankError(f"{what} must hold timestamps, or ISO dates without a zone: {error}") from error
