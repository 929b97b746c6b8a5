"""How many bytes a rank will send in a step, as `modules/embeddings/exchange.py` sends them. Imports no torch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...data.assignment import RowMap
from ...data.dataset import Dataset
from ...data.jagged import Jagged
from ...data.loading.blocks import EventOrder
from ...data.loading.stream import stored_stream, training_stream
from ...data.requests import PADDING, Requests
from ...data.schema import ITEM, POPULARITY, Feature
from ...modules.embeddings.layout import FieldLayout
from ...modules.embeddings.placement import sharded_tables
from ...modules.registry import ENCODERS_NOT_CAUSAL
from ..settings import Settings, Stage
from .fields import assignment_of, training_counts
from .pace import split_of, stores_requests

_SAMPLED_STEPS = 4


class StepPlan(NamedTuple):
    """A step plan gives a stage's batch, and the bytes that a rank sends to the others in a step, on average."""

    stage: Stage
    batch_size: int
    ids: int
    rows: int
    """The values of sharded rows, and their gradients."""
    summed: int
    """The gradients of dense weights and replicated rows, in a ring all-reduce."""

    @property
    def sent(self) -> int:
        """Add them up. A rank receives as many."""
        return self.ids + self.rows + self.summed


def step_plan(
    layouts: Sequence[FieldLayout],
    settings: Settings,
    stage: Stage,
    batch_size: int,
    ranks: int,
    touched: dict[str, float],
    dense_weights: int,
) -> StepPlan:
    """Count the bytes, given how many distinct rows of each table a rank has `touched`."""
    sharded, trains = sharded_tables(layouts, settings.embedding, ranks, True), settings.trains_tables(stage)
    remote, ids, rows, summed = (ranks - 1) / ranks, 0.0, 0.0, float(dense_weights)
    for table in (table for layout in layouts for table in layout.tables):
        own = touched.get(table.name, 0)
        if table in sharded:
            ids += remote * own
            rows += remote * own * table.dim * (2 if trains else 1)
        elif trains:
            ids += (ranks - 1) * own
            summed += min(table.rows, ranks * own) * table.dim
    return StepPlan(stage, batch_size, round(4 * ids), round(4 * rows), round(4 * 2 * remote * summed))


def _shares_sequences(settings: Settings, stage: Stage) -> bool:
    """Tell whether one pass over a user's events serves all of their targets. An encoder of one's own is taken to."""
    causal = settings.model.encoder not in ENCODERS_NOT_CAUSAL and settings.model.interaction != "attention"
    return causal and stage == "base"


def _negatives(settings: Settings, stage: Stage, requests: int) -> int:
    """Count those that a rank draws in a step."""
    shared = settings.data.shared_negatives if stage == "base" else 0
    return shared + (0 if shared and settings.model.interaction == "dot" else requests * settings.data.negatives)


class Batches:
    """This reads a few of a stage's real batches, and counts the rows that they look up."""

    def __init__(self, data: Dataset, settings: Settings, stage: Stage, batch_size: int, ranks: int) -> None:
        self._data, self._settings, self._rng = data, settings, np.random.default_rng(0)
        history, stored = settings.data.max_history, stores_requests(data, settings, stage)
        if stored:
            split = split_of(data, settings, stage)
            stream = stored_stream(data, split, history, settings.data.sample, batch_size, 0, 0, ranks)
        else:
            shared, per_user = _shares_sequences(settings, stage), settings.targets_per_user(stage)
            order = EventOrder(history, shared, per_user, settings.data.sample)
            stream = training_stream(data, order, batch_size, 0, 0, ranks)
        self._requests = [stream.requests(step) for step in range(_SAMPLED_STEPS if stream.steps_per_epoch else 0)]
        self._items = [
            self._items_of(own, 0 if stored else _negatives(settings, stage, len(own))) for own in self._requests
        ]
        self.known_items = float(np.mean([len(r.sequences.values) + r.candidates.size for r in self._requests] or [0]))
        """How often a rank's requests mention an item, before any negatives are drawn."""

    def _items_of(self, requests: Requests, negatives: int) -> np.ndarray:
        """Return the distinct items. Half of the negatives are drawn by popularity, and half uniformly."""
        mentioned = [requests.sequences.values, requests.candidates[requests.candidates != PADDING]]
        if negatives:
            counts = self._data.catalogue.counts(ITEM)
            mentioned.append(self._rng.choice(len(counts), negatives // 2, p=counts / counts.sum()))
            mentioned.append(self._rng.choice(np.flatnonzero(counts), negatives // 2))
        return np.unique(np.concatenate(mentioned))

    def touched(self, layout: FieldLayout) -> dict[str, float]:
        """Return the mean number of distinct rows that a rank reads in each table of a field."""
        data, schema = self._data, self._data.schema
        name = ITEM if layout.name == POPULARITY else layout.name
        feature = schema.features[layout.members[0]] if layout.members else schema.feature(name)
        tables = {table.name: table.rows for table in layout.tables}
        row_map = RowMap(assignment_of(data, layout, self._settings), layout.partition, tables)
        counts, rare = training_counts(data, self._settings, feature.field), self._settings.data.hide_rare
        touched = dict.fromkeys(tables, 0.0)
        for requests, items in zip(self._requests, self._items, strict=True):
            ids = self._ids(layout, feature, requests, items)
            # An id is hidden wherever it occurs in a step, or nowhere.
            shown = ids[self._rng.random(len(ids)) * (counts[ids] + rare) >= rare]
            for table, rows in row_map.rows(shown if len(shown) == len(ids) else np.append(shown, 0)).items():
                touched[table] += len(np.unique(rows)) / len(self._requests)
        return touched

    def _ids(self, layout: FieldLayout, feature: Feature, requests: Requests, items: np.ndarray) -> np.ndarray:
        if feature.scope in ("item", "user"):
            cells = self._data.catalogue.cells(feature.name, items if feature.scope == "item" else requests.user)
        else:
            cells = requests.features[feature.scope][feature.key]
        return np.unique(cells.values if isinstance(cells, Jagged) else cells[:, list(layout.members)])


def touched_by_zipf(
    layout: FieldLayout, settings: Settings, stage: Stage, requests: int, known_items: float | None
) -> dict[str, float]:
    """Return the distinct rows that a rank reads of items that are only counted, and taken to follow Zipf's law.

    Without `known_items`, a history is taken to be half as long as it may be.
    """
    if known_items is None:
        known_items = requests * (2 if _shares_sequences(settings, stage) else 1 + settings.data.max_history / 2)
    rng, half = np.random.default_rng(0), _negatives(settings, stage, requests) // 2
    popular = np.exp(math.log(layout.ids + 1) * rng.random(round(known_items) + half)).astype(np.int64)
    ids = np.unique(np.concatenate([popular, rng.integers(1, layout.ids + 1, half)]))
    rows = [*layout.partition.split(rng.integers(0, layout.ids + 1, len(ids))), np.where(ids < layout.own_rows, ids, 0)]
    return {table.name: len(np.unique(own)) for table, own in zip(layout.tables, rows, strict=False)}
