"""The one data model: a request is a user, their history, a context, and candidates with a label for each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .jagged import Jagged, offsets_of, ranges
from .schema import PREFIXES, Scope
from .settings import MAX_HISTORY

PADDING = -1
"""Fills the positions of a candidate set that hold no candidate."""
MAX_CANDIDATES = 100_000
MAX_SOURCES = 32
NUMBERS, STATISTICS = "numbers", "statistics"
RANK_BOUND = 3**0.5
"""Numbers and statistics are centred ranks, which lie within this bound."""
TARGETS = FURTHER_LABELS, WEIGHT, POSITION = "labels", "weight", "position"
"""What only training knows of a candidate: the labels after the first, its weight and its position index."""

Values = dict[str, Any]
"""The encoded features of some rows: under each `Feature.key` jagged indices or the packed matrix of them, and under
`NUMBERS` a matrix with the numbers of all features. Candidates may also have matrices of `STATISTICS` and `TARGETS`."""


def take_values(values: Values, rows: np.ndarray) -> Values:
    """Take the given rows of every feature."""
    return {key: v.take(rows) if isinstance(v, Jagged) else v.take(rows, 0) for key, v in values.items()}


def _concat_values(parts: Sequence[Values]) -> Values:
    return {
        key: (Jagged.concat if isinstance(first, Jagged) else np.concatenate)([part[key] for part in parts])
        for key, first in parts[0].items()
    }


def nested(values: pa.Array, lengths: np.ndarray) -> pa.Array:
    """Group consecutive values into lists of the given lengths."""
    return pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), values)


def feature_columns(scope: Scope, values: Values, lengths: np.ndarray) -> dict[str, pa.Array]:
    """Lay features out as the columns of a block, each of whose rows holds `lengths` rows of `values`."""
    columns = {}
    for key, v in values.items():
        rows = v.to_arrow() if isinstance(v, Jagged) else pa.FixedSizeListArray.from_arrays(v.ravel(), v.shape[1])
        columns[f"{PREFIXES[scope]}.{key}"] = nested(rows, lengths)
    return columns


def stored_features(block: pa.Table) -> dict[Scope, Values]:
    """Read the columns that `feature_columns` made."""
    features: dict[Scope, Values] = {}
    scopes: dict[str, Scope] = {prefix: scope for scope, prefix in PREFIXES.items()}
    for name in block.column_names:
        prefix, _, key = name.partition(".")
        if key:
            rows = pc.list_flatten(block[name])
            if isinstance(rows.type, pa.FixedSizeListType):
                values = np.asarray(pc.list_flatten(rows)).reshape(-1, rows.type.list_size)
            else:
                values = Jagged.from_arrow(rows)
            features.setdefault(scopes[prefix], {})[key] = values
    return features


class UserEvents(NamedTuple):
    """This holds the items of the requests' users, further back than the encoder reads.

    Request `t` comes after `items[start[t]:end[t]]`, and `items[end[t]:stop[t]]` are the events of its own moment.
    `items[first[t]:last[t]]` are all that it may know of, which in training includes later events.
    """

    items: np.ndarray
    start: np.ndarray
    end: np.ndarray
    stop: np.ndarray
    first: np.ndarray
    last: np.ndarray

    @classmethod
    def of(
        cls, sequences: Jagged, rows: np.ndarray, end: np.ndarray, stop: np.ndarray, later: bool = False
    ) -> "UserEvents":
        """Cut them from `sequences`, given each request's row and positions in it. Neighbours share one copy."""
        opens = np.ones(len(rows), bool)
        opens[1:] = rows[1:] != rows[:-1]
        firsts, run = np.flatnonzero(opens), np.cumsum(opens) - 1
        start = np.maximum(end - MAX_HISTORY, 0)
        first, last = start, stop
        if later:
            # Round bounds give a user's neighbouring requests one range.
            lengths = sequences.offsets[rows + 1] - sequences.offsets[rows]
            first, last = start - start % MAX_HISTORY, np.minimum((stop // MAX_HISTORY + 2) * MAX_HISTORY, lengths)
        low, high = np.minimum.reduceat(first, firsts), np.maximum.reduceat(last, firsts)
        kept = sequences.slices(rows[firsts], low, high)
        shift = (kept.offsets[:-1] - low)[run]
        return cls(kept.values, start + shift, end + shift, stop + shift, first + shift, last + shift)

    @classmethod
    def concat(cls, parts: Sequence["UserEvents"]) -> "UserEvents":
        """Join those of several batches, in order."""
        shifts = offsets_of(np.array([len(part.items) for part in parts]))
        positions = [np.stack(part[1:]) + shift for part, shift in zip(parts, shifts, strict=False)]
        return cls(np.concatenate([part.items for part in parts]), *np.concatenate(positions, 1))

    @property
    def seen(self) -> Jagged:
        """Return the items that come before each request."""
        return Jagged.from_lengths(self.items[ranges(self.start, self.end - self.start)], self.end - self.start)


@dataclass(frozen=True)
class Requests:
    """This is a batch of requests as indices. Request `t` has the history `sequences[sequence[t]][:end[t]]`."""

    sequences: Jagged
    sequence: np.ndarray
    end: np.ndarray
    user: np.ndarray
    candidates: np.ndarray
    """[requests, most candidates], filled with `PADDING`."""
    labels: np.ndarray
    source: np.ndarray
    """Which retrieval gave the candidates. It slices results, and is never a model's input."""
    past_events: np.ndarray
    """The history's length before it was cut."""
    features: Mapping[Scope, Values] = field(default_factory=dict)
    """A row for each request, each event of `sequences`, or each candidate. The catalogue has the other scopes."""
    user_events: UserEvents | None = None
    """Only where they were asked for."""

    def __len__(self) -> int:
        return len(self.end)

    @staticmethod
    def concat(parts: Sequence["Requests"]) -> "Requests":
        """Join batches, in order."""
        if len(parts) == 1:
            return parts[0]
        first_sequences = offsets_of(np.array([len(part.sequences) for part in parts]))
        user_events = [part.user_events for part in parts if part.user_events is not None]
        return Requests(
            sequences=Jagged.concat([part.sequences for part in parts]),
            sequence=np.concatenate([p.sequence + first for p, first in zip(parts, first_sequences, strict=False)]),
            end=np.concatenate([part.end for part in parts]),
            user=np.concatenate([part.user for part in parts]),
            candidates=_stack([part.candidates for part in parts], PADDING),
            labels=_stack([part.labels for part in parts], 0),
            source=np.concatenate([part.source for part in parts]),
            past_events=np.concatenate([part.past_events for part in parts]),
            features={scope: _concat_values([part.features[scope] for part in parts]) for scope in parts[0].features},
            user_events=UserEvents.concat(user_events) if user_events else None,
        )


def _stack(matrices: Sequence[np.ndarray], fill: int) -> np.ndarray:
    width = max(matrix.shape[1] for matrix in matrices)
    return np.concatenate(
        [
            m if m.shape[1] == width else np.pad(m, ((0, 0), (0, width - m.shape[1])), constant_values=fill)
            for m in matrices
        ]
    )


@dataclass(frozen=True)
class RequestSet:
    """A request set holds any number of requests without padding, from which batches are taken.

    Its fields are those of `Requests`. Prepared blocks and users' files both become one, and a user's requests share
    one copy of their events.
    """

    sequences: Jagged
    sequence: np.ndarray
    end: np.ndarray
    user: np.ndarray
    candidates: Jagged
    labels: np.ndarray
    """One for each value of `candidates`."""
    source: np.ndarray
    past_events: np.ndarray
    features: Mapping[Scope, Values]

    def __len__(self) -> int:
        return len(self.end)

    @classmethod
    def without_history(cls, sizes: np.ndarray, labels: np.ndarray, values: Values) -> Self:
        """Make requests of `sizes` candidates that are known by their features alone."""
        zeros = np.zeros(len(sizes), np.int32)
        no_events = Jagged(zeros[:0], np.zeros(2, np.int64))
        candidates = Jagged.from_lengths(np.zeros(len(labels), np.int32), sizes)
        return cls(no_events, zeros, zeros, zeros, candidates, labels, zeros, zeros, {"candidate": values})

    @classmethod
    def from_arrow(cls, block: pa.Table) -> Self:
        """Read a block that `to_arrow` made."""
        ends = Jagged.from_arrow(block["ends"])
        sequence, end = ends.row_of_value, ends.values.astype(np.int64)
        return cls(
            sequences=Jagged.from_arrow(block["items"]),
            sequence=sequence,
            end=end,
            user=np.asarray(block["user"])[sequence],
            candidates=Jagged.from_arrow(pc.list_flatten(block["candidates"])),
            labels=np.asarray(pc.list_flatten(block["labels"], recursive=True)),
            source=np.asarray(pc.list_flatten(block["source"])),
            past_events=end,
            features=stored_features(block),
        )

    def to_arrow(self) -> pa.Table:
        """Make a block with a row for each sequence. Every sequence must have requests, and they must be in order."""
        counts = np.bincount(self.sequence)
        firsts = offsets_of(counts)
        columns = {
            "user": self.user[firsts[:-1]],
            "items": self.sequences.to_arrow(),
            "ends": nested(pa.array(self.end, pa.int32()), counts),
            "candidates": nested(self.candidates.to_arrow(), counts),
            "labels": nested(Jagged(self.labels, self.candidates.offsets).to_arrow(), counts),
            "source": nested(pa.array(self.source), counts),
        }
        rows = {
            "request": counts,
            "event": self.sequences.lengths,
            "candidate": np.diff(self.candidates.offsets[firsts]),
        }
        for scope, values in self.features.items():
            columns |= feature_columns(scope, values, rows[scope])
        return pa.table(columns)

    def recent_events(self, chosen: np.ndarray, longest: int) -> Jagged:
        """Locate the last `longest` events of each chosen request among the values of `sequences`."""
        end = self.end[chosen]
        lengths = np.minimum(end, longest)
        return Jagged.from_lengths(
            ranges(self.sequences.offsets[self.sequence[chosen]] + end - lengths, lengths), lengths
        )

    def take(self, chosen: np.ndarray, max_history: int, user_events: bool = False) -> tuple[Requests, np.ndarray]:
        """Make a batch of the chosen requests. Also return where its candidates are among those of the set."""
        end = self.end[chosen]
        events, starts = self.recent_events(chosen, max_history), self.candidates.offsets[chosen]
        sizes = self.candidates.offsets[chosen + 1] - starts
        shown, mask = ranges(starts, sizes), np.arange(sizes.max(initial=1)) < sizes[:, None]
        candidates, labels = np.full(mask.shape, PADDING, np.int32), np.zeros(mask.shape, self.labels.dtype)
        candidates[mask], labels[mask] = self.candidates.values[shown], self.labels[shown]
        rows = {"request": chosen, "event": events.values, "candidate": shown}
        requests = Requests(
            sequences=Jagged(self.sequences.values[events.values], events.offsets),
            sequence=np.arange(len(chosen)),
            end=events.lengths,
            user=self.user[chosen],
            candidates=candidates,
            labels=labels,
            source=self.source[chosen],
            past_events=self.past_events[chosen],
            features={scope: take_values(values, rows[scope]) for scope, values in self.features.items()},
            user_events=UserEvents.of(self.sequences, self.sequence[chosen], end, end) if user_events else None,
        )
        return requests, shown

    def batches(self, size_for: Callable[[int], int], rank: int = 0, ranks: int = 1) -> Iterator[np.ndarray]:
        """Yield a rank's share of each batch of the requests that have candidates.

        `size_for(candidates)` says how many requests of that width a rank takes at once.
        """
        sizes, start = self.candidates.lengths, 0
        # Widest first, and then those with the longest histories, so that a batch needs little padding.
        order = np.lexsort((-self.end, -sizes))[: np.count_nonzero(sizes)]
        while start < len(order):
            stop = start + ranks * size_for(int(sizes[order[start]]))
            yield order[start + rank : stop : ranks]
            start = stop
