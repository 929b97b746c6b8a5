"""Turn a time column into an exactly ordered number. DuckDB is imported only where there is text to read."""

from __future__ import annotations

import datetime as dt
import re
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import QuorankError
from .cells import Cells

if TYPE_CHECKING:
    import duckdb

_UNREADABLE_SHARE = 0.01
_DATES = [
    *(f"{first}{mark}{second}{mark}{year}" for year in ("%Y", "%y") for mark in "/.-"
      for first, second in (("%d", "%m"), ("%m", "%d"))),
    "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y",
    "%a, %d %b %Y", "%d/%b/%Y", "%y-%m-%d", "%y/%m/%d", "%y.%m.%d",
]  # fmt: skip
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S %z", " %H:%M:%S %Z"]
_DECADE = 3653 * 86_400 * 10**6
_PLAIN = ("integers", "numbers")
_TEXT = "trim(time)"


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


def read_cutoffs(validation_from: str | None, test_from: str | None, dates: bool) -> list[float] | None:
    """Read the times at which the held-out splits begin, if the user gave them."""
    if not (validation_from or test_from):
        return None
    if not (validation_from and test_from):
        raise QuorankError("--validation-from and --test-from go together")
    cutoffs = [_read_cutoff(validation_from, dates, "--validation-from"), _read_cutoff(test_from, dates, "--test-from")]
    if cutoffs[0] >= cutoffs[1]:
        raise QuorankError("--validation-from must be earlier than --test-from")
    return cutoffs


def _read_cutoff(text: str, dates: bool, option: str) -> float:
    try:
        if not dates:
            return int(text) if text.isdecimal() else float(text)
        moment = dt.datetime.fromisoformat(text)
    except ValueError:
        form = "a date such as 2024-05-31 or 2024-05-31T12:00+02:00" if dates else "a number, as the data's times are"
        raise QuorankError(f"{option} {text} must be {form}") from None
    return microseconds(moment)


def microseconds(moment: dt.datetime) -> int:
    """Count the microseconds since 1970. A moment without a zone is in UTC."""
    return round(moment.replace(tzinfo=moment.tzinfo or dt.UTC).timestamp() * 1e6)


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _by_format(formats: list[str], guard: str = "") -> str:
    parsed = f"epoch_us(try_strptime({_TEXT}, [{', '.join(map(_literal, formats))}]))"
    return f"CASE WHEN regexp_matches(time, {_literal(guard)}) THEN {parsed} END" if guard else parsed


def _readings() -> dict[str, str]:
    readings = {
        "integers": f"CASE WHEN regexp_full_match({_TEXT}, '[+-]?\\d+') THEN TRY_CAST(time AS BIGINT) END",
        "numbers": "CASE WHEN isfinite(TRY_CAST(time AS DOUBLE)) THEN TRY_CAST(time AS DOUBLE) END",
        "ISO 8601": "CASE WHEN regexp_matches(time, '^\\s*\\d{4}') THEN epoch_us(TRY_CAST(time AS TIMESTAMPTZ)) END",
    }
    for date in _DATES:
        # %Y also takes a year of two digits, which would make 01/02/03 fit twice.
        guard = re.sub(r"%[a-zA-Z]", lambda code: r"\d{4}" if code[0] == "%Y" else r"\w+", re.escape(date))
        readings[date] = _by_format([date + clock for clock in _CLOCKS], guard)
    return readings


def same_units(one: float, other: float) -> bool:
    """Tell whether the latest times of two files may be in one unit, unlike seconds beside milliseconds."""
    small, large = sorted([one, other])
    return large <= 1e8 or large <= 100 * small


def parse_times(
    cells: Cells, what: str, time_format: str | None = None, usual: str | None = None, firm: bool = False
) -> tuple[Cells, Clock]:
    """Read a column that is in memory as `read_clock` would, into int64 or float64 with nulls."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64()), Clock("", True)
    if pa.types.is_signed_integer(cells.type) or pa.types.is_null(cells.type):
        return cells.cast(pa.int64()), Clock("", False)
    if pa.types.is_floating(cells.type):
        return pc.if_else(pc.is_finite(cells), cells.cast(pa.float64()), None), Clock("", False)
    import duckdb

    with duckdb.connect() as db:
        db.execute("SET TimeZone = 'UTC'")
        db.register("cells", pa.table({"time": cells}))
        clock = read_clock(db, "cells", what, time_format, usual, firm)
        return db.sql(f"SELECT {clock.sql} FROM cells").to_arrow_table()[0], clock


def read_clock(
    db: duckdb.DuckDBPyConnection,
    table: str,
    what: str,
    time_format: str | None,
    usual: str | None = None,
    firm: bool = False,
) -> Clock:
    """Decide how to read the column `time` of a table.

    The `usual` reading wins if it reads everything. If it is `firm`, a reading of dates need only read most cells.
    """
    import duckdb

    kind = str(db.sql(f"SELECT time FROM {table}").types[0])
    if kind.startswith(("TIMESTAMP", "DATE")):
        return Clock("epoch_us(time)", True, "epoch_ns(time) % 1000" if "_NS" in kind else "0")
    if kind.endswith(("INT", "INTEGER")):
        return Clock("time::BIGINT", False)
    if kind.startswith(("DOUBLE", "FLOAT", "DECIMAL")):
        return Clock("CASE WHEN isfinite(time::DOUBLE) THEN time::DOUBLE END", False)
    if kind != "VARCHAR":
        raise QuorankError(f"{what} has type {kind}; times must be numbers, timestamps or text")
    try:
        if usual:
            sql = _readings().get(usual) or _by_format([usual])
            total, read = db.sql(f"SELECT count(*), count({sql}) FROM {table} WHERE {_TEXT} <> ''").fetchall()[0]
            if read == total:
                return Clock(sql, usual not in _PLAIN, reading=usual)
            if firm and usual not in _PLAIN and 2 * read > total:
                return _for_text(db, table, what, {usual: sql})
        return _for_text(db, table, what, {time_format: _by_format([time_format])} if time_format else _readings())
    except duckdb.InvalidInputException as error:
        raise QuorankError(f"--time-format {time_format or usual!r}: {str(error).splitlines()[0]}") from error


def _for_text(db: duckdb.DuckDBPyConnection, table: str, what: str, readings: dict[str, str]) -> Clock:
    present = f"(SELECT time FROM {table} WHERE {_TEXT} <> '')"

    def counts(rows: str) -> tuple[int, dict[str, int]]:
        columns = "".join(f", count({sql})" for sql in readings.values())
        total, *parsed = db.sql(f"SELECT count(*) {columns} FROM {rows}").fetchall()[0]
        return total, dict(zip(readings, parsed, strict=True))

    total, parsed = counts(f"(FROM {present} LIMIT 200)")
    readings = {name: sql for name, sql in readings.items() if 2 * parsed[name] >= max(parsed.values())}
    total, parsed = counts(present)
    best, *rivals = [name for name in readings if parsed[name] == max(parsed.values())]
    if total - parsed[best] > _UNREADABLE_SHARE * total:
        value = db.sql(f"SELECT time FROM {present} WHERE {readings[best]} IS NULL LIMIT 1").fetchall()[0][0]
        raise QuorankError(
            f"{what} has {total - parsed[best]:,} of {total:,} times that cannot be read, such as {value[:60]!r}; "
            "spell them all one way, and give that way with --time-format"
        )

    def span(name: str) -> int:
        return db.sql(f"SELECT max({readings[name]}) - min({readings[name]}) FROM {present}").fetchall()[0][0]

    for rival in rivals if best.startswith("%") else []:
        # Most dates like 30/01/24 could also begin with the year, but would then be strewn over decades.
        if rival.startswith("%y") and (span(rival) == span(best) or span(rival) > max(span(best), _DECADE)):
            continue
        if clash := db.sql(
            f"SELECT time FROM {present} WHERE {readings[best]} <> {readings[rival]} LIMIT 1"
        ).fetchall():
            raise QuorankError(
                f"{what} is ambiguous: {clash[0][0]!r} fits both {best} and {rival}; choose with --time-format"
            )
    return Clock(readings[best], best not in _PLAIN, reading=best)
