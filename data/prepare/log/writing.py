"""Write blocks of users as training sequences, and as requests with fixed candidates."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, cast, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...dataset import BLOCKS_PER_PART, CONTEXT_PREFIX, Split, part_path
from ...errors import QuorankError
from ...hashing import key_of
from ...jagged import Jagged, offsets_of
from ...loading.sampler import PADDING, SOURCES, Sampler, Seen
from ...requests import MAX_SOURCES
from .splitting import EVENT, TEST, TRAIN, VALIDATION, request_column, run_lengths


class Parts:
    """One row group a block, in files of a bounded number of blocks."""

    def __init__(self, folder: Path, split: Split) -> None:
        self._folder, self._writer = folder, None
        self._split: Split = split
        self.sizes: list[tuple[int, int]] = []

    def add(self, block: pa.Table, targets: int) -> None:
        part, group = divmod(len(self.sizes), BLOCKS_PER_PART)
        if self._writer is None or group == 0:
            self.close()
            (self._folder / self._split).mkdir(exist_ok=True)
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


def _nested(rows: pa.Array, lengths: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), rows)


class _Targets(NamedTuple):
    rows: np.ndarray
    """The block's row at which each request stands."""
    candidates: Jagged
    labels: Jagged
    source: np.ndarray


class _Users:
    """A block's events, user by user."""

    def __init__(self, block: pa.Table) -> None:
        user, self.item, self.split = (np.asarray(block[name]) for name in ("user", "item", "split"))
        rows = Jagged.from_lengths(self.item, run_lengths(user))
        self.ids, self.of_row = user[rows.offsets[:-1]], rows.row_of_value
        self.is_event = request_column(block) == EVENT
        self.events = rows.keep(self.is_event)
        self.training = rows.keep(self.is_event & (self.split == TRAIN))
        self.events_before = offsets_of(self.is_event)[:-1] - self.events.offsets[self.of_row]


class SplitWriter:
    def __init__(self, folder: Path, sampler: Sampler, seed: int, logged: bool) -> None:
        self._folder, self._sampler, self._seed, self._logged = folder, sampler, seed, logged
        self._parts: dict[Split, Parts] = {split: Parts(folder, split) for split in get_args(Split)}
        self.sources: list[str] = [] if logged else list(SOURCES)
        self.fallbacks = self.most_candidates = 0

    def add(self, block: pa.Table, context: dict[str, Jagged]) -> None:
        """`context` has a cell for each row of the block."""
        users = _Users(block)
        lengths, training = users.training.lengths, np.flatnonzero(users.is_event & (users.split == TRAIN))
        sequences = {"user": users.ids, "items": users.training.to_arrow()}
        for name, cells in {} if self._logged else context.items():
            sequences[CONTEXT_PREFIX + name] = _nested(cells.take(training).to_arrow(), lengths)
        self._parts["train"].add(pa.table(sequences), int(np.maximum(lengths - 1, 0).sum()))

        splits: dict[Split, int] = {"logged": TRAIN} if self._logged else {}
        for name, code in (splits | {"validation": VALIDATION, "test": TEST}).items():
            chosen = users.split == code
            targets = self._as_logged(block, users, chosen) if self._logged else self._sampled(users, chosen, name)
            if len(targets.rows):
                self._add_requests(cast(Split, name), users, targets, context)

    def _sampled(self, users: _Users, chosen: np.ndarray, split: str) -> _Targets:
        """One request for each user's first event of the split, unless no negative is left for it."""
        owners, first = np.unique(users.of_row[chosen], return_index=True)
        rows = np.flatnonzero(chosen)[first]
        seen = Seen(users.events.slices(owners, 0, users.events_before[rows]))
        draw = self._sampler.draw(
            seen, np.arange(len(rows)), users.item[rows], key_of(self._seed, split), users.ids[owners]
        )
        self.fallbacks += draw.fallbacks
        usable = draw.candidates[:, 1] != PADDING
        mask = draw.candidates[usable] != PADDING
        candidates, labels = (Jagged.from_padded(matrix[usable], mask) for matrix in (draw.candidates, draw.labels))
        return _Targets(rows[usable], candidates, labels, draw.source[usable])

    def _as_logged(self, block: pa.Table, users: _Users, chosen: np.ndarray) -> _Targets:
        shown = np.flatnonzero(chosen & ~users.is_event)
        offsets = offsets_of(run_lengths(request_column(block)[shown]))
        rows = shown[offsets[:-1]]
        names = block["source"].take(rows)
        self.sources += [name for name in pc.unique(names).to_pylist() if name not in self.sources]
        if len(self.sources) > MAX_SOURCES:
            raise QuorankError(f"the requests' column 'source' has over {MAX_SOURCES} values to slice by; rename it")
        source = np.asarray(pc.index_in(names, pa.array(self.sources, names.type))).astype(np.int8)
        labels = np.asarray(block["label"].take(shown)).astype(np.int8)
        return _Targets(rows, Jagged(users.item[shown], offsets), Jagged(labels, offsets), source)

    def _add_requests(self, split: Split, users: _Users, targets: _Targets, context: dict[str, Jagged]) -> None:
        """A row for each user, whose requests share one copy of the history."""
        owners, counts = np.unique(users.of_row[targets.rows], return_counts=True)
        ends = users.events_before[targets.rows]
        per_request = {
            "ends": pa.array(ends, pa.int32()),
            "candidates": targets.candidates.to_arrow(),
            "labels": targets.labels.to_arrow(),
            "source": pa.array(targets.source),
            **{CONTEXT_PREFIX + name: cells.take(targets.rows).to_arrow() for name, cells in context.items()},
        }
        columns = {
            "user": users.ids[owners],
            "items": users.events.slices(owners, 0, ends[np.cumsum(counts) - 1]).to_arrow(),
        }
        self._parts[split].add(
            pa.table(columns | {n: _nested(rows, counts) for n, rows in per_request.items()}), len(ends)
        )
        self.most_candidates = max(self.most_candidates, int(targets.candidates.lengths.max()))

    def close(self) -> dict[Split, int]:
        return write_sizes(self._folder, self._parts)


def write_sizes(folder: Path, splits: Mapping[Split, Parts]) -> dict[Split, int]:
    """Close the splits, and return the number of requests in each."""
    sizes: dict[Split, np.ndarray] = {}
    for split, parts in splits.items():
        parts.close()
        sizes[split] = np.array(parts.sizes, np.int64).reshape(-1, 2)
    np.savez(folder / "blocks.npz", allow_pickle=False, **{str(split): array for split, array in sizes.items()})
    return {split: int(array[:, 1].sum()) for split, array in sizes.items()}
