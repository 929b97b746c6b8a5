"""Which of a wide table's features share an embedding table. Imports no torch."""

import math
from collections import defaultdict

import numpy as np

from ..data.dataset import Dataset
from ..data.errors import QuorankError, suggestion
from ..data.jagged import ranges
from ..data.table.schema import CELL, Fitted, Schema
from ..modules.embeddings.layout import Demand
from ..modules.settings import TableModelSettings
from .settings import Settings


def member_indices(schema: Schema, members: tuple[int, ...]) -> np.ndarray:
    return ranges(*np.array([(schema.fitted[m].first, schema.fitted[m].size) for m in members]).T)


def _width(fitted: Fitted, settings: TableModelSettings) -> int:
    """In the network. More values need more room, up to `table.dim`."""
    if settings.model == "linear":
        return 0
    if (given := settings.given_dims.get(fitted.feature.name)) is not None:
        return given
    if fitted.derived:
        return 0
    return settings.dim if settings.supernet or fitted.size > 64 else 4 * math.ceil(settings.dim / 8)


def table_demands(data: Dataset, settings: Settings) -> list[Demand]:
    """A lookup has a fixed cost, so all single-valued features of one width and size class share tables."""
    schema, groups = data.manifest.table, defaultdict[tuple[str, int, bool], list[int]](list)
    assert schema is not None
    names = [fitted.feature.name for fitted in schema.fitted]
    for name in settings.table.given_dims.keys() - set(names):
        raise QuorankError(f"table.dims: the data has no feature {name!r}{suggestion(name, names)}")
    for place, fitted in enumerate(schema.fitted):
        large, width = fitted.size > settings.embedding.threshold, _width(fitted, settings.table)
        suffix = f"_bag{place}" if fitted.multi else "_large" * large
        if settings.table.numbers != "normalised" or fitted.derived or not fitted.feature.buckets:
            groups["linear" + suffix, 0, large].append(place)
        if width:
            groups[f"deep{width}{suffix}", width, large].append(place)
    counts, demands = data.catalogue.counts(CELL), []
    for (name, width, large), members in groups.items():
        events = counts[member_indices(schema, tuple(members))]
        frequent = int(np.count_nonzero(events >= settings.embedding.of(name).own_events))
        demands.append(
            Demand(
                name, len(events), frequent, dim=width or 4, members=tuple(members), linear=not width, small=not large
            )
        )
    return demands
