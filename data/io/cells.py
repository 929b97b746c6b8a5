"""Read the cells of a column as ids, lists, numbers or labels, however people have spelled them."""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import QuorankError
from ..jagged import list_lengths

CANDIDATES, LABELS, SOURCE = "candidates", "labels", "source"
"""The standard columns of a file with a row for each request."""
MAX_FIELD_VALUES = 1024
"""Most values in one cell of a multi-valued column."""
_GROUP_MARK = "[ '\u00a0\u202f]"
"""Between groups of digits, besides a comma or a point."""
_NUMBER = (
    r"(?i)^[+-]?[$€£]?\s?[+-]?(\d{1,3}(_\d{3})+([.,]\d+)?|[\d,]*\.?\d+|\d+\.|[\d.]+,\d+|inf)"
    r"(e[+-]?\d{1,3})?\s?[%$€£]?$"
)
BRACKETED = r"^\[.*\]$"
YES, NO = ("1", "true", "yes", "y", "t"), ("0", "-1", "false", "no", "n", "f")
"""How binary labels are spelled."""
_NOT_A_NUMBER = ["na", "n/a", "nan", "nat", "null", "none", "-", "?"]


Cells: TypeAlias = pa.Array | pa.ChunkedArray


def as_text(ids: Cells, what: str) -> Cells:
    """Spell ids as text in one way: no surrounding blanks, one Unicode form, 12 for 12.0. An empty one is null."""
    if pa.types.is_floating(ids.type):
        # Dataframes turn integer ids into floats as soon as one is missing.
        values = np.asarray(ids)
        missing = np.isnan(values)
        exact = (np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)) & (values == np.round(values))
        if not (exact | missing).all():
            bad = values[~(exact | missing)][0]
            raise QuorankError(f"{what} holds {bad}, a float that cannot be an exact id; save ids as integers or text")
        ids = pa.array(np.where(missing, 0, values).astype(np.int64), mask=missing)
    try:
        text = ids.cast(pa.large_string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise QuorankError(f"{what} has type {ids.type}; ids must be integers or text") from error
    if pa.types.is_integer(ids.type):
        return text
    text = pc.utf8_trim(pc.utf8_trim_whitespace(text), "\0 ")
    if pc.any(pc.ends_with(text, ".0")).as_py():
        text = pc.replace_substring_regex(text, r"^(0|-?[1-9]\d{0,14})\.0$", r"\1")
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.utf8_normalize(text, "NFC")
    return pc.if_else(pc.equal(text, ""), None, text)


def is_list(column: Cells) -> bool:
    """Tell whether the cells are typed as lists."""
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def category_text(column: Cells, what: str) -> Cells:
    """Spell cells as `as_text` does, except that any number may name a category."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column).cast(pa.large_string())
    return as_text(column, what)


def _list_text(column: Cells, separator: str, what: str) -> Cells:
    """Spell cells as text, with `[a, b]` rewritten as values between separators."""
    text = category_text(column, what)
    bracketed = pc.match_substring_regex(text, BRACKETED)
    if pc.any(bracketed).as_py():
        inner = pc.replace_substring_regex(text, r"""^\[\s*['"]?|['"]?\s*\]$""", "")
        text = pc.if_else(bracketed, pc.replace_substring_regex(inner, r"""['"]?\s*,\s*['"]?""", separator), text)
    return text


def split_cells(column: Cells, separator: str, what: str) -> Cells:
    """Read cells as lists. A text cell is split at `separator`, or at commas if it is written as `[a, b]`."""
    if is_list(column):
        return column
    text = _list_text(column, separator, what)
    # Otherwise `[]` and `a|b|` would each end in an empty value.
    mark = "".join(f"\\x{{{ord(character):x}}}" for character in separator)
    text = pc.replace_substring_regex(text, f"^(?:{mark})+|(?:{mark})+$", "")
    return pc.split_pattern(pc.if_else(pc.equal(text, ""), None, text), separator)


def split_aligned(column: Cells, lengths: np.ndarray, separator: str, what: str) -> Cells:
    """Read cells as lists that should have these lengths. Empty ends are missing values where that makes a list fit."""
    trimmed = split_cells(column, separator, what)
    if is_list(column) or (list_lengths(trimmed) == lengths).all():
        return trimmed
    whole = pc.split_pattern(_list_text(column, separator, what).fill_null(""), separator)
    return pc.if_else(pa.array(list_lengths(whole) == lengths), whole, trimmed)


def without_gaps(text: Cells) -> Cells:
    """Turn the usual words for none into missing values, where a number or a date is expected."""
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(_NOT_A_NUMBER)), None, text)


def _first_like(text: Cells, pattern: str) -> str | None:
    found = text.filter(pc.match_substring_regex(text, pattern))
    return found[0].as_py() if len(found) else None


def _plain_numbers(text: Cells, what: str) -> Cells:
    """Undo currency and percent signs, grouped digits and decimal commas, where a value can be read in only one way."""
    text = without_gaps(text)
    if pc.any(pc.match_substring_regex(text, f"[$€£%]|{_GROUP_MARK}")).as_py():
        text = pc.replace_substring_regex(text, r"^(-?)[$€£]\s?|\s?[$€£%]$", r"\1")
        text = pc.replace_substring_regex(text, _GROUP_MARK + r"(\d{3})\b", r"\1")
    if not pc.any(pc.match_substring(text, ",")).as_py():
        return text
    if value := _first_like(text, r"^[+-]?[1-9]\d{0,2},\d{3}$"):
        raise QuorankError(f"{what} holds {value}, where the comma may be a decimal point or not; save it without one")
    if _first_like(text, r"^[^,]*,\d+$") and (value := _first_like(text, r"^[+-]?[1-9]\d{0,2}\.\d{3}$")):
        raise QuorankError(f"{what} has decimal commas, so the point in {value} may group digits; save it without")
    for form, grouping in ((r"\d{1,3}(,\d{3})+(\.\d+|,\d{3})", ","), (r"\d{1,3}(\.\d{3})+,\d+", ".")):
        text = pc.if_else(
            pc.match_substring_regex(text, f"^[+-]?{form}$"), pc.replace_substring(text, grouping, ""), text
        )
    return pc.replace_substring_regex(text, r"^([+-]?\d+),(\d+)$", r"\1.\2")


def numbers_of(column: Cells, what: str) -> np.ndarray:
    """Read a column as float64, with NaN for missing values."""
    if pa.types.is_duration(column.type) or pa.types.is_time(column.type):
        column = column.cast(pa.duration("us") if pa.types.is_duration(column.type) else pa.time64("us"), safe=False)
        column = column.cast(pa.int64())
    elif pa.types.is_temporal(column.type):
        column = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    elif pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        column = _plain_numbers(as_text(column, what), what)
    try:
        return np.asarray(column.cast(pa.float64(), safe=False))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise QuorankError(f"{what} must hold numbers: {error}") from error


def are_numbers(text: Cells) -> bool:
    """Tell whether text holds numbers. A few stray words are an error to report, and do not make them names."""
    text = without_gaps(text).drop_null()
    share = share_like(pc.replace_substring_regex(text, _GROUP_MARK + r"(\d{3})\b", r"_\1"), _NUMBER)
    return (share == 1 or (share > 0.9 and pc.count_distinct(text).as_py() > 32)) and not share_like(text, r"^0\d+$")


def share_like(text: Cells, pattern: str) -> float:
    """Return the share of cells that match a regular expression."""
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0.0


def require_aligned(lists: Cells, lengths: np.ndarray, name: str, other: str, rows_before: int = 0) -> None:
    """Refuse lists of the column `name` that are not as long as those of the column `other`."""
    own = list_lengths(lists)
    if (unequal := np.flatnonzero(own != lengths)).size:
        row = unequal[0]
        raise QuorankError(
            f"row {rows_before + row + 1}: {name} and {other} differ in number, {own[row]} against {lengths[row]}; "
            "give one for each"
        )


def aligned(lists: Cells, lengths: np.ndarray, name: str, other: str) -> Cells:
    """Flatten the lists of column `name`, which must be as long as those of the column `other`."""
    require_aligned(lists, lengths, name, other)
    return pc.list_flatten(lists)


def binary_labels(column: Cells, what: str) -> np.ndarray:
    """Read labels as 0 and 1, and refuse any that are missing."""
    text = pc.utf8_lower(category_text(column, what))
    index = pc.index_in(text, pa.array([*NO, *YES], pa.large_string()))
    if index.null_count:
        raise QuorankError(f"{what} holds {text.filter(index.is_null())[0].as_py()!r}; labels must be 0 or 1")
    if {"0", "-1"} <= set(pc.unique(text).to_pylist()):
        raise QuorankError(f"{what} holds both 0 and -1; labels must be 0 or 1")
    return (np.asarray(index) >= len(NO)).astype(np.int8)
