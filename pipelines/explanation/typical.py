"""The values that training met, as far as a model's catalogue tells of them."""

import numpy as np

from ...data.catalogue import Catalogue
from ...data.features.packed import KEYS
from ...data.features.statistics import HistoryStatistics, Subjects
from ...data.jagged import Jagged
from ...data.requests import NUMBERS, RANK_BOUND, STATISTICS, Values
from ...data.schema import PACKED, Feature, Schema, Scope

_OWNERS_SORTED = 1024


def training_counts(catalogue: Catalogue, feature: Feature) -> np.ndarray:
    """Count the training rows that have each of a feature's indices, from its first on."""
    counts = catalogue.counts(feature.field, shown=True)
    if not feature.transform:
        return counts
    # The unknown value of a packed feature is given a count, though no training row has it.
    return np.append(0, counts[feature.first + 1 : feature.first + feature.size])


def is_missing(catalogue: Catalogue, feature: Feature) -> np.ndarray:
    """Mark the indices of a numeric feature that stand for no number."""
    if feature.transform:
        return catalogue.array(KEYS)[feature.first : feature.first + feature.size] == 0
    return np.arange(feature.size) == 0


def at_quantiles(counts: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the index that stands at each level, from 0 to 1, of the counted rows."""
    return np.minimum(counts.cumsum().searchsorted(levels * counts.sum(), "right"), len(counts) - 1)


def even_levels(count: int) -> np.ndarray:
    """Return the middles of so many equal shares."""
    return (np.arange(count) + 0.5) / count


def typical_owners(catalogue: Catalogue, attribute: Feature, count: int) -> np.ndarray:
    """Choose so many items or users, whose values of an attribute each stand for an equal share of training."""
    owners = at_quantiles(catalogue.counts(attribute.scope, shown=True), even_levels(_OWNERS_SORTED))
    cells = catalogue.cells(attribute.name, owners)
    order = np.argsort(cells.values[cells.offsets[:-1]], kind="stable")
    return owners[order[(even_levels(count) * len(owners)).astype(np.int64)]]


def typical_values(schema: Schema, catalogue: Catalogue, scope: Scope, count: int) -> Values:
    """Make so many rows, whose values of each feature each stand for an equal share of the training rows.

    Training's history statistics are not stored, so each row has those of a candidate with no past.
    """
    values: Values = {}
    matrices: dict[str, list[np.ndarray]] = {}
    for feature in schema.of(scope):
        counts = training_counts(catalogue, feature)
        chosen = at_quantiles(counts, even_levels(count))
        indices = (feature.first + chosen).astype(np.int32)
        if feature.key == PACKED:
            matrices.setdefault(PACKED, []).append(indices)
        else:
            values[feature.key] = Jagged.singles(indices)
        if feature.numbers:
            ranks = _bucket_ranks(counts * ~is_missing(catalogue, feature))[chosen]
            matrices.setdefault(NUMBERS, []).extend([ranks] * feature.numbers)
        if feature.width:  # Whitened vectors have a mean of zero.
            values[feature.vector_key] = np.zeros((count, feature.width), np.float32)
    if scope == "candidate" and schema.statistics:
        values[STATISTICS] = _without_past(schema, catalogue).repeat(count, 0)
    return values | {key: np.stack(columns, 1) for key, columns in matrices.items()}


def _bucket_ranks(counts: np.ndarray) -> np.ndarray:
    """Return the centred rank of each bucket's middle, and 0 for a bucket that holds no number."""
    middles = (counts.cumsum() - counts / 2) / max(counts.sum(), 1)
    return np.where(counts > 0, RANK_BOUND * (2 * middles - 1), 0).astype(np.float32)


def _without_past(schema: Schema, catalogue: Catalogue) -> np.ndarray:
    assert schema.statistics is not None
    statistics = HistoryStatistics(schema.statistics, catalogue)
    key, index = np.ones(1, np.uint64), np.zeros(1, np.int32)
    candidate = Subjects(key, key, index, np.zeros(1), dict.fromkeys(schema.shared_context, index))
    events, amounts = candidate.take(index[:0]), np.zeros((0, 1 + len(schema.statistics.signals)), np.float32)
    timelines = {**statistics.timelines(events, amounts, of_users=True), **statistics.timelines(events, amounts, False)}
    return statistics.ranks(timelines, candidate)
