"""Stage a log in DuckDB, number its ids, and stream it back sorted by user and time."""

from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import QuorankError
from ..source import Source
from ..vocabulary import Column, Vocabulary, as_text
from .settings import PrepareSettings
from .times import time_expression

_FETCH_ROWS = 1 << 18


def connect(scratch: Path, memory_limit: int) -> duckdb.DuckDBPyConnection:
    db = duckdb.connect(
        scratch / "staging.duckdb",
        config={
            "memory_limit": f"{memory_limit}B",
            "autoinstall_known_extensions": False,
            "preserve_insertion_order": False,
        },
    )
    db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return db


class StagedLog:
    """Table `raw` holds the log as read, under our own column names: users' names never enter SQL."""

    def __init__(
        self, db: duckdb.DuckDBPyConnection, log: Source, settings: PrepareSettings, extras: dict[str, str]
    ) -> None:
        """`extras` maps our names for further columns to the user's."""
        self._db, self._extras = db, list(extras)
        self._columns = {"user": settings.user, "item": settings.item, "time": settings.time, **extras}
        self._location = log.location
        self._load(log)
        if self.rows_read == 0:
            raise QuorankError(f"{log.location} has no rows")
        self._time = time_expression(db, self._what("time"), settings.time_format)

    def _what(self, role: str) -> str:
        return f"{self._location}: column {self._columns[role]!r}"

    def _load(self, log: Source) -> None:
        self.rows_read = 0
        failures: list[QuorankError] = []
        stored = log.schema(list(self._columns.values()))
        schema = pa.schema(
            [*((ours, stored.field(name).type) for ours, name in self._columns.items()), ("row", pa.int64())]
        )

        def numbered() -> Iterator[pa.RecordBatch]:
            try:
                for batch in log.batches(stored.names):
                    row = np.arange(self.rows_read, self.rows_read + len(batch))
                    self.rows_read += len(batch)
                    yield pa.record_batch([*(batch[name] for name in self._columns.values()), row], schema=schema)
            except QuorankError as error:  # DuckDB would bury it in an error of its own.
                failures.append(error)

        self._db.register("incoming", pa.RecordBatchReader.from_batches(schema, numbered()))
        self._db.execute("CREATE TABLE raw AS FROM incoming")
        if failures:
            raise failures[0]

    def number_ids(self, role: str, listed: Column | None) -> Vocabulary:
        """Number the log's ids and the `listed` ones. The order is a hash, which puts users in random blocks."""
        spellings = self._db.sql(f'SELECT DISTINCT "{role}" FROM raw WHERE "{role}" IS NOT NULL').to_arrow_table()[role]
        text = as_text(spellings, self._what(role))
        ids = pa.chunked_array([*text.chunks, *([] if listed is None else listed.chunks)], pa.large_string())
        self._db.register("ids", pa.table({"id": pc.unique(ids).drop_null()}))
        vocabulary = Vocabulary.of(self._db.sql("FROM ids ORDER BY hash(id), id").to_arrow_table()["id"])
        self._db.register("numbers", pa.table({"spelling": spellings, "number": vocabulary.encode(text)}))
        self._db.execute(f"CREATE TABLE {role}_numbers AS FROM numbers WHERE number > 0")
        return vocabulary

    def sorted_events(self, dropped: dict[str, int]) -> Iterator[pa.RecordBatch]:
        """Yield user, item, time and the extras, with ties in file order. Counts the rows left out in `dropped`."""
        extras = "".join(f', "{name}"' for name in self._extras)
        self._db.execute(f"""
            CREATE VIEW numbered AS SELECT u.number AS user, i.number AS item, {self._time} AS time, row {extras}
            FROM raw LEFT JOIN user_numbers u ON raw.user = u.spelling LEFT JOIN item_numbers i ON item = i.spelling
        """)
        reader = self._db.sql("SELECT * EXCLUDE (row) FROM numbered ORDER BY numbered.user, time, row").to_arrow_reader(
            _FETCH_ROWS
        )
        reasons = {"user": "no user id", "item": "no item id", "time": "no readable time"}
        for batch in reader:
            for column, reason in reasons.items():
                if missing := batch[column].null_count:
                    dropped[reason] = dropped.get(reason, 0) + missing
                    batch = batch.filter(batch[column].is_valid())
            yield batch
