"""Requests in a user's own ids, turned into vocabulary indices."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .catalogue import Catalogue
from .errors import QuorankError
from .fields import ITEM, USER, labels_of, split_cells
from .jagged import Jagged, list_lengths, offsets_of, ranges
from .listing import shown
from .requests import MAX_CANDIDATES, Requests
from .sampler import PADDING
from .settings import TextFormat
from .source import Source
from .vocabulary import UNKNOWN, Column, as_text

HISTORY, CANDIDATES, LABELS, SOURCE, USER_ID = "history", "candidates", "labels", "source", "user_id"
_ENOUGH_TO_JUDGE = 50
_WORTH_DEDUPLICATING = 2000
_LABEL_WORDS = ["0", "1", "0.0", "1.0", "false", "true", "no", "yes"]


class RequestFile:
    """Streams a file of requests under the standard column names, with lists as lists."""

    def __init__(
        self, location: str | Path, encoder: "RequestEncoder", labelled: bool, text: TextFormat | None = None
    ) -> None:
        self._source = Source(location, [HISTORY, CANDIDATES], text)
        self._separator = (text or TextFormat()).list_separator
        required = [HISTORY, CANDIDATES, *[LABELS] * labelled, *encoder.context_columns]
        self._columns = {name: self._source.require(name) for name in required}
        user = next(filter(self._source.has, [USER_ID, encoder.catalogue.fields[USER].column]), USER_ID)
        if self._source.has(user) or encoder.needs_user:
            self._columns = {USER_ID: self._source.require(user)} | self._columns
        if labelled and self._source.has(SOURCE):
            self._columns[SOURCE] = self._source.require(SOURCE)

    def _standard(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = {ours: batch[theirs] for ours, theirs in self._columns.items()}
        for name in columns.keys() & {HISTORY, CANDIDATES, LABELS}:
            columns[name] = split_cells(columns[name], self._separator, f"column {name!r}")
        return pa.record_batch(columns)

    @property
    def empty(self) -> pa.RecordBatch:
        return self._standard(pa.RecordBatch.from_pylist([], self._source.schema(list(self._columns.values()))))

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return map(self._standard, self._source.batches(list(self._columns.values())))


def share_of(table: pa.RecordBatch, rank: int, ranks: int) -> pa.RecordBatch:
    start = len(table) * rank // ranks
    return table.slice(start, len(table) * (rank + 1) // ranks - start)


def require_known_ids(tally: Counter[str], location: str | Path) -> None:
    """Fallbacks alone would give a result that looks right and means nothing."""
    for what in ("candidates", "history items"):
        if tally[what] == tally[f"unknown {what}"] >= _ENOUGH_TO_JUDGE:
            raise QuorankError(
                f"the model knows none of the {tally[what]:,} {what} in {shown(location)}; "
                "spell ids as the log did, and check --list-separator"
            )


def chunks(table: pa.RecordBatch, max_history: int, budget: int) -> Iterator[pa.RecordBatch]:
    """Cut requests, in order, so that each piece has about `budget` history and candidate places once padded."""
    widths = list_lengths(table[CANDIDATES]) + np.minimum(list_lengths(table[HISTORY]), max_history) + 1
    start = 0
    while start < len(table):
        ahead = np.maximum.accumulate(widths[start : start + budget // widths[start] + 1])
        size = max(int(np.count_nonzero(ahead * np.arange(1, len(ahead) + 1) <= budget)), 1)
        yield table.slice(start, size)
        start += size


@dataclass
class RequestEncoder:
    catalogue: Catalogue
    used_fields: Collection[str]
    max_history: int
    tally: Counter[str] = field(default_factory=Counter)
    """What has been encoded so far, and how much of it falls back on the vectors for the unknown."""

    def _used_of(self, owner: str) -> list[str]:
        return [
            name for name, field in self.catalogue.fields.items() if field.owner == owner and name in self.used_fields
        ]

    @property
    def _context(self) -> list[str]:
        return self._used_of("context")

    @property
    def context_columns(self) -> list[str]:
        return [self.catalogue.fields[name].column for name in self._context]

    @property
    def needs_user(self) -> bool:
        return bool(self._used_of("user"))

    def _indices(self, owner: str, ids: Column, column: str) -> np.ndarray:
        vocabulary, what = self.catalogue.vocabulary(owner), f"column {column!r}"
        if len(ids) < _WORTH_DEDUPLICATING or not isinstance(ids, pa.Array) or pa.types.is_nested(ids.type):
            return vocabulary.encode(as_text(ids, what))
        distinct = pc.dictionary_encode(ids, null_encoding="encode")
        return vocabulary.encode(as_text(distinct.dictionary, what))[np.asarray(distinct.indices)]

    def __call__(self, table: pa.RecordBatch) -> Requests:
        past = list_lengths(table[HISTORY])
        end = np.minimum(past, self.max_history)
        recent = pc.list_flatten(table[HISTORY]).take(ranges(offsets_of(past)[1:] - end, end))
        histories = Jagged.from_lengths(self._indices(ITEM, recent, HISTORY), end)

        sizes = list_lengths(table[CANDIDATES])
        if sizes.max(initial=0) > MAX_CANDIDATES:
            raise QuorankError(f"a request has {sizes.max():,} candidates; the limit is {MAX_CANDIDATES:,}")
        candidates = Jagged.from_lengths(self._indices(ITEM, pc.list_flatten(table[CANDIDATES]), CANDIDATES), sizes)
        padded = candidates.padded(PADDING)

        users = np.full(len(table), UNKNOWN, np.int32)
        if USER_ID in table.column_names:
            users = self._indices(USER, table[USER_ID], USER_ID)
        if USER_ID in table.column_names or self.needs_user:
            self.tally["unknown users"] += int((users == UNKNOWN).sum())
        self.tally.update(
            {
                "requests": len(table),
                "empty histories": int((end == 0).sum()),
                "history items": len(histories.values),
                "unknown history items": int((histories.values == UNKNOWN).sum()),
                "candidates": len(candidates.values),
                "unknown candidates": int((candidates.values == UNKNOWN).sum()),
            }
        )
        columns = zip(self._context, self.context_columns, strict=True)
        return Requests(
            sequences=histories,
            sequence=np.arange(len(table)),
            end=end,
            user=users,
            candidates=padded,
            labels=_labels(table[LABELS], sizes) if LABELS in table.column_names else np.zeros(padded.shape, np.int8),
            source=np.zeros(len(table), np.int8),
            past_events=past,
            context={name: self.catalogue.encode(name, table[column]) for name, column in columns},
        )


def _labels(column: Column, sizes: np.ndarray) -> np.ndarray:
    if (list_lengths(column) != sizes).any():
        raise QuorankError("a request's labels and candidates differ in number; give one label for each candidate")
    return Jagged.from_lengths(binary_labels(pc.list_flatten(column), f"column {LABELS!r}"), sizes).padded(0)


def binary_labels(column: Column, what: str) -> np.ndarray:
    text = pc.utf8_lower(labels_of(column, what))
    place = pc.index_in(text, pa.array(_LABEL_WORDS, pa.large_string()))
    if place.null_count:
        raise QuorankError(f"{what} holds {text.filter(place.is_null())[0].as_py()!r}; labels must be 0 or 1")
    return (np.asarray(place) % 2).astype(np.int8)
