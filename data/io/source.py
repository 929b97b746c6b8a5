"""The one reader of users' files: Parquet, delimited text or JSON, in one file or many."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import QuorankError
from ..jagged import list_lengths, offsets_of
from ..settings import TextFormat
from .delimited import DelimitedFile
from .json_rows import JsonFile
from .listing import MAX_ROW_CHARACTERS, File, list_files, loose, shown
from .lists import is_list
from .posted import MAGIC, PostedFile

_PARQUET_BATCH_VALUES = 1 << 18
_OTHER_FORMATS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a ZIP archive or an Excel workbook",
    rb"\x1f\x8b|BZh\d1AY|\x28\xb5\x2f\xfd|\x04\x22M\x18": "compressed, but not named .gz, .bz2, .zst or .lz4",
    rb"(?s)\xfd7zXZ|7z\xbc\xaf|.{257}ustar[\0 ]": "xz data, or a 7z or tar archive",
    rb"Obj\x01|ORC\W+\0|ARROW1|SQLite format|\x80[\x02-\x05]|\x93NUMPY": "Avro, ORC, Feather, SQLite, pickle or NumPy",
    rb"(#.*\n)*[-+]?[\d.]+(,\d+)*(\sqid:\d|( \d+:[-+\d.eE]+)+\s*(#|\n|$))": "in the format of libsvm or LETOR",
}
_PANDAS_INDEX = r"__index_level_\d+__|Unnamed: 0|"


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, json.JSONDecodeError, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "invalid utf8" in str(error).lower():
            message = "is not text in the expected encoding; pass --encoding, such as latin-1, cp1252 or utf-16"
            raise QuorankError(f"{file.path} {message}") from error
        raise QuorankError(f"{file.path} cannot be read: {str(error).splitlines()[0]}") from error


def _spelled(value: bytes) -> str:
    text = value.decode(errors="replace")
    if len(value) == 16 and not (value.isascii() and text.isprintable()):
        return str(UUID(bytes=value))
    return value.hex() if "\ufffd" in text else text


def _as_string(cells: pa.Array) -> pa.Array:
    """Spell bytes as the text that they are, or else as UUIDs or in hexadecimal."""
    if cells.type != pa.binary(16):
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.string())
    coded = cells.cast(pa.large_binary()).dictionary_encode()
    return pa.array(map(_spelled, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)


def plain(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Bring a warehouse's types to ours, and turn the `missing` words into nulls."""
    if isinstance(cells, pa.ExtensionArray):
        return plain(cells.storage, missing)
    if isinstance(cells, pa.DictionaryArray):
        return plain(cells.dictionary, missing).take(cells.indices)
    if is_list(cells) and (values := plain(flat := cells.flatten(), missing)) is not flat:
        return pa.ListArray.from_arrays(offsets_of(list_lengths(cells)), values, mask=cells.is_null())
    if re.match(r"\w*binary|string_view", str(cells.type)):
        cells = _as_string(cells)
    elif pa.types.is_decimal256(cells.type):  # DuckDB has 38 digits, and a 64-bit id needs 20.
        cells = pc.round(cells, 18).cast(pa.decimal128(38, min(cells.type.scale, 18)))
    if missing and re.match(r"(large_)?string|u?int\d|float|double|decimal", str(cells.type)):
        padded = [f"{word}.{'0' * zeros}" for word in missing if word[-1:].isdecimal() for zeros in range(1, 19)]
        words = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
        return pc.if_else(pc.is_in(words, pa.array([*missing, *padded])), None, cells)
    return cells


class _ParquetFile:
    def __init__(self, file: File) -> None:
        self._file = file
        with self._open() as parquet:
            self.schema = parquet.schema_arrow

    def _open(self) -> pq.ParquetFile:
        # As nanoseconds, Spark's INT96 would wrap round after the year 2262.
        options = {"pre_buffer": False, "buffer_size": 1 << 20, "coerce_int96_timestamp_unit": "us"}
        return pq.ParquetFile(self._file.path, filesystem=self._file.system, **options)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            for group in range(file.num_row_groups):
                meta = file.metadata.row_group(group)
                values = max(meta.column(c).num_values for c in range(meta.num_columns))
                rows = max(1, _PARQUET_BATCH_VALUES * meta.num_rows // max(values, 1))
                yield from file.iter_batches(rows, [group], columns)


def _reader(
    file: File, text: TextFormat, wanted: Sequence[str]
) -> _ParquetFile | PostedFile | JsonFile | DelimitedFile:
    with file.open() as stream:
        start = stream.read(1 << 16)
    if start.startswith(b"PAR1") or file.path.endswith(".parquet"):
        return _ParquetFile(file)
    if start.startswith(MAGIC):
        return PostedFile(file, start)
    if kind := next((kind for magic, kind in _OTHER_FORMATS.items() if re.match(magic, start)), None):
        raise QuorankError(f"{file.path} is {kind}; unpack it, or save it as CSV, JSON or Parquet")
    with file.text(text.encoding) as stream:
        head = stream.read(1 << 16) + stream.readline(MAX_ROW_CHARACTERS)
    if "\0" in head[:2]:
        raise UnicodeError  # It is UTF-16 with no byte order mark.
    empty = not head[:4096].encode().strip()  # That is JSON with no rows, and needs no header.
    if empty or re.match(r'\s*(\[\s*)?\{\s*["}]', head) or re.search(r"(?i)\.(nd)?jsonl?(\.gz)?$", file.path):
        return JsonFile(file, head, text.encoding)
    return DelimitedFile(file, head, text, wanted)


class _Part:
    def __init__(self, file: File, text: TextFormat, wanted: Sequence[str]) -> None:
        self.file, self._missing = file, text.missing
        with _reading(file):
            self.reader = _reader(file, text, wanted)
        self.fields = [(f.name, plain(pa.nulls(0, f.type), text.missing).type) for f in self.reader.schema]
        self._stored = self.reader.schema.names
        self.fields += [(name, pa.string()) for name in file.partitions if name not in self._stored]

    def add_empty(self, names: Sequence[str]) -> None:
        """Add those of the columns that it lacks, since JSON leaves out a key that has no value."""
        own = {loose(name) for name, _ in self.fields}
        lacking = {loose(name): name for name in names if loose(name) not in own}.values()
        self.fields += [(name, pa.null()) for name in lacking]
        self._stored += lacking

    def find(self, name: str) -> tuple[str, pa.DataType] | None:
        matches = [f for f in self.fields if f[0] == name] or [f for f in self.fields if loose(f[0]) == loose(name)]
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
        stored = [name for name in dict.fromkeys(names) if name in self._stored] or self._stored[:1]
        with _reading(self.file):
            for batch in self.reader.batches(stored):
                own = {k: pa.repeat(pa.scalar(v, pa.string()), len(batch)) for k, v in self.file.partitions.items()}
                columns = [plain(batch[name] if name in stored else own[name], self._missing) for name in names]
                columns = [pa.nulls(len(cells)) if cells.null_count == len(cells) else cells for cells in columns]
                yield pa.record_batch(columns, names=schema.names).cast(schema)


class Source:
    """A source reads one or many files as one table.

    It opens every part at once, so that a truncated one is named before any work starts.
    """

    def __init__(
        self, location: str | Path, wanted: Sequence[str], text: TextFormat, names: Sequence[str] | None = None
    ) -> None:
        """`wanted` columns identify the header line. `names` stand in for it, in place of those of `text`."""
        if names is not None:
            text = text.model_copy(update={"columns": tuple(names), "no_header": False})
        self.location = shown(location)
        self._parts = [_Part(file, text, wanted) for file in list_files(str(location))]
        if not (every := list(dict.fromkeys(name for part in self._parts for name, _ in part.fields))):
            raise QuorankError(f"{self.location} is empty")
        for part in self._parts:
            if isinstance(part.reader, JsonFile | PostedFile):
                part.add_empty(every)
        self.columns = [name for name, _ in self._parts[0].fields if not re.fullmatch(_PANDAS_INDEX, name)]
        self.typed = isinstance(self._parts[0].reader, _ParquetFile)
        """This says whether the file tells numbers from text. JSON does not, since exporters quote long integers."""
        self.index = (self._parts[0].reader.schema.pandas_metadata or {}).get("index_columns", [])
        """The columns that pandas marked as its index."""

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
            types = types if self.typed or types != [pa.null()] else [pa.string()]
            try:
                fields += pa.unify_schemas([pa.schema({name: dtype}) for dtype in types], promote_options="permissive")
            except pa.ArrowException as error:
                if self.typed:
                    found = " and ".join(map(str, types))
                    raise QuorankError(f"{self.location}: column {name!r} is {found} in different files") from error
                fields.append(
                    pa.field(name, pa.list_(pa.string()) if any(map(pa.types.is_list, types)) else pa.string())
                )
        return pa.schema(fields)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Stream the given columns in file order, under the names asked for."""
        schema = self.schema(columns)
        return (batch for part in self._parts for batch in part.batches(schema))

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read the given columns of all files into one table."""
        return pa.Table.from_batches(self.batches(columns), self.schema(columns))
