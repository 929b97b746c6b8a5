"""The arrays of an export, from which both its graphs and its torch models score. Imports no torch."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.assignment import RowMap, read_assignment, with_fallbacks
from ...data.catalogue import Catalogue
from ...data.schema import ITEM, POPULARITY
from ...modules.spec import ModelSpec
from ..runs.migrations import migrate_weight_name

Weights = dict[str, np.ndarray]


class StoredModel(NamedTuple):
    """A stored model is all that takes vocabulary indices to scores."""

    spec: ModelSpec
    members: Sequence[Weights]
    """More than one makes an ensemble."""
    catalogue: Catalogue
    row_maps: dict[str, RowMap]

    def has_array(self, name: str) -> bool:
        """Tell whether a graph's input names one of its arrays."""
        return re.match(r"(\d+|rows|catalogue)/", name) is not None

    def array(self, name: str) -> np.ndarray:
        """Return the array that a graph knows as `MEMBER/WEIGHT`, `rows/FIELD` or `catalogue/ARRAY`."""
        group, _, own = name.partition("/")
        if group == "rows":
            return self.row_maps[own].assignment
        return self.catalogue.array(own) if group == "catalogue" else self.members[int(group)][own]


def read_weights(path: Path) -> Weights:
    """Read one member's weights into memory. Mapped, as they are by default, they would change with the file."""
    # Training reads row maps from here, and must run without safetensors.
    from safetensors.numpy import load_file

    return {migrate_weight_name(name): own for name, own in load_file(path, backend="pread").items()}


def read_row_maps(spec: ModelSpec, folder: Path, in_memory: bool = False, new_items: int = 0) -> dict[str, RowMap]:
    """Read each field's row map from the run or export in `folder`, whose files the caller has checked.

    The catalogue's last `new_items` were added since, and read the rows of the unknown item.
    """
    row_maps = {}
    for layout in spec.layouts:
        assignment = read_assignment(folder, layout.name, in_memory)
        if new_items and layout.name in (ITEM, POPULARITY):
            assignment = with_fallbacks(assignment, new_items)
        tables = {table.name: table.rows for table in layout.tables}
        row_maps[layout.name] = RowMap(assignment, layout.partition, tables)
    return row_maps
