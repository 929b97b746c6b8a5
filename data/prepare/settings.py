"""The options of `quorank prepare`."""

from pathlib import Path

from pydantic import Field, PositiveInt

from ..settings import MAX_NEGATIVES, Bytes, TextFormat


class PrepareSettings(TextFormat):
    items: str | None = None
    """A file with a row per item: its categories and other attributes."""
    users: str | None = None
    """A file with a row per user: their attributes."""
    user: str = "user_id"
    """The user id column."""
    item: str = "item_id"
    """The item id column."""
    time: str = "timestamp"
    """The time column: numbers, timestamps or text."""
    category: str | None = None
    """The category column of the item file, or else of the log. By default `categories`, if there is one."""
    item_features: tuple[str, ...] | None = None
    """Columns of the item file to learn from, each NAME or NAME:categorical|multi|numeric. By default all."""
    user_features: tuple[str, ...] | None = None
    """The same for the user file."""
    context: tuple[str, ...] = ()
    """The same for the log: what is known at request time, such as the device. By default none."""
    time_format: str | None = None
    """A strptime format such as %d/%m/%Y, for dates that could be read in two ways."""
    negatives: PositiveInt = Field(19, le=MAX_NEGATIVES)
    """Negatives in each validation and test request."""
    seed: int = 0
    """For those negatives."""
    memory_limit: Bytes = Field("2GiB", validate_default=True)  # pyright: ignore[reportAssignmentType]
    """For sorting the log, which spills to disk beyond it."""
    spill: Path | None = None
    """A folder for temporary files. By default they go beside the output."""
