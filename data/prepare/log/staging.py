"""Stage rows in DuckDB, number their ids, and stream them back sorted by user and time.

Tables and columns carry our own names, so that users' names never enter SQL.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...dataset import CLEAN_LOG, SINCE, Dataset
from ...errors import QuorankError
from ...io.cells import Cells, are_codes, as_text, check_ids
from ...io.times import Clock, read_clock, same_units
from ...threads import duckdb_config
from ...vocabulary import Vocabulary
from .inputs import RowSource, stream

_FETCH_ROWS = 1 << 18
_QUANTILE_SAMPLE = 1_000_000
_IN_9999 = " OR ".join(f"time / {unit} BETWEEN 253370764800 AND 253402387200" for unit in (1, 1e3, 1e6))
"""Warehouses write that year for "never", and it says nothing of the other times' unit."""
# One-to-one on 32-bit numbers, and scatters neighbours, so that every block is a fair sample of users.
_SHUFFLED_USER = '(("user"::BIGINT * 2654435761) % 4294967296)::UINTEGER'


def connect(scratch: Path, memory_limit: int) -> duckdb.DuckDBPyConnection:
    """Open a database that spills into `scratch`."""
    config = {
        "memory_limit": f"{memory_limit}B",
        "autoinstall_known_extensions": False,
        "preserve_insertion_order": False,
    }
    db = duckdb.connect(scratch / "staging.duckdb", config=duckdb_config() | config)
    db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return db


def parquet_view(db: duckdb.DuckDBPyConnection, name: str, path: Path) -> None:
    """Make a Parquet file readable under a name."""
    # DuckDB would take these characters of a folder's name for a glob.
    literal = "".join(f"[{c}]" if c in "[*?" else c for c in str(path))
    db.read_parquet(literal, file_row_number=True, hive_partitioning=False).create_view(name)


class Staging:
    """Staging holds the rows of the earlier data and of the new files, inside DuckDB."""

    def __init__(self, db: duckdb.DuckDBPyConnection, earlier: Dataset | None) -> None:
        self._db = db
        self._tables: dict[str, tuple[RowSource, Clock]] = {}
        self._selects: list[str] = []
        self.dropped: Counter[str] = Counter()
        self.rows_read = self.rows = self.earlier_rows = 0
        self.dates: bool | None = None
        """Whether times are dates, held as microseconds, and not plain numbers."""
        self.longest_request: float = 0
        self.latest: float = 0
        log = earlier.schema.log if earlier else None
        self.readings = {"events": log.reading if log else None, "impressions": log.request_reading if log else None}
        """How the latest times that were text were spelled, by table."""
        self.codes = {owner: bool(earlier and earlier.schema.feature(owner).codes) for owner in ("user", "item")}
        """Whether `250` and `250.0` are two ids. One column in which they are settles it for all files."""
        self._appending = earlier is not None
        self._shared: dict[str, str] = {}
        self._located: str | None = None
        if earlier is not None:
            parquet_view(db, "earlier", earlier.folder / CLEAN_LOG)
            self.rows = self.earlier_rows = pq.read_metadata(earlier.folder / CLEAN_LOG).num_rows
            since = "" if SINCE in db.sql("FROM earlier").columns else f", {earlier.generation} AS {SINCE}"
            self._selects.append(f"""
                SELECT * EXCLUDE (split, file_row_number), file_row_number AS row, split AS earlier_split{since}
                FROM earlier
            """)
            self._check_clock(
                Clock("time", bool(earlier.schema.log and earlier.schema.log.dates)), "earlier", str(earlier.folder)
            )

    def load(self, table: str, rows: RowSource, time_format: str | None) -> None:
        """Read rows into the table `events` or `impressions`."""
        failures: list[QuorankError] = []
        batches, first_row = stream(rows, self.dropped), self.rows
        schema = next(batches).schema.append(pa.field("row", pa.int64()))

        def numbered() -> Iterator[pa.RecordBatch]:
            try:
                for batch in batches:
                    self.rows += len(batch)
                    yield batch.append_column("row", pa.array(np.arange(self.rows - len(batch), self.rows)))
            except QuorankError as error:  # DuckDB would bury it in an error of its own.
                failures.append(error)

        self._db.register("incoming", pa.RecordBatchReader.from_batches(schema, numbered()))
        self._db.execute(f"CREATE TABLE {table} AS FROM incoming")
        if failures:
            raise failures[0]
        # A list of candidates counts as a row for each, since each can be dropped.
        self.rows_read = self.rows - self.earlier_rows + self.dropped.total()
        if self.rows == first_row:
            reasons = "".join(f": {count:,} with {reason}" for reason, count in (+self.dropped).items())
            raise QuorankError(f"{rows.source.location} has no rows{reasons}")
        clock = read_clock(self._db, table, self._what(rows, "time"), time_format)
        self._check_clock(clock, table, rows.source.location)
        self._tables[table] = rows, clock
        self.readings[table] = clock.reading or self.readings[table]

    @staticmethod
    def _what(rows: RowSource, role: str) -> str:
        return f"{rows.source.location}: column {rows.columns[role]!r}"

    def _check_clock(self, clock: Clock, table: str, location: str) -> None:
        """Seconds beside milliseconds would put all of one file before the other."""
        times = f"(FROM (SELECT {clock.sql} AS time FROM {table}) WHERE NOT ({_IN_9999}))"
        latest = abs(self._db.sql(f"SELECT max(time) FROM {times}").fetchall()[0][0] or 0)
        # The same within one source: two clusters of epoch-sized numbers, far apart, with nothing between them.
        if not clock.dates and latest > 1e11:
            below = self._db.sql(f"SELECT max(time) FROM {times} WHERE time < {latest / 10}").fetchall()[0][0] or 0
            if 1e8 < below < latest / 100:
                raise QuorankError(f"{location} gives times in different units, such as {below} and {latest}; use one")
        if self._located and (clock.dates != self.dates or not (clock.dates or same_units(latest, self.latest))):
            raise QuorankError(f"{location} and {self._located} give times in different units; use one for both")
        self.dates, self.latest, self._located = clock.dates, latest, location

    def number_ids(self, role: str, known: Vocabulary, listed: Cells | None, missing_given: bool) -> Vocabulary:
        """Extend `known` by the staged ids and the `listed` ones."""
        spellings, texts = {}, {} if listed is None else {"listed": listed}
        for table, (rows, _) in self._tables.items():
            query = f'SELECT "{role}", count(*) FROM {table} GROUP BY ALL'
            spellings[table], counts = self._db.sql(query).to_arrow_table().columns
            texts[table] = as_text(spellings[table], self._what(rows, role), codes=True)
            check_ids(texts[table], np.asarray(counts), self._what(rows, role), missing_given)
        self.codes[role] |= any(map(are_codes, texts.values()))
        texts = {table: as_text(text, role, self.codes[role]) for table, text in texts.items()}
        columns = [pa.chunked_array(column) for column in texts.values()]
        vocabulary = known.extended(
            pa.chunked_array([c for column in columns for c in column.chunks], pa.large_string())
        )
        for table in self._tables:
            self._db.register(
                "numbers", pa.table({"spelling": spellings[table], "number": vocabulary.encode(texts[table])})
            )
            self._db.execute(f"CREATE TABLE {table}_{role} AS FROM numbers WHERE number > 0")
        return vocabulary

    def join(self) -> None:
        """Put everything in the view `numbered`. The rows of one request share a time and a `request` number."""
        for table, (_, clock) in self._tables.items():
            select = f"""
                SELECT t.* REPLACE (u.number AS "user", i.number AS item, {clock.sql} AS time),
                    {clock.nanoseconds} AS ns
                FROM {table} t LEFT JOIN {table}_user u ON t."user" = u.spelling
                    LEFT JOIN {table}_item i ON item = i.spelling
            """
            if table == "impressions":
                spans = f"""
                    SELECT max(time) - min(time) AS span FROM ({select})
                    WHERE "group" IS NOT NULL GROUP BY "user", "group"
                """
                self.longest_request = self._db.sql(f"SELECT max(span) FROM ({spans})").fetchall()[0][0] or 0
                shared = "".join(f', max({value}) OVER one AS "{name}"' for name, value in self._shared.items())
                select = f"""
                    SELECT * EXCLUDE ("group") REPLACE (min(time) OVER one AS time, 0 AS ns{shared}),
                        CASE WHEN "group" IS NULL THEN -1 ELSE min(row) OVER one END AS request
                    FROM ({select}) WINDOW one AS (PARTITION BY "user", "group")
                """
            self._selects.append(select)
        self._db.execute("CREATE VIEW numbered AS " + " UNION ALL BY NAME ".join(self._with_lists_alike()))

    def _with_lists_alike(self) -> Iterator[str]:
        """Spell lists as JSON where other rows have text, which DuckDB would cast to lists by rules of its own."""
        types = [
            dict(zip(rows.columns, map(str, rows.types), strict=True)) for rows in map(self._db.sql, self._selects)
        ]
        texts = {name for own in types for name, kind in own.items() if kind == "VARCHAR"}
        for select, own in zip(self._selects, types, strict=True):
            lists = [f'to_json("{name}")::VARCHAR AS "{name}"' for name in texts if own.get(name, "").endswith("]")]
            yield f"(SELECT * REPLACE ({', '.join(lists)}) FROM ({select}))" if lists else f"({select})"

    def share_within_requests(self, name: str, column: str) -> None:
        """Have `join` give all rows of a request their one non-empty value of a column. Refuse several values."""
        floats = str(self._db.sql(f'SELECT "{name}" FROM impressions').types[0]) in ("FLOAT", "DOUBLE")
        filled = f'NOT isnan("{name}")' if floats else f"""trim("{name}"::VARCHAR) NOT IN ('', '[]')"""
        self._shared[name] = value = f'CASE WHEN {filled} THEN "{name}" END'
        varies = (
            f'FROM impressions WHERE "group" IS NOT NULL GROUP BY "user", "group" HAVING count(DISTINCT {value}) > 1'
        )
        if self._db.sql(f"SELECT 1 {varies} LIMIT 1").fetchall():
            fix = "give it to --candidate-features"
            if self._appending:
                fix = f"--append cannot change the option, so prepare all the files afresh and {fix}"
            raise QuorankError(f"--context column {column!r} differs between the candidates of a request; {fix}")

    def distinct_texts(self, name: str) -> Cells | None:
        """Return the distinct cells of a column of the new events, or None if it does not hold text."""
        cells = self._db.sql(f'SELECT DISTINCT "{name}" FROM events')
        return cells.to_arrow_table()[0] if str(cells.types[0]) == "VARCHAR" else None

    def _has(self, column: str) -> bool:
        return column in self._db.sql("FROM numbered").columns

    def time_cutoffs(self, levels: Sequence[float], among: str | None = None) -> list[float]:
        """Return two quantiles of the times of a fixed sample of the logged requests, or else of the events.

        `among` names a table of some of those to take the sample from.
        """
        rows, count = "FROM numbered WHERE time IS NOT NULL", self.rows
        if self._has("request"):
            rows += " AND request = row"
        sampled = f"FROM {among} WHERE true" if among else rows
        if among or self._has("request"):
            count = self._db.sql(f"SELECT count(*) {sampled}").fetchall()[0][0]
        sample = f"{sampled} AND hash(row) % {count // _QUANTILE_SAMPLE + 1} = 0"
        first, second = self._db.sql(f"SELECT quantile_disc(time, {list(levels)}) {sample}").fetchall()[0][0] or (0, 0)
        if first == second:  # Coarse times, such as days, would leave nothing to validate on.
            before = self._db.execute(f"SELECT max(time), min(time) {rows} AND time < ?", [second]).fetchall()[0]
            first = first if before[0] == before[1] else before[0]
        return [first, second]

    def sorted_rows(self, with_nanoseconds: bool) -> Iterator[pa.RecordBatch]:
        """Stream the rows by user and time. Ties come in file order, but a request precedes the events of its time.

        `with_nanoseconds` keeps the column `ns`, if it holds anything, which tells the events of a microsecond apart.
        """
        ties = {"request": "request NULLS LAST", "ns": "coalesce(ns, 0)"}
        order = ["time", *(sql for column, sql in ties.items() if self._has(column)), "row"]
        keeps_ns = (
            with_nanoseconds and self._has("ns") and self._db.sql("FROM numbered WHERE ns != 0 LIMIT 1").fetchall()
        )
        helpers = "row, ns" if self._has("ns") and not keeps_ns else "row"
        query = f"SELECT * EXCLUDE ({helpers}) FROM numbered ORDER BY {_SHUFFLED_USER}, {', '.join(order)}"
        for batch in self._db.sql(query).to_arrow_reader(_FETCH_ROWS):
            for column, reason in {"user": "no user id", "item": "no item id", "time": "no readable time"}.items():
                if batch[column].null_count:
                    self.dropped[reason] += batch[column].null_count
                    batch = batch.filter(batch[column].is_valid())
            if "request" in batch.column_names:
                kept = batch.filter(pc.not_equal(batch["request"].fill_null(0), -1))
                self.dropped["no --group value"] += len(batch) - len(kept)
                batch = kept
            yield batch
