"""The one featurizer, which `evaluate`, `rank` and the Python classes all use.

Requests come as lists, with a row for each request, or as rows, with one for each candidate.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..catalogue import Catalogue
from ..errors import QuorankError
from ..features.columns import MISSING, id_keys, read_labels, request_numbers
from ..features.events import cell_keys, value_keys
from ..features.packed import PackedEncoder
from ..features.targets import read_weights, target_values
from ..hashing import combined, numbered
from ..io.cells import CANDIDATES, LABELS, Cells
from ..io.lists import aligned, is_list
from ..io.source import plain
from ..jagged import Jagged, list_lengths
from ..requests import MAX_CANDIDATES, RequestSet, Values, take_values
from ..schema import GAP, ITEM, USER, Feature, Schema
from ..tally import add_all, add_to
from ..vocabulary import UNKNOWN
from .encoder import CellEncoder
from .event_log import ENOUGH_TO_JUDGE, EventLog, read_request_times
from .histories import HISTORY, HISTORY_TIME, USER_ID, CarriedHistories, Past, without_copies
from .ids import ids_by_index
from .logged_histories import LoggedHistories
from .open_requests import ALLOW, EXCLUDE, Describe, OpenRequests

if TYPE_CHECKING:
    from .statistics import RequestStatistics

_FEW = 2000
"""So many candidates are searched for repeats before Numba would have started."""


class Featurizer:
    """A featurizer turns Arrow tables into requests. `tally` counts what it has seen, and how much was unknown."""

    def __init__(self, schema: Schema, catalogue: Catalogue, max_history: int, needs_user: bool) -> None:
        self.schema, self.tally = schema, Counter[str]()
        self.log: EventLog | None = None
        """Gives the histories, if it is set before the first request."""
        self.catalogue, self.max_history, self.needs_user = catalogue, max_history, needs_user
        self.encoder = CellEncoder(schema, catalogue, self.tally)
        self.columns_of = self.encoder.columns_of
        self.packed = None if schema.has_history else PackedEncoder(schema, catalogue, self.tally)

    @property
    def reads_time(self) -> bool:
        """Tell whether a request's time matters, where it has one."""
        return self.encoder.has_gaps or self.log is not None or self.schema.statistics is not None

    def list_columns(self, as_rows: bool, timed: bool = False, with_candidates: bool = True) -> dict[str, str]:
        """Name the columns of lists that requests must have, each with the list of ids that it is as long as.

        If the requests are `timed`, their histories' times are among them.
        """
        names = {}
        if not self.packed and self.log is None:
            names |= dict.fromkeys([HISTORY, HISTORY_TIME] if self.encoder.has_gaps or timed else [HISTORY], HISTORY)
            names |= {f"history_{column}": HISTORY for column in self.columns_of["event"]}
        if with_candidates and not as_rows:
            names[CANDIDATES] = CANDIDATES
            names |= {f"candidate_{column}": CANDIDATES for column in self.columns_of["candidate"]}
        return names

    def required(self, as_rows: bool, with_candidates: bool = True) -> list[str]:
        """Name all the columns that requests must have."""
        group = [self.schema.group] if as_rows and self.schema.group else []
        if self.packed:
            return [*self.packed.columns, *group]
        names = [*self.list_columns(as_rows, False, with_candidates), *self.columns_of["request"], *group]
        if as_rows:
            names += [self.schema.feature(ITEM).column, *self.columns_of["candidate"]]
        if as_rows and not group:
            names += [USER_ID, str(self.schema.time)]
        elif self.needs_user or self.log is not None:
            names.append(USER_ID)
        return names

    def lists(self, table: pa.Table | pa.RecordBatch, labelled: bool = False) -> RequestSet:
        """Featurise a table with a row for each request, as `placed_lists` does."""
        return self.placed_lists(table, labelled)[0]

    def placed_lists(self, table: pa.Table | pa.RecordBatch, labelled: bool = False) -> tuple[RequestSet, Jagged]:
        """Featurise a table with a row for each request. Also return which candidate each listed item became.

        An item that a list repeats makes one candidate, which has the features of the first and the highest label.
        """
        table = self.checked(table, as_rows=False)
        ids, sizes = pc.list_flatten(table[CANDIDATES]), list_lengths(table[CANDIDATES])
        items = Jagged.from_lengths(self.encoder.items(ids, CANDIDATES), sizes)
        places, count = _places(items, ids, self.schema.feature(ITEM))
        kept, offsets = None, items.offsets
        if count < len(places):
            firsts = np.diff(np.maximum.accumulate(places), prepend=-1) > 0
            kept, items = np.flatnonzero(firsts), items.keep(firsts)
            ids = ids.take(kept)

        def flat(name: str) -> Cells:
            return aligned(table[name], sizes, name, CANDIDATES)

        def of_first(name: str) -> Cells:
            return flat(name) if kept is None else flat(name).take(kept)

        labels = np.zeros(count, np.int8)
        values = self.encoder.encode("candidate", lambda column: of_first(f"candidate_{column}"))
        if labelled:
            first, *further = self.schema.objectives
            labels = read_labels(flat(LABELS), first)
            if np.isnan(labels).any():
                raise QuorankError(f"column {LABELS!r} has an empty cell; every candidate needs a label")
            labels = _highest(labels, places)[:count].astype(float if first.loss == "numeric" else np.int8)
            further = [_highest(read_labels(flat(o.label), o), places)[:count] for o in further]
            values |= target_values(further, self._weights(table, of_first), None)
        requests, _ = self._requests(table, self._times(table), items, ids, labels, values, labelled)
        return requests, Jagged(places, offsets)

    def open_lists(self, table: pa.Table | pa.RecordBatch) -> OpenRequests:
        """Featurise a table with a row for each request, without any candidates that it may have."""
        table, ids = self.checked(table, as_rows=False, with_candidates=False), pa.array([], pa.int64())
        none = Jagged.from_lengths(np.zeros(0, np.int32), np.zeros(len(table), np.int64))
        requests, describe = self._requests(table, self._times(table), none, ids, np.zeros(0, np.int8), {}, False)
        return OpenRequests(table, requests, describe, self.encoder, logged=self.log is not None)

    def _weights(self, table: pa.Table, cells: Callable[[str], Cells]) -> np.ndarray | None:
        """Read the candidates' weights, if the model was trained with some and the table has them."""
        name = self.schema.weight
        return read_weights(cells(name), name) if name and name in table.column_names else None

    def rows(self, table: pa.Table | pa.RecordBatch, labelled: bool = False) -> tuple[RequestSet, np.ndarray]:
        """Featurise a table with a row for each candidate. Also return the table's row of each candidate.

        If the rows are `labelled`, those without a label are left out. In a model with a history, the rows of one
        item in a request make one candidate, which has the features of the first and the highest label.
        """
        table, objectives = self.checked(table, as_rows=True), self.schema.objectives
        add_to(self.tally, "rows", len(table))
        every = [read_labels(table[o.label], o) for o in objectives] if labelled else [np.zeros(len(table))]
        request = self._request_numbers(table)
        first = self._first_rows(table, request)
        if not self.packed:
            every = [_highest(own, first) for own in every]
        labels, *further = every
        rows = np.flatnonzero(~np.isnan(labels))
        rows, sizes = rows[np.argsort(request[rows], kind="stable")], np.bincount(request[rows])
        kept = np.flatnonzero(sizes)
        sizes = sizes[kept]
        if labelled:
            add_to(self.tally, "left out", int(np.isnan(labels[first]).sum()))
        weights = self._weights(table, lambda name: table[name].take(rows)) if labelled else None
        values = target_values([own[rows] for own in further], weights, None)
        if self.packed:
            return RequestSet.without_history(sizes, labels[rows], take_values(self.packed(table), rows) | values), rows
        column = self.schema.feature(ITEM).column
        items = Jagged.from_lengths(self.encoder.items(table[column], column)[rows], sizes)
        values |= self.encoder.encode("candidate", lambda name: table[name].take(rows))
        described, times = self._described(table, request)
        times = None if times is None else times[kept]
        ids = table[column].take(rows)
        return self._requests(described.take(kept), times, items, ids, labels[rows], values, labelled)[0], rows

    def first_rows(self, table: pa.Table | pa.RecordBatch) -> np.ndarray:
        """Return for each row the one that `rows` makes its candidate of: itself, unless it repeats an item."""
        if self.packed:
            return np.arange(len(table))
        table = self.checked(table, as_rows=True)
        return self._first_rows(table, self._request_numbers(table))

    def require_known(self, tally: Mapping[str, int], location: str) -> None:
        """Refuse a file that matches nothing, since fallbacks alone give scores that look right and mean little."""
        for what in ("candidates", "history items", f"items in column {ALLOW!r}", f"items in column {EXCLUDE!r}"):
            if tally.get(what, 0) == tally.get(f"unknown {what}") and tally[what] >= ENOUGH_TO_JUDGE:
                raise QuorankError(
                    f"the model knows none of the {tally[what]:,} {what} in {location}; "
                    "spell ids as the log did, and check --list-separator"
                )
        for feature in (*self.encoder.features["event"], *self.encoder.features["candidate"]):
            what = f"{feature.scope} values of {feature.column}"
            if tally.get(what, 0) >= ENOUGH_TO_JUDGE and not tally.get(f"known {what}"):
                where = "the log" if feature.scope == "event" and self.log is not None else location
                raise QuorankError(
                    f"the model knows none of the {tally[what]:,} {what} in {where}; spell them as in training"
                )
        names, rows = self.schema.named("categorical"), tally.get("rows", 0)
        strange = [name for name in names if tally.get(f"unknown values of {name}") == rows >= ENOUGH_TO_JUDGE]
        if len(strange) > max(len(names) / 2, 1):
            raise QuorankError(
                f"{location}: the model knows no value of {', '.join(strange)}; spell them as in training"
            )

    def checked(self, table: pa.Table | pa.RecordBatch, as_rows: bool, with_candidates: bool = True) -> pa.Table:
        """Refuse a table that lacks a column, name its users' column `user_id`, and empty the cells that say none."""
        table = pa.table(table)
        for name in set(table.column_names) - {HISTORY, CANDIDATES} if self.schema.missing else ():
            cells = plain(table[name].combine_chunks(), self.schema.missing)
            table = table.set_column(table.column_names.index(name), name, cells)
        if not self.packed and USER_ID not in table.column_names:
            user = self.schema.feature(USER).column
            table = table.append_column(USER_ID, table[user]) if user in table.column_names else table
        names = set(table.column_names)
        for name in self.required(as_rows, with_candidates):
            if name not in names:
                fix = "; give the histories, or a log of events" if name == HISTORY else ""
                raise QuorankError(
                    f"the requests have no column {name!r}. Their columns are: {table.column_names}{fix}"
                )
        for name, ids in self.list_columns(as_rows, HISTORY_TIME in names, with_candidates).items():
            if not is_list(table[name]):
                raise QuorankError(f"column {name!r} must hold lists, and has type {table[name].type}")
            if name != ids:
                aligned(table[name], list_lengths(table[ids]), name, ids)
        return table

    def _request_numbers(self, table: pa.Table) -> np.ndarray:
        """Number the rows' requests. Without a group, a user's rows of one time and context make a request."""
        group = self.schema.group
        if self.packed and not group:
            return np.arange(len(table))
        keys = [cell_keys(table[group or USER_ID], group or USER_ID)]
        if not group:
            keys.append(cell_keys(table[str(self.schema.time)], str(self.schema.time)))
            keys += [value_keys(f, table[f.column]) for f in self.encoder.features["request"] if f.column != GAP]
        elif not self.packed and USER_ID in table.column_names:
            keys.append(cell_keys(table[USER_ID], USER_ID))
        return request_numbers(np.where(keys[0] == MISSING, MISSING, reduce(combined, keys)))

    def _first_rows(self, table: pa.Table, request: np.ndarray) -> np.ndarray:
        """Find the first row that has each row's request and item. A row with no item id repeats none."""
        if self.packed:
            return np.arange(len(table))
        column = self.schema.feature(ITEM).column
        items = id_keys(table[column], self.schema.feature(ITEM))
        pairs = request_numbers(np.where(items == MISSING, MISSING, combined(request.astype(np.uint64), items)))
        return np.unique(pairs, return_index=True)[1][pairs]

    def _described(self, table: pa.Table, request: np.ndarray) -> tuple[pa.Table, np.ndarray | None]:
        """Return each request's first row with its first non-empty context, and the time of its earliest row."""
        first = np.unique(request, return_index=True)[1]
        described = table.take(first)
        for feature in self.encoder.features["request"]:
            if (column := feature.column) == GAP:
                continue
            keys, chosen = value_keys(feature, table[column]), first.copy()
            filled = np.flatnonzero(keys != MISSING)
            owners, at = np.unique(request[filled], return_index=True)
            chosen[owners] = filled[at]
            if (others := filled[keys[filled] != keys[chosen[request[filled]]]]).size:
                raise QuorankError(
                    f"context column {column!r} differs between the candidates of a request, as in rows "
                    f"{chosen[request[others[0]]] + 1} and {others[0] + 1}; give one value, or check --group"
                )
            described = described.set_column(table.column_names.index(column), column, table[column].take(chosen))
        if (times := self._times(table)) is None:
            return described, None
        earliest = times[first]
        np.minimum.at(earliest, request, times)
        return described, earliest

    def _times(self, table: pa.Table) -> np.ndarray | None:
        """Read the requests' times. One that is missing is later than every event."""
        name = str(self.schema.time)
        if not (self.reads_time or HISTORY_TIME in table.column_names) or name not in table.column_names:
            return None
        known = self.schema.log if self.log is None else self.log.format
        assert known is not None
        times = read_request_times(table[name], name, known, of_requests=True)
        return np.asarray(times.fill_null(_never(pa.types.is_integer(times.type))))

    def _requests(
        self,
        table: pa.Table,
        times: np.ndarray | None,
        items: Jagged,
        ids: Cells,
        labels: np.ndarray,
        candidate_values: Values,
        labelled: bool,
    ) -> tuple[RequestSet, Describe | None]:
        """Complete requests whose candidates are encoded. `table` has a row for each request.

        With history statistics, also return the function that gives them for other candidates.
        """
        count, describe = len(table), None
        if times is None:
            times = np.full(count, _never(whole=True))
        timeless = times == _never(times.dtype.kind == "i")
        if labelled and self.log is not None and timeless.any():
            raise QuorankError(
                f"{timeless.sum():,} requests have no time in a column {self.schema.time!r}, so their histories "
                "from --log would hold later events; give each request its time"
            )
        if self.reads_time:
            add_to(self.tally, f"unknown times in column {self.schema.time!r}", int(timeless.sum()))
        if self.log is None:
            table = without_copies(table, self.schema)
        histories = self._histories.histories(table, times)
        gaps = histories.gaps
        if gaps is not None:
            gaps[timeless & (histories.end > 0)] = self.usual_gap
        users = self.encoder.users(table[USER_ID], USER_ID) if USER_ID in table.column_names else None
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
                "request": self.encoder.encode("request", table.column, gaps),
                "event": histories.values,
                "candidate": candidate_values,
            },
        )
        if (past := histories.past) is not None:
            moments = np.where(timeless, np.inf, times)
            keys = id_keys(ids, self.schema.feature(ITEM))
            candidate_values |= self.statistics(requests, past, keys, moments, self.tally)
            describe = partial(self._describe, requests, past, moments)
        recent = requests.sequences.values
        if self.log is not None:
            recent = recent[requests.recent_events(np.arange(count), self.max_history).values]
        self.count(users, recent, requests.end, items.values, int(items.lengths.max(initial=0)))
        return requests, describe

    def _describe(
        self, requests: RequestSet, past: Past, moments: np.ndarray, rows: np.ndarray, items: Jagged
    ) -> Values:
        chosen = replace(
            requests,
            sequence=requests.sequence[rows],
            past_events=requests.past_events[rows],
            candidates=items,
            features={"request": take_values(requests.features["request"], rows)},
        )
        return self.statistics(chosen, past, self._item_keys[items.values], moments[rows], Counter())

    @cached_property
    def usual_gap(self) -> float:
        """Return how long after its user's last event a request that has no time is taken to come."""
        knots = next(f.knots for f in self.encoder.features["request"] if f.column == GAP) or ([0.0], [0.0])
        return float(np.interp(0, knots[1], knots[0]))

    @cached_property
    def _item_keys(self) -> np.ndarray:
        return id_keys(ids_by_index(self.catalogue.vocabulary(ITEM)), self.schema.feature(ITEM))

    @cached_property
    def _histories(self) -> CarriedHistories | LoggedHistories:
        if self.log is None:
            return CarriedHistories(self.encoder, self.max_history)
        return LoggedHistories(self.encoder, self.max_history, self.log)

    @cached_property
    def statistics(self) -> "RequestStatistics":
        """Return what computes the history statistics. It needs Numba, which is slow to import."""
        from .statistics import RequestStatistics

        return RequestStatistics(self.schema, self.catalogue, self.logged)

    @property
    def logged(self) -> LoggedHistories | None:
        """Return the histories of the log, if there is one. They can take more events."""
        return self._histories if isinstance(self._histories, LoggedHistories) else None

    def count(
        self, users: np.ndarray | None, recent: np.ndarray, end: np.ndarray, items: np.ndarray, widest: int
    ) -> None:
        """Add requests to the tally, given their indices and the lengths of their histories."""
        if widest > MAX_CANDIDATES:
            raise QuorankError(f"a request has {widest:,} candidates; the limit is {MAX_CANDIDATES:,}")
        counts = [
            ("requests", len(end)),
            ("empty histories", len(end) - int(np.count_nonzero(end))),
            ("history items", len(recent)),
            ("unknown history items", len(recent) - int(np.count_nonzero(recent))),
            ("candidates", len(items)),
            ("unknown candidates", len(items) - int(np.count_nonzero(items))),
        ]
        if users is not None or self.needs_user:
            counts.append(("unknown users", len(end) - (0 if users is None else int(np.count_nonzero(users)))))
        add_all(self.tally, counts)


def _places(items: Jagged, ids: Cells, feature: Feature) -> tuple[np.ndarray, int]:
    """Number the distinct pairs of a request and an item, and count them. An entry with no id repeats none."""
    keys, request = items.values.astype(np.uint64), items.row_of_value.astype(np.uint64)
    unknown = np.flatnonzero(keys == UNKNOWN)
    if len(keys) <= _FEW and len(np.unique(request << np.uint64(32) | keys)) == len(keys):
        return np.arange(len(keys)), len(keys)
    if len(unknown) > 1:
        own = id_keys(ids.take(unknown), feature)
        keys[unknown] = np.where(own == MISSING, ~unknown.astype(np.uint64), own)
    return numbered(combined(request, keys))


def _highest(labels: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Give each row the highest label of the rows whose `first` it is, and the others none."""
    highest = np.full(len(labels), np.nan)
    np.fmax.at(highest, first, labels)
    return highest


def _never(whole: bool) -> float:
    return np.iinfo(np.int64).max if whole else np.inf
