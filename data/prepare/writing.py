"""Write blocks of users as training sequences and as held-out requests with fixed candidates."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..dataset import BLOCKS_PER_PART, CONTEXT_PREFIX, Split, part_path
from ..hashing import key_of
from ..jagged import Jagged
from ..sampler import PADDING, Sampler, Seen
from .splitting import TEST, TRAIN, VALIDATION, run_lengths


class _Parts:
    """One row group a block, in files of a bounded number of blocks."""

    def __init__(self, folder: Path, split: Split) -> None:
        (folder / split).mkdir()
        self._folder, self._writer = folder, None
        self._split: Split = split
        self.sizes: list[tuple[int, int]] = []

    def add(self, block: pa.Table, targets: int) -> None:
        part, group = divmod(len(self.sizes), BLOCKS_PER_PART)
        if self._writer is None or group == 0:
            self.close()
            self._writer = pq.ParquetWriter(
                part_path(self._folder, self._split, part),
                block.schema,
                compression="zstd",
                use_dictionary=False,
                write_statistics=False,
                write_page_checksum=True,
            )
        self._writer.write_table(block, row_group_size=len(block))
        self.sizes.append((len(block), targets))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class SplitWriter:
    def __init__(self, folder: Path, sampler: Sampler, seed: int) -> None:
        self._folder, self._sampler, self._seed = folder, sampler, seed
        self._parts: dict[Split, _Parts] = {split: _Parts(folder, split) for split in ("train", "validation", "test")}
        self.fallbacks = 0

    def add(self, block: pa.Table, context: dict[str, Jagged]) -> None:
        user, split = np.asarray(block["user"]), np.asarray(block["split"])
        events = Jagged.from_lengths(np.asarray(block["item"]), run_lengths(user))
        users = user[events.offsets[:-1]]
        train = events.keep(split == TRAIN).lengths
        offsets = pa.array(events.offsets, pa.int32())
        sequences = {
            "user": users,
            "items": events.to_arrow(),
            "times": Jagged(np.asarray(block["time"]), events.offsets).to_arrow(),
            "train": train.astype(np.int32),
            **{CONTEXT_PREFIX + n: pa.ListArray.from_arrays(offsets, cells.to_arrow()) for n, cells in context.items()},
        }
        self._parts["train"].add(pa.table(sequences), int(np.maximum(train - 1, 0).sum()))
        self._add_requests("validation", split == VALIDATION, events, users, context)
        self._add_requests("test", split == TEST, events, users, context)

    def _add_requests(
        self, name: Split, held_out: np.ndarray, events: Jagged, users: np.ndarray, context: dict[str, Jagged]
    ) -> None:
        """One request for each user's first event of the split."""
        rows, first = np.unique(events.row_of_value[held_out], return_index=True)
        event = np.flatnonzero(held_out)[first]
        histories = events.slices(rows, 0, event - events.offsets[rows])
        key = key_of(self._seed, name)
        draw = self._sampler.draw(Seen(histories), np.arange(len(rows)), events.values[event], key, users[rows])
        self.fallbacks += draw.fallbacks
        candidates = Jagged.from_padded(draw.candidates, draw.candidates != PADDING)
        labels = np.zeros(len(candidates.values), np.int8)
        labels[candidates.offsets[:-1]] = 1
        requests = {
            "user": users[rows],
            "items": histories.to_arrow(),
            "candidates": candidates.to_arrow(),
            "labels": Jagged(labels, candidates.offsets).to_arrow(),
            "source": draw.source,
            **{CONTEXT_PREFIX + field: cells.take(event).to_arrow() for field, cells in context.items()},
        }
        # With no negative left, there is nothing to rank.
        table = pa.table(requests).filter(pa.array(candidates.lengths > 1))
        if len(table):
            self._parts[name].add(table, len(table))

    def close(self) -> dict[Split, int]:
        """Return the number of requests in each split."""
        sizes = {}
        for split, parts in self._parts.items():
            parts.close()
            sizes[split] = np.array(parts.sizes, np.int64).reshape(-1, 2)
        np.savez(self._folder / "blocks.npz", **sizes)
        return {split: int(array[:, 1].sum()) for split, array in sizes.items()}
