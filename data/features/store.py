"""A table's rows on disk, a file for each column, so that only one need be in memory."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..jagged import Jagged
from ..schema import Schema

FOLDER = "columns"


class ColumnStore:
    """Columns go by their place in the schema. `label`, `request` and `split` are ours."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / FOLDER

    def write(self, name: str | int, values: np.ndarray | Jagged) -> None:
        self.folder.mkdir(exist_ok=True)
        if isinstance(values, Jagged):
            values = pa.LargeListArray.from_arrays(values.offsets, values.values)
        pq.write_table(pa.table({"value": values}), self.folder / f"{name}.parquet", compression="zstd")

    def read(self, name: str | int) -> Any:
        values = pq.ParquetFile(self.folder / f"{name}.parquet").read(use_threads=False)["value"]
        return Jagged.from_arrow(values) if pa.types.is_nested(values.type) else np.asarray(values)

    def column(self, schema: Schema, name: str) -> Any:
        return self.read("label" if name == schema.objective.label else schema.columns.index(schema.column(name)))
