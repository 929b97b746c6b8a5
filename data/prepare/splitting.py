"""Cut sorted events into blocks of whole users, drop duplicates, and hold out each user's last two events."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..jagged import offsets_of

TRAIN, VALIDATION, TEST = range(3)
_MIN_BLOCKS = 128
_BLOCK_EVENTS = (256, 65_536)


def block_size(events: int) -> int:
    """Small logs get small blocks, so that every rank has blocks of its own."""
    return int(np.clip(events // _MIN_BLOCKS, *_BLOCK_EVENTS))


def run_lengths(sorted_values: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(np.diff(sorted_values, prepend=-1)), append=len(sorted_values))


def whole_users(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.Table]:
    """Each block ends with the user whose events bring it to `size`."""
    held: list[pa.RecordBatch] = []
    room, closing_user = size, None
    for batch in batches:
        while len(batch):
            users = np.asarray(batch["user"])
            if closing_user is None and room <= len(users):
                closing_user = users[room - 1]
            cut = len(users) if closing_user is None else int(users.searchsorted(closing_user, side="right"))
            held.append(batch.slice(0, cut))
            batch, room = batch.slice(cut), room - cut
            if len(batch):
                yield pa.Table.from_batches(held)
                held, room, closing_user = [], size, None
    if held:
        yield pa.Table.from_batches(held)


@dataclass
class Splitter:
    """Adds the column `split` to blocks, and tallies what it sees."""

    item_counts: np.ndarray
    user_counts: np.ndarray
    events: int = 0
    users: int = 0
    duplicates: int = 0
    ties: int = 0
    repeats: int = 0

    def __call__(self, block: pa.Table) -> pa.Table:
        block = self._without_duplicates(block)
        user, item, time = (np.asarray(block[name]) for name in ("user", "item", "time"))
        lengths = run_lengths(user)
        later_events = np.repeat(offsets_of(lengths)[1:], lengths) - 1 - np.arange(len(user))
        split = np.where(np.repeat(lengths, lengths) > TEST, np.maximum(TEST - later_events, TRAIN), TRAIN)

        np.add.at(self.item_counts, item[split == TRAIN], 1)
        np.add.at(self.user_counts, user[split == TRAIN], 1)
        self.events += len(user)
        self.users += len(lengths)
        self.ties += int(np.count_nonzero((user[1:] == user[:-1]) & (time[1:] == time[:-1])))
        return block.append_column("split", pa.array(split.astype(np.int8)))

    def _without_duplicates(self, block: pa.Table) -> pa.Table:
        """An event logged twice would put a held-out answer into its own history."""
        pair = (np.asarray(block["user"]).astype(np.int64) << 32) + np.asarray(block["item"])
        order = np.argsort(pair, kind="stable")
        time = np.asarray(block["time"])[order]
        again = np.diff(pair[order]) == 0
        duplicate = order[1:][again & (time[1:] == time[:-1])]
        self.duplicates += len(duplicate)
        self.repeats += int(again.sum()) - len(duplicate)
        return block.take(np.delete(np.arange(len(block)), duplicate)) if len(duplicate) else block
