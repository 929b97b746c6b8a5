"""What may vary, and between which bounds."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from ...data.errors import QuorankError
from ...data.settings import Section, read_yaml
from ..runs.run import Run
from ..settings import settings_from, values_of

_GRID_POINTS = 3


class Range(Section):
    """A range lets a setting take any number between two bounds."""

    low: float
    high: float
    log: bool = False
    integer: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 for log")
        return self

    def clipped(self, value: float) -> float:
        """Clip a value to the range, and round it if the range holds integers."""
        value = min(max(value, self.low), self.high)
        return round(value) if self.integer else float(value)

    def coordinate_of(self, value: float) -> float:
        """Map a value to its coordinate, which runs from 0 at `low` to 1 at `high`."""
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def at(self, coordinate: float) -> float:
        """Map a coordinate to its value, clipped to the range."""
        low, high = self.low, self.high
        return self.clipped(low * (high / low) ** coordinate if self.log else low + (high - low) * coordinate)

    @property
    def grid(self) -> list[Any]:
        """Return up to three evenly spread values for a grid search."""
        return list(dict.fromkeys(self.at((point + 0.5) / _GRID_POINTS) for point in range(_GRID_POINTS)))


class Choice(Section):
    """A choice lets a setting take one of the listed values."""

    grid: list[str] = Field(min_length=1)
    """The values are spelled as on a command line."""


Space = dict[str, Range | Choice]


def _log(low: float, high: float) -> Range:
    return Range(low=low, high=high, log=True)


def _one_of(*values: object) -> Choice:
    return Choice(grid=list(map(str, values)))


_LOG: Space = {
    "model.encoder": _one_of("gru4rec", "sasrec", "hstu", "narm"),
    "model.dim": _one_of(32, 64, 128),
    "model.dropout": Range(low=0, high=0.6),
    "embedding.combine": _one_of("auto", "sum"),
    "embedding.group": _one_of(4, 8, 32),
    "embedding.own_events": _one_of(5, 20, 100),
    "data.hide_rare": _log(0.2, 10),
    "base.learning_rate": _log(3e-4, 2e-2),
    "base.table_learning_rate": _log(5e-3, 0.3),
}
_CATALOGUE: Space = {
    "model.encoder": _one_of("residual", "hybrid", "sasrec", "hstu"),
    "model.dim": _one_of(64, 128, 256),
    "model.dropout": Range(low=0, high=0.7),
    "model.item_l2": _log(1e-3, 4),
    "data.max_history": _one_of(50, 100, 200),
    "base.learning_rate": _log(3e-4, 2e-2),
    "base.table_learning_rate": _log(5e-3, 0.3),
}
_TABLE: Space = {
    "table.model": _one_of("dsn", "linear"),
    "table.dim": _one_of(8, 16, 32),
    "table.operations": _one_of("mlp,cross", "mlp", "mlp,pairs", "cross"),
    "table.hidden": _one_of(32, 64, 128),
    "table.attention": _one_of(True, False),
    "table.dropout": Range(low=0, high=0.5),
    "table.l2": _log(0.1, 100),
    "table.deep_l2": _log(0.01, 30),
    "embedding.damping": _log(0.03, 10),
    "base.learning_rate": _log(2e-4, 2e-2),
    "base.table_learning_rate": _log(0.01, 0.5),
}
_OF_THE_NETWORK = ("table.dim", "table.operations", "table.dropout", "table.deep_l2", "table.hidden", "table.attention")
_LARGE_TABLES: Space = {name: _LOG[name] for name in ("embedding.group", "embedding.own_events")}
_ADAPTER: Space = {
    "adapter.learning_rate": _log(3e-4, 2e-2),
    "adapter.dim": _one_of(32, 64, 128),
    "adapter.patches": _one_of("pool", "generated"),
    "adapter.summary": _one_of("stochastic", "mean"),
}


def has_effect(name: str, values: Mapping[str, Any]) -> bool:
    """Tell whether a setting matters beside the other values. A linear model ignores those of the network."""
    return not (name in _OF_THE_NETWORK and values.get("table.model") == "linear")


def space_for(run: Run, fixed: Mapping[str, Any], file: Path | None) -> Space:
    """Return the usual space for the run's data, less the settings that the user fixed, then changed by their file."""
    space = dict(_CATALOGUE if run.spec.retrieves else _LOG if run.data.schema.has_history else _TABLE)
    if run.settings.model.interaction != "auto":
        unused = ("table.model",) if run.spec.interaction == "dsn" else ("table.model", *_OF_THE_NETWORK)
        space = {n: v for n, v in space.items() if n not in unused and (run.spec.sparse or not n.startswith("table."))}
    if run.spec.schema.statistics:
        space["data.hide_rare"] = _log(3, 3000)
    if any(layout.members and layout.compression > 1 for layout in run.manifest.layouts):
        space |= _LARGE_TABLES
    if "adapter" in run.settings.stages:
        space = {name: values for name, values in space.items() if name != "table.model"} | _ADAPTER
    if run.settings.adapter.form != "paper":
        space = {name: values for name, values in space.items() if name not in ("adapter.patches", "adapter.summary")}
    space = {name: values for name, values in space.items() if name not in fixed and has_effect(name, fixed)}
    for name, given in _entries(read_yaml(file) if file else {}).items():
        if given in ("", "null"):
            space.pop(name, None)
            continue
        if name in fixed:
            raise QuorankError(f"{file} varies {name}, which is also given as a setting; leave one out")
        try:
            space[name] = Range(**given) if isinstance(given, Mapping) else Choice(grid=np.atleast_1d(given).tolist())
        except (ValidationError, ValueError) as error:
            problem = "must be a list of values, or low and high with log or integer"
            raise QuorankError(f"{file}: {name} {problem}") from error
        for value in space[name].grid:
            settings_from({name: value})
    return space


def _entries(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Sections may be nested, or joined by dots."""
    flat = {}
    for name, value in nested.items():
        is_section = isinstance(value, Mapping) and not {"low", "high"} & set(value)
        flat |= _entries(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat


def inside(space: Space, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the values that lie in the space, spelled as it spells them."""
    kept = {}
    for name in filter(values.__contains__, space):
        value, allowed = values[name], space[name]
        if isinstance(allowed, Choice):
            text = ",".join(value) if isinstance(value, list) else str(value)
            if choice := next((choice for choice in allowed.grid if choice.lower() == text.lower()), None):
                kept[name] = choice
        elif isinstance(value, int | float) and allowed.low <= value <= allowed.high:
            kept[name] = allowed.clipped(value)
    return kept


def resolved(run: Run) -> dict[str, Any]:
    """Return the run's settings, with numbers for those that were left to it."""
    values = values_of(run.settings)
    for stage in run.settings.stages:
        values |= {f"{stage}.{name}": value for name, value in run.pace(stage) if name not in ("growth", "ranks")}
    if values["table.l2"] == "auto":
        values["table.l2"] = run.data.schema.l2
    return values
