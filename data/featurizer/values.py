"""Take a caller's values from lists, or from the arrays and tensors of any library."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import QuorankError
from ..io.cells import Cells
from .ids import id_array


def plain_values(values: Any) -> list[Any]:
    """Return Python values, from a list, or an array or tensor of any library."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        # Finer units would become plain integers.
        return values.astype("datetime64[us]").tolist()
    if hasattr(values, "tolist"):
        return values.tolist()
    if set(map(type, values := list(values))) <= {int, str}:
        return values
    return [plain_value(value) for value in values]


def plain_value(value: Any) -> Any:
    """Return a Python value for a scalar of any library."""
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    return value.item() if isinstance(value, np.generic) or hasattr(value, "detach") else value


def require_list(values: Any, name: str, of: str = "with a value for each item") -> None:
    """Refuse a single value where a list is expected."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise QuorankError(f"{name} must be a list {of}, not {values!r}")


def id_cells(ids: Any, name: str) -> Cells:
    """Return a caller's list of ids as Arrow."""
    require_list(ids, name, "of ids")
    return ids if isinstance(ids, pa.Array | pa.ChunkedArray) else id_array(plain_values(ids))
