"""The description of a feature, and the list of them that people read and edit."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import Field, PositiveFloat, ValidationError, model_validator

from .errors import QuorankError
from .settings import Section, read_yaml

Statistic = Literal["count", "rate", "sum", "mean", "distinct", "since_last"]
KINDS = ("buckets", "temporal", "crosses")
"""A search looks for these kinds of feature by default."""
RECENT_RATES = "recent-rates"
"""Label rates over short windows are worthless unless the rows to be ranked come with the latest labels."""
LIST_FILE = "features.yaml"
MAX_FEATURES = 2000
_OF_A_COLUMN = ("sum", "mean", "distinct")


class Transform(Section):
    """A transform is a column, a part of a date, a cross, or a statistic of the earlier rows with the same `by`."""

    statistic: Statistic | None = None
    column: str | None = None
    part: Literal["hour", "weekday"] | None = None
    by: str | None = None
    window: PositiveFloat | None = None
    """The window is in seconds for dates, and otherwise in the time column's units."""
    buckets: int | None = Field(default=None, ge=2, le=4096)
    cross: tuple["Transform", ...] = ()
    gain: float | None = None
    """The gain is measured on validation, over the features before it. It is a record, and changes nothing."""

    @model_validator(mode="before")
    @classmethod
    def _name_is_column(cls, given: Any) -> Any:
        return {"column": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        given = {name for name, value in self if value and name != "gain"}
        if self.statistic:
            needed = {"statistic", "by", "window", "buckets", *(["column"] if self.statistic in _OF_A_COLUMN else [])}
            if given != needed:
                raise ValueError(f"a {self.statistic} takes exactly {', '.join(sorted(needed))}")
        elif given not in ({"column"}, {"column", "buckets"}, {"column", "part"}, {"cross"}) or len(self.cross) == 1:
            raise ValueError("give a column with buckets or a part, a cross of two or more, or a statistic")
        return self

    @property
    def source(self) -> str:
        """Return the name of the feature's values, before any buckets."""
        if self.cross:
            return " x ".join(part.name for part in self.cross)
        if self.statistic:
            return f"{self.statistic}({self.column or ''}) by {self.by} over {self.window:.12g}"
        return f"{self.part}({self.column})" if self.part else str(self.column)

    @property
    def name(self) -> str:
        """Return the feature's name: its source, and then its number of buckets if it has any."""
        return self.source + (f":{self.buckets}" if self.buckets else "")

    def leaves(self) -> Iterator["Transform"]:
        """Yield the transforms that a cross is made of, or this one if it is not a cross."""
        yield from (leaf for part in self.cross for leaf in part.leaves()) if self.cross else [self]

    @property
    def columns(self) -> set[str]:
        """Return the names of the columns that the feature reads."""
        return {name for leaf in self.leaves() for name in (leaf.column, leaf.by) if name}

    def written(self) -> dict[str, Any] | str:
        """Return the feature's entry in a feature list. A plain column is written as its name."""
        entry = self.model_dump(exclude_defaults=True)
        if self.cross:
            entry["cross"] = [part.written() for part in self.cross]
        return entry["column"] if list(entry) == ["column"] else entry


class FeatureList(Section):
    """A feature list holds the features that a search found or a person wrote."""

    l2: PositiveFloat | None = None
    """This penalty on linear weights suited the search. `table.l2 auto` takes it."""
    features: tuple[Transform, ...] = Field(default=(), max_length=MAX_FEATURES)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and check a feature list. An error names the entry that is wrong."""
        try:
            return cls.model_validate({name: value for name, value in read_yaml(path).items() if value != ""})
        except ValidationError as error:
            problem = error.errors()[0]
            location = " ".join(str(part + 1 if isinstance(part, int) else part) for part in problem["loc"])
            raise QuorankError(f"{path}: {location}: {problem['msg'].removeprefix('Value error, ')}") from error

    def text(self) -> str:
        """Return the list as YAML, with one feature a line."""
        style: Any = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True, "width": float("inf")}
        lines = [f"- {yaml.safe_dump([feature.written()], **style).strip()[1:-1]}\n" for feature in self.features]
        return (f"l2: {self.l2}\n" if self.l2 else "") + "features:\n" + "".join(lines)
