"""Cut sorted rows into blocks of whole users, drop what cannot be used, and mark what is held out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pyarrow as pa

from ...dataset import FINAL, SINCE, TEST, TRAIN, VALIDATION
from ...errors import QuorankError
from ...features.events import cell_keys, duplicate_events, time_gaps
from ...hashing import combined, numbered
from ...jagged import Jagged, offsets_of, ranges
from ...moments import canonical_order, moment_starts, tied_events
from ...schema import Feature

GAP_COLUMN = "gap"
"""Of the clean log: the time since the user's previous moment."""
EVENT = -1
"""The request number of a row that is an event."""
MAX_LOGGED_CANDIDATES = 10_000
_MIN_BLOCKS = 128
_BLOCK_EVENTS = (256, 65_536)
_GROUP_ROWS = 16_384


def block_size(events: int) -> int:
    """Choose the rows of a block. Small logs get small blocks, so that every rank has blocks of its own."""
    return int(np.clip(events // _MIN_BLOCKS, *_BLOCK_EVENTS))


def run_lengths(values: np.ndarray) -> np.ndarray:
    """Return the lengths of the runs of equal, non-negative values."""
    return np.diff(np.flatnonzero(np.diff(values, prepend=-1)), append=len(values))


def request_column(block: pa.Table) -> np.ndarray:
    """Return each row's request number, which is `EVENT` for an event."""
    logged = "request" in block.column_names
    return np.asarray(block["request"].fill_null(EVENT)) if logged else np.full(len(block), EVENT)


def tied_rows(block: pa.Table, simultaneous: bool) -> np.ndarray:
    """Mark each event that is simultaneous with the row before it, which is an event too."""
    if not simultaneous:
        return np.zeros(len(block), bool)
    event = request_column(block) == EVENT
    tied = tied_events(np.asarray(block["user"]), np.asarray(block["time"])) & event & np.roll(event, 1)
    if "ns" in block.column_names:
        tied &= np.diff(np.asarray(block["ns"].fill_null(0)), prepend=0) == 0
    return tied


def whole_users(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.Table]:
    """Regroup sorted rows into blocks, each of which ends with the user whose rows bring it to `size`."""
    held: list[pa.RecordBatch] = []
    room, closing_user = size, None
    for batch in batches:
        while len(batch):
            users, full_at = np.asarray(batch["user"]), max(room - 1, 0)
            if closing_user is None and full_at < len(users):
                closing_user = users[full_at]
            others = np.flatnonzero(users[full_at:] != closing_user)
            cut = full_at + int(others[0]) if len(others) else len(users)
            held.append(batch.slice(0, cut))
            batch, room = batch.slice(cut), room - cut
            if len(batch):
                yield pa.Table.from_batches(held)
                held, room, closing_user = [], size, None
    if held:
        yield pa.Table.from_batches(held)


def row_groups(blocks: Iterable[pa.Table], block_of_user: np.ndarray) -> Iterator[pa.Table]:
    """Join small blocks, since each step of the work has a fixed cost. Note each user's block in `block_of_user`."""
    held: list[pa.Table] = []
    for number, block in enumerate(blocks):
        block_of_user[np.asarray(block["user"])] = number
        held.append(block)
        if sum(map(len, held)) >= _GROUP_ROWS:
            yield pa.concat_tables(held).combine_chunks()
            held = []
    if held:
        yield pa.concat_tables(held).combine_chunks()


@dataclass
class Splitter:
    """A splitter adds the column `split` to blocks, and tallies what it sees."""

    item_counts: np.ndarray
    user_counts: np.ndarray
    dropped: Counter[str]
    cutoffs: list[float] | None
    """The times at which validation and any test split begin. None holds out each user's last two targets."""
    fold: int = 0
    """Validate this many targets earlier. All that follows is then never used. `FINAL` validates on nothing."""
    event_features: Sequence[Feature] = ()
    """Their columns have their names. With any, rows get their time gaps too."""
    shown: tuple[np.ndarray, np.ndarray] | None = None
    """Counts the training requests that each item is shown in, and that each user makes."""
    context: list[Feature] = field(default_factory=list)
    """The log's other columns that tell its events apart: those of the context, and that of their types."""
    item_keys: np.ndarray | None = None
    """A hash of each item's id, which orders simultaneous events. None keeps events of one time in file order."""
    no_test: bool = False
    """Whether each user's last target is for validation, and none is for the test split."""
    last_splits: np.ndarray | None = None
    """By user, the split of the last target, in place of holding out everyone's last two."""
    as_before: bool = False
    """Whether the rows of appended data keep their splits, and a new one takes that of the row before it."""
    generation: int = 0
    """How many appends led to this data."""
    held_out_counts: dict[int, np.ndarray] = field(init=False)
    """Each item's events in the validation split and in the test split."""
    rows: int = 0
    events: int = 0
    users: int = 0
    ties: int = 0
    repeats: int = 0
    training_repeats: int = 0
    kept_training: int = 0

    def __post_init__(self) -> None:
        self.held_out_counts = {split: np.zeros_like(self.item_counts) for split in (VALIDATION, TEST)}

    def __call__(self, block: pa.Table) -> pa.Table:
        block = self._without_duplicates(self._in_canonical_order(block))
        logged = "request" in block.column_names
        if logged:
            block = self._with_numbered_requests(self._without_repeated_impressions(block))
        user, item, time = (np.asarray(block[name]) for name in ("user", "item", "time"))
        request = request_column(block)
        event, tied = request == EVENT, tied_rows(block, self.item_keys is not None)
        split = self._splits(block, request == self.rows + np.arange(len(block)) if logged else ~tied)
        if self.fold:
            block = block.drop_columns(["earlier_split", SINCE])
        elif self.generation:
            # A run that starts from an earlier one must not be judged on what that one has learned.
            was_trained, lengths = np.asarray(block["earlier_split"].fill_null(TEST)) == TRAIN, run_lengths(user)
            trained = offsets_of(was_trained)
            known = np.repeat(trained[offsets_of(lengths)[1:]], lengths) > trained[moment_starts(tied)]
            self.kept_training += int(np.count_nonzero(split[known]))
            split[known] = TRAIN
            since = np.where(was_trained, np.asarray(block[SINCE].fill_null(0)), self.generation).astype(np.int32)
            block = block.drop_columns(["earlier_split", SINCE]).append_column(SINCE, pa.array(since))

        np.add.at(self.item_counts, item[event & (split == TRAIN)], 1)
        np.add.at(self.user_counts, user[event & (split == TRAIN)], 1)
        for code, counts in self.held_out_counts.items():
            np.add.at(counts, item[event & (split == code)], 1)
        trained_pairs = _pairs(user, item)[event & (split == TRAIN)]
        self.training_repeats += len(trained_pairs) - numbered(trained_pairs)[1]
        if self.shown is not None:
            np.add.at(self.shown[0], item[~event & (split == TRAIN)], 1)
            np.add.at(self.shown[1], user[(request == self.rows + np.arange(len(block))) & (split == TRAIN)], 1)
        self.rows += len(block)
        self.events += int(event.sum())
        self.users += len(run_lengths(user))
        self.ties += int(np.count_nonzero((np.diff(user[event]) == 0) & (np.diff(time[event]) == 0)))
        if self.event_features:
            block = block.drop_columns([name for name in block.column_names if name == GAP_COLUMN])
            block = block.append_column(GAP_COLUMN, pa.array(_gaps(user, time, event, tied)))
        return block.append_column("split", pa.array(split.astype(np.int8)))

    def _splits(self, block: pa.Table, opens_target: np.ndarray) -> np.ndarray:
        user = np.asarray(block["user"])
        if self.fold == FINAL:
            return np.where(np.asarray(block["earlier_split"]) == TEST, TEST, TRAIN)
        if self.as_before:
            # A user's splits never go back, so a running maximum within each user fills the gaps.
            floor = (TEST + 1) * np.cumsum(np.diff(user, prepend=-1) != 0)
            return np.maximum.accumulate(floor + np.asarray(block["earlier_split"].fill_null(TRAIN))) - floor
        if self.cutoffs is not None:
            return np.searchsorted(self.cutoffs, np.asarray(block["time"]), side="right")
        if self.last_splits is not None:
            is_last = _last_two(user, opens_target, 0, no_test=True) == VALIDATION
            return np.where(is_last, self.last_splits[user], TRAIN)
        return _last_two(user, opens_target, self.fold, self.no_test)

    def _in_canonical_order(self, block: pa.Table) -> pa.Table:
        """Order simultaneous events by all that they hold, so that the file's order among them leaves no trace."""
        item_keys = self.item_keys
        if item_keys is None:
            return block
        names = [feature.name for feature in (*self.event_features, *self.context)]
        if "category" in block.column_names:
            names.append("category")

        def keys_at(rows: np.ndarray) -> list[np.ndarray]:
            cells = [cell_keys(block[name].take(rows), name) for name in names]
            return [item_keys[np.asarray(block["item"])[rows]], *cells]

        tied = tied_rows(block, simultaneous=True)
        return block.take(canonical_order(tied, keys_at)) if tied.any() else block

    def _without_duplicates(self, block: pa.Table) -> pa.Table:
        """An event logged twice would put a held-out answer into its own history."""
        events = np.flatnonzero(request_column(block) == EVENT)
        user, item, time = (np.asarray(block[name])[events] for name in ("user", "item", "time"))
        pairs = _pairs(user, item)
        features = ((feature, block[feature.name].take(events)) for feature in (*self.event_features, *self.context))
        duplicate = events[duplicate_events(pairs, time, features)]
        self.dropped["the user, item and time of an earlier row"] += len(duplicate)
        self.repeats += len(events) - numbered(pairs)[1] - len(duplicate)
        return block.take(np.delete(np.arange(len(block)), duplicate)) if len(duplicate) else block

    def _without_repeated_impressions(self, block: pa.Table) -> pa.Table:
        """Keep one copy of each request, and one row for each of its items: the first, with the highest labels."""
        request, item = request_column(block), np.asarray(block["item"])
        shown = np.flatnonzero(request != EVENT)
        shown = shown[np.lexsort((item[shown], request[shown]))]
        again = (np.diff(request[shown], prepend=EVENT) == 0) & (np.diff(item[shown], prepend=0) == 0)
        block = _with_highest_labels(block, shown[~again][np.cumsum(~again) - 1][again], shown[again])
        merged, shown = shown[again], shown[~again]
        sizes = run_lengths(request[shown])
        # Labels after the first may arrive late, in a copy of their request.
        described = ["label", *(name for name in block.column_names if name.startswith(("candidate_", "context_")))]
        cells = [np.asarray(block[name])[shown].astype(np.uint64) for name in ("user", "item")]
        cells += [
            np.asarray(block["time"])[shown].view(np.uint64),
            *(cell_keys(block[n].take(shown), n) for n in described),
        ]
        numbers = numbered(np.add.reduceat(reduce(combined, cells), offsets_of(sizes)[:-1]))[0]
        is_copy, starts = np.diff(np.maximum.accumulate(numbers), prepend=-1) == 0, offsets_of(sizes)[:-1]
        copies = shown[np.repeat(is_copy, sizes)]
        block = _with_highest_labels(block, shown[ranges(starts[~is_copy][numbers[is_copy]], sizes[is_copy])], copies)
        self.dropped["an item that its request already has"] += len(merged)
        self.dropped["a copy of an earlier request"] += len(copies)
        return block.take(np.delete(np.arange(len(block)), np.concatenate([merged, copies])))

    def _with_numbered_requests(self, block: pa.Table) -> pa.Table:
        """Number the requests by their first row in the clean log."""
        request = request_column(block).copy()
        shown = np.flatnonzero(request != EVENT)
        sizes = run_lengths(request[shown])
        if sizes.max(initial=0) > MAX_LOGGED_CANDIDATES:
            raise QuorankError(
                f"a logged request has {sizes.max():,} candidates; "
                f"the limit is {MAX_LOGGED_CANDIDATES:,}. Is --group right?"
            )
        request[shown] = self.rows + np.repeat(shown[offsets_of(sizes)[:-1]], sizes)
        index = block.column_names.index("request")
        return block.set_column(index, "request", pa.array(request, mask=request == EVENT))


def _with_highest_labels(block: pa.Table, kept: np.ndarray, repeats: np.ndarray) -> pa.Table:
    """Raise the labels of the `kept` rows to those of their `repeats`."""
    for index, name in enumerate(block.column_names):
        if name.startswith("label") and len(repeats):
            labels = np.array(block[name].cast(pa.float64()))
            np.fmax.at(labels, kept, labels[repeats])
            cells = pa.array(labels, mask=np.asarray(block[name].is_null()) & np.isnan(labels))
            block = block.set_column(index, name, cells.cast(block[name].type))
    return block


def _pairs(user: np.ndarray, item: np.ndarray) -> np.ndarray:
    return (user.astype(np.uint64) << np.uint64(32)) + item.astype(np.uint64)


def _gaps(user: np.ndarray, time: np.ndarray, is_event: np.ndarray, tied: np.ndarray) -> np.ndarray:
    rows = Jagged.from_lengths(time, run_lengths(user))
    events, owner = rows.keep(is_event), rows.row_of_value
    return time_gaps(events, owner, offsets_of(is_event)[moment_starts(tied)] - events.offsets[owner], time)


def _last_two(user: np.ndarray, opens_target: np.ndarray, earlier: int, no_test: bool) -> np.ndarray:
    """With three targets or more, a user's last is test and the one before validation. Other rows go with them.

    With `no_test`, the test target is one that the log lacks.
    """
    lengths, opened = run_lengths(user), offsets_of(opens_target)
    at_user = opened[offsets_of(lengths)]
    later_targets = np.repeat(at_user[1:], lengths) - opened[1:] + no_test
    targets = np.repeat(np.diff(at_user), lengths) + no_test
    split = np.clip(TEST + earlier - later_targets, TRAIN, TEST)
    too_few = np.where((targets > 2) & (later_targets < 2), TEST, TRAIN)
    return np.where(targets > 2 + earlier, split, too_few)
