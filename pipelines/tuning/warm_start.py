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
    """Logarithms and shares, so that a difference of 1 means about as much in each. Tables and logs share none."""
    report, schema = data.manifest.report, data.manifest.table
    if schema is None:
        sizes = {"events": report.events, "events a user": report.events / report.users}
        sizes |= {"events an item": report.events / report.items, "fields": len(data.manifest.fields)}
        return {name: math.log10(size) for name, size in sizes.items()} | {"logged": data.manifest.logged}
    values = sum(fitted.size for fitted in schema.fitted) / len(schema.fitted)
    sizes = {"rows": report.events, "features": len(schema.fitted), "rows a value": report.events / values}
    return {name: math.log10(size) for name, size in sizes.items()} | {
        "numeric share": len(schema.knots) / len(schema.fitted),
        "rarer class": min(schema.target.mean, 1 - schema.target.mean) if schema.target.task == "binary" else 1,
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
