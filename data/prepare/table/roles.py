"""Guess what a column is for from its name, type and values."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...features.columns import named_like_an_id, unit_since_1970
from ...io.cells import BRACKETED, Cells, are_numbers, category_text, is_list, numbers_of, share_like, without_gaps
from ...schema import Role

_SAMPLE = 100_000
_DATE = (
    r"(?i)^(\w{3}, )?(\d{4}([-/.]\d\d?){2}|(\d\d?[-/]){2}\d\d|(\d\d?\.){2}\d{4}"
    r"|\d\d?[- /][a-z]{3,9}[- /]\d\d|[a-z]{3,9} \d\d?, \d{4})"
)


def infer_role(name: str, cells: Cells, typed: bool, separator: str) -> Role:
    """Infer a column's role. In a `typed` file, text stays text even if it is all digits."""
    cell = cells.type.value_type if is_list(cells) else cells.type
    opaque = pa.types.is_nested(cell) or isinstance(cell, pa.BaseExtensionType) or "binary" in str(cell)
    if opaque or cells.null_count == len(cells) or (is_list(cells) and pa.types.is_floating(cell)):
        return "ignore"
    if is_list(cells):
        return "multi"
    if pa.types.is_temporal(cell):
        return "time" if pa.types.is_timestamp(cell) or pa.types.is_date(cell) else "numeric"
    cells = cells.drop_null()
    if len(cells) > _SAMPLE:
        cells = cells.take(np.linspace(0, len(cells) - 1, _SAMPLE).astype(np.int64))
    text = category_text(cells, f"column {name!r}").drop_null()
    if not len(text):
        return "ignore"
    unique = len(text) >= 50 and pc.count_distinct(text).as_py() > 0.95 * len(text)
    is_text = pa.types.is_string(cell) or pa.types.is_large_string(cell)
    if is_text and share_like(without_gaps(text), _DATE) > 0.9:
        return "time"
    if is_text and (share_like(text, re.escape(separator)) > 0.01 or share_like(text, BRACKETED) > 0.9):
        return "multi"
    if named_like_an_id(name) or pa.types.is_boolean(cell) or (is_text and (typed or not are_numbers(text))):
        return "id" if unique else "categorical"
    numbers = numbers_of(text if is_text else cells, f"column {name!r} (or give --roles NAME:categorical)")
    if re.search(r"(?i)time|date|(^|_)(ts|at)$", name) and unit_since_1970(numbers):
        return "time"
    counts_rows = unique and (np.diff(numbers) >= 1).all() and (numbers % 1 == 0).all()
    return "id" if counts_rows else "numeric"
