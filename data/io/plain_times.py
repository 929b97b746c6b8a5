"""Read a few dates that are spelled plainly. DuckDB gives the same, but takes many milliseconds to start."""

import datetime as dt
import re
from collections.abc import Sequence
from functools import lru_cache

ISO = "ISO 8601"
_EPOCH, _MICROSECOND = dt.datetime(1970, 1, 1), dt.timedelta(microseconds=1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=dt.UTC)
_HOUR = r"(?:[01]\d|2[0-3])"
_ISO = re.compile(rf"\d{{4}}-\d\d-\d\d([ T]{_HOUR}:\d\d(:\d\d(\.\d{{1,6}})?(Z|[+-][01]\d:[0-5]\d)?)?)?", re.ASCII)
_PARTS = {"%Y": r"(?P<year>\d{4})", "%m": r"(?P<month>\d\d?)", "%d": r"(?P<day>\d\d?)"}
_CLOCK = r"(?: (?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d))?)?"


def microseconds_of(moment: dt.datetime) -> int:
    """Count the microseconds since 1970. A time without a zone is in UTC."""
    return (moment - (_EPOCH if moment.utcoffset() is None else _UTC_EPOCH)) // _MICROSECOND


@lru_cache
def _pattern(reading: str) -> re.Pattern[str] | None:
    """Describe a date format of three numbers, such as %d/%m/%Y, which may be followed by a clock."""
    if not (codes := re.fullmatch(r"(%[Ymd])([/.-])(%[Ymd])\2(%[Ymd])", reading)):
        return None
    return re.compile(re.escape(codes[2]).join(_PARTS[code] for code in codes.group(1, 3, 4)) + _CLOCK, re.ASCII)


def plain_dates(texts: Sequence[str], reading: str) -> list[int] | None:
    """Return microseconds since 1970, or None unless all are plain dates. `reading` is `ISO` or a known date format."""
    try:
        if reading == ISO:
            plain = all(map(_ISO.fullmatch, texts))
            return list(map(microseconds_of, map(dt.datetime.fromisoformat, texts))) if plain else None
        pattern = _pattern(reading)
        found = [match for text in texts if pattern and (match := pattern.fullmatch(text))]
        if len(found) < len(texts):
            return None
        parts = ((match["year"], match["month"], match["day"], *match.groups("0")[3:]) for match in found)
        return [microseconds_of(dt.datetime(*map(int, own))) for own in parts]  # pyright: ignore[reportArgumentType]
    except ValueError:
        return None
