"""The inputs to which a model's scores are ascribed, and how each is replaced."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from ...data.requests import NUMBERS, PADDING, STATISTICS, Requests, Values
from ...data.schema import GAP, PACKED, PREFIXES, Feature, Schema, Scope
from ...modules.spec import ModelSpec

_GAPS = {"request": "time since the last event", "event": "times between events"}


@dataclass
class Cause:
    """A cause is one of the user's columns in all its encodings, a found feature, or a family of history statistics."""

    name: str
    scope: Scope
    features: list[Feature] = field(default_factory=list)
    columns: dict[str, list[int]] = field(default_factory=dict)
    """By key, its columns in the matrices that it shares with other causes."""

    @property
    def is_id(self) -> bool:
        """Tell whether it is the id of items or of users, apart from their attributes."""
        return any(feature.kind == "id" for feature in self.features)

    @property
    def in_requests(self) -> bool:
        """Tell whether requests hold it. What describes items and users is held by the model."""
        return self.scope not in ("item", "user")

    def rows_in(self, requests: Requests) -> int:
        """Count the requests, events or candidates that have a value of it."""
        if self.scope == "candidate":
            return int(np.count_nonzero(requests.candidates != PADDING))
        return len(requests.sequences.values) if self.scope == "event" else len(requests)

    def replaced(self, requests: Requests, donors: Values, rows: np.ndarray) -> Requests:
        """Give it the values that `donors` have in the given rows, and leave all else as it is."""
        values = dict(requests.features[self.scope])
        for key, columns in self.columns.items():
            values[key] = values[key].copy()
            values[key][:, columns] = donors[key][rows[:, None], columns]
        for feature in self.features:
            if feature.key not in self.columns:
                values[feature.key] = donors[feature.key].take(rows)
            if feature.width:
                values[feature.vector_key] = donors[feature.vector_key][rows]
        return replace(requests, features={**requests.features, self.scope: values})


def name_of(feature: Feature) -> str:
    """Name a feature as the user knows it. The encodings of one column share a name."""
    if feature.transform:
        return feature.source
    if feature.column == GAP:
        return _GAPS[feature.scope]
    return f"history_{feature.column}" if feature.scope == "event" else feature.column


def causes_of(spec: ModelSpec) -> list[Cause]:
    """List all that a model reads, but for the items of the history."""
    causes: dict[tuple[Scope, str], Cause] = {}
    numbers, embedded = Counter[Scope](), {layout.name for layout in spec.layouts}
    for position, feature in enumerate(spec.schema.features):
        if feature.kind == "id" and feature.name not in embedded:
            continue
        cause = causes.setdefault((feature.scope, name_of(feature)), Cause(name_of(feature), feature.scope))
        cause.features.append(feature)
        if feature.key == PACKED:
            cause.columns.setdefault(PACKED, []).append(position)
        for _ in range(feature.numbers):
            cause.columns.setdefault(NUMBERS, []).append(numbers[feature.scope])
            numbers[feature.scope] += 1
    names = Counter(name for _, name in causes)
    for cause in causes.values():
        if names[cause.name] > 1:
            cause.name += f" of the {PREFIXES[cause.scope]}"
    return [*causes.values(), *_families(spec.schema)]


def _families(schema: Schema) -> list[Cause]:
    if schema.statistics is None:
        return []
    columns = {feature.name: feature.column for feature in schema.features if feature.kind != "id"}
    owners = [name.partition(": ")[0] for name in schema.statistics.names]
    return [
        Cause(
            f"statistics of {' and '.join(columns.get(name, name) for name in family)}",
            "candidate",
            columns={STATISTICS: [column for column, owner in enumerate(owners) if owner == " and ".join(family)]},
        )
        for family in schema.statistics.families
    ]
