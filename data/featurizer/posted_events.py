"""Turn the events that a client posts into the table that is stored, and into an event log."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import QuorankError
from ..io.cells import as_text, check_ids
from ..io.filters import Condition
from ..io.listing import loose
from ..io.lists import split_cells
from ..io.posted import TYPES
from ..io.source import plain
from ..io.times import microseconds, same_units
from ..schema import ITEM, USER
from .event_log import EventLog, read_request_times

_KINDS = {"numeric": "number", "multi": "texts", "vector": "numbers"}
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


class PostedEvents:
    """Posted events have the columns of the log. Each gets one type, so that no post changes how another is read."""

    def __init__(self, log: EventLog) -> None:
        self._columns, self._format, self._schema = log.columns, log.format, log.columns.schema
        schema, known = self._schema, log.format
        self.ids, self.time = (schema.feature(USER).column, schema.feature(ITEM).column), str(schema.time)
        features = [f for f in schema.features if f.kind in _KINDS and loose(f.column) in map(loose, log.columns.every)]
        kinds = {loose(feature.column): _KINDS[feature.kind] for feature in features}
        self._separators = {loose(feature.column): feature.separator for feature in features}
        for condition in map(Condition.parse, known.where):
            if all(re.fullmatch(_NUMBER, value.strip()) and abs(float(value)) <= 2**53 for value in condition.values):
                kinds.setdefault(loose(condition.column), "number")
        kinds |= {loose(name): "text" for name in self.ids} | {loose(self.time): "time" if known.dates else "text"}
        wanted = [*log.columns.names, *known.context, *([known.action.column] if known.action else [])]
        self._spelled: dict[str, str] = {}
        for name in (*wanted, *log.columns.every):
            self._spelled.setdefault(loose(name), name)
        self.kinds = {name: kinds.get(key, "text") for key, name in self._spelled.items()}
        """By column, the name of its type among those that are stored."""
        needed = [*self.ids, self.time, *(f.column for f in log.columns.features), *log.columns.row_filter.columns]
        self.required = list(dict.fromkeys(self._spelled[loose(name)] for name in needed))
        """The columns that an event must have, though all but its ids and time may be null."""

    def table(self, events: Sequence[Mapping[str, Any]]) -> pa.Table:
        """Make the table to store, from events whose numbers and lists are of their columns' `kinds`."""
        columns = {}
        for name, kind in self.kinds.items():
            cells = [event.get(name) for event in events]
            if name == self.time:
                columns[name] = self._times(cells)
                continue
            if kind == "text":
                cells = list(map(_text, cells))
            elif kind == "texts":
                cells = [self._texts(cell, name) for cell in cells]
            columns[name] = plain(pa.array(cells, TYPES[kind]), self._schema.missing)
        for name, owner in zip(self.ids, (USER, ITEM), strict=True):
            columns[name] = ids = as_text(columns[name], name, self._schema.feature(owner).codes).cast(TYPES["text"])
            if ids.null_count:
                raise QuorankError(f"events[{ids.is_null().index(True)}].{name} is empty; every event needs its ids")
            check_ids(ids, np.ones(len(ids), np.int64), name, missing_given=True)
        return pa.table(columns)

    def _texts(self, cell: Any, name: str) -> list[str | None] | None:
        """One value may be text that holds a list, as in a file."""
        if cell is None or isinstance(cell, list):
            return cell and list(map(_text, cell))
        return split_cells(pa.array([_text(cell)]), self._separators[loose(name)], name)[0].as_py()

    def _times(self, given: list[Any]) -> pa.Array:
        """Every time is checked, since one in other units would make all that is stored unreadable to `prepare`."""
        known, name = self._format, self.time
        if not known.dates:
            numbers = [_number(time, name) for time in given]
            if not all(same_units(size, known.latest or size) for size in map(abs, numbers)):
                raise QuorankError(f"{name} is in other units than the log, which has numbers like {known.latest:.0f}")
            return pa.array(list(map(repr, numbers)), TYPES["text"])
        with suppress(ValueError):
            if all(isinstance(time, str) and re.match(r"\d{4}-\d\d-\d\d", time) for time in given):
                return pa.array(list(map(microseconds, given)), TYPES["time"])
        times = read_request_times(pa.array(list(map(str, given))), name, known, of_requests=False)
        if times.null_count:
            raise QuorankError(f"{name} is empty; every event needs its time")
        return pa.chunked_array(times).combine_chunks().cast(TYPES["time"])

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
            times = pa.array(
                [_number(time, self.time) for time in cells.to_pylist()], None if len(cells) else pa.int64()
            )
        else:
            times = cells.cast(pa.int64())
        return self._columns.arranged(kept, times, self._format)


def _text(cell: Any) -> str | None:
    return cell if cell is None or isinstance(cell, str) else json.dumps(cell)


def _number(time: Any, name: str) -> int | float:
    """A whole number stays an integer, which holds nanoseconds exactly."""
    if isinstance(time, str):
        if not re.fullmatch(_NUMBER, time := time.strip()):
            raise QuorankError(f"{name} is {time[:60]!r}, but the log's times are numbers")
        time = int(time) if re.fullmatch(r"[+-]?\d{1,30}", time) else float(time)
    if not abs(time) < 2**63 - 1:
        raise QuorankError(f"{name} is {time}, which is too large for a time")
    return int(time) if time == int(time) else time
