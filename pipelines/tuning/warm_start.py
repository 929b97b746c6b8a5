"""Find the earlier studies whose data is most like this data."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...data.dataset import Dataset
from ...data.errors import QuorankError
from .outcome import Outcome

_NEAREST = 3


def meta_features(data: Dataset) -> dict[str, float]:
    """Describe data by logarithms and shares, in each of which 1 means about as much. Tables and logs share none."""
    report, schema = data.manifest.report, data.schema
    if schema.has_history:
        sizes = {"events": report.events, "events a user": report.events / report.users}
        sizes |= {"events an item": report.events / report.items, "fields": len(schema.features)}
        return {name: math.log10(size) for name, size in sizes.items()} | {"logged": data.manifest.logged}
    objective = schema.objective
    values = sum(feature.size for feature in schema.features) / len(schema.features)
    sizes = {"rows": report.events, "features": len(schema.features), "rows a value": report.events / values}
    return {name: math.log10(size) for name, size in sizes.items()} | {
        "numeric share": sum(feature.numbers for feature in schema.features) / len(schema.features),
        "rarer class": min(objective.mean, 1 - objective.mean) if objective.loss == "binary" else 1,
        "grouped": schema.group is not None,
    }


def nearest_settings(folders: Sequence[Path], meta: dict[str, float]) -> list[dict[str, Any]]:
    """Return the winning settings of the nearest finished studies in or under `folders`."""
    studies = []
    for folder in folders:
        if not (found := [*folder.glob(Outcome.FILE), *folder.glob(f"*/{Outcome.FILE}")]):
            raise QuorankError(f"--warm-start {folder} holds no finished study")
        studies += [Outcome.read(path.parent) for path in sorted(found)]
    alike = [study for study in studies if study.meta.keys() == meta.keys()]
    alike.sort(key=lambda study: sum((study.meta[name] - value) ** 2 for name, value in meta.items()))
    return [study.chosen for study in alike[:_NEAREST]]
