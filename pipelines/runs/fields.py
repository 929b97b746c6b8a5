"""Plan a model's tables for a data set, and assign ids to their rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...data.assignment import (
    POPULARITY_BUCKETS,
    RowMap,
    assign_popularity,
    assign_rows,
    read_assignment,
    write_assignment,
)
from ...data.dataset import Dataset
from ...data.schema import ITEM, POPULARITY, USER
from ...data.table.schema import CELL
from ...modules.embeddings.layout import Demand, FieldLayout, plan_layouts
from ...modules.settings import ENCODERS, ENCODERS_WITH_USER_ID
from ..settings import Settings
from ..table_fields import member_indices, table_demands


def _uses_user_id(encoder: str) -> bool:
    """Built-in encoders are known by name, so that planning needs no torch."""
    if encoder in ENCODERS:
        return encoder in ENCODERS_WITH_USER_ID
    from ...modules.encoders.base import encoder_class

    return encoder_class(encoder).uses_user_id


def demands_of(data: Dataset, settings: Settings) -> list[Demand]:
    if data.manifest.table:
        return table_demands(data, settings)
    wanted = {ITEM: True, USER: _uses_user_id(settings.model.encoder)}
    return [
        Demand(
            name,
            ids=field.trained,
            frequent=int(np.count_nonzero(data.catalogue.counts(name)[1:] >= settings.embedding.of(name).own_events)),
            is_id=field.kind == "id",
        )
        for name, field in data.catalogue.fields.items()
        if wanted.get(name, settings.model.features)
    ] + [Demand(POPULARITY, POPULARITY_BUCKETS, frequent=0, is_id=False)] * settings.model.features


def plan_fields(data: Dataset, settings: Settings) -> list[FieldLayout]:
    return plan_layouts(demands_of(data, settings), settings.model.dim, settings.embedding)


def assign_fields(folder: Path, data: Dataset, layouts: Sequence[FieldLayout], settings: Settings) -> None:
    for layout in layouts:
        if schema := data.manifest.table:
            rows = assign_rows(member_indices(schema, layout.members), data.catalogue.counts(CELL), layout.own_rows)
            write_assignment(folder, layout.name, rows)
            continue
        if layout.name == POPULARITY:
            write_assignment(folder, POPULARITY, assign_popularity(data.catalogue.counts(ITEM)))
            continue
        counts = data.catalogue.counts(layout.name)
        order = np.flatnonzero(counts[1:]) + 1
        # Only a mixed radix puts neighbouring numbers in one row.
        if layout.name == ITEM and layout.partition.divisors[0] > 1 and settings.embedding.order == "similarity":
            from ...data.loading.similarity import similarity_order

            order = similarity_order(data, layout.partition.divisors[-2])
        write_assignment(folder, layout.name, assign_rows(order, counts, layout.own_rows))


def row_maps(folder: Path, layouts: Sequence[FieldLayout]) -> dict[str, RowMap]:
    return {
        layout.name: RowMap(
            read_assignment(folder, layout.name), layout.partition, {t.name: t.rows for t in layout.tables}
        )
        for layout in layouts
    }
