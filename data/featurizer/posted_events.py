"""Turn the events that a client posts into the table that is stored, and into an event log."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from ..errors import QuorankError
from ..features.kinds import MAX_FIELD_VALUES
from ..features.vectors import read_vectors
from ..io.cells import as_text, check_ids
from ..io.filters import Condition
from ..io.listing import loose
from ..io.lists import split_cells
from ..io.posted import TYPES
from ..io.source import plain
from ..io.times import microseconds, same_units
from ..jagged import list_lengths
from ..schema import ITEM, USER
from .event_log import EventLog, read_request_times

_KINDS = {"numeric": "number", "multi": "texts", "vector": "numbers"}
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_FIRST_DATE, _LAST_DATE = microseconds("0001-01-01"), microseconds("9999-12-31T23:59:59.999999")


class PostedEvents:
    """Posted events have the columns of the log. Each gets one type, so that no post changes how another is read."""

    def __init__(self, log: EventLog) -> None:
        self._columns, self._format, self._schema = log.columns, log.format, log.columns.schema
        schema, known = self._schema, log.format
        self.ids, self.time = (schema.feature(USER).column, schema.feature(ITEM).column), str(schema.time)
        in_log = {loose(name): name for name in log.columns.every}
        self._features = {loose(f.column): f for f in schema.features if f.kind in _KINDS and loose(f.column) in in_log}
        kinds = {key: _KINDS[feature.kind] for key, feature in self._features.items()}
        for condition in map(Condition.parse, known.where):
            if all(re.fullmatch(_NUMBER, value.strip()) and abs(float(value)) <= 2**53 for value in condition.values):
                kinds.setdefault(loose(condition.column), "number")
        kinds |= {loose(name): "text" for name in self.ids} | {loose(self.time): "time" if known.dates else "text"}
        wanted = [*log.columns.names, *known.context, *([known.action.column] if known.action else [])]
        spelled: dict[str, str] = {}
        for name in (*wanted, *log.columns.every):
            spelled.setdefault(loose(name), name)
        self.kinds = {name: kinds.get(key, "text") for key, name in spelled.items()}
        """By column, the name of its type among those that are stored."""
        self.aliases = {spelled[key]: name for key, name in in_log.items() if spelled[key] != name}
        """The log's own names for columns, such as `userId` for `user_id`."""
        self.required = list(dict.fromkeys(spelled[loose(name)] for name in log.columns.names))
        """The columns that an event must have, or it would not be known again when the log has it too.

        All but its ids and time may be null.
        """

    def table(self, events: Sequence[Mapping[str, Any]]) -> pa.Table:
        """Make the table to store, from events whose numbers and lists are of their columns' `kinds`."""
        columns = {}
        for name, kind in self.kinds.items():
            cells = [event.get(name) for event in events]
            if name == self.time:
                columns[name] = self._dates(cells) if kind == "time" else self._numbers(cells)
                continue
            if kind == "text":
                cells = list(map(_text, cells))
            elif kind == "texts":
                cells = [self._texts(cell, name) for cell in cells]
            columns[name] = plain(pa.array(cells, TYPES[kind]), self._schema.missing)
            if kind in ("texts", "numbers"):
                self._check_lists(columns[name], name)
        for name, owner in zip(self.ids, (USER, ITEM), strict=True):
            columns[name] = ids = as_text(columns[name], name, self._schema.feature(owner).codes).cast(TYPES["text"])
            if ids.null_count:
                _refuse_first(ids.is_null().to_pylist(), name, "is empty; every event needs its ids")
            check_ids(ids, np.ones(len(ids), np.int64), name, missing_given=True)
        return pa.table(columns)

    def _texts(self, cell: Any, name: str) -> list[str | None] | None:
        """One value may be text that holds a list, as in a file."""
        if cell is None or isinstance(cell, list):
            return cell and list(map(_text, cell))
        return split_cells(pa.array([_text(cell)]), self._features[loose(name)].separator, name)[0].as_py()

    def _check_lists(self, cells: pa.Array, name: str) -> None:
        """Refuse what would stop `prepare`, which reads columns that a server only stores."""
        feature = self._features[loose(name)]
        if feature.kind == "vector":
            read_vectors(cells, feature.length, feature.separator, f"column {name!r}")
        else:
            _refuse_first(list_lengths(cells) > MAX_FIELD_VALUES, name, f"has over {MAX_FIELD_VALUES:,} values")

    def _numbers(self, given: list[Any]) -> pa.Array:
        """Every time is checked, since one in other units would make all that is stored unreadable to `prepare`."""
        numbers, latest = list(map(_number, given)), self._format.latest
        _refuse_first([own is None for own in numbers], self.time, "must be a number of 64 bits, as in the log")
        if latest:
            others = [not same_units(abs(own or 0), latest) for own in numbers]
            _refuse_first(others, self.time, f"is in other units than the log, which has numbers like {latest:.0f}")
        return pa.array(list(map(repr, numbers)), TYPES["text"])

    def _dates(self, given: list[Any]) -> pa.Array:
        """Each may be in ISO 8601, which is quick to read, or else spelled as in the log."""
        times = list(map(_iso_date, given))
        if others := [number for number, time in enumerate(times) if time is None]:
            texts = pa.array([str(given[number]) for number in others])
            try:
                read = read_request_times(texts, self.time, self._format, of_requests=False)
            except QuorankError as error:
                where = f"events[{others[0]}].{self.time}{', or a later one,' if len(others) > 1 else ''}"
                raise QuorankError(f"{where} is neither a date in ISO 8601 nor spelled as the log's are") from error
            for number, time in zip(others, read.to_pylist(), strict=True):
                times[number] = time
        wrong = [time is None or not _FIRST_DATE <= time <= _LAST_DATE for time in times]
        _refuse_first(wrong, self.time, "must be a date of the years 1 to 9999")
        return pa.array(times, TYPES["time"])

    def log(self, table: pa.Table) -> EventLog:
        """Read a stored table as its file would be read, also one that was made for another model."""
        own = {loose(name): name for name in table.column_names}
        columns = {
            name: table[own[loose(name)]].combine_chunks() if loose(name) in own else pa.nulls(len(table))
            for name in self._columns.names
        }
        kept = pa.table(self._columns.row_filter(pa.record_batch(columns), Counter()))
        cells = kept[self.time]
        if pa.types.is_string(cells.type):
            times = pa.array(list(map(_number, cells.to_pylist())), None if len(cells) else pa.int64())
        else:
            times = cells.cast(pa.int64())
        return self._columns.arranged(kept, times, self._format)


def _text(cell: Any) -> str | None:
    return cell if cell is None or isinstance(cell, str) else json.dumps(cell)


def _number(time: Any) -> int | float | None:
    """A whole number stays an integer, which holds nanoseconds exactly."""
    if isinstance(time, str):
        if not re.fullmatch(_NUMBER, time := time.strip()):
            return None
        time = int(time) if re.fullmatch(r"[+-]?\d{1,30}", time) else float(time)
    if not abs(time) < 2**63 - 1:
        return None
    return int(time) if time == int(time) else time


def _iso_date(time: Any) -> int | None:
    with suppress(ValueError):
        if isinstance(time, str) and re.match(r"\d{4}-\d\d-\d\d", time):
            return microseconds(time)
    return None


def _refuse_first(wrong: ArrayLike, name: str, problem: str) -> None:
    if len(events := np.flatnonzero(wrong)):
        raise QuorankError(f"events[{events[0]}].{name} {problem}")
