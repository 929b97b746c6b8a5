"""An exported model of a wide table, for scoring raw rows inside one process."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..data.catalogue import Catalogue
from ..data.errors import QuorankError
from ..data.settings import TextFormat
from ..data.table.blocks import in_batches
from ..data.table.encoder import TableEncoder, require_known_values
from ..modules.base_model import mean_score
from ..modules.model import positions_per_batch
from .runs.building import table_collator
from .serving.loading import load_exported
from .serving.manifest import ExportManifest


class TableRanker:
    """Values that training never saw get each feature's trained fallback, and are counted in `tally`."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        manifest = ExportManifest.read(folder)
        if manifest.table is None:
            raise QuorankError(f"{folder} was trained on a log; load it with quorank.pipelines.ranker.Ranker")
        self.schema, self._device, self._models = manifest.table, device, load_exported(folder, manifest, device)
        self._collator = table_collator(folder, manifest.table, Catalogue(folder, manifest.fields), manifest.layouts)
        self._encoder = TableEncoder(folder, manifest.table)

    @classmethod
    def load(cls, folder: str | Path, device: str | torch.device = "cpu") -> "TableRanker":
        return cls(Path(folder), torch.device(device))

    @property
    def tally(self) -> Counter[str]:
        return self._encoder.tally

    def score(self, rows: pa.Table | pa.RecordBatch | Sequence[Mapping[str, Any]], adapter: bool = True) -> np.ndarray:
        """Each row's probability of a positive label, or its predicted number. Give a group's rows in one call."""
        try:
            table = pa.Table.from_pylist(list(rows)) if isinstance(rows, Sequence) else pa.table(rows)
        except pa.ArrowException as error:
            raise QuorankError(f"each column's values must be of one type: {error}") from error
        scores = np.zeros(len(table))
        if not len(table):
            return scores
        for places, requests in in_batches(*self._encoder(table), scores, positions_per_batch(self._device)):
            batch = self._collator(requests).map(lambda tensor: tensor.to(self._device))
            with torch.inference_mode():
                mean = mean_score(self._models, batch, adapter)[batch.mask].double()
            scores[places] = (mean.sigmoid() if self.schema.target.task == "binary" else mean).cpu().numpy()
        return scores

    def score_file(self, location: str | Path, text: TextFormat | None, adapter: bool) -> Iterator[pa.Table]:
        """Yield the id columns and `score`. A file is read whole only if a row's score depends on other rows."""
        source, names = self._encoder.open(location, text, labelled=False)
        kept = [name for name in self._encoder.ids if name in names and name != "score"]
        whole = self.schema.group or self.schema.temporal
        yield source.schema(kept).append(pa.field("score", pa.float64())).empty_table()
        for rows in [source.read(names)] if whole else source.batches(names):
            yield pa.table({name: rows[name] for name in kept} | {"score": self.score(rows, adapter)})
        require_known_values(self.tally, self.schema, source.location)
