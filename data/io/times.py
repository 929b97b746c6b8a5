"""Turn a time column into an exactly ordered number. DuckDB is imported only where there is text to read."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import QuorankError
from ..threads import duckdb_config
from .cells import Cells, is_text
from .plain_times import ISO, microseconds_of, plain_dates

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Database

_UNREADABLE_SHARE = 0.01
_FEW = 5000
"""So many dates are read by Python before DuckDB would have started."""
_DATES = [
    *(f"{first}{mark}{second}{mark}{year}" for year in ("%Y", "%y") for mark in "/.-"
      for first, second in (("%d", "%m"), ("%m", "%d"))),
    "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y",
    "%a, %d %b %Y", "%d/%b/%Y", "%y-%m-%d", "%y/%m/%d", "%y.%m.%d",
]  # fmt: skip
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S %z", " %H:%M:%S %Z"]
_DECADE = 3653 * 86_400 * 10**6
_TEXT = "trim(time::VARCHAR)"
_ISO = "epoch_us(TRY_CAST({} AS TIMESTAMPTZ))"
# Snowflake writes a blank before the zone.
_ZONED = _ISO.format(f"regexp_replace({_TEXT}, ' (Z|[+-][\\d:]+)$', '\\1')")
_PLAIN = {
    "integers": f"CASE WHEN regexp_full_match({_TEXT}, '[+-]?\\d+(\\.0*)?') THEN TRY_CAST(time AS BIGINT) END",
    "numbers": "CASE WHEN isfinite(TRY_CAST(time AS DOUBLE)) THEN TRY_CAST(time AS DOUBLE) END",
}
_UNAMBIGUOUS = _PLAIN | {
    ISO: f"CASE WHEN regexp_matches({_TEXT}, '^\\d{{4}}') THEN coalesce({_ISO.format(_TEXT)}, {_ZONED}) END"
}


class Clock(NamedTuple):
    """A clock says how to read one time column."""

    sql: str
    """Gives NULL for a time that is missing or unreadable."""
    dates: bool
    """Dates become microseconds since 1970, and numbers stay as they are."""
    nanoseconds: str = "0"
    """SQL that orders the events of one microsecond."""
    reading: str | None = None
    """How text was read."""


def read_cutoffs(validation_from: str | None, test_from: str | None, dates: bool, no_test: bool) -> list[float] | None:
    """Read the times at which the held-out splits begin, if the user gave them. With `no_test` there is one."""
    if not (validation_from or test_from):
        return None
    if no_test and test_from:
        raise QuorankError("--no-test leaves no test split; give --validation-from alone")
    try:
        texts = [validation_from or ""] if no_test else [validation_from or "", test_from or ""]
        cutoffs = [microseconds(text) if dates else int(text) if text.isdecimal() else float(text) for text in texts]
    except ValueError:
        form = "dates such as 2024-05-31 or 2024-05-31T12:00+02:00" if dates else "numbers, as the data's times are"
        options = "--validation-from takes" if no_test else "--validation-from and --test-from go together, and must be"
        raise QuorankError(f"{options} {form}") from None
    if not no_test and not cutoffs[0] < cutoffs[1]:
        raise QuorankError("--validation-from must be earlier than --test-from")
    return cutoffs


def microseconds(date: str) -> int:
    """Count the microseconds from 1970 to an ISO date. One without a zone is in UTC."""
    return microseconds_of(dt.datetime.fromisoformat(date))


def _reading(name: str) -> str:
    """Return the SQL for a named reading, for one of our date formats with any clock, or for a user's format."""
    if name in _UNAMBIGUOUS:
        return _UNAMBIGUOUS[name]
    text, formats = _TEXT, [name + clock for clock in _CLOCKS] if name in _DATES else [name]
    if re.fullmatch(r"(%[YymdHMS])+", name):  # Saved as a number, it has lost a leading zero.
        text = f"printf('%0{len(name) + 2 * name.count('%Y')}d', {_PLAIN['integers']})"
    # %Y also takes a year of two digits, which would make 01/02/03 fit twice.
    guard = re.sub(r"%[a-zA-Z]", lambda code: r"\d{4}" if code[0] == "%Y" else r"\w+", re.escape(name))
    literals = ", ".join("'" + own.replace("'", "''") + "'" for own in formats)
    parsed = f"epoch_us(try_strptime({text}, [{literals}]))"
    return f"CASE WHEN regexp_matches({text}, '{guard}') THEN {parsed} END" if name in _DATES else parsed


def same_units(one: float, other: float) -> bool:
    """Tell whether the latest times of two files may be in one unit, unlike seconds beside milliseconds."""
    small, large = sorted([one, other])
    return large <= 1e8 or large <= 100 * small


@contextmanager
def connect(problem: str) -> Iterator[Database]:
    """Open a database. Input that it rejects is reported as `problem`."""
    import duckdb

    with duckdb.connect(config=duckdb_config()) as db:
        db.execute("SET enable_progress_bar = false")
        try:
            yield db
        except duckdb.Error as error:
            raise QuorankError(f"{problem}: {str(error).splitlines()[0][:200]}") from error


def few_dates(texts: Sequence[str], usual: str | None) -> tuple[list[int], str] | None:
    """Read dates without DuckDB and name their reading, or return None unless all are plainly the usual way or ISO."""
    if usual in _DATES and (dates := plain_dates(texts, str(usual))):
        return dates, str(usual)
    # A format of the user's own, or one that begins with the year, might read them too.
    if usual in (None, ISO) or (usual in _DATES and "-" not in str(usual)):
        return (dates, ISO) if (dates := plain_dates(texts, ISO)) else None
    return None


def parse_times(
    cells: Cells, what: str, time_format: str | None = None, usual: str | None = None
) -> tuple[Cells, Clock]:
    """Read a column that is in memory as `read_clock` would, into int64 or float64 with nulls."""
    formatted = "%" in (time_format or usual or "")
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64()), Clock("", True)
    if pa.types.is_null(cells.type) or (pa.types.is_signed_integer(cells.type) and not formatted):
        return cells.cast(pa.int64()), Clock("", False)
    if pa.types.is_floating(cells.type) and not formatted:
        return pc.if_else(pc.is_finite(cells), cells.cast(pa.float64()), None), Clock("", False)
    if is_text(cells) and 0 < len(cells) - cells.null_count <= len(cells) <= _FEW and not time_format:
        texts = cells.to_pylist()
        if found := few_dates([text for text in texts if text is not None], usual):
            dates, reading = iter(found[0]), found[1]
            times = pa.array([None if text is None else next(dates) for text in texts], pa.int64())
            return times, Clock(_reading(reading), True, reading=reading)
    with connect(f"{what} cannot be read as times") as db:
        db.execute("SET TimeZone = 'UTC'").register("cells", pa.table({"time": cells}))
        clock = read_clock(db, "cells", what, time_format, usual)
        return db.sql(f"SELECT {clock.sql} FROM cells").to_arrow_table()[0], clock


def read_clock(db: Database, table: str, what: str, time_format: str | None, usual: str | None = None) -> Clock:
    """Decide how to read the column `time` of a table. A `usual` format gives way only to numbers and ISO dates."""
    import duckdb

    kind, formatted = str(db.sql(f"SELECT time FROM {table}").types[0]), "%" in (time_format or usual or "")
    if "_NS" in kind:
        return Clock("epoch_us(time)", True, "epoch_ns(time) % 1000")
    if kind.startswith(("TIMESTAMP", "DATE")):
        return Clock("epoch_us(time::TIMESTAMP)", True)
    if not re.fullmatch(r"VARCHAR|DOUBLE|FLOAT|DECIMAL\(.*\)|\w*INT(EGER)?", kind):
        raise QuorankError(f"{what} has type {kind}; times must be numbers, timestamps or text")
    if not formatted and not kind.startswith(("VARCHAR", "DECIMAL")):
        return Clock("TRY_CAST(time AS BIGINT)" if "INT" in kind else _PLAIN["numbers"], False)
    names = [*filter(None, [usual]), *_UNAMBIGUOUS, *([] if formatted else _DATES)]
    try:
        best = _best_reading(db, table, what, [time_format] if time_format else names, usual)
    except (duckdb.InvalidInputException, duckdb.ParserException, duckdb.BinderException) as error:
        raise QuorankError(f"--time-format {time_format or usual!r}: {str(error).splitlines()[0]}") from error
    return Clock(_reading(best), best not in _PLAIN, reading=best)


def _best_reading(db: Database, table: str, what: str, names: list[str], usual: str | None) -> str:
    present = f"(SELECT time FROM {table} WHERE {_TEXT} <> '')"

    def first(sql: str, rows: str = present) -> tuple[Any, ...]:
        return next(iter(db.sql(f"SELECT {sql} FROM {rows} LIMIT 1").fetchall()), ())

    def counts(names: list[str], rows: str) -> tuple[int, dict[str, int]]:
        total, *read = first(", ".join(["count(*)", *(f"count({_reading(name)})" for name in names)]), rows)
        return total, dict(zip(names, read, strict=True))

    # Most columns are settled by one of the first readings, and the rest take long even to plan.
    for tried in (names[:4], names):
        total, read = counts(tried, f"(FROM {present} LIMIT 200)")
        if (best := max(read, key=read.__getitem__)) in (usual, *_UNAMBIGUOUS) and read[best] == total:
            break
    total, read = counts([name for name in read if 2 * read[name] >= read[best]], present)
    best, *rivals = [name for name in read if read[name] == max(read.values())]
    if total - read[best] > _UNREADABLE_SHARE * total:
        raise QuorankError(
            f"{what} has {total - read[best]:,} of {total:,} times that cannot be read, such as "
            f"{first(_TEXT, f'{present} WHERE {_reading(best)} IS NULL')[0][:60]!r}; "
            "spell them all one way and give that with --time-format, or name a word for none with --missing"
        )
    for rival in rivals if best in _DATES and best != usual else []:
        span, other = first(", ".join(f"max({sql}) - min({sql})" for sql in map(_reading, (best, rival))))
        # Most dates like 30/01/24 could also begin with the year, but would then be strewn over decades.
        if rival.startswith("%y") and (other == span or other > max(span, _DECADE)):
            continue
        if clash := first(_TEXT, f"{present} WHERE {_reading(best)} <> {_reading(rival)}"):
            raise QuorankError(f"{what} is ambiguous: {clash[0]!r} fits {best} and {rival}; choose with --time-format")
    return best
