"""JSON Lines. The first rows give the columns' types, and keys that nobody asks for may hold anything."""

import json
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.json as arrow_json

from ..errors import QuorankError
from .delimited import MAX_ROW_BYTES
from .listing import File


class JsonLinesFile:
    """This reader takes one JSON object a line, and infers its `schema` from the first rows."""

    def __init__(self, file: File) -> None:
        self._file = file
        with file.open() as stream:
            head = stream.read(MAX_ROW_BYTES)
        lines = head.splitlines()[: -1 if len(head) == MAX_ROW_BYTES else None]
        try:
            rows = [dict(json.loads(line)) for line in lines if line.strip()]
        except (ValueError, TypeError) as error:
            raise QuorankError(f"{file.path} must hold one JSON object a line: {error}") from error
        names = dict.fromkeys(name for row in rows for name in row)
        self.schema = pa.schema([(name, _type_of([row.get(name) for row in rows])) for name in names])

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Stream the given columns, and ignore all other keys."""
        schema = pa.schema([self.schema.field(name) for name in columns])
        parsing = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        return arrow_json.open_json(self._file.open(), arrow_json.ReadOptions(block_size=MAX_ROW_BYTES), parsing)


def _type_of(values: list[object]) -> pa.DataType:
    try:
        return pa.array(values).type
    except (pa.ArrowException, OverflowError):
        return pa.string()  # If the column is read, Arrow then names the first value that is not text.
