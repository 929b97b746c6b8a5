"""Plan a model's fields for a data set, and assign ids to their rows. Imports no torch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...data.assignment import POPULARITY_BUCKETS, assign_popularity, assign_rows, write_assignment
from ...data.dataset import Dataset
from ...data.errors import QuorankError, suggestion
from ...data.jagged import ranges
from ...data.schema import ITEM, PACKED, POPULARITY, USER, Feature, Schema
from ...modules.embeddings.layout import Demand, FieldLayout, plan_layouts
from ...modules.registry import ENCODERS, ENCODERS_WITH_USER_ID, SPARSE_INTERACTIONS
from ...modules.spec import interaction_of
from ..settings import Settings


def _uses_user_id(encoder: str) -> bool:
    """Built-in encoders are known by name, so that planning needs no torch."""
    if encoder in ENCODERS:
        return encoder in ENCODERS_WITH_USER_ID
    from ...modules.encoders.base import encoder_class

    return encoder_class(encoder).uses_user_id


def training_counts(data: Dataset, settings: Settings, field: str) -> np.ndarray:
    """Count how often the base model meets each index of a field in training."""
    return data.catalogue.counts(field, shown=settings.base.train_on != "events")


def member_indices(schema: Schema, members: Sequence[int]) -> np.ndarray:
    """List the packed indices of some of a wide table's features."""
    return ranges(*np.array([(schema.features[m].first, schema.features[m].size) for m in members]).T)


def _width(feature: Feature, interaction: str, settings: Settings) -> int:
    """Of a packed feature's vectors. In a DSN more values get more room, up to `table.dim`."""
    table = settings.table
    if interaction not in SPARSE_INTERACTIONS:
        return settings.model.dim
    if interaction == "linear":
        return 0
    usual = table.dim if table.supernet or feature.size > 64 else 4 * math.ceil(table.dim / 8)
    return table.given_dims.get(feature.name, 0 if feature.derived else usual)


def _packed_demands(data: Dataset, settings: Settings) -> list[Demand]:
    """A lookup has a fixed cost, so all single-valued features of one width and size class share tables."""
    schema, groups = data.schema, defaultdict[tuple[str, int, bool], list[int]](list)
    packed = {feature.name: index for index, feature in enumerate(schema.features) if feature.transform}
    if name := min(settings.table.given_dims.keys() - packed.keys(), default=None):
        raise QuorankError(f"table.dims: the data has no wide-table feature {name!r}{suggestion(name, packed)}")
    interaction = interaction_of(schema, settings.model, settings.table)
    for index in packed.values():
        feature = schema.features[index]
        large, width = feature.size > settings.embedding.threshold, _width(feature, interaction, settings)
        suffix = f"_bag{index}" if feature.multi else "_large" if large else ""
        read_as_number = settings.table.numbers == "normalised" and feature.kind == "numeric" and not feature.derived
        if interaction in SPARSE_INTERACTIONS and not read_as_number:
            groups["linear" + suffix, 0, large].append(index)
        if width:
            groups[f"deep{width}{suffix}", width, large].append(index)
    demands = []
    for (name, width, large), members in groups.items():
        events = data.catalogue.counts(PACKED)[member_indices(schema, members)]
        frequent = int(np.count_nonzero(events >= settings.embedding.of(name).own_events))
        shape = {
            "dim": width or 4 * len(schema.objectives),
            "members": tuple(members),
            "linear": not width,
            "small": not large,
        }
        demands.append(Demand(name, len(events), frequent, **shape))
    return demands


def demands_of(data: Dataset, settings: Settings) -> list[Demand]:
    """List the fields that the settings use, with the ids that each must hold."""
    demands, wanted = [], {ITEM: True, USER: _uses_user_id(settings.model.encoder)}
    for feature in data.schema.features:
        if not feature.transform and wanted.get(feature.name, settings.model.features):
            events = training_counts(data, settings, feature.name)[1:]
            frequent = int(np.count_nonzero(events >= settings.embedding.of(feature.name).own_events))
            demands.append(Demand(feature.name, int(np.count_nonzero(events)), frequent, is_id=feature.kind == "id"))
    if data.schema.has_history and settings.model.features:
        demands.append(Demand(POPULARITY, POPULARITY_BUCKETS, frequent=0, is_id=False))
    return demands + _packed_demands(data, settings)


def plan_fields(data: Dataset, settings: Settings) -> list[FieldLayout]:
    """Choose the embedding tables of a new run."""
    return plan_layouts(demands_of(data, settings), settings.model.dim, settings.embedding, settings.base.table_mean)


def assignment_of(data: Dataset, layout: FieldLayout, settings: Settings) -> np.ndarray:
    """Decide which rows each id of a field reads."""
    if layout.name == POPULARITY:
        return assign_popularity(training_counts(data, settings, ITEM))
    counts = training_counts(data, settings, PACKED if layout.members else layout.name)
    order = member_indices(data.schema, layout.members) if layout.members else np.flatnonzero(counts[1:]) + 1
    return assign_rows(order, counts, layout.own_rows, layout.partition.divisors[0])


def assign_fields(folder: Path, data: Dataset, layouts: Sequence[FieldLayout], settings: Settings) -> None:
    """Write into a run's folder which rows each id reads."""
    for layout in layouts:
        write_assignment(folder, layout.name, assignment_of(data, layout, settings))
