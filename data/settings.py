"""The base of every group of settings, and the loader's own."""

from typing import Annotated

from pydantic import BaseModel, ByteSize, ConfigDict, Field, PositiveInt

MAX_HISTORY = 4096
MAX_NEGATIVES = 999

Bytes = Annotated[ByteSize, Field(gt=0)]


class Section(BaseModel):
    """Immutable, checked settings. A field's docstring is its help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class DataSettings(Section):
    max_history: PositiveInt = Field(50, le=MAX_HISTORY)
    """Most recent events that the encoder reads."""
    negatives: PositiveInt = Field(19, le=MAX_NEGATIVES)
    """Negatives drawn for each training event."""
    hide_rare: float = Field(1.0, ge=0)
    """Training hides an id with n events with probability x/(x+n), which trains the fallback for unknown ids."""
    hide_history: float = Field(0.005, ge=0, le=1)
    """Share of training requests shown with no history or as a new user's, which trains those fallbacks."""
    workers: int = Field(1, ge=0, le=64)
    """Threads per rank that build batches ahead. They never change a batch."""
