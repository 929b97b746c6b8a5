"""A prepared data set on disk. docs/data.md describes the format."""

import hashlib
import json
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from .catalogue import Catalogue
from .errors import QuorankError
from .folders import Manifest
from .migrations import migrate_block, migrate_data
from .schema import Schema

Split = Literal["train", "logged", "validation", "test"]
"""`train` holds users' training events, or requests where there is no history. `logged` holds those beside a log."""
TRAIN, VALIDATION, TEST, UNUSED = range(4)
"""The splits of the cleaned input's rows."""
FINAL = -1
"""The fold in which the validation rows train too."""
CLEAN_LOG = "log.parquet"
BLOCKS_PER_PART = 256


class Report(BaseModel):
    """A report says what `prepare` read, dropped and kept."""

    rows_read: int
    dropped: dict[str, int]
    """Rows by reason."""
    events: int = 0
    """Or a table's rows."""
    training_events: int = 0
    users: int = 0
    items: int = 0
    requests: dict[Split, int]
    tied_share: float = 0.0
    """Events at the same time as their user's previous one."""
    repeat_share: float = 0.0
    """Events whose user had the item before."""
    sampler_fallbacks: int = 0
    later_training_share: float | None = None
    """With `--split last`, the share of training events that are later than a test request, as a mean over those."""
    notes: list[str] = []


class DataManifest(Manifest):
    """This manifest describes a prepared data set."""

    FILE = "dataset.json"
    DESCRIBES = "a prepared data set (make one with `quorank prepare`)"
    VERSION = 3

    fingerprint: str
    files: dict[str, str]
    """Size and checksum of every other file."""
    request_schema: Schema
    category: str | None = None
    """The feature whose values make the pools."""
    logged: bool = False
    repeats: bool = False
    """Whether users come back to items in the training events, so that a fair negative may be in the history."""
    ancestors: list[str] = Field(default_factory=list)
    """Fingerprints of the data that this was appended to. Their indices hold here too."""
    options: dict[str, object]
    sources: list[str] = Field(default_factory=list)
    most_candidates: int
    report: Report

    @classmethod
    def migrated(cls, content: dict[str, Any], folder: Path) -> dict[str, Any]:
        return migrate_data(content)


def fingerprint_of(*parts: object) -> str:
    """Hash anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


class BlockSizes(NamedTuple):
    """This holds the size of every block, so that an epoch can be laid out without reading any."""

    rows: np.ndarray
    targets: np.ndarray

    def sampled(self, per_user: int | None = None, share: float = 1.0) -> np.ndarray:
        """Count the targets that an epoch takes from each block."""
        targets = np.ceil(share * self.targets).astype(np.int64)
        return targets if per_user is None else np.minimum(targets, self.rows * per_user)


def part_path(folder: Path, split: Split, part: int) -> Path:
    """Name one file of a split."""
    return folder / split / f"part-{part:05d}.parquet"


class Dataset:
    """A data set opens a prepared folder, and reads its splits block by block.

    A block is a Parquet row group that holds a random sample of users.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = DataManifest.read(folder)
        self.schema = self.manifest.request_schema
        self.catalogue = Catalogue(folder, self.schema.features)
        self._footer = lru_cache(maxsize=64)(pq.read_metadata)

    def check_files(self) -> None:
        """Find missing or truncated files before any work starts. Pages are checksummed as they are read."""
        for name, checksum in self.manifest.files.items():
            path = self.folder / name
            if not path.is_file() or path.stat().st_size != int(checksum.split(":")[0]):
                raise QuorankError(f"{path} is missing or has changed since it was prepared; prepare the data again")

    @cached_property
    def _sizes(self) -> dict[str, np.ndarray]:
        return dict(np.load(self.folder / "blocks.npz", allow_pickle=False))

    def sizes(self, split: Split) -> BlockSizes:
        """Return the sizes of a split's blocks."""
        return BlockSizes(*self._sizes[split].T)

    def read_block(self, split: Split, block: int) -> pa.Table:
        """Read one block, and verify its checksums."""
        part, group = divmod(block, BLOCKS_PER_PART)
        path = part_path(self.folder, split, part)
        try:
            with pq.ParquetFile(path, metadata=self._footer(path), page_checksum_verification=True) as file:
                return migrate_block(file.read_row_group(group, use_threads=False), self.schema)
        except (OSError, pa.ArrowInvalid) as error:
            raise QuorankError(f"{path} cannot be read: {error}") from error
