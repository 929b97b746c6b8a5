"""From a wide table to a prepared data set, a column at a time."""

import re
from collections import Counter
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...dataset import SINCE, TRAIN, Dataset, Report
from ...drafts import spill_folder
from ...errors import QuorankError, suggestion
from ...features.columns import infer_objective, keys_of, read_labels, read_times, read_values, request_numbers
from ...features.store import FOLDER, ColumnStore
from ...features.targets import read_positions, read_weights
from ...folders import publishing
from ...hashing import combined, numbered
from ...io.cells import category_text, is_text, like, without_gaps
from ...io.filters import RowFilter
from ...io.source import Source
from ...jagged import Jagged
from ...requests import POSITION, WEIGHT
from ...schema import COLUMN_BUCKETS, FINE_BUCKETS, Column, Role, Schema
from ...transforms import FeatureList
from ..settings import PrepareSettings
from .overlap import find_overlap
from .roles import describe_column, group_keys
from .splitting import Earlier, find_time, split_rows
from .writing import write_table

MAX_COLUMNS, MAX_ROWS = 2000, 1_000_000_000
_ROWS_A_VALUE = 50
_NAMED_LIKE_A_TIME = r"(?i:(^|[\W_])(date|datetime|timestamp)|_at)$|[a-z](At|Date|DateTime|Timestamp)$"
_NUMBER_OF_A_DATE = r"^((19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3}|4\d{4}(\.\d+)?)$"
_FOR_LOGS = (
    "items",
    "users",
    "category",
    "context",
    "item_features",
    "user_features",
    "item_key",
    "user_key",
    "requests",
    "event_features",
    "candidate_features",
    "text",
)
_FIXED = ("label", "weight", "position", "group", "time", "roles", "positive", "split_by", "list_separator")
_CUTOFFS = ("validation_from", "test_from")
_NOT_KEPT = {"append", "memory_limit", "features", "overlap"}


def prepare_table(location: str | Path | None, out: Path, settings: PrepareSettings, earlier: Dataset | None) -> Report:
    """Read a wide table, after any earlier data's rows, into the new folder `out`."""
    if name := next((name for name in _FOR_LOGS if getattr(settings, name)), None):
        raise QuorankError(f"--{name.replace('_', '-')} is for logs, and this is a wide table; leave it out")
    listed = FeatureList.read(settings.features) if settings.features else None
    if earlier:
        # Under the earlier cutoffs, every newer row would be a test row.
        kept = {name: value for name, value in earlier.manifest.options.items() if name not in _CUTOFFS}
        settings = settings.over(kept if location else earlier.manifest.options, _FIXED)
    with publishing(out) as draft:
        store, before = ColumnStore(draft), earlier.schema if earlier else None
        if location is None:
            assert earlier and before
            earlier.files.copy(FOLDER, draft)
            schema, report = before.model_copy(), Report(rows_read=0, dropped={}, requests={})
        else:
            with spill_folder(draft, settings.spill) as scratch:
                schema, report = _Reading(location, settings, scratch, store, earlier).run()
        report.earlier_rows = earlier.manifest.report.events if earlier else 0
        schema.split, schema.listed = _split_kind(schema, settings), listed or schema.listed
        options = settings.model_dump(mode="json", exclude=_NOT_KEPT)
        if earlier is None or not _goes_on(earlier, schema, settings, location is not None):
            store.write("split", split_rows(store, schema, settings))
            return write_table(draft, schema, report, options)
        stored = ColumnStore(earlier.folder)
        splits = Earlier(stored.read("split"), _splits_alike(earlier, schema, settings))
        store.write("split", split := split_rows(store, schema, settings, earlier=splits))
        since, trained = np.full(len(split), earlier.generation + 1, np.int32), np.flatnonzero(splits.split == TRAIN)
        since[trained] = stored.read(SINCE)[trained] if earlier.generation else 0
        store.write(SINCE, since)
        return write_table(draft, schema, report, options, earlier)


def _splits_alike(earlier: Dataset, schema: Schema, settings: PrepareSettings) -> bool:
    before = PrepareSettings.model_validate(earlier.manifest.options)
    same_times = not settings.validation_from or all(getattr(settings, n) == getattr(before, n) for n in _CUTOFFS)
    same_kind = (schema.split, settings.no_test, settings.seed) == (earlier.schema.split, before.no_test, before.seed)
    return same_kind and same_times


def _goes_on(earlier: Dataset, schema: Schema, settings: PrepareSettings, has_rows: bool) -> bool:
    """Tell whether the earlier data's fit is kept. Other features, or the same rows split anew, are fitted afresh."""
    refits_an_update = schema.split == "none" and earlier.generation > 0
    return schema.listed == earlier.schema.listed and (
        has_rows or refits_an_update or _splits_alike(earlier, schema, settings)
    )


def rewrite_table(data: Dataset, draft: Path, listed: FeatureList | None = None, fold: int = 0) -> Report:
    """Write the same rows into the folder `draft`, with other features or another validation fold."""
    schema, store = data.schema.model_copy(update={"listed": listed} if listed else {}), ColumnStore(draft)
    data.files.copy(FOLDER, draft)
    if fold:
        store.write("split", split_rows(store, schema, PrepareSettings.model_validate(data.manifest.options), fold))
    return write_table(draft, schema, data.manifest.report, dict(data.manifest.options))


def _split_kind(schema: Schema, settings: PrepareSettings) -> Any:
    by_time, kind = bool(settings.validation_from or settings.test_from), settings.split
    if kind == "auto":
        kind = "time" if by_time else "group" if settings.split_by else "time" if schema.time else "random"
    if kind == "last" or (kind == "time" and not schema.time) or (by_time and kind not in ("time", "none")):
        raise QuorankError("a table splits by random, group or none, or by time if --time names its time column")
    if settings.split_by and kind not in ("group", "none"):
        raise QuorankError(f"--split-by goes with --split group, not with a split by {kind}")
    if kind == "group" and not (settings.split_by or schema.group):
        raise QuorankError("--split group needs --split-by, the column whose values must not span splits")
    return kind


class _Reading:
    def __init__(
        self,
        location: str | Path,
        settings: PrepareSettings,
        scratch: Path,
        store: ColumnStore,
        earlier: Dataset | None,
    ) -> None:
        self.settings, self.store, self.earlier, self.spilled = settings, store, earlier, scratch / "rows.parquet"
        self.before = earlier.schema if earlier else None
        self.source = source = Source(location, str(settings.label).split(","), settings)
        self.kept_rows: int | None = None
        self.dropped, self.rows_read = Counter[str](), 0
        self.labels = settings.labels_in(source, "label")
        self.weight = settings.weight and source.require(settings.weight, "--weight")
        self.position = settings.position and source.require(settings.position, "--position")
        self.targets = [*self.labels, *filter(None, [self.weight, self.position])]
        settings.require_distinct(self.targets)
        self.group = settings.group and source.require(settings.group, "--group")
        self.unit = settings.split_by and source.require(settings.split_by, "--split-by")
        if len(source.columns) > MAX_COLUMNS:
            raise QuorankError(f"{source.location} has {len(source.columns):,} columns; the limit is {MAX_COLUMNS:,}")
        self.names = [name for name in source.columns if name not in self.targets]
        if self.before:
            self.names = [column.name for column in self.before.columns]
        self.roles = dict(map(self._parse_role, settings.roles))
        has_time = "time" in settings.model_fields_set or source.has(settings.time)
        self.time = source.require(settings.time, "--time") if has_time and not self.before else None
        if self.roles.get(self.time or "", "time") != "time" or self.time in self.targets:
            self.time = None

    def _parse_role(self, spec: str) -> tuple[str, Role]:
        name, _, role = spec.rpartition(":")
        if not name or role not in get_args(Role):
            kinds = get_args(Role)
            raise QuorankError(f"--roles {spec}: write NAME:ROLE, with {', '.join(kinds)}{suggestion(role, kinds)}")
        return self.source.require(name, "--roles"), cast(Role, role)

    def _spill(self) -> None:
        wanted = RowFilter(self.settings.where, self.source)
        names = [*self.targets, *self.names, *filter(None, [self.group, self.unit]), *wanted.columns]
        self.read_names = list(dict.fromkeys(names))
        # By number, since Parquet would read a dot in a name as a path.
        stored = pa.schema([field.with_name(str(number)) for number, field in enumerate(self.source.schema(names))])
        with pq.ParquetWriter(self.spilled, stored, write_statistics=False) as writer:
            for batch in self.source.batches(names):
                self.rows_read += len(batch)
                if self.rows_read > MAX_ROWS:
                    raise QuorankError(f"{self.source.location} has over {MAX_ROWS:,} rows, the limit; take a sample")
                writer.write_batch(self._labelled(wanted(batch, self.dropped)).rename_columns(stored.names))

    def _labelled(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Rows with no label, such as one of units under the header, must not decide what the columns are."""
        labels = batch[self.labels[0]]
        if is_text(labels):
            labels = without_gaps(category_text(labels, f"column {self.labels[0]!r}"))
        self.dropped["no label"] += labels.null_count
        return batch.filter(labels.is_valid()) if labels.null_count else batch

    def _cells(self, name: str) -> pa.ChunkedArray:
        return pq.ParquetFile(self.spilled).read([str(self.read_names.index(name))])[0][: self.kept_rows]

    def _drop_total(self) -> None:
        """A spreadsheet's last row may sum the others, which would turn a binary label into a number."""
        first = self.source.columns[0]
        if not self.source.typed and first in self.read_names and is_text(cells := self._cells(first)):
            totals = pc.match_substring_regex(cells, r"(?i)^\s*(grand )?(totals?|sum):?\s*$")
            if pc.sum(totals).as_py() == 1 and totals[-1].as_py():
                self.kept_rows, self.dropped["a total"] = len(totals) - 1, 1

    def _column(self, name: str) -> tuple[Column, Any]:
        cells, settings = self._cells(name), self.settings
        if self.before:
            column = self.before.column(name)
            if column.role == "time" and settings.time_format and name == self.before.time:
                respelled = column.model_copy(update={"reading": settings.time_format})
                return column, read_times(cells, name, None, respelled)[0]
        else:
            role = self.roles.get(name) or ("time" if name == self.time else "id" if name == self.group else None)
            column = describe_column(name, cells, role, self.source, settings.list_separator)
            if column.role == "time":
                times, column = read_times(cells, name, settings.time_format, None, strict=name == self.time)
                return column, times
        if column.role == "ignore" or (column.role == "id" and pa.types.is_nested(cells.type)):
            return column, None
        if column.role == "id":  # Only a later --append reads these.
            return column, keys_of(cells, name, exact=True)
        values = read_values(cells, column, settings.list_separator)
        if column.role == "numeric" and not self.before:
            distinct = len(pc.unique(pa.array(values)))
            column = column.model_copy(
                update={"discrete": COLUMN_BUCKETS < distinct <= min(FINE_BUCKETS, len(cells) / _ROWS_A_VALUE)}
            )
        return column, values

    def _after_earlier(self, name: str | int, values: Any) -> Any:
        if not self.earlier:
            return values
        parts = [ColumnStore(self.earlier.folder).read(name), values]
        return Jagged.concat(parts) if isinstance(values, Jagged) else np.concatenate(parts)

    def _write(self, name: str | int, values: Any) -> None:
        self.store.write(name, self._after_earlier(name, values))

    def _copies(
        self, fresh: ColumnStore, columns: dict[int, Column], labels: list[str], rows: np.ndarray
    ) -> np.ndarray:
        """Mark those of the new `rows` that the earlier data has already."""
        assert self.earlier

        def both(name: str | int) -> Any:
            return self._after_earlier(name, fresh.read(name).take(rows))

        features = (both(number) for number, column in columns.items() if column.role != "id")
        ids = (both(number) for number, column in columns.items() if column.role == "id")
        copies, certain = find_overlap(features, ids, list(map(both, labels)), self.earlier.manifest.report.events)
        if not certain and self.settings.overlap == "auto":
            raise QuorankError(
                f"about {copies.sum():,} rows of {self.source.location} are in {self.earlier.folder} already, and no "
                "id tells them from new rows that are alike; append only new rows, or give --overlap drop or keep"
            )
        return copies

    def _holds_dates_as_numbers(self, name: str) -> bool:
        if not re.search(r"(?i)time|day|(^|_)(dt|ds|ts)$", name):
            return False
        text = category_text(self._cells(name)[:1000], f"column {name!r}").drop_null()
        return len(like(text, _NUMBER_OF_A_DATE)) > 0.9 * len(text)

    def _check_unread_times(self, columns: list[Column], time: str | None) -> None:
        """A date such as 20240115, or a spreadsheet's count of days, looks like any other number."""
        settings = self.settings
        if settings.time_format and all(column.role != "time" for column in columns):
            raise QuorankError("--time-format is given, but no column holds times; name the column with --time")
        if time or settings.split != "auto" or settings.split_by:
            return
        for name in (
            c.name for c in columns if c.role in ("numeric", "categorical", "id") and c.name not in self.roles
        ):
            if re.search(_NAMED_LIKE_A_TIME, name) or self._holds_dates_as_numbers(name):
                raise QuorankError(
                    f"column {name!r} is named like a time, but its values are not read as one; split by it with "
                    f"--time {name!r}, and --time-format if it holds dates, or give --split random"
                )

    def run(self) -> tuple[Schema, Report]:
        self._spill()
        if self.rows_read == self.dropped.total():
            raise QuorankError(f"{self.source.location} has no usable rows: {dict(+self.dropped)}")
        self._drop_total()
        positives = [self.settings.positive, *[None] * (len(self.labels) - 1)]
        pairs = zip(self.labels, positives, strict=True)
        objectives = (
            self.before.objectives if self.before else [infer_objective(self._cells(n), n, p) for n, p in pairs]
        )
        columns, fresh, stored = [], ColumnStore(self.spilled.parent, scratch=True), dict[int, Column]()
        labels = [f"label{number or ''}" for number in range(len(objectives))]
        for ours, name, objective in zip(labels, self.labels, objectives, strict=True):
            fresh.write(ours, read_labels(self._cells(name), objective))
        for number, name in enumerate(self.names):
            column, values = self._column(name)
            columns.append(column)
            # Older data does not store its ids.
            if values is not None and (not self.earlier or ColumnStore(self.earlier.folder).has(number)):
                fresh.write(number, values)
                stored[number] = column
        time, notes = self.before.time if self.before else self.time, []
        if not (self.before or time):
            times = ((c.name, fresh.read(number)) for number, c in stored.items() if c.role == "time")
            time, notes = find_time(times, self.settings)
            self._check_unread_times(columns, time)

        usable = ~np.isnan(fresh.read("label"))
        self.dropped["no label"] += int((~usable).sum())
        if time:
            timeless = usable & np.isnan(fresh.read(self.names.index(time)))
            self.dropped[f"no time in {time!r}"] += int(timeless.sum())
            usable &= ~timeless
        if not len(rows := np.flatnonzero(usable)):
            raise QuorankError(f"the table has no usable rows: {dict(+self.dropped)}")
        if self.earlier and self.settings.overlap != "keep":
            again = self._copies(fresh, stored, labels, rows)
            self.dropped["the values of an earlier row"], rows = int(again.sum()), rows[~again]
        for name in (*stored, *labels):
            self._write(name, fresh.read(name).take(rows))
        for ours, name, read in ((WEIGHT, self.weight, read_weights), (POSITION, self.position, read_positions)):
            if name:
                self._write(ours, read(self._cells(name).take(rows), name))
        for ours, name in (("group", self.group), ("unit", self.unit)):
            if name:
                keys = group_keys(self._cells(name), name, bool(self.settings.missing))[rows]
                if ours == "group" and self.earlier:  # Each file may number its groups afresh.
                    keys = np.where(keys, combined(keys, np.full_like(keys, self.earlier.manifest.report.events)), 0)
                self._write(ours, keys)
        total = len(self.store.read("label"))
        self.store.write("request", request_numbers(self.store.read("group")) if self.group else np.arange(total))
        schema = self.before or Schema(
            columns=columns,
            objectives=objectives,
            weight=self.weight,
            position=self.position,
            group=self.group,
            time=time,
            separator=self.settings.list_separator,
            missing=self.settings.missing,
        )
        schema = schema.model_copy()
        if self.group and time:
            pairs = combined(self.store.read("request"), self.store.column(schema, time).view(np.uint64))
            schema.groups_span_time = numbered(pairs)[1] > int(self.store.read("request").max()) + 1
        report = Report(rows_read=self.rows_read, dropped=dict(+self.dropped), requests={}, notes=notes)
        return schema, report
