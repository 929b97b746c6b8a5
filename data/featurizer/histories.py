"""The histories of requests, and how they are read from columns of the requests' own."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import QuorankError
from ..features.columns import id_keys
from ..features.events import cell_keys, duplicate_events, event_gaps, exact_times, time_gaps
from ..features.subjects import Subjects, amounts_of
from ..hashing import combined
from ..io.cells import Cells
from ..io.lists import aligned
from ..jagged import Jagged, list_lengths, offsets_of, ranges
from ..moments import canonical_order, tied_events
from ..requests import Values, nested
from ..schema import GAP, ITEM, Schema
from ..tally import add_to
from .encoder import CellEncoder
from .event_log import read_request_times

HISTORY, HISTORY_TIME, USER_ID = "history", "history_time", "user_id"


class Past(NamedTuple):
    """This holds whole histories, as the history statistics read them."""

    users: np.ndarray
    """A 64-bit key for each."""
    offsets: np.ndarray
    events: Subjects
    amounts: np.ndarray

    @classmethod
    def carried(cls, schema: Schema, times: Jagged, items: np.ndarray, indices: np.ndarray, values: Values) -> "Past":
        """Make it from requests' own events, each with its item's key and index. A request counts as a user."""
        assert schema.statistics is not None
        users, context = np.arange(len(times), dtype=np.uint64), {n: values[n].values for n in schema.shared_context}
        events = Subjects(users[times.row_of_value], items, indices, times.values, context)
        return cls(users, times.offsets, events, amounts_of(schema.statistics, values, len(items)))


class Histories(NamedTuple):
    """The fields of a `RequestSet` that describe its histories, and the time from each one's end to its request."""

    sequences: Jagged
    sequence: np.ndarray
    end: np.ndarray
    past_events: np.ndarray
    values: Values
    gaps: np.ndarray | None
    past: Past | None
    """Only a model with history statistics has it. Its rows are those of `sequences`."""


def without_copies(table: pa.Table, schema: Schema) -> pa.Table:
    """Drop from carried histories each event that has the item, the time and the features of an earlier one.

    Without times, or without a column that told the log's events apart, a copy cannot be told from a repeat.
    """
    features = {f"history_{f.column}": f for f in schema.of("event") if f.column != GAP}
    context = schema.log.context if schema.log else ()
    if HISTORY_TIME not in table.column_names or any(f"history_{column}" not in features for column in context):
        return table
    if schema.log and schema.log.action:
        return table
    times = pc.list_flatten(table[HISTORY_TIME])
    if len(times) < 2 or pa.types.is_nested(times.type) or times.null_count:
        return table
    as_before = np.flatnonzero(np.asarray(pc.equal(times[1:], times[:-1])))
    if not len(as_before):
        return table
    tied, lengths = np.union1d(as_before, as_before + 1), list_lengths(table[HISTORY])

    def cells(name: str) -> Cells:
        return pc.list_flatten(table[name]).take(tied)

    kept = Jagged.from_lengths(np.ones(len(times), bool), lengths)
    pairs = combined(kept.row_of_value[tied].astype(np.uint64), id_keys(cells(HISTORY), schema.feature(ITEM)))
    described = ((feature, cells(name)) for name, feature in features.items())
    kept.values[tied] = ~duplicate_events(pairs, cell_keys(cells(HISTORY_TIME), HISTORY_TIME), described)
    for name in (HISTORY, HISTORY_TIME, *features):
        values = pc.list_flatten(table[name]).combine_chunks().filter(kept.values)
        table = table.set_column(table.column_names.index(name), name, nested(values, kept.keep(kept.values).lengths))
    return table


class CarriedHistories:
    """These histories are lists in the requests' own columns."""

    def __init__(self, encoder: CellEncoder, max_history: int) -> None:
        assert encoder.schema.log is not None
        self._encoder, self._schema, self._max_history = encoder, encoder.schema, max_history
        self._format, self._simultaneous = encoder.schema.log, encoder.schema.log.simultaneous

    def _times(self, cells: Cells) -> Cells:
        times = read_request_times(cells, HISTORY_TIME, self._format, of_requests=False)
        if times.null_count or (pa.types.is_floating(times.type) and np.isnan(times).any()):
            raise QuorankError(f"{HISTORY_TIME} has an empty value; give each event its time, or leave the event out")
        return times

    def histories(self, table: pa.Table, moments: np.ndarray) -> Histories:
        """Encode the histories that the requests carry, of which only the latest events are read."""
        history, rows = table[HISTORY], np.arange(len(table))
        lengths = list_lengths(history)

        def flat(name: str) -> Cells:
            return aligned(table[name], lengths, name, HISTORY)

        def keys_at(events: np.ndarray) -> list[np.ndarray]:
            names = [HISTORY, *(f"history_{column}" for column in self._encoder.columns_of["event"])]
            return [cell_keys(flat(name).take(events), name) for name in names]

        past, times = lengths, None
        if self._encoder.has_gaps or HISTORY_TIME in table.column_names:
            times = Jagged.from_lengths(np.asarray(self._times(flat(HISTORY_TIME))), lengths)
        if times is not None and self._simultaneous:
            # An event at the request's own time is simultaneous with it, and so is not in its history.
            at_request = times.values == moments[times.row_of_value]
            past = lengths - times.keep(at_request).lengths
        end = np.minimum(past, self._max_history)
        recent = ranges(offsets_of(lengths)[:-1] + past - end, end)

        between, until = None, None
        if times is not None:
            tied = tied_events(times.row_of_value, exact_times(flat(HISTORY_TIME), times.values)) & self._simultaneous
            between, until = event_gaps(times, tied), time_gaps(times, rows, past, moments)
            if (between < 0).any() or (time_gaps(times, rows, lengths, moments) < 0).any():
                raise QuorankError(f"{HISTORY_TIME} must run from the oldest event on, and end by the request's time")
            between, recent = between[recent], canonical_order(tied, keys_at)[recent]
        items = Jagged.from_lengths(self._encoder.items(pc.list_flatten(history).take(recent), HISTORY), end)
        values = self._encoder.encode("event", lambda column: flat(f"history_{column}").take(recent), between)
        gaps = until if self._encoder.has_gaps else None
        return Histories(items, rows, end, past, values, gaps, self._past(table, moments, times))

    def _past(self, table: pa.Table, moments: np.ndarray, times: Jagged | None) -> Past | None:
        """Encode the whole of the histories that the requests carry, if the model has statistics."""
        if (spec := self._schema.statistics) is None:
            return None
        lengths, ids = list_lengths(table[HISTORY]), pc.list_flatten(table[HISTORY])
        if times is None:
            add_to(self._encoder.tally, f"unknown times in column {HISTORY_TIME!r}", len(ids))
            timeless = moments == (np.iinfo(np.int64).max if moments.dtype.kind == "i" else np.inf)
            times = evenly_spaced(lengths, np.where(timeless, np.inf, moments), spec.usual_gap)
        values, _ = self._encoder.matched(
            "event", lambda name: pc.list_flatten(table[f"history_{name}"]), np.zeros(len(ids))
        )
        keys, indices = id_keys(ids, self._schema.feature(ITEM)), self._encoder.items(ids, HISTORY)
        return Past.carried(self._schema, times, keys, indices, values)


def evenly_spaced(lengths: np.ndarray, moments: np.ndarray, gap: float) -> Jagged:
    """Make up times for histories that have none: `gap` apart, and the last as long before its request."""
    times = Jagged.from_lengths(np.zeros(lengths.sum()), lengths)
    rows = times.row_of_value
    age = times.offsets[rows + 1] - np.arange(len(rows))
    return Jagged(np.where(np.isinf(moments), 0, moments)[rows] - gap * age, times.offsets)
