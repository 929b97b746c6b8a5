"""A log of events that gives requests their histories."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from ..errors import QuorankError
from ..features.columns import MISSING, id_keys
from ..features.events import cell_keys, copies, event_marks, exact_times
from ..hashing import combined
from ..io.cells import Cells, category_text
from ..io.filters import RowFilter
from ..io.posted import posted_files, posted_folder
from ..io.source import Source
from ..io.times import parse_times, same_units
from ..jagged import Jagged
from ..moments import canonical_order, tied_events
from ..schema import GAP, ITEM, TEXT_OPTIONS, USER, Feature, LogFormat, Schema
from ..settings import RequestFormat, TextFormat

ENOUGH_TO_JUDGE = 50
"""So many ids, none of them known, are a mistake and not chance."""
_OTHER_TIMES = 1_000_000
"""About so many times of other users help to judge how a log spells its times."""


def read_times(cells: Cells, what: str, known: LogFormat, of_requests: bool = False) -> tuple[Cells, LogFormat]:
    """Read times as `prepare` did, and refuse those in other units. Also return all that is now known of them."""
    own, other = (known.request_reading, known.reading) if of_requests else (known.reading, known.request_reading)
    times, clock = parse_times(cells, what, usual=own or other)
    if times.null_count == len(times):
        return times, known
    # Not the highest, which may be a stray in the year 9999.
    latest = float(np.median(np.abs(times.drop_null())))
    if known.dates not in (None, clock.dates) or not (clock.dates or same_units(latest, known.latest or latest)):
        expected = "dates" if known.dates else f"numbers like {known.latest:.0f}" if known.latest else "numbers"
        raise QuorankError(f"{what} gives times in other units than the model's log, which has {expected}")
    return times, known.model_copy(update={"dates": clock.dates, "latest": latest})


def read_request_times(cells: Cells, name: str, known: LogFormat, of_requests: bool) -> Cells:
    """Read the times of requests or of the events that they carry, none of which may be unreadable."""
    times = read_times(cells, f"column {name!r}", known, of_requests)[0]
    if times.null_count > cells.null_count:
        unreadable = category_text(cells.filter(times.is_null()), f"column {name!r}").drop_null()
        if len(unreadable):
            raise QuorankError(f"column {name!r} holds {unreadable[0].as_py()!r}, which is not a time")
    return times


def open_like_prepared(location: str | Path, wanted: Sequence[str], known: LogFormat, given: TextFormat) -> Source:
    """Open a file in the first way that finds the wanted columns: by the given options, or by those of `prepare`."""
    stored = TextFormat(**known.model_dump(include=TEXT_OPTIONS), missing=given.missing)
    # The given names of columns are those of the requests.
    changes = given.model_dump(include=TEXT_OPTIONS - {"columns", "no_header"}, exclude_unset=True)
    preferred = stored.model_copy(update=changes)
    ways: list[tuple[TextFormat, tuple[()] | None]] = [(preferred, ()), (stored, ()), (given, ())]
    if stored.columns or stored.no_header:
        ways += [(preferred, None), (stored, None), (stored.model_copy(update={"separator": None}), None)]
    for text, names in ways:
        with suppress(QuorankError):
            source = Source(location, wanted, text, names)
            if all(map(source.has, wanted)):
                return source
    # Reading it will say what is wrong.
    return Source(location, wanted, preferred, ())


def _find(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return each key's index among the sorted `known` ones, or their number if it is not there."""
    at = known.searchsorted(keys)
    inside = at < len(known)
    at[inside] = np.where(known[at[inside]] == keys[inside], at[inside], len(known))
    return at


def moments_tied(users: np.ndarray, times: np.ndarray, finer: np.ndarray, known: LogFormat) -> np.ndarray:
    """Mark each event that is simultaneous with the one before it."""
    return tied_events(users, times) & tied_events(users, finer) & known.simultaneous


@dataclass(frozen=True)
class LogColumns:
    """This says which columns of a log's files are read, and for what."""

    schema: Schema
    features: list[Feature]
    context: list[Feature]
    """These only tell an event from a copy of another."""
    row_filter: RowFilter
    every: list[str]
    """All that the files have."""

    @classmethod
    def of(cls, source: Source, schema: Schema) -> Self:
        """Find a model's columns in a log."""
        assert schema.log is not None
        for field in source.schema([schema.feature(USER).column, schema.feature(ITEM).column]):
            if pa.types.is_nested(field.type):
                raise QuorankError(
                    f"{source.location}: column {field.name!r} has type {field.type}; ids must be integers or text"
                )
        features = [feature for feature in schema.of("event") if feature.column != GAP]
        context = [f for f in schema.of("request") if f.column in schema.log.context]
        context = [f for f in (*context, schema.log.action) if f and source.has(f.column)]
        return cls(schema, features, context, RowFilter(schema.log.where, source), source.columns)

    @property
    def names(self) -> list[str]:
        """Name those that are read."""
        ids = self.schema.feature(USER).column, self.schema.feature(ITEM).column, str(self.schema.time)
        return list(
            dict.fromkeys([*ids, *(f.column for f in (*self.features, *self.context)), *self.row_filter.columns])
        )

    def read(self, source: Source, users: np.ndarray | None, known: LogFormat) -> tuple["EventLog", int]:
        """Read a source, and also count the events of the `users` whose sorted keys are given."""
        schema, user, time = self.schema, self.schema.feature(USER), str(self.schema.time)
        parts, other_times, room, found = [], [], _OTHER_TIMES, 0
        for batch in source.batches(self.names):
            batch = self.row_filter(batch, Counter())
            kept = np.ones(len(batch), bool)
            if users is not None:
                kept = _find(id_keys(batch[user.column], user), users) < len(users)
            found += int(kept.sum())
            if users is not None and schema.statistics is None:
                if room > 0:
                    other_times.append(batch[time].filter(pa.array(~kept)))
                    room -= len(other_times[-1])
                batch = batch.filter(pa.array(kept))
            parts.append(batch)
        table = pa.Table.from_batches(parts, source.schema(self.names))
        judged = pa.chunked_array([*table[time].chunks, *other_times], table[time].type)
        times, known = read_times(judged, f"{source.location}: column {time!r}", known)
        return self.arranged(table, times[: len(table)], known), found

    def arranged(self, table: pa.Table, times: Cells, known: LogFormat) -> "EventLog":
        """Put events that have passed the filter in order, and drop their copies. `times` are as they were read."""
        user, item, cells = self.schema.feature(USER), self.schema.feature(ITEM), table[str(self.schema.time)]
        users, items = id_keys(table[user.column], user), id_keys(table[item.column], item)
        rows = np.flatnonzero((users != MISSING) & (items != MISSING) & np.asarray(times.is_valid()))
        ticks = np.asarray(times.fill_null(0))
        finer = np.zeros(len(ticks), np.int16)
        if pa.types.is_timestamp(cells.type) and cells.type.unit == "ns":
            finer[:] = exact_times(cells, ticks) - 1000 * ticks
        rows = rows[np.lexsort((finer[rows], ticks[rows], users[rows]))]
        events = table.select(list(dict.fromkeys([item.column, *(feature.column for feature in self.features)])))
        tied = moments_tied(users[rows], ticks[rows], finer[rows], known)
        rows = rows[canonical_order(tied, lambda members: self.order_keys(events.take(rows[members])))]
        telling = ((feature, table[feature.column].take(rows)) for feature in (*self.features, *self.context))
        marks = event_marks(combined(users[rows], items[rows]), telling)
        distinct = ~copies(marks, ticks[rows])
        rows = rows[distinct]
        keys, lengths = np.unique(users[rows], return_counts=True)
        by_user = Jagged.from_lengths(ticks[rows], np.append(lengths, 0))
        return EventLog(keys, by_user, finer[rows], marks[distinct], events.take(rows), known, self)

    def order_keys(self, events: pa.Table) -> list[np.ndarray]:
        """Hash the cells by which simultaneous events are put in order."""
        item = self.schema.feature(ITEM)
        return [id_keys(events[item.column], item), *(cell_keys(events[f.column], f.column) for f in self.features)]


@dataclass(frozen=True)
class EventLog:
    """An event log holds events by user and time, filtered and freed of duplicates as `prepare` did it."""

    users: np.ndarray
    """The sorted 64-bit keys of their ids, so that a user whom training never saw has a history too."""
    times: Jagged
    """A row for each user, and then an empty one for all others."""
    finer: np.ndarray
    """Each event's nanoseconds past its time."""
    marks: np.ndarray
    """A hash of all that tells an event from the others of its time."""
    events: pa.Table
    """The columns of the item and of the event features, in the order of `times`."""
    format: LogFormat
    columns: LogColumns
    posted: "EventLog | None" = None
    """The events that a server has stored for this log."""

    @classmethod
    def read(
        cls, location: str | Path, schema: Schema, text: TextFormat | None = None, users: np.ndarray | None = None
    ) -> "EventLog":
        """Read a log and its posted events into memory. With the sorted keys of some `users`, only theirs are kept.

        History statistics need every user's events, so a model that has them keeps all.
        """
        if schema.log is None:
            raise QuorankError("--log is for a model with a history, and this one is of a wide table; leave it out")
        wanted = [schema.feature(USER).column, schema.feature(ITEM).column, str(schema.time)]
        given = (text or TextFormat()).model_copy(
            update={"missing": (*schema.missing, *(text.missing if text else ()))}
        )
        source = open_like_prepared(location, wanted, schema.log, given)
        columns = LogColumns.of(source, schema)
        log, found = columns.read(source, users, schema.log)
        if posted_files(folder := posted_folder(location, text.posted if isinstance(text, RequestFormat) else None)):
            posted, more = columns.read(
                Source(str(folder), wanted, TextFormat(missing=given.missing)), users, log.format
            )
            log, found = replace(log, posted=posted), found + more
        if not found and (users is None or len(users) >= ENOUGH_TO_JUDGE):
            raise QuorankError(
                f"{source.location} has no event of the requests' users; are their ids spelled the same?"
            )
        return log

    @property
    def tied(self) -> np.ndarray:
        """Mark each event that is simultaneous with the one before it."""
        return moments_tied(self.times.row_of_value, self.times.values, self.finer, self.format)

    def order_keys(self) -> np.ndarray:
        """Return the [events, keys] that put simultaneous events in order, the first key foremost."""
        return np.stack(self.columns.order_keys(self.events), 1)

    def rows_of(self, users: np.ndarray) -> np.ndarray:
        """Return the row of `times` for each user's key."""
        return _find(users, self.users)
