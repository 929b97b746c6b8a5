"""Delimited text as people save it. Every cell is read as text, so that ids keep their spelling."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from ..errors import QuorankError
from ..settings import TextFormat
from .listing import File

MAX_ROW_BYTES = 1 << 22
_SEPARATORS = (",", "\t", ";", "|", "::")
_HEAD_LINES = 50
_UNIT_SEPARATOR = "\x1f"


class _Translated(io.RawIOBase):
    """Text as UTF-8, with a long separator shortened to the one character that Arrow's parser takes."""

    def __init__(self, text: io.TextIOWrapper, separator: str) -> None:
        self._text, self._separator, self._rest = text, separator, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(self._rest) < len(buffer) and (lines := self._text.readlines(len(buffer))):
            self._rest += "".join(lines).replace(self._separator, _UNIT_SEPARATOR).encode()
        chunk, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(chunk)] = chunk
        return len(chunk)


def _cells(line: str, separator: str) -> list[str]:
    line = line.removeprefix("\ufeff").rstrip("\r\n")
    cells = line.split(separator) if len(separator) > 1 else next(csv.reader([line], delimiter=separator), [])
    return [cell.strip() for cell in cells]


class DelimitedFile:
    def __init__(
        self,
        file: File,
        text_format: TextFormat,
        names: Sequence[str],
        score: Callable[[list[str]], int],
        headless: bool,
    ) -> None:
        """Without `names`, the header is the first line that `score` finds most of the wanted columns in."""
        self._file, self._encoding, self._quoting = file, text_format.encoding, text_format.quoting
        separator = text_format.separator
        with self._text() as text:
            head = list(islice(iter(lambda: text.readline(csv.field_size_limit()), ""), _HEAD_LINES))
        options = [
            (number, mark, _cells(line, mark))
            for number, line in enumerate(head)
            for mark in ([separator] if separator else _SEPARATORS)
            if line.strip()
        ]
        if not options:
            raise QuorankError(f"{file.path} is empty")
        if headless and not names:
            widths = Counter((mark, len(cells)) for _, mark, cells in options if len(cells) > 1)
            names = [
                f"c{place + 1}" for place in range(max(widths, key=lambda w: (widths[w], w[1]), default=("", 1))[1])
            ]
        if names:
            number, self._separator, cells = max(options, key=lambda o: (len(o[2]) == len(names), -o[0], len(o[2])))
            if len(cells) != len(names):
                raise QuorankError(f"{file.path} has {len(cells)} columns, but {len(names)} names were given")
            self._skip = number + ([cell.lower() for cell in cells] == [name.lower() for name in names])
            self.names = list(names)
        else:
            number, self._separator, self.names = max(
                options, key=lambda o: (score(o[2]), len(o[2]) > 1, -o[0], len(o[2]))
            )
            self._skip = number + 1

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self._file.open(), self._encoding, newline="")

    def _refuse_swallowed_rows(self, batch: pa.RecordBatch) -> None:
        """A quote that was never meant to open a cell takes in all rows up to the next one."""
        mark = re.escape(self._separator)
        cell = rf"(?:[^\n{mark} ][^\n{mark}]*)?"
        row = rf"\n{cell}(?:{mark}{cell}){{{min(len(self.names), 999) - 1}}}(?:\n|$)"
        for column in batch.columns:
            if pc.any(pc.match_substring(column, "\n")).as_py() and len(self.names) > 1:
                for value in column.filter(pc.match_substring_regex(column, row))[:1].cast(pa.binary()):
                    raise QuorankError(
                        f"{self._file.path}: a quote opens a cell that seems to swallow later rows, at "
                        f"{value.as_py()[:60].decode(errors='replace')!r}; pass --quoting off if quotes are plain "
                        "text in this file, or --quoting on if the cell is right"
                    )

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        long = len(self._separator.encode()) > 1
        places = [str(self.names.index(name)) for name in columns]
        quoted = not long and self._quoting != "off"
        every = [str(place) for place in range(len(self.names))]
        malformed: list[str] = []

        def skip_if_blank(row: Any) -> str:
            if not row.text.strip(" \t\r\x1a,;|" + _UNIT_SEPARATOR):
                return "skip"
            line = f"row {row.number}" if row.number else "a row"
            malformed.append(f"{line} has {row.actual_columns} cells, not {row.expected_columns}: {row.text[:100]!r}")
            return "error"

        try:
            with arrow_csv.open_csv(
                _Translated(self._text(), self._separator) if long else self._file.open(),
                arrow_csv.ReadOptions(
                    column_names=every,
                    skip_rows=self._skip,
                    encoding="utf8" if long else self._encoding,
                    block_size=MAX_ROW_BYTES,
                    use_threads=False,
                ),
                arrow_csv.ParseOptions(
                    delimiter=_UNIT_SEPARATOR if long else self._separator,
                    quote_char=quoted and '"',
                    newlines_in_values=quoted,
                    invalid_row_handler=skip_if_blank,
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(every, pa.binary()) | dict.fromkeys(places, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ) as reader:
                for batch in reader:
                    if quoted and self._quoting == "auto":
                        self._refuse_swallowed_rows(batch)
                    filled = reduce(pc.or_, (column.is_valid() for column in batch.columns))
                    yield (
                        (batch.filter(filled) if filled.false_count else batch)
                        .select(places)
                        .rename_columns(list(columns))
                    )
        except pa.ArrowInvalid as error:
            if malformed:
                raise QuorankError(f"{self._file.path}: {malformed[0]}") from error
            if "Empty CSV file" not in str(error):
                raise
