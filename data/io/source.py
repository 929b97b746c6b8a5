"""The one reader of users' files: Parquet, delimited text or JSON Lines, in one file or many."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import QuorankError
from ..settings import TextFormat
from .delimited import DelimitedFile
from .json_lines import JsonLinesFile
from .listing import File, list_files, shown

_PARQUET_BATCH_VALUES = 1 << 18


def _loose(name: str) -> str:
    """Normalise a column name, so that `userId`, `User ID` and `user_id` are one name."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def _plain_type(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(dtype):
        return dtype.value_type
    return pa.string() if pa.types.is_string_view(dtype) else dtype


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            message = "is not text in the expected encoding; pass --encoding, such as latin-1, cp1252 or utf-16"
            raise QuorankError(f"{file.path} {message}") from error
        raise QuorankError(f"{file.path} cannot be read: {str(error).splitlines()[0]}") from error


class _Part:
    def __init__(
        self, file: File, text: TextFormat, names: Sequence[str], wanted: Sequence[str], headless: bool
    ) -> None:
        self.file = file
        with file.open() as stream:
            start = stream.read(64)
        parquet = start.startswith(b"PAR1") or file.path.endswith(".parquet")
        self._text: DelimitedFile | JsonLinesFile | None = None
        if parquet:
            stored = pq.read_schema(file.path, filesystem=file.system)
        elif start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
            self._text = JsonLinesFile(file)
            stored = self._text.schema
        else:
            loose = {_loose(name) for name in wanted}
            self._text = DelimitedFile(file, text, names, lambda cells: len(loose & set(map(_loose, cells))), headless)
            stored = pa.schema([(name, pa.string()) for name in self._text.names])
        self._stored, self.typed = stored.names, not isinstance(self._text, DelimitedFile)
        fields = [(f.name, _plain_type(f.type)) for f in stored]
        self.fields = fields + [(name, pa.string()) for name in file.partitions if name not in stored.names]

    def find(self, name: str) -> tuple[str, pa.DataType] | None:
        matches = [f for f in self.fields if f[0] == name] or [f for f in self.fields if _loose(f[0]) == _loose(name)]
        if len(matches) > 1:
            raise QuorankError(f"{self.file.path} has {len(matches)} columns named like {name!r}; rename all but one")
        return matches[0] if matches else None

    def require(self, name: str, option: str | None = None) -> tuple[str, pa.DataType]:
        if found := self.find(name):
            return found
        columns = ", ".join(column for column, _ in self.fields)[:400]
        fix = f"; name the right one with {option}" if option else ""
        raise QuorankError(f"{self.file.path} has no column {name!r}. Its columns are: {columns}{fix}")

    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        names = [self.require(name)[0] for name in schema.names]
        stored = [name for name in dict.fromkeys(names) if name in self._stored]
        for batch in self._text.batches(stored) if self._text else self._parquet_batches(stored):
            columns = [
                batch[name]
                if name in stored
                else pa.repeat(pa.scalar(self.file.partitions[name], pa.string()), len(batch))
                for name in names
            ]
            yield pa.record_batch(columns, names=schema.names).cast(schema)

    def _parquet_batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(self.file.path, filesystem=self.file.system, pre_buffer=False, buffer_size=1 << 20) as file:
            for group in range(file.num_row_groups):
                meta = file.metadata.row_group(group)
                values = max(meta.column(c).num_values for c in range(meta.num_columns))
                rows = max(1, _PARQUET_BATCH_VALUES * meta.num_rows // max(values, 1))
                yield from file.iter_batches(rows, [group], columns)


class Source:
    """A source reads one or many files as one table.

    It opens every part at once, so that a truncated one is named before any work starts.
    """

    def __init__(
        self,
        location: str | Path,
        wanted: Sequence[str],
        text: TextFormat | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        """`wanted` columns identify the header line. `names` stand in for it, in place of those of `text`."""
        headless = bool(names is None and text and text.no_header)
        names = (text.columns if text else ()) if names is None else names
        self.location = shown(location)
        self._parts = []
        for file in list_files(str(location)):
            with _reading(file):
                self._parts.append(_Part(file, text or TextFormat(), names, wanted, headless))
        self.columns = [name for name, _ in self._parts[0].fields if name]
        self.typed = self._parts[0].typed
        """This says whether the file tells numbers from text."""

    def has(self, name: str) -> bool:
        """Return whether the first file has the column, ignoring case, spaces, hyphens and underscores."""
        return self._parts[0].find(name) is not None

    def require(self, name: str, option: str | None = None) -> str:
        """Return the column's name as the first file spells it, or raise an error that lists those found."""
        return [part.require(name, option)[0] for part in self._parts][0]  # noqa: RUF015 (checks every part)

    def schema(self, columns: Sequence[str]) -> pa.Schema:
        """Return the given columns' types, promoted so that they fit every file."""
        fields = []
        for name in dict.fromkeys(columns):
            types = list(dict.fromkeys(part.require(name)[1] for part in self._parts))
            schemas = [pa.schema([(name, dtype)]) for dtype in types]
            try:
                fields.append(pa.unify_schemas(schemas, promote_options="permissive")[0])
            except pa.ArrowException as error:
                found = " and ".join(map(str, types))
                raise QuorankError(f"{self.location}: column {name!r} is {found} in different files") from error
        return pa.schema(fields)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Stream the given columns in file order, under the names asked for."""
        schema = self.schema(columns)
        for part in self._parts:
            with _reading(part.file):
                yield from part.batches(schema)

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read the given columns of all files into one table."""
        return pa.Table.from_batches(self.batches(columns), self.schema(columns))
