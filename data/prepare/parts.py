"""Write the blocks of a data set's splits, and its manifest."""

from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..dataset import BLOCKS_PER_PART, SINCE, DataManifest, Dataset, Split, fingerprint_of, part_path, shape_of
from ..folders import checksums
from ..jagged import Jagged
from ..row_groups import write_block_checksums
from ..schema import Schema
from ..transforms import LIST_FILE


class BlockWriter:
    """This writer stores one row group a block, in files of a bounded number of blocks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writers: dict[Split, pq.ParquetWriter] = {}
        self._sizes: dict[Split, list[tuple[int, int]]] = {split: [] for split in get_args(Split)}
        self._since: dict[str, list[tuple[int, int, int]]] = {}
        """For each split, rows of a block, a generation, and how many of its targets first trained in that one."""

    def add(self, split: Split, block: pa.Table, targets: int) -> None:
        """Append a block that gives `targets` requests. In appended data, its column `SINCE` has a value for each."""
        if SINCE in block.column_names:
            counted = zip(*np.unique(Jagged.from_arrow(block[SINCE]).values, return_counts=True), strict=True)
            self._since.setdefault(f"{split}.{SINCE}", []).extend((len(self._sizes[split]), *own) for own in counted)
        part, group = divmod(len(self._sizes[split]), BLOCKS_PER_PART)
        if group == 0:
            if part:
                self._writers[split].close()
            (self._folder / split).mkdir(exist_ok=True)
            self._writers[split] = pq.ParquetWriter(
                part_path(self._folder, split, part),
                block.schema,
                compression="zstd",
                use_dictionary=False,
                write_statistics=False,
                write_page_checksum=True,
            )
        self._writers[split].write_table(block, row_group_size=len(block))
        self._sizes[split].append((len(block), targets))

    def close(self) -> dict[Split, int]:
        """Finish every split, and return the number of requests in each."""
        for writer in self._writers.values():
            writer.close()
        sizes = {str(split): np.array(blocks, np.int64).reshape(-1, 2) for split, blocks in self._sizes.items()}
        sizes |= {name: np.array(rows, np.int64).reshape(-1, 3) for name, rows in self._since.items()}
        np.savez(self._folder / "blocks.npz", allow_pickle=False, **sizes)
        return {split: sum(targets for _, targets in blocks) for split, blocks in self._sizes.items()}


def write_manifest(folder: Path, schema: Schema, earlier: Dataset | None, **facts: Any) -> None:
    """Checksum a complete folder, which goes on from any `earlier` data. `facts` are the manifest's other fields."""
    ancestors = [*earlier.manifest.ancestors, earlier.manifest.fingerprint] if earlier else []
    if earlier:
        facts["ancestor_shapes"] = earlier.manifest.ancestor_shapes | {ancestors[-1]: shape_of(earlier.schema)}
    write_block_checksums(folder)
    # The feature list is a copy for people, who may edit it.
    files = {name: checksum for name, checksum in checksums(folder).items() if name != LIST_FILE}
    fingerprint = fingerprint_of(files, schema.model_dump(mode="json"), *ancestors)
    DataManifest(fingerprint=fingerprint, files=files, request_schema=schema, ancestors=ancestors, **facts).write(
        folder
    )
