"""An exported model, for scoring raw rows inside one process: a wide table's, or one for each impression."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..data.errors import QuorankError
from .runtime.world import World
from .serving.exported_model import ExportedModel


class TableRanker(ExportedModel):
    """A table ranker scores rows that have the columns given to `prepare`."""

    def score(
        self,
        rows: pa.Table | pa.RecordBatch | Sequence[Mapping[str, Any]],
        adapter: bool = True,
        world: World | None = None,
    ) -> np.ndarray:
        """Return each row's probability or predicted number, or for logged requests a logit that orders them.

        Give a request's rows in one call. The ranks of a `world` share the work, and must all be given the same rows.
        """
        try:
            table = pa.Table.from_pylist(list(rows)) if isinstance(rows, Sequence) else pa.table(rows)
        except pa.ArrowException as error:
            raise QuorankError(f"each column's values must be of one type: {error}") from error
        result = np.zeros(len(table))
        if not len(table):
            return result
        requests, order = self.featurizer.rows(table)
        share = (world.rank, world.ranks) if world else ()
        scores = torch.from_numpy(self.scorer.score_all(requests, adapter, *share))
        scores = world.total(scores) if world else scores
        result[order] = (scores.sigmoid() if self.featurizer.schema.objective.loss == "binary" else scores).numpy()
        return result[self.featurizer.first_rows(table)]
