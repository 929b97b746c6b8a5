"""Read a user's column as an array: float64 with NaN, or 64-bit keys of its text."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..compiled import njit
from ..errors import QuorankError
from ..hashing import GOLDEN, MIXING, mix, numbered
from ..io.cells import NO, YES, Cells, as_booleans, category_text, is_text, like, numbers_of, without_gaps
from ..io.times import parse_times
from ..jagged import Jagged
from ..schema import Column, Feature, Objective
from .kinds import list_tokens

MISSING = np.uint64(0)
"""The key of an empty cell."""
_64_BITS = (1 << 64) - 1
_DIGITS_OF_A_DATE = r"^(20\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d|2\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d)$"
"""Ten digits that spell a date would also pass for seconds since 1970."""


def named_like_an_id(name: str) -> bool:
    """Tell whether a column's name is like `shop_id` or `shopId`."""
    return bool(re.search(r"(?i:(^|[\W_])(id|uuid|guid))$|[a-z]I[dD]$", name))


@njit(cache=True)
def _hash_texts(content: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    keys = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(keys)):
        key = np.uint64(1)
        for at in range(offsets[row], offsets[row + 1]):
            key = mix(key, content[at])
        keys[row] = key
    return keys


def text_key(text: str) -> int:
    """Hash one text as `_hash_texts` does, in Python, which for a few short ones is quicker than starting Numba."""
    key, (first_shift, first), (second_shift, second) = 1, *MIXING
    for byte in text.encode():
        key = (key + (byte + 1) * GOLDEN) & _64_BITS
        key = (key ^ key >> first_shift) * first & _64_BITS
        key = (key ^ key >> second_shift) * second & _64_BITS
        key ^= key >> 31
    return key


def keys_of(cells: Cells, name: str, exact: bool = False, codes: bool = False) -> np.ndarray:
    """Hash each cell's text. Letter case counts only in ids, or if `exact` is set."""
    try:
        coded = pc.dictionary_encode(pa.chunked_array(cells).combine_chunks(), null_encoding="encode")
    except pa.ArrowNotImplementedError as error:
        raise QuorankError(f"column {name!r} has type {cells.type}; leave it out with --roles NAME:ignore") from error
    text = category_text(coded.dictionary, f"column {name!r}", codes)
    if pa.types.is_floating(cells.type):
        # A dataframe floats a column of long ids if one is missing, and Arrow would spell those with an exponent.
        numbers = np.asarray(coded.dictionary.cast(pa.float64()))
        whole = (np.floor(numbers) == numbers) & (abs(numbers) <= 2**53)
        text = pc.if_else(whole, pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(text.type), text)
    filled = (text if exact or named_like_an_id(name) else pc.utf8_lower(pc.utf8_normalize(text, "NFKC"))).fill_null("")
    _, offsets, content = filled.buffers()
    starts = np.frombuffer(offsets or bytes(8), np.int64, len(filled) + 1, 8 * filled.offset)
    keys = _hash_texts(np.frombuffer(content or b"", np.uint8), starts)
    return np.where(np.asarray(text.is_null()), MISSING, keys)[np.asarray(coded.indices)]


def id_keys(ids: Cells, feature: Feature) -> np.ndarray:
    """Hash the ids of items or of users."""
    return keys_of(ids, feature.column, exact=True, codes=feature.codes)


def request_numbers(group_keys: np.ndarray) -> np.ndarray:
    """Number groups in order of appearance. A row that has no group stands alone."""
    return numbered(np.where(group_keys == MISSING, np.arange(len(group_keys), dtype=np.uint64), group_keys))[0]


def since_1970(numbers: np.ndarray) -> tuple[float, np.ndarray]:
    """Find how many of the numbers' units make a second, and mark the numbers that are then no plausible date."""
    sample = numbers[numbers > 0][:: 1 + len(numbers) // 10_000]
    unit = max((1, 1e3, 1e6, 1e9), key=lambda unit: (abs(sample / unit - 2e9) < 1.7e9).sum())
    return unit, abs(numbers / unit - 2e9) >= 1.7e9


def read_times(
    cells: Cells, name: str, time_format: str | None, known: Column | None, strict: bool = True
) -> tuple[np.ndarray, Column]:
    """Read dates, and numbers that count from 1970 in any usual unit, as seconds. A few strays among those are missing.

    Unless `strict`, the format is only the first thing to try, since a table's dates may be spelled in several ways.
    """
    cells = without_gaps(cells) if is_text(cells) else cells
    try:
        parsed, clock = parse_times(cells, f"column {name!r}", time_format, known.reading if known else None)
    except QuorankError:
        if strict or not time_format:
            raise
        parsed, clock = parse_times(cells, f"column {name!r}")
    times = np.asarray(parsed.cast(pa.float64(), safe=False))
    unit, strays = (1e6, np.zeros(len(times), bool)) if clock.dates else since_1970(times)
    if not (known or clock.dates) and len(like(parsed[:1000].cast(pa.string()), _DIGITS_OF_A_DATE)) > 0.99 * len(
        times[:1000]
    ):
        raise QuorankError(f"column {name!r} holds times like {parsed[0]}; give --time-format, such as %Y%m%d%H")
    # Exports put 0 or -1 for a time that has not come.
    dates = clock.dates or (strays & (times > 0)).sum() < min(0.01 * len(times) + 1.5, (times > 0).sum() / 10)
    if known and not np.isnan(times).all() and ((times > 0).any() and not dates if known.dates else clock.dates):
        raise QuorankError(f"column {name!r} must hold {'dates' if known.dates else 'numbers'}, as it did in training")
    column = known or Column(name=name, role="time", dates=bool(dates), reading=clock.reading)
    return np.where(strays, np.nan, times / unit) if column.dates else times, column


def read_values(cells: Cells, column: Column, separator: str) -> Any:
    """Read a column by its role: as an array, or as jagged keys with at least one in each row."""
    if column.booleans and (column.role == "categorical" or is_text(cells)):
        cells = as_booleans(cells, f"column {column.name!r}", *(("1", "0") if column.role == "numeric" else ()))
    match column.role:
        case "numeric":
            return numbers_of(cells, f"column {column.name!r}")
        case "time":
            return read_times(cells, column.name, None, column)[0]
        case "multi":
            tokens, lengths = list_tokens(cells, column.name, separator, column.codes)
            keys = keys_of(tokens, column.name, codes=column.codes)
            return Jagged.from_lengths(keys, lengths).keep(keys != MISSING).fill_empty(0)
    return keys_of(cells, column.name, codes=column.codes)


def _words(cells: Cells, name: str) -> Cells:
    words = without_gaps(pc.utf8_lower(category_text(cells, f"column {name!r}")))
    return pc.replace_substring_regex(words, r"^(-?\d+)[.,]0{1,2}$", r"\1")


def infer_objective(cells: Cells, name: str, positive: str | None) -> Objective:
    """Decide whether a column's labels are binary or numeric."""
    distinct = pc.unique(_words(pc.unique(cells), name)).drop_null()
    words = sorted(distinct[:3].to_pylist())
    if len(words) < 2:
        raise QuorankError(
            f"the label column {name!r} has {'one value' if words else 'no values'}, so nothing to learn"
        )
    if positive is not None:
        if len(words) > 2 or (positive := positive.strip().lower()) not in words:
            raise QuorankError(f"--positive must be one of two labels, but column {name!r} holds {', '.join(words)}")
        return Objective(label=name, loss="binary", classes=(words[1 - words.index(positive)], positive))
    found = set(distinct[:20].to_pylist())
    if found <= {*YES, *NO} and found & {*YES} and not {"0", "-1"} <= found:
        return Objective(label=name, loss="binary")
    try:
        numbers = numbers_of(distinct, f"the label column {name!r}")
    except QuorankError as error:
        if len(words) == 2:
            raise QuorankError(f"the labels are {' and '.join(words)}; say which is wanted with --positive") from error
        raise QuorankError(f"{str(error).split('; ')[0]}; labels are numbers, or two classes") from error
    if len(words) == 2:
        return Objective(label=name, loss="binary", classes=tuple(distinct.take(numbers.argsort()).to_pylist()))
    return Objective(label=name, loss="numeric")


def read_labels(cells: Cells, objective: Objective) -> np.ndarray:
    """Read labels as numbers, with NaN where there is none."""
    if objective.loss == "numeric":
        labels = numbers_of(cells, f"column {objective.label!r}")
        return np.where(np.isfinite(labels), labels, np.nan)
    no, yes = ([word] for word in objective.classes) if objective.classes else (NO, YES)
    words = _words(cells, objective.label)
    index = pc.index_in(words, pa.array([*no, *yes], pa.large_string()))
    if len(others := words.filter(pc.and_(index.is_null(), words.is_valid()))):
        raise QuorankError(
            f"column {objective.label!r} holds {others[0].as_py()!r}; labels must be {no[0]} or {yes[0]}"
        )
    if not objective.classes and {0, 1} <= set(pc.unique(index).to_pylist()):
        raise QuorankError(f"column {objective.label!r} holds both 0 and -1; labels must be 0 or 1")
    return np.asarray(pc.greater_equal(index, len(no)).cast(pa.float64()))
