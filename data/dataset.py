"""A prepared data set on disk. docs/data.md describes the format."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from .catalogue import Catalogue
from .checked_files import CheckedFiles
from .folders import Manifest
from .migrations import migrate_block, migrate_data
from .row_groups import RowGroups
from .schema import PACKED, Schema

Split = Literal["train", "logged", "validation", "test"]
"""`train` holds users' training events, or requests where there is no history. `logged` holds those beside a log."""
TRAIN, VALIDATION, TEST, UNUSED = range(4)
"""The splits of the cleaned input's rows."""
FINAL = -1
"""The fold in which the validation rows train too."""
CLEAN_LOG = "log.parquet"
BLOCKS_PER_PART = 256
SINCE = "since"
"""In appended data, the generation in which a row or a target first trained, or in which a table's value first came."""


class Report(BaseModel):
    """A report says what `prepare` read, dropped and kept."""

    rows_read: int
    dropped: dict[str, int]
    """Rows by reason."""
    earlier_rows: int = 0
    """Those of the data that was appended to."""
    rows_kept: int | None = None
    """The earlier rows and those read, less those dropped. Older data does not record it."""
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
    text_ids: bool = False
    """Whether a Parquet log typed its item ids as text."""
    ancestors: list[str] = Field(default_factory=list)
    """Fingerprints of the data that this was appended to, oldest first. A log's indices are theirs."""
    ancestor_shapes: dict[str, str] = Field(default_factory=dict)
    """By fingerprint, `shape_of` their schemas, since they may be gone when a run goes on from theirs."""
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


def shape_of(schema: Schema) -> str:
    """Describe what a model's outputs depend on, of all that an append can change."""
    return json.dumps([[objective.loss == "numeric" for objective in schema.objectives], schema.position])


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
        self.files = CheckedFiles(folder, self.manifest.files, "prepare the data again")
        self.catalogue = Catalogue(folder, self.schema.features, self.files)
        self._row_groups = RowGroups(self.files)

    def check_files(self) -> None:
        """Find missing or truncated files before any work starts. Contents are checked as they are read."""
        self.files.check_sizes()

    @cached_property
    def _sizes(self) -> dict[str, np.ndarray]:
        return dict(np.load(self.files.path("blocks.npz"), allow_pickle=False))

    def sizes(self, split: Split) -> BlockSizes:
        """Return the sizes of a split's blocks."""
        return BlockSizes(*self._sizes[split].T)

    @property
    def generation(self) -> int:
        """Count the appends that led to this data."""
        return len(self.manifest.ancestors)

    def generation_of(self, fingerprint: str) -> int | None:
        """Return the generation of this data or of an ancestor, and None for any other."""
        line = [*self.manifest.ancestors, self.manifest.fingerprint]
        return line.index(fingerprint) if fingerprint in line else None

    def targets_after(self, split: Split, generation: int) -> np.ndarray:
        """Count each block's targets that first trained after a generation. Older data counts all of them."""
        targets = self.sizes(split).targets
        if f"{split}.{SINCE}" not in self._sizes:
            return targets * (generation < self.generation)
        block, since, count = self._sizes[f"{split}.{SINCE}"].T
        return np.bincount(block, count * (since > generation), len(targets)).astype(np.int64)

    def values_since(self) -> np.ndarray:
        """Return the generation in which each of a wide table's packed indices first came."""
        if self.generation:
            return self.catalogue.array(f"{SINCE}.{PACKED}")
        return np.zeros(len(self.catalogue.counts(PACKED)), np.int32)

    def known_to(self, fingerprint: str) -> np.ndarray:
        """Mark the packed indices that an ancestor of a wide table had. It numbered them in this order."""
        return self.values_since() <= self.generation_of(fingerprint)

    def read_block(self, split: Split, block: int) -> pa.Table:
        """Read one block, and verify its checksums."""
        part, group = divmod(block, BLOCKS_PER_PART)
        return migrate_block(self._row_groups.read(part_path(Path(), split, part).as_posix(), group), self.schema)
