"""An exported model, for scoring raw rows inside one process: a wide table's, or one for each impression."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..data.errors import QuorankError
from ..data.featurizer.few_rows import FewRows, as_cells, columns_of
from ..data.requests import Requests, RequestSet
from .serving.exported_model import Blend, ExportedModel
from .serving.onnx_inputs import onnx_inputs

if TYPE_CHECKING:
    from .runtime.world import World

Rows = pa.Table | pa.RecordBatch | Sequence[Mapping[str, Any]]
_FEW_ROWS, _FEW_ARROW_ROWS = 2048, 256
"""Beyond so many, Arrow's calls are worth what they cost."""


class FeaturizedRows(NamedTuple):
    """These rows are ready to be scored."""

    requests: Requests | RequestSet
    places: np.ndarray | slice
    """Which of the requests' candidates each row became."""


class TableRanker(ExportedModel):
    """A table ranker scores rows that have the columns given to `prepare`. Threads may share one."""

    def score(
        self, rows: Rows, adapter: bool = True, world: World | None = None, *, blend: Blend | None = None
    ) -> np.ndarray:
        """Return each row's probability or predicted number, or for logged requests a logit that orders them.

        With a `blend`, return the weighted sum of the labels' predictions. Give a request's rows in one call. The
        ranks of a `world` share the work, and must all be given the same rows.
        """
        return self.blended(self._scores(self.featurize(rows), adapter, world), blend)

    def predict(
        self, rows: Rows, adapter: bool = True, world: World | None = None, *, blend: Blend | None = None
    ) -> dict[str, np.ndarray]:
        """Return that `score`, and each label's probability or predicted number as `score_LABEL`."""
        return self._columns(self._scores(self.featurize(rows), adapter, world), blend)

    def featurize(self, rows: Rows) -> FeaturizedRows:
        """Check and encode the rows of one call of `predict`."""
        listed = isinstance(rows, Sequence)
        rows = rows if listed else self._arrow(rows)
        if not len(rows):
            return FeaturizedRows(RequestSet.without_history(np.zeros(0, np.int64), np.zeros(0), {}), slice(None))
        few = self.featurizer.packed is not None and len(rows) <= (_FEW_ROWS if listed else _FEW_ARROW_ROWS)
        if few and (requests := self._few_rows(rows)):
            return FeaturizedRows(requests, slice(None))
        return self._as_a_file(rows)

    def predict_featurized(
        self, calls: Sequence[FeaturizedRows], adapter: bool = True, *, blend: Blend | None = None
    ) -> list[dict[str, np.ndarray]]:
        """Return what `predict` would for each thing that `featurize` gave. Those of few rows are scored together."""
        few = {number: own.requests for number, own in enumerate(calls) if isinstance(own.requests, Requests)}
        scores = dict(zip(few, self._score_together(list(few.values()), adapter), strict=True))
        return [
            self._columns(scores[number].astype(np.float64) if number in few else self._scores(own, adapter), blend)
            for number, own in enumerate(calls)
        ]

    def onnx_inputs(self, rows: Rows, adapter: bool = True) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Encode a wide table's rows as the inputs of `model.onnx`. Also find each row among its flattened scores."""
        if self.featurizer.packed is None:
            raise QuorankError("this model is of a log; give lists of candidates to Ranker.onnx_inputs")
        every, places = self._as_a_file(rows)
        assert isinstance(every, RequestSet)
        requests = every.take(np.arange(len(every)), 0)[0]
        inputs = onnx_inputs(self.manifest.spec, requests, adapter, lambda _: np.zeros(0))
        return inputs, np.flatnonzero(requests.candidates >= 0)[places]

    @cached_property
    def _few_rows(self) -> FewRows:
        return FewRows(self.featurizer)

    def _arrow(self, rows: Rows) -> pa.Table:
        if isinstance(rows, Sequence):
            columns = columns_of(rows, list(dict.fromkeys(chain.from_iterable(rows))))
            rows = {name: as_cells(own, name, self.featurizer.schema.missing) for name, own in columns.items()}
        try:
            return rows if isinstance(rows, pa.Table) else pa.table(rows)
        except pa.ArrowException as error:
            raise QuorankError(f"each column's values must be of one type: {error}") from error

    def _as_a_file(self, rows: Rows) -> FeaturizedRows:
        table = self._arrow(rows)
        requests, order = self.featurizer.rows(table)
        places = np.zeros(len(table), np.int64)
        places[order] = np.arange(len(order))
        return FeaturizedRows(requests, places[self.featurizer.first_rows(table)])

    def _scores(self, rows: FeaturizedRows, adapter: bool, world: World | None = None) -> np.ndarray:
        """Return [rows, objectives]. A few rows are not worth sharing out."""
        if isinstance(rows.requests, Requests):
            return self.ranking_scorer.score(rows.requests, adapter).astype(np.float64)
        if world is None or world.ranks == 1:
            return self.ranking_scorer.score_all(rows.requests, adapter)[rows.places]
        import torch

        share = self.ranking_scorer.score_all(rows.requests, adapter, world.rank, world.ranks)
        return world.total(torch.from_numpy(share)).numpy()[rows.places]
