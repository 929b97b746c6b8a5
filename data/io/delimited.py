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
    """This stream gives text as UTF-8, with a long separator shortened to one character, as Arrow's parser needs."""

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
    """This reader finds a text file's separator and header in its first lines, and reads every cell as text."""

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
            (number, delimiter, _cells(line, delimiter))
            for number, line in enumerate(head)
            for delimiter in ([separator] if separator else _SEPARATORS)
            if line.strip()
        ]
        if not options:
            raise QuorankError(f"{file.path} is empty")
        if headless and not names:
            widths = Counter((delimiter, len(cells)) for _, delimiter, cells in options if len(cells) > 1)
            _, width = max(widths, key=lambda w: (widths[w], w[1]), default=("", 1))
            names = [f"c{index + 1}" for index in range(width)]
        if names:
            number, self._separator, cells = max(options, key=lambda o: (len(o[2]) == len(names), -o[0], len(o[2])))
            if len(cells) != len(names):
                raise QuorankError(f"{file.path} has {len(cells)} columns, but {len(names)} names were given")
            has_header = [cell.lower() for cell in cells] == [name.lower() for name in names]
            self._skip = number + 1 if has_header else number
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
        delimiter = re.escape(self._separator)
        cell = rf"(?:[^\n{delimiter} ][^\n{delimiter}]*)?"
        row = rf"\n{cell}(?:{delimiter}{cell}){{{min(len(self.names), 999) - 1}}}(?:\n|$)"
        for column in batch.columns:
            if len(self.names) > 1 and pc.any(pc.match_substring(column, "\n")).as_py():
                suspects = column.filter(pc.match_substring_regex(column, row))[:1].cast(pa.binary()).to_pylist()
                if suspects:
                    raise QuorankError(
                        f"{self._file.path}: a quote opens a cell that seems to swallow later rows, at "
                        f"{suspects[0][:60].decode(errors='replace')!r}; pass --quoting off if quotes are plain "
                        "text in this file, or --quoting on if the cell is right"
                    )

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Stream the given columns as text, skipping blank rows and refusing those with the wrong number of cells."""
        multibyte = len(self._separator.encode()) > 1
        selected = [str(self.names.index(name)) for name in columns]
        quoted = not multibyte and self._quoting != "off"
        all_columns = [str(index) for index in range(len(self.names))]
        malformed: list[str] = []

        def skip_if_blank(row: Any) -> str:
            if not row.text.strip(" \t\r\x1a,;|" + _UNIT_SEPARATOR):
                return "skip"
            line = f"row {row.number}" if row.number else "a row"
            malformed.append(f"{line} has {row.actual_columns} cells, not {row.expected_columns}: {row.text[:100]!r}")
            return "error"

        try:
            with arrow_csv.open_csv(
                _Translated(self._text(), self._separator) if multibyte else self._file.open(),
                arrow_csv.ReadOptions(
                    column_names=all_columns,
                    skip_rows=self._skip,
                    encoding="utf8" if multibyte else self._encoding,
                    block_size=MAX_ROW_BYTES,
                    use_threads=False,
                ),
                arrow_csv.ParseOptions(
                    delimiter=_UNIT_SEPARATOR if multibyte else self._separator,
                    quote_char='"' if quoted else False,
                    newlines_in_values=quoted,
                    invalid_row_handler=skip_if_blank,
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(all_columns, pa.binary()) | dict.fromkeys(selected, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ) as reader:
                for batch in reader:
                    if quoted and self._quoting == "auto":
                        self._refuse_swallowed_rows(batch)
                    filled = reduce(pc.or_, (column.is_valid() for column in batch.columns))
                    kept = batch.filter(filled) if filled.false_count else batch
                    yield kept.select(selected).rename_columns(list(columns))
        except pa.ArrowInvalid as error:
            if malformed:
                raise QuorankError(f"{self._file.path}: {malformed[0]}") from error
            if "Empty CSV file" not in str(error):
                raise
