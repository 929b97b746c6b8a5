"""The files in which a server keeps the events that were posted to it.

Each is JSON lines, of which the first names the columns and their types. A server only appends, and only to a file
that it began itself. So a kill can leave nothing worse than an unfinished last line, which is never read.
"""

import datetime as dt
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.json

from ..errors import QuorankError
from ..folders import sync, write_text
from ..locks import acquire
from .listing import MAX_ROW_CHARACTERS, File

MAGIC = b'{"quorank_posted_events":'
TYPES = {
    "text": pa.string(),
    "number": pa.float64(),
    "time": pa.timestamp("us"),
    "texts": pa.list_(pa.string()),
    "numbers": pa.list_(pa.float64()),
}
_VERSION, _FILES, _LOCK = 1, "[0-9]" * 8 + "-????-??-??.jsonl", ".lock"


def posted_folder(log: str | Path, given: str | Path | None = None) -> Path | None:
    """Name the folder of a log's posted events. Unless it is given it is LOG.posted, and a glob or a URI has none."""
    if given is not None:
        return Path(given)
    path = Path(os.path.abspath(Path(log).expanduser()))  # noqa: PTH100 (a link's folder is beside the link)
    return path.with_name(f"{path.name}.posted") if path.name and path.exists() else None


def posted_files(folder: Path | None) -> list[Path]:
    """List a folder's files of posted events, oldest first."""
    return sorted(folder.glob(_FILES)) if folder else []


class PostedFile:
    """This reader takes the whole lines of one such file, also while it grows."""

    def __init__(self, file: File, start: bytes) -> None:
        self._file, header = file, json.loads(start.partition(b"\n")[0])
        if header["quorank_posted_events"] != _VERSION:
            raise QuorankError(f"{file.path} has a newer format; upgrade Quorank to read it")
        try:
            self.schema = pa.schema({name: TYPES[kind] for name, kind in header["columns"].items()})
        except (LookupError, AttributeError, TypeError) as error:
            raise QuorankError(f"{file.path} has a damaged first line; copy that of another file beside it") from error

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Stream the given columns. One that only later files have is empty."""
        schema = pa.schema(self.schema.field(n) if n in self.schema.names else (n, pa.null()) for n in columns)
        parse = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        with self._file.open() as stream:
            rest = stream.read(MAX_ROW_CHARACTERS).partition(b"\n")[2]
            while True:
                lines, _, rest = rest.rpartition(b"\n")
                if lines:
                    read = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
                    yield from pyarrow.json.read_json(pa.BufferReader(lines), read, parse).to_batches()
                if not (more := stream.read(MAX_ROW_CHARACTERS)):
                    return
                rest += more


class PostedWriter:
    """A writer appends events to a folder, which it keeps to itself. It begins a new file each day, by UTC."""

    def __init__(self, folder: Path) -> None:
        """A folder that does not exist is made for the first event, so that a server can read a log of another's."""
        self.folder, self._begun = folder, ("", "")
        self._lock: BinaryIO | None = None
        self._file: BinaryIO | None = None
        self._made = not folder.exists()
        if not self._made:
            self._take_folder()

    def _take_folder(self) -> None:
        if others := set(self.folder.glob("[!._]*")) - set(posted_files(self.folder)):
            raise QuorankError(f"{min(others)} would be read as posted events; move it, or give another --posted")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            sync(self.folder.parent)
            lock = (self.folder / _LOCK).open("ab")
        except OSError as error:
            raise QuorankError(f"{self.folder} cannot be written: {error.strerror}; give another --posted") from error
        # Events that another server has put there since this one started are not in its histories.
        if not acquire(lock, wait=False) or (self._made and posted_files(self.folder)):
            lock.close()
            raise QuorankError(f"another server stores its events in {self.folder}; stop it, or give another --posted")
        self._lock = lock

    def append(self, events: pa.Table) -> None:
        """Store events, whose columns have the `TYPES`. They are on the disk when this returns."""
        if self._lock is None:
            self._take_folder()
        names = {kind: name for name, kind in TYPES.items()}
        header = {"quorank_posted_events": _VERSION, "columns": {f.name: names[f.type] for f in events.schema}}
        rows = ({name: cell for name, cell in row.items() if cell is not None} for row in events.to_pylist())
        lines = memoryview("".join(map(_line, rows)).encode())
        file = self._file_for(_line(header))
        size = file.tell()
        try:
            while lines:
                lines = lines[file.write(lines) :]
            os.fsync(file.fileno())
        except OSError:
            # After a failed sync nothing is known of what the file holds past its last good one.
            self._file = None
            with file, suppress(OSError):
                file.truncate(size)
            raise

    def _file_for(self, header: str) -> BinaryIO:
        day = dt.datetime.now(dt.UTC).date().isoformat()
        # What went to a file that has been deleted or moved would be acknowledged, and never read.
        if self._file is None or self._begun != (day, header) or not Path(self._file.name).exists():
            numbers = [int(path.name[:8]) for path in posted_files(self.folder)]
            path = self.folder / f"{max(numbers, default=0) + 1:08}-{day}.jsonl"
            write_text(path, header)
            sync(self.folder)
            if self._file is not None:
                self._file.close()
            self._file, self._begun = path.open("ab", buffering=0), (day, header)
        return self._file

    def close(self) -> None:
        """Give up the folder."""
        for file in filter(None, (self._file, self._lock)):
            file.close()
        self._file = self._lock = None


def _line(row: dict[str, object]) -> str:
    return json.dumps(row, separators=(",", ":"), allow_nan=False, default=dt.datetime.isoformat) + "\n"
