"""Start from an earlier run's tables: known ids keep their rows, and new ids get rows at the end. Imports no torch."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from ...data.assignment import assign_popularity, extend_rows, read_assignment, with_fallbacks
from ...data.dataset import Dataset
from ...data.errors import QuorankError
from ...data.schema import ITEM, PACKED, POPULARITY
from ...modules.embeddings.layout import FieldLayout
from ..settings import Settings, Stage
from .fields import member_indices, training_counts

START_FOLDER = "start"
"""In a run, it holds the row assignment of the model that the run started from."""


class Start(BaseModel):
    """This is what a run knows of the model that it starts from, which is validated first and can win."""

    fingerprint: str
    """Of the data that it was trained on."""
    adapter: bool
    """Whether it has an adapter that the run goes on with."""
    coded: bool
    trained_checkpoint: str
    """The earlier run's checkpoint that training goes on from, which has the item table as it was before any codes."""
    learned: dict[Stage, int]
    """The last generation of the data that each of its stages has learned from."""
    update: bool
    """Whether the run trains on what came after that, and not on everything."""


def start_assignment(earlier: Path, fingerprint: str, layout: FieldLayout, data: Dataset) -> np.ndarray:
    """Carry a field's row assignment over to `data`. An id that it lacks reads the rows of the unknown one."""
    assignment = read_assignment(earlier, layout.name)
    if not layout.members:
        size = data.schema.feature(ITEM if layout.name == POPULARITY else layout.name).size
        return with_fallbacks(assignment, size - len(assignment))
    known, features = data.known_to(fingerprint), data.schema.features
    unknown = np.repeat([feature.first for feature in features], [feature.size for feature in features])
    return assignment[(np.cumsum(known) - 1)[np.where(known, np.arange(len(known)), unknown)]]


def _without_fallbacks(assignment: np.ndarray, layout: FieldLayout, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Give number 0 to a packed field's values that read their feature's unknown one. Also count its values' rows."""
    counts, members = np.zeros(len(assignment), np.int64), member_indices(data.schema, layout.members)
    counts[members] = data.catalogue.counts(PACKED)[members]
    assignment = assignment.copy()
    for feature in (data.schema.features[member] for member in layout.members):
        own = slice(feature.first + 1, feature.first + feature.size)
        assignment[own][(assignment[own, 0] == assignment[feature.first, 0]) & (counts[own] > 0)] = 0
    return assignment, counts


def grow_fields(
    earlier: Path, fingerprint: str, layouts: list[FieldLayout], data: Dataset, settings: Settings
) -> Iterator[tuple[FieldLayout, np.ndarray]]:
    """Yield each field's layout and row assignment on `data`, given the folder of those on the data `fingerprint`.

    A base that will not be trained keeps its tables as they are, so its new ids use the trained fallback.
    """
    for layout in layouts:
        assignment = start_assignment(earlier, fingerprint, layout, data)
        if not settings.base.max_epochs:
            yield layout, assignment
        elif layout.name == POPULARITY:
            yield layout, assign_popularity(training_counts(data, settings, ITEM))
        elif layout.members:
            yield _grown(layout, *_without_fallbacks(assignment, layout, data), settings)
        else:
            yield _grown(layout, assignment, training_counts(data, settings, layout.name), settings)


def _grown(
    layout: FieldLayout, assignment: np.ndarray, counts: np.ndarray, settings: Settings
) -> tuple[FieldLayout, np.ndarray]:
    table = settings.embedding.of(layout.name)
    # Own rows would break a fixed budget.
    promotes = layout.own_rows and table.compression == "auto" and settings.embedding.memory is None
    # After a start that won, the rows past these were never trained, and are given out again.
    used_rows = int(assignment[:, 1].max()) + 1
    assignment = extend_rows(assignment, counts, used_rows, table.own_events if promotes else None)
    ids, own_rows = max(layout.ids, int(assignment[:, 0].max())), int(assignment[:, 1].max()) + 1
    partition = layout.partition.grown(layout.ids + 1, ids + 1)
    if partition is None:
        raise QuorankError(
            f"the Chinese-remainder tables of {layout.name!r} have no room for {ids:,} ids; train without --init"
        )
    own_rows = max(own_rows, layout.own_rows) if layout.own_rows else 0
    return layout.model_copy(update={"ids": ids, "partition": partition, "own_rows": own_rows}), assignment
