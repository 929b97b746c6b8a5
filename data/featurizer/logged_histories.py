"""Histories from a log, which is encoded once and can then take more events."""

import threading
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pyarrow as pa

from ..features.buckets import buckets_of, normalised
from ..features.columns import id_keys
from ..features.events import copies, event_gaps, events_before, time_gaps
from ..features.subjects import Subjects, amounts_of
from ..jagged import Jagged, ranges
from ..moments import canonical_order
from ..requests import NUMBERS, Values
from ..schema import GAP, ITEM, USER
from .encoder import CellEncoder
from .event_log import EventLog, moments_tied
from .growing import GrowingArray, GrowingValues
from .histories import USER_ID, Histories, Past

_TIME, _FINER, _MARK, _INDEX, _SINGLES, _MATCHES, _AMOUNTS, _ORDER = (
    f"<{name}>" for name in ("time", "finer", "mark", "index", "singles", "matches", "amounts", "order")
)
_NONE = np.zeros(0, np.int64)


class LoggedHistories:
    """These histories are each user's strictly earlier events in a log. Threads may share them.

    Every event has a row, which never moves. The log's own come by user and time. A user who has had more since has a
    list of their rows, so adding events touches no other user's.
    """

    def __init__(self, encoder: CellEncoder, max_history: int, log: EventLog) -> None:
        self._encoder, self._schema, self._max_history, self._log = encoder, encoder.schema, max_history, log
        self._features = features = encoder.features["event"]
        self._singles = [feature.key for feature in features if not feature.multi]
        self._context = {name: self._singles.index(name) for name in self._schema.shared_context}
        self._gap = next((feature for feature in features if feature.column == GAP), None)
        self._events = GrowingValues(self._encoded(log))
        self._rows: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()
        self.on_added: list[Callable[[], None]] = []
        """Each is called once events have been added."""
        if log.posted is not None:
            self.add(self.encoded(log.posted))

    def __len__(self) -> int:
        return len(self._events.values[_TIME])

    def _encoded(self, log: EventLog) -> Values:
        """Single-valued features share a matrix, so that a request takes all of them in one step."""
        schema, item, count = self._schema, self._schema.feature(ITEM), len(log.events)
        gaps = event_gaps(log.times, log.tied) if self._gap else None
        values, matches = self._encoder.matched("event", log.events.column, gaps)
        self._matched, self._others = list(matches), [key for key in values if key not in self._singles]
        if schema.statistics is not None:
            values[_AMOUNTS] = amounts_of(schema.statistics, values, count)
        singles = np.array([values.pop(key).values for key in self._singles], np.int32)
        counts = np.array([own for pair in matches.values() for own in pair], np.int16)
        return values | {
            USER: np.repeat(log.users, log.times.lengths[:-1]),
            ITEM: id_keys(log.events[item.column], item),
            _TIME: log.times.values,
            _FINER: log.finer,
            _MARK: log.marks,
            _INDEX: self._encoder.items(log.events[item.column], item.column),
            _SINGLES: singles.reshape(len(self._singles), count).T.copy(),
            _MATCHES: counts.reshape(2 * len(matches), count).T.copy(),
        }

    def _rows_of(self, user: int) -> np.ndarray:
        if (rows := self._rows.get(user)) is not None:
            return rows
        users, offsets = self._log.users, self._log.times.offsets
        at = int(users.searchsorted(np.uint64(user)))
        return np.arange(offsets[at], offsets[at + 1]) if at < len(users) and users[at] == user else _NONE

    def _rows_of_all(self, users: np.ndarray) -> Jagged:
        if not self._rows:
            return self._log.times.locate(self._log.rows_of(users))
        rows = [self._rows_of(user) for user in users.tolist()]
        return Jagged.from_lengths(np.concatenate([_NONE, *rows]), np.array(list(map(len, rows)), np.int64))

    def _values(self, rows: np.ndarray) -> Values:
        events, offsets = self._events.values, np.arange(len(rows) + 1)
        columns = events[_SINGLES].take(rows, 0).T.copy()
        values: Values = {key: Jagged(own, offsets) for key, own in zip(self._singles, columns, strict=True)}
        for key in self._others:
            values[key] = events[key].take(rows) if isinstance(events[key], Jagged) else events[key].take(rows, 0)
        return values

    def _count(self, rows: np.ndarray) -> None:
        if self._matched:
            sums = self._events.values[_MATCHES].take(rows, 0).sum(0).reshape(-1, 2).tolist()
            for column, (given, known) in zip(self._matched, sums, strict=True):
                self._encoder.count("event", column, given, known)

    def _subjects(self, rows: np.ndarray) -> tuple[Subjects, np.ndarray]:
        events = self._events.values
        context = {name: events[_SINGLES][rows, column] for name, column in self._context.items()}
        subjects = Subjects(events[USER][rows], events[ITEM][rows], events[_INDEX][rows], events[_TIME][rows], context)
        return subjects, events[_AMOUNTS].take(rows, 0)

    def histories(self, table: pa.Table, moments: np.ndarray) -> Histories:
        """Find each request's history, and count the values of the events that the model reads."""
        users, sequence = np.unique(id_keys(table[USER_ID], self._schema.feature(USER)), return_inverse=True)
        with self._lock:
            rows, events = self._rows_of_all(users), self._events.values
            times = Jagged(events[_TIME][rows.values], rows.offsets)
            end = events_before(times, sequence, moments)
            recent = np.minimum(end, self._max_history)
            self._count(rows.values[ranges(rows.offsets[sequence] + end - recent, recent)])
            items, values = Jagged(events[_INDEX][rows.values], rows.offsets), self._values(rows.values)
            past = Past(users, rows.offsets, *self._subjects(rows.values)) if self._schema.statistics else None
        gaps = time_gaps(times, sequence, end, moments) if self._gap else None
        return Histories(items, sequence, end, end, values, gaps, past)

    def one(self, user: int | np.uint64, moment: float) -> Histories:
        """Do the same for one user's key, far more quickly. Only the events that the encoder reads are returned."""
        with self._lock:
            rows, events = self._rows_of(int(user)), self._events.values
            times = events[_TIME][rows]
            end = int(times.searchsorted(moment))
            rows = rows[:end]
            self._count(recent := rows[-self._max_history :])
            items, values = events[_INDEX][recent], self._values(recent)
            past = None
            if self._schema.statistics is not None:
                past = Past(np.array([user], np.uint64), np.array([0, end]), *self._subjects(rows))
        gaps = np.array([moment - times[end - 1].item() if end else np.nan], float) if self._gap else None
        offsets = np.array([0, len(recent)])
        return Histories(Jagged(items, offsets), offsets[:1], offsets[1:], np.array([end]), values, gaps, past)

    def items_before(self, user: int | np.uint64, moment: float) -> np.ndarray:
        """Return the items of all of a user's strictly earlier events."""
        with self._lock:
            rows, events = self._rows_of(int(user)), self._events.values
            return events[_INDEX][rows[: events[_TIME][rows].searchsorted(moment)]]

    def since(self, start: int, stop: int) -> tuple[Subjects, np.ndarray]:
        """Return events by the order in which they came, and their amounts, for a model with statistics."""
        with self._lock:
            return self._subjects(np.arange(start, stop))

    @cached_property
    def _order_keys(self) -> GrowingArray:
        """Only a log that takes more events needs what put its own in order."""
        return GrowingArray(self._log.order_keys())

    def encoded(self, more: EventLog) -> Values:
        """Encode events for `add`. If any is at fault, this is what refuses it."""
        return self._encoded(more) | {_ORDER: more.order_keys()}

    def add(self, more: Values) -> int:
        """Take in events of any times, as if they had been at the end of the log's file. Count those that are new.

        The work follows their number and the pasts of their users. Only one thread may add at a time.
        """
        users, owners = np.unique(more[USER], return_inverse=True)
        earlier, events, first = self._rows_of_all(users), self._events.values, len(self)

        def joined(key: str) -> np.ndarray:
            return np.concatenate([events[key][earlier.values], more[key]])

        fresh = np.flatnonzero(~copies(joined(_MARK), joined(_TIME))[len(earlier.values) :])
        more = {key: v.take(fresh) if isinstance(v, Jagged) else v[fresh] for key, v in more.items()}
        owners, times, finer = np.append(earlier.row_of_value, owners[fresh]), joined(_TIME), joined(_FINER)
        order, keys = np.lexsort((finer, times, owners)), self._order_keys.extend(more.pop(_ORDER))
        rows, owners, times = (
            np.append(earlier.values, first + np.arange(len(fresh)))[order],
            owners[order],
            times[order],
        )
        tied = moments_tied(owners, times, finer[order], self._log.format)
        rows = rows[canonical_order(tied, lambda members: list(keys[rows[members]].T))]
        times = Jagged.from_lengths(times, np.bincount(owners, minlength=len(users)))
        with self._lock:
            self._events.extend(more)
            self._set_gaps(rows, event_gaps(times, tied))
            for user, start, stop in zip(users.tolist(), times.offsets, times.offsets[1:], strict=False):
                self._rows[user] = rows[start:stop].copy()
        for tell in self.on_added:
            tell()
        return len(fresh)

    def _set_gaps(self, rows: np.ndarray, gaps: np.ndarray) -> None:
        """An event that comes late changes the gap before the next one too."""
        if (gap := self._gap) is None:
            return
        events = self._events.values
        events[_SINGLES][rows, self._singles.index(gap.key)] = buckets_of(gaps, gap.edges)
        if gap.knots:
            column = sum(feature.numbers for feature in self._features[: self._features.index(gap)])
            events[NUMBERS][rows, column] = normalised(gaps, gap.knots)
