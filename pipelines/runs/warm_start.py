"""Start from an earlier run's tables: known ids keep their rows, and new ids get rows at the end. Imports no torch."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...data.assignment import assign_popularity, extend_rows, read_assignment
from ...data.dataset import Dataset
from ...data.errors import QuorankError
from ...data.schema import ITEM, POPULARITY
from ...modules.embeddings.layout import FieldLayout
from ..settings import Settings
from .fields import training_counts


def grow_fields(
    earlier: Path, layouts: list[FieldLayout], data: Dataset, settings: Settings
) -> Iterator[tuple[FieldLayout, np.ndarray]]:
    """Yield each field's layout and row assignment on `data`.

    A base that will not be trained keeps its tables as they are, so its new ids use the trained fallback.
    """
    trains = settings.base.max_epochs > 0
    for layout in layouts:
        if layout.members:  # It is the very data that the earlier run had.
            yield layout, read_assignment(earlier, layout.name)
            continue
        counts = training_counts(data, settings, ITEM if layout.name == POPULARITY else layout.name)
        if layout.name == POPULARITY and trains:
            yield layout, assign_popularity(counts)
            continue
        table = settings.embedding.of(layout.name)
        # Own rows would break a fixed budget.
        promotes = layout.own_rows and table.compression == "auto" and settings.embedding.memory is None
        assignment = extend_rows(
            read_assignment(earlier, layout.name),
            counts * trains,
            layout.own_rows,
            table.own_events if promotes else None,
        )
        ids, own_rows = max(layout.ids, int(assignment[:, 0].max())), int(assignment[:, 1].max()) + 1
        partition = layout.partition.grown(layout.ids + 1, ids + 1)
        if partition is None:
            raise QuorankError(
                f"the Chinese-remainder tables of {layout.name!r} have no room for {ids:,} ids; train without --init"
            )
        own_rows = max(own_rows, layout.own_rows) if layout.own_rows else 0
        yield layout.model_copy(update={"ids": ids, "partition": partition, "own_rows": own_rows}), assignment
