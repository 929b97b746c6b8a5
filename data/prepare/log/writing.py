"""Write blocks of users as training sequences, and as requests with fixed candidates."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...dataset import SINCE, TEST, TRAIN, VALIDATION, Split
from ...errors import QuorankError
from ...hashing import key_of
from ...jagged import Jagged, offsets_of, ranges
from ...loading.sampler import SOURCES, EventDraws, FairSampler, Sampler
from ...moments import moment_starts
from ...requests import MAX_SOURCES, PADDING, RequestSet, Values, feature_columns, take_values
from ...schema import Scope
from ..parts import BlockWriter
from .splitting import EVENT, request_column, run_lengths, tied_rows

_FEW_REQUESTS = 512


class _Targets(NamedTuple):
    rows: np.ndarray
    """The block's row at which each request stands."""
    candidates: Jagged
    labels: np.ndarray
    source: np.ndarray


class _Users:
    """A block's events, user by user."""

    def __init__(self, block: pa.Table, simultaneous: bool) -> None:
        user, self.item, self.split = (np.asarray(block[name]) for name in ("user", "item", "split"))
        rows = Jagged.from_lengths(self.item, run_lengths(user))
        self.ids, self.of_row = user[rows.offsets[:-1]], rows.row_of_value
        self.is_event = request_column(block) == EVENT
        self.events = rows.keep(self.is_event)
        self.training = rows.keep(self.is_event & (self.split == TRAIN))
        self.tied = tied_rows(block, simultaneous)
        self.events_before = offsets_of(self.is_event)[moment_starts(self.tied)] - self.events.offsets[self.of_row]
        self.since = np.asarray(block[SINCE]) if SINCE in block.column_names else None


class SplitWriter:
    """This writer stores row groups of the clean log as blocks of every split."""

    def __init__(
        self,
        folder: Path,
        mixer: Sampler,
        fair: Mapping[int, FairSampler],
        seed: int,
        logged: bool,
        simultaneous: bool,
        block_of_user: np.ndarray,
    ) -> None:
        """A held-out split gets its negatives from its `fair` sampler if it has one, and otherwise from the `mixer`."""
        self.blocks, self._mixer, self._fair = BlockWriter(folder), mixer, fair
        self._seed, self._logged, self._simultaneous = seed, logged, simultaneous
        self._block_of_user = block_of_user
        self.sources: list[str] = [] if logged else list(SOURCES)
        self.fallbacks = self.unmatched = self.most_candidates = 0

    def add(self, block: pa.Table, features: Mapping[Scope, Values], labels: np.ndarray | None) -> None:
        """Write a row group, whose `features` and any logged `labels` have a row for each of its rows."""
        users = _Users(block, self._simultaneous)
        lengths, training = users.training.lengths, np.flatnonzero(users.is_event & (users.split == TRAIN))
        sequences = {"user": users.ids, "items": users.training.to_arrow()}
        if self._simultaneous:
            sequences["tied"] = Jagged(users.tied[training], users.training.offsets).to_arrow()
        for scope in ("request", "event"):
            sequences |= feature_columns(scope, take_values(features[scope], training), lengths)
        self._add_blocks("train", pa.table(sequences), users, training[users.events_before[training] > 0])

        splits: dict[Split, int] = {"logged": TRAIN} if self._logged else {}
        for name, code in (splits | {"validation": VALIDATION, "test": TEST}).items():
            chosen = users.split == code
            own = self._sampled(users, code, name) if labels is None else self._as_logged(block, users, chosen, labels)
            if len(own.rows):
                self._add_requests(cast(Split, name), users, own, features)

    def _sampled(self, users: _Users, code: int, split: str) -> _Targets:
        """Make a request of every event of the split, unless no negative is left for it."""
        known, rows = users.split <= code, np.flatnonzero(users.split == code)
        events, tied, in_split = users.events.keep(known), users.tied[known], users.split[known] == code
        owners, targets, key = users.of_row[rows], np.flatnonzero(in_split), key_of(self._seed, split)
        counters = users.ids[owners] + ((np.arange(len(rows)) - owners.searchsorted(owners)) << 32)
        draw = EventDraws(self._fair.get(code, self._mixer), events, tied, in_split).draw(targets, key, counters)
        alone = draw.candidates[:, 1] == PADDING
        if code in self._fair and alone.any():
            # No other user's event of the split can serve, as in a log of one user.
            spare = EventDraws(self._mixer, events, tied).draw(targets[alone], key, counters[alone])
            draw.candidates[alone], draw.source[alone] = spare.candidates, spare.source
        self.fallbacks += draw.fallbacks
        usable = draw.candidates[:, 1] != PADDING
        self.unmatched += int(np.count_nonzero(~usable))
        mask = draw.candidates[usable] != PADDING
        candidates = Jagged.from_padded(draw.candidates[usable], mask)
        return _Targets(rows[usable], candidates, draw.labels[usable][mask], draw.source[usable])

    def _as_logged(self, block: pa.Table, users: _Users, chosen: np.ndarray, labels: np.ndarray) -> _Targets:
        shown = np.flatnonzero(chosen & ~users.is_event)
        offsets = offsets_of(run_lengths(request_column(block)[shown]))
        rows = shown[offsets[:-1]]
        names = block["source"].take(rows)
        self.sources += [name for name in pc.unique(names).to_pylist() if name not in self.sources]
        if len(self.sources) > MAX_SOURCES:
            raise QuorankError(f"the requests' column 'source' has over {MAX_SOURCES} values to slice by; rename it")
        source = np.asarray(pc.index_in(names, pa.array(self.sources, names.type))).astype(np.int8)
        return _Targets(rows, Jagged(users.item[shown], offsets), labels[shown], source)

    def _add_requests(self, split: Split, users: _Users, targets: _Targets, features: Mapping[Scope, Values]) -> None:
        owners, sequence, counts = np.unique(users.of_row[targets.rows], return_inverse=True, return_counts=True)
        ends = users.events_before[targets.rows]
        history = Jagged(np.flatnonzero(users.is_event), users.events.offsets).slices(
            owners, 0, ends[counts.cumsum() - 1]
        )
        # A logged request's candidates are the rows from its own on. Sampled ones have no features.
        rows = {
            "request": targets.rows,
            "event": history.values,
            "candidate": ranges(targets.rows, targets.candidates.lengths),
        }
        requests = RequestSet(
            sequences=Jagged(users.item[history.values], history.offsets),
            sequence=sequence,
            end=ends,
            user=users.ids[owners][sequence],
            candidates=targets.candidates,
            labels=targets.labels,
            source=targets.source,
            past_events=ends,
            features={scope: take_values(values, rows[scope]) for scope, values in features.items()},
        )
        self._add_blocks(split, requests.to_arrow(), users, targets.rows)
        self.most_candidates = max(self.most_candidates, int(targets.candidates.lengths.max()))

    def _add_blocks(self, split: Split, table: pa.Table, users: _Users, targets: np.ndarray) -> None:
        """Cut a table with a row for each user into blocks. Its targets stand at the given rows of the clean log."""
        counts = np.bincount(users.of_row[targets], minlength=len(users.ids))
        counts = counts if split == "train" else counts[counts > 0]
        cuts = offsets_of(run_lengths(self._block_of_user[np.asarray(table["user"])])).tolist()
        if users.since is not None and split in ("train", "logged"):
            table = table.append_column(SINCE, Jagged.from_lengths(users.since[targets], counts).to_arrow())
        elif users.since is not None and len(targets) < _FEW_REQUESTS:
            # An append holds out so little that opening its blocks would cost more than scoring them.
            cuts = [0, len(table)]
        for start, stop in pairwise(cuts):
            self.blocks.add(split, table[start:stop], int(counts[start:stop].sum()))
