"""What a table's columns are, and what was fitted to its training rows. Data sets and exports both carry it."""

import math
from typing import Literal

from pydantic import BaseModel

from ..errors import QuorankError, suggestion
from ..transforms import FeatureList, Transform

Role = Literal["numeric", "categorical", "multi", "time", "id", "ignore"]
Task = Literal["binary", "numeric"]
CELL = "cell"
"""The one field of a table's catalogue. Its indices number the values of all features, one feature after another."""
COLUMN_BUCKETS = 16


class Column(BaseModel, frozen=True):
    name: str
    role: Role
    dates: bool = False
    """Times are seconds since 1970, not plain numbers."""
    reading: str | None = None
    """How times that were text were spelled."""


class Target(BaseModel, frozen=True):
    column: str
    task: Task
    classes: tuple[str, ...] = ()
    """The negative and the positive label, unless they are spelled as 0 and 1, or as yes and no."""
    mean: float = 0.0
    std: float = 1.0

    @property
    def prior(self) -> float:
        """The best constant score: a logit, or the mean."""
        return math.log(self.mean / (1 - self.mean)) if self.task == "binary" else self.mean


class Fitted(BaseModel, frozen=True):
    feature: Transform
    first: int
    """The index of its unknown value. Its values with training rows follow."""
    size: int
    multi: bool
    derived: bool
    """A cross or a further granularity, which by default feeds only the linear part of a model."""


class Schema(BaseModel):
    columns: list[Column]
    target: Target
    group: str | None
    time: str | None
    """The column that orders the rows."""
    split: Literal["random", "time", "group", "none"]
    separator: str
    groups_span_time: bool = False
    listed: FeatureList = FeatureList()
    fitted: list[Fitted] = []
    """The single-valued ones come first, in the order of a row's ids."""
    edges: dict[str, list[float]] = {}
    """By feature name."""
    knots: dict[str, tuple[list[float], list[float]]] = {}
    """By source, in the order of a row's numbers: quantiles, and what each is normalised to."""

    def column(self, name: str) -> Column:
        for column in self.columns:
            if column.name == name:
                return column
        raise QuorankError(f"the table has no column {name!r}{suggestion(name, [c.name for c in self.columns])}")

    def named(self, *roles: Role) -> list[str]:
        return [column.name for column in self.columns if column.role in roles]

    @property
    def column_features(self) -> list[Transform]:
        """What the model gets without any search."""
        dates = [column.name for column in self.columns if column.dates]
        return [
            *(Transform(column=name) for name in self.named("categorical", "multi")),
            *(Transform(column=name, buckets=COLUMN_BUCKETS) for name in self.named("numeric")),
            *(Transform(column=name, part=part) for name in dates for part in ("hour", "weekday")),
            *(Transform(column=name, buckets=COLUMN_BUCKETS) for name in self.named("time") if name != self.time),
        ]

    @property
    def l2(self) -> float:
        """The penalty that suits a linear model of these features, as far as is known."""
        return self.listed.l2 or 3.0

    @property
    def temporal(self) -> list[Transform]:
        return [leaf for feature in self.listed.features for leaf in feature.leaves() if leaf.statistic]

    def check(self, feature: Transform) -> None:
        def require(name: str | None, *roles: Role) -> None:
            if name and (role := self.column(name).role) not in roles:
                raise QuorankError(f"feature {feature.name}: column {name!r} is {role}, not {' or '.join(roles)}")

        for leaf in feature.leaves():
            require(leaf.by, "categorical")
            if leaf.statistic and (self.time is None or self.split not in ("time", "none")):
                raise QuorankError(f"feature {feature.name} needs a time column and --split time, or it would leak")
            if leaf.statistic == "rate" and self.groups_span_time:
                raise QuorankError(f"feature {feature.name} would leak: a group's later rows would show its labels")
            if leaf.part and not self.column(str(leaf.column)).dates:
                raise QuorankError(f"feature {feature.name}: column {leaf.column!r} does not hold dates")
            if leaf.statistic == "distinct" or not (leaf.buckets or leaf.part):
                require(leaf.column, "categorical")
            else:
                require(leaf.column, "numeric", "time")
