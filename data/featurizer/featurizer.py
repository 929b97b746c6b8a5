"""The one featurizer, which `evaluate`, `rank` and the Python classes all use.

Requests come as lists, with a row for each request, or as rows, with one for each candidate.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..catalogue import Catalogue
from ..errors import QuorankError
from ..features.columns import MISSING, read_labels, request_numbers
from ..features.events import cell_keys, event_gaps, events_before, time_gaps
from ..features.kinds import encode_features
from ..features.packed import PackedEncoder
from ..hashing import combined
from ..io.cells import CANDIDATES, LABELS, Cells, aligned, binary_labels, category_text, is_list
from ..jagged import Jagged, list_lengths, offsets_of, ranges
from ..requests import MAX_CANDIDATES, Requests, RequestSet, Values, take_values
from ..schema import GAP, ITEM, USER, Feature, Schema, Scope
from .event_log import ENOUGH_TO_JUDGE, EventLog, read_times
from .ids import IdLookup

HISTORY, HISTORY_TIME, USER_ID = "history", "history_time", "user_id"


class _Histories(NamedTuple):
    """The fields of a `RequestSet` that describe its histories, and the time from each one's end to its request."""

    sequences: Jagged
    sequence: np.ndarray
    end: np.ndarray
    past_events: np.ndarray
    values: Values
    gaps: np.ndarray | None


class Featurizer:
    """A featurizer turns Arrow tables into requests. `tally` counts what it has seen, and how much was unknown."""

    def __init__(self, schema: Schema, catalogue: Catalogue, max_history: int, needs_user: bool) -> None:
        self.schema, self.tally = schema, Counter[str]()
        self.log: EventLog | None = None
        """Gives the histories, if it is set before the first request."""
        self._catalogue, self._max_history, self._needs_user = catalogue, max_history, needs_user
        self._features: dict[Scope, list[Feature]] = {s: schema.of(s) for s in ("request", "event", "candidate")}
        self.columns_of: dict[str, list[str]] = {
            s: [f.column for f in of if f.column != GAP] for s, of in self._features.items()
        }
        """By scope, the columns that `prepare` was given as features."""
        self._has_gaps = any(feature.column == GAP for feature in schema.features)
        self.packed = None if schema.has_history else PackedEncoder(schema, catalogue, self.tally)

    @cached_property
    def _items(self) -> IdLookup:
        return IdLookup(self._catalogue.vocabulary(ITEM))

    @cached_property
    def _users(self) -> IdLookup:
        return IdLookup(self._catalogue.vocabulary(USER))

    @property
    def reads_time(self) -> bool:
        """Tell whether a request's time matters, where it has one."""
        return self._has_gaps or self.log is not None

    def list_columns(self, as_rows: bool) -> list[str]:
        """Name the columns of lists that requests must have."""
        names = []
        if not self.packed and self.log is None:
            names += [HISTORY, HISTORY_TIME] if self._has_gaps else [HISTORY]
            names += [f"history_{column}" for column in self.columns_of["event"]]
        if not as_rows:
            names += [CANDIDATES, *(f"candidate_{column}" for column in self.columns_of["candidate"])]
        return names

    def required(self, as_rows: bool) -> list[str]:
        """Name all the columns that requests must have."""
        group = [self.schema.group] if as_rows and self.schema.group else []
        if self.packed:
            return [*self.packed.columns, *group]
        names = [*self.list_columns(as_rows), *self.columns_of["request"], *group]
        if as_rows:
            names += [self.schema.feature(ITEM).column, *self.columns_of["candidate"]]
        if as_rows and not group:
            names += [USER_ID, str(self.schema.time)]
        elif self._needs_user or self.log is not None:
            names.append(USER_ID)
        return names

    def lists(self, table: pa.Table | pa.RecordBatch, labelled: bool = False) -> RequestSet:
        """Featurise a table with a row for each request."""
        table = self.checked(table, as_rows=False)
        candidates = table[CANDIDATES]
        sizes = list_lengths(candidates)

        def flat(name: str) -> Cells:
            return aligned(table[name], sizes, name, CANDIDATES)

        labels = binary_labels(flat(LABELS), f"column {LABELS!r}") if labelled else np.zeros(sizes.sum(), np.int8)
        items = Jagged.from_lengths(self._items(pc.list_flatten(candidates), CANDIDATES), sizes)
        values = self._encode("candidate", lambda column: flat(f"candidate_{column}"))
        return self._requests(table, self._times(table), items, labels, values)

    def rows(self, table: pa.Table | pa.RecordBatch, labelled: bool = False) -> tuple[RequestSet, np.ndarray]:
        """Featurise a table with a row for each candidate. Also return the table's row of each candidate.

        If the rows are `labelled`, those without a label are left out.
        """
        table, objective = self.checked(table, as_rows=True), self.schema.objective
        self.tally["rows"] += len(table)
        labels = read_labels(table[objective.label], objective) if labelled else np.zeros(len(table))
        rows, request = np.flatnonzero(~np.isnan(labels)), self._request_numbers(table)
        rows, sizes = rows[np.argsort(request[rows], kind="stable")], np.bincount(request[rows])
        sizes = sizes[sizes > 0]
        if labelled:
            self.tally["left out"] += len(table) - len(rows)
        if self.packed:
            return RequestSet.without_history(sizes, labels[rows], take_values(self.packed(table), rows)), rows
        column, starts, times = self.schema.feature(ITEM).column, offsets_of(sizes)[:-1], self._times(table)
        items = Jagged.from_lengths(self._items(table[column], column)[rows], sizes)
        values = take_values(self._encode("candidate", table.column), rows)
        # A request counts as made at its earliest row, and is described by its first.
        times = None if times is None else np.minimum.reduceat(times[rows], starts)
        return self._requests(table.take(rows[starts]), times, items, labels[rows], values), rows

    def one(self, request: Mapping[str, Any]) -> Requests | None:
        """Featurise one request of Python values quickly, or return None if it takes more than ids and a context."""
        if self.reads_time or self._features["candidate"] or not request[CANDIDATES]:
            return None
        history, user = request[HISTORY], request[USER_ID]
        recent, items = (
            self._items(history[-self._max_history :], HISTORY),
            self._items(request[CANDIDATES], CANDIDATES),
        )
        users, end = None if user is None else self._users([user], USER_ID), np.array([len(recent)])
        self._count(users, recent, end, items, len(items))
        return Requests(
            sequences=Jagged(recent, np.array([0, len(recent)])),
            sequence=np.zeros(1, np.int64),
            end=end,
            user=np.zeros(1, np.int32) if users is None else users,
            candidates=items[None],
            labels=np.zeros((1, len(items)), np.int8),
            source=np.zeros(1, np.int8),
            past_events=np.array([len(history)]),
            features={"request": self._encode("request", lambda column: pa.array([request[column]]))},
        )

    def require_known(self, tally: Mapping[str, int], location: str) -> None:
        """Refuse a file that matches nothing, since fallbacks alone give scores that look right and mean little."""
        for what in ("candidates", "history items"):
            if tally.get(what, 0) == tally.get(f"unknown {what}") and tally[what] >= ENOUGH_TO_JUDGE:
                raise QuorankError(
                    f"the model knows none of the {tally[what]:,} {what} in {location}; "
                    "spell ids as the log did, and check --list-separator"
                )
        names, rows = self.schema.named("categorical"), tally.get("rows", 0)
        strange = [name for name in names if tally.get(f"unknown values of {name}") == rows >= ENOUGH_TO_JUDGE]
        if len(strange) > max(len(names) / 2, 1):
            raise QuorankError(
                f"{location}: the model knows no value of {', '.join(strange)}; spell them as in training"
            )

    def checked(self, table: pa.Table | pa.RecordBatch, as_rows: bool) -> pa.Table:
        """Refuse a table that lacks a column, and name its users' column `user_id`."""
        table = pa.table(table)
        if not self.packed and USER_ID not in table.column_names:
            user = self.schema.feature(USER).column
            table = table.append_column(USER_ID, table[user]) if user in table.column_names else table
        names = set(table.column_names)
        for name in self.required(as_rows):
            if name not in names:
                fix = "; give the histories, or a log of events" if name == HISTORY else ""
                raise QuorankError(
                    f"the requests have no column {name!r}. Their columns are: {table.column_names}{fix}"
                )
        for name in self.list_columns(as_rows):
            if not is_list(table[name]):
                raise QuorankError(f"column {name!r} must hold lists, and has type {table[name].type}")
        return table

    def _request_numbers(self, table: pa.Table) -> np.ndarray:
        """Number the rows' requests. Without a group, a user's rows of one time and context make a request."""
        names = [self.schema.group] if self.schema.group else []
        if not self.packed:
            names = names or [str(self.schema.time), *self.columns_of["request"]]
            names += [USER_ID] if USER_ID in table.column_names else []
        if not names:
            return np.arange(len(table))
        first, *others = (cell_keys(table[name], name) for name in names)
        alone = (first == MISSING) & bool(self.schema.group)
        return request_numbers(np.where(alone, MISSING, reduce(combined, others, first)))

    def _times(self, table: pa.Table) -> np.ndarray | None:
        """Read the requests' times. One that is missing is later than every event."""
        name = str(self.schema.time)
        if not self.reads_time or name not in table.column_names:
            return None
        times = self._read_times(table[name], name)
        return np.asarray(times.fill_null(_never(pa.types.is_integer(times.type))))

    def _read_times(self, cells: Cells, name: str) -> Cells:
        known = self.schema.log if self.log is None else self.log.format
        assert known is not None
        times = read_times(cells, f"column {name!r}", known)[0]
        if times.null_count > cells.null_count:
            unreadable = category_text(cells.filter(times.is_null()), f"column {name!r}").drop_null()
            if len(unreadable):
                raise QuorankError(f"column {name!r} holds {unreadable[0].as_py()!r}, which is not a time")
        return times

    def _encode(self, scope: Scope, cells: Callable[[str], Cells], gaps: np.ndarray | None = None) -> Values:
        return encode_features(
            self._features[scope], self._catalogue, lambda f: pa.array(gaps) if f.column == GAP else cells(f.column)
        )

    def _requests(
        self, table: pa.Table, times: np.ndarray | None, items: Jagged, labels: np.ndarray, candidate_values: Values
    ) -> RequestSet:
        """Complete requests whose candidates are encoded. `table` has a row for each request."""
        count = len(table)
        if times is None:
            times = np.full(count, _never(whole=True))
        histories = self._carried(table, times) if self.log is None else self._logged(self.log, table[USER_ID], times)
        gaps = histories.gaps
        if gaps is not None:
            # A request that has no time is taken to come after the usual gap.
            knots = next(f.knots for f in self._features["request"] if f.column == GAP) or ([0.0], [0.0])
            timeless = (times == _never(times.dtype.kind == "i")) & (histories.end > 0)
            gaps[timeless] = np.interp(0, knots[1], knots[0])
            self.tally["unknown times"] += int(timeless.sum())
        users = self._users(table[USER_ID], USER_ID) if USER_ID in table.column_names else None
        requests = RequestSet(
            sequences=histories.sequences,
            sequence=histories.sequence,
            end=histories.end,
            user=np.zeros(count, np.int32) if users is None else users,
            candidates=items,
            labels=labels,
            source=np.zeros(count, np.int8),
            past_events=histories.past_events,
            features={
                "request": self._encode("request", table.column, gaps),
                "event": histories.values,
                "candidate": candidate_values,
            },
        )
        recent = requests.sequences.values
        if self.log is not None:
            recent = recent[requests.recent_events(np.arange(count), self._max_history).values]
        self._count(users, recent, requests.end, items.values, int(items.lengths.max(initial=0)))
        return requests

    def _carried(self, table: pa.Table, moments: np.ndarray) -> _Histories:
        """Encode the histories that the requests carry, of which only the latest events are read."""
        history, rows = table[HISTORY], np.arange(len(table))
        past = list_lengths(history)
        end = np.minimum(past, self._max_history)
        recent = ranges(offsets_of(past)[1:] - end, end)

        def flat(name: str) -> Cells:
            return aligned(table[name], past, name, HISTORY)

        between, until = None, None
        if self._has_gaps:
            times = Jagged.from_lengths(np.asarray(self._read_times(flat(HISTORY_TIME), HISTORY_TIME)), past)
            between, until = event_gaps(times)[recent], time_gaps(times, rows, past, moments)
            if (between < 0).any() or (until < 0).any():
                raise QuorankError(f"{HISTORY_TIME} must run from the oldest event on, and end by the request's time")
        items = Jagged.from_lengths(self._items(pc.list_flatten(history).take(recent), HISTORY), end)
        values = self._encode("event", lambda column: flat(f"history_{column}").take(recent), between)
        return _Histories(items, rows, end, past, values, until)

    @cached_property
    def _encoded_log(self) -> tuple[Jagged, Values]:
        assert self.log is not None
        column, events = self.schema.feature(ITEM).column, self.log.events
        values = self._encode("event", events.column, event_gaps(self.log.times) if self._has_gaps else None)
        return Jagged(self._items(events[column], column), self.log.times.offsets), values

    def _logged(self, log: EventLog, users: Cells, moments: np.ndarray) -> _Histories:
        """Find each request's history among its user's strictly earlier events."""
        (items, values), rows = self._encoded_log, log.rows_of(users)
        end = events_before(log.times, rows, moments)
        return _Histories(
            items, rows, end, end, values, time_gaps(log.times, rows, end, moments) if self._has_gaps else None
        )

    def _count(
        self, users: np.ndarray | None, recent: np.ndarray, end: np.ndarray, items: np.ndarray, widest: int
    ) -> None:
        if widest > MAX_CANDIDATES:
            raise QuorankError(f"a request has {widest:,} candidates; the limit is {MAX_CANDIDATES:,}")
        tally = self.tally
        tally["requests"] += len(end)
        tally["empty histories"] += len(end) - int(np.count_nonzero(end))
        if users is not None or self._needs_user:
            tally["unknown users"] += len(end) - (0 if users is None else int(np.count_nonzero(users)))
        for name, indices in (("history items", recent), ("candidates", items)):
            tally[name] += len(indices)
            tally[f"unknown {name}"] += len(indices) - int(np.count_nonzero(indices))


def _never(whole: bool) -> float:
    return np.iinfo(np.int64).max if whole else np.inf
