"""The base of every group of settings, and the loader's own."""

import codecs
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ByteSize, ConfigDict, Field, PositiveInt, field_validator

from .errors import QuorankError

MAX_HISTORY = 4096
MAX_NEGATIVES = 999
MAX_LABELS = 16
_MAX_YAML_VALUES = 200_000

Bytes = Annotated[ByteSize, Field(gt=0)]


class Section(BaseModel):
    """A section is a group of immutable, checked settings. A field's docstring is its help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file of `name: value` lines.

    Every value stays text until its setting reads it. YAML's own guess for `time: 4:00:00` is the number 14400.
    """
    try:
        values = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
        _require_small(values, path)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise QuorankError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise QuorankError(f"{path} must hold lines of the form `name: value`")
    return values


def _require_small(values: Any, path: Path) -> None:
    """A few aliases can stand for billions of values."""
    pending = [values]
    for value in pending:
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(pending) > _MAX_YAML_VALUES:
            raise QuorankError(f"{path} stands for over {_MAX_YAML_VALUES:,} values; use fewer aliases")


class DataSettings(Section):
    """These settings say how the loader builds training batches."""

    max_history: PositiveInt = Field(default=50, le=MAX_HISTORY)
    """Most recent events that the encoder reads."""
    negatives: PositiveInt = Field(default=19, le=MAX_NEGATIVES)
    """Negatives drawn for each training event."""
    shared_negatives: int = Field(default=0, ge=0, le=1 << 16)
    """Negatives that all events of a step share, which trains for the whole catalogue. For a log, 1024 by default."""
    sample: float = Field(default=1.0, gt=0, le=1)
    """Train on this share of the users, requests or rows."""
    hide_rare: float = Field(default=1.0, ge=0)
    """Training hides an id with n events with probability x/(x+n), which trains the fallback for unknown ids."""
    hide_history: float = Field(default=0.005, ge=0, le=1)
    """Share of training requests shown with no history or as a new user's, which trains those fallbacks."""
    workers: int = Field(default=1, ge=0, le=64)
    """Threads per rank that build batches ahead. They never change a batch."""


class TextFormat(Section):
    """These settings say how files are read."""

    separator: str | None = None
    """Between the cells of a text file. By default the header shows it: comma, tab, semicolon, | or ::."""
    columns: tuple[str, ...] = ()
    """Names for the columns of a file that has no header."""
    no_header: bool = False
    """Name them c1, c2 and so on."""
    encoding: str = "utf-8"
    """Of a text file, such as latin-1 or utf-16."""
    quoting: Literal["auto", "on", "off", "backslash"] = "auto"
    """Whether a double quote encloses a cell, and whether a backslash escapes too. By default the text shows it."""
    missing: tuple[str, ...] = ()
    """A word that stands for an empty cell, such as NA. May be repeated."""
    list_separator: str = Field(default="|", min_length=1)
    """Between the values of a text cell that holds a list."""

    @field_validator("separator")
    @classmethod
    def _spell_tab(cls, separator: str | None) -> str | None:
        if separator and set(separator) & set('"\r\n'):
            raise ValueError("a quote or a line end cannot separate cells")
        return "\t" if separator in ("\\t", "tab") else separator

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)  # Codecs such as base64 are not for text.
            return codecs.lookup(encoding).name
        except LookupError as error:
            raise ValueError(str(error)) from error


class RequestFormat(TextFormat):
    """These settings say how `rank` and `evaluate` read a file of requests."""

    log: str | None = None
    """Events in the columns given to `prepare`. A request's history is its user's strictly earlier ones."""
    posted: str | None = None
    """The folder of the events that were posted to `serve`, which count as part of --log. By default LOG.posted."""
    group: str | None = None
    """The column that tells the requests of a file of impressions apart. By default the one given to `prepare`."""
    time_format: str | None = None
    """A strptime format such as %d/%m/%Y, for dates that are not spelled as they were for `prepare`."""
