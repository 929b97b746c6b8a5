"""Requests in a user's own ids, turned into vocabulary indices."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .catalogue import Catalogue
from .errors import QuorankError
from .io.cells import NO, YES, Cells, as_text, category_text, split_cells
from .io.listing import shown
from .io.source import Source
from .jagged import Jagged, list_lengths, offsets_of, ranges
from .loading.sampler import PADDING
from .requests import MAX_CANDIDATES, Requests
from .schema import ITEM, USER
from .settings import TextFormat

HISTORY, CANDIDATES, LABELS, SOURCE, USER_ID = "history", "candidates", "labels", "source", "user_id"
ENOUGH_TO_JUDGE = 50
_WORTH_DEDUPLICATING = 2000
_MOST_REMEMBERED = 500_000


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
        if tally[what] == tally[f"unknown {what}"] >= ENOUGH_TO_JUDGE:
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
    _met: dict[str, dict[int | str, int]] = field(default_factory=lambda: {ITEM: {}, USER: {}})

    def _used_of(self, owner: str) -> list[str]:
        return [
            name for name, field in self.catalogue.fields.items() if field.owner == owner and name in self.used_fields
        ]

    @cached_property
    def _context(self) -> list[str]:
        return self._used_of("context")

    @cached_property
    def context_columns(self) -> list[str]:
        return [self.catalogue.fields[name].column for name in self._context]

    @cached_property
    def needs_user(self) -> bool:
        return bool(self._used_of("user"))

    def _indices(self, owner: str, ids: Cells, column: str) -> np.ndarray:
        vocabulary, what = self.catalogue.vocabulary(owner), f"column {column!r}"
        if len(ids) < _WORTH_DEDUPLICATING or not isinstance(ids, pa.Array) or pa.types.is_nested(ids.type):
            return vocabulary.encode(as_text(ids, what))
        distinct = pc.dictionary_encode(ids, null_encoding="encode")
        return vocabulary.encode(as_text(distinct.dictionary, what))[np.asarray(distinct.indices)]

    def _indices_of_values(self, owner: str, ids: Sequence[Any], column: str) -> np.ndarray:
        """A server meets the same ids again and again, and a dictionary finds a few of them soonest."""
        met, hashes_exactly = self._met[owner], set(map(type, ids)) <= {int, str}
        if hashes_exactly:
            with suppress(KeyError):
                return np.fromiter(map(met.__getitem__, ids), np.int32, len(ids))
        indices = self._indices(owner, _array_of(ids), column)
        if len(met) > _MOST_REMEMBERED:
            met.clear()
        met.update(zip(ids, indices.tolist(), strict=True) if hashes_exactly else ())
        return indices

    def one(self, history: Sequence[Any], candidates: Sequence[Any], user: Any, context: Mapping[str, Any]) -> Requests:
        """Encode one request of Python values."""
        _require_few(len(candidates))
        recent = self._indices_of_values(ITEM, history[-self.max_history :], HISTORY)
        indices = self._indices_of_values(ITEM, candidates, CANDIDATES)
        return self._requests(
            Jagged(recent, np.array([0, len(recent)])),
            np.array([len(history)]),
            indices[None] if len(indices) else np.full((1, 1), PADDING, np.int32),
            None if user is None else self._indices_of_values(USER, [user], USER_ID),
            {name: pa.array([context.get(name)]) for name in self.context_columns},
        )

    def __call__(self, table: pa.RecordBatch) -> Requests:
        past, sizes = list_lengths(table[HISTORY]), list_lengths(table[CANDIDATES])
        _require_few(sizes.max(initial=0))
        end = np.minimum(past, self.max_history)
        recent = pc.list_flatten(table[HISTORY]).take(ranges(offsets_of(past)[1:] - end, end))
        candidates = Jagged.from_lengths(self._indices(ITEM, pc.list_flatten(table[CANDIDATES]), CANDIDATES), sizes)
        requests = self._requests(
            Jagged.from_lengths(self._indices(ITEM, recent, HISTORY), end),
            past,
            candidates.padded(PADDING),
            self._indices(USER, table[USER_ID], USER_ID) if USER_ID in table.column_names else None,
            table,
        )
        return replace(requests, labels=_labels(table[LABELS], sizes)) if LABELS in table.column_names else requests

    def _requests(
        self, histories: Jagged, past: np.ndarray, candidates: np.ndarray, users: np.ndarray | None, context: Any
    ) -> Requests:
        count, end, tally, nonzero = len(past), histories.lengths, self.tally, np.count_nonzero
        if users is not None or self.needs_user:
            tally["unknown users"] += count - int(0 if users is None else nonzero(users))
        tally["requests"] += count
        tally["empty histories"] += count - int(nonzero(end))
        tally["history items"] += len(histories.values)
        tally["unknown history items"] += len(histories.values) - int(nonzero(histories.values))
        tally["candidates"] += int(nonzero(candidates != PADDING))
        tally["unknown candidates"] += candidates.size - int(nonzero(candidates))
        columns = zip(self._context, self.context_columns, strict=True)
        return Requests(
            sequences=histories,
            sequence=np.arange(count),
            end=end,
            user=np.zeros(count, np.int32) if users is None else users,
            candidates=candidates,
            labels=np.zeros(candidates.shape, np.int8),
            source=np.zeros(count, np.int8),
            past_events=past,
            context={name: self.catalogue.encode(name, context[column]) for name, column in columns},
        )


def _require_few(candidates: int) -> None:
    if candidates > MAX_CANDIDATES:
        raise QuorankError(f"a request has {candidates:,} candidates; the limit is {MAX_CANDIDATES:,}")


def _array_of(ids: Sequence[Any]) -> pa.Array:
    try:
        return pa.array(ids)
    except (pa.ArrowException, OverflowError):  # Mixed types, or integers past 64 bits.
        for value in ids:
            if not isinstance(value, int | str | None):
                raise QuorankError(f"{value!r} is not an id; ids must be integers or text") from None
        return pa.array([None if value is None else str(value) for value in ids])


def _labels(column: Cells, sizes: np.ndarray) -> np.ndarray:
    if (list_lengths(column) != sizes).any():
        raise QuorankError("a request's labels and candidates differ in number; give one label for each candidate")
    return Jagged.from_lengths(binary_labels(pc.list_flatten(column), f"column {LABELS!r}"), sizes).padded(0)


def binary_labels(column: Cells, what: str) -> np.ndarray:
    text = pc.utf8_lower(category_text(column, what))
    place = pc.index_in(text, pa.array([*NO, *YES], pa.large_string()))
    if place.null_count:
        raise QuorankError(f"{what} holds {text.filter(place.is_null())[0].as_py()!r}; labels must be 0 or 1")
    if {"0", "-1"} <= set(pc.unique(text).to_pylist()):
        raise QuorankError(f"{what} holds both 0 and -1; labels must be 0 or 1")
    return (np.asarray(place) >= len(NO)).astype(np.int8)
