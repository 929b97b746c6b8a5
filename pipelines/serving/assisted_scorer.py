"""The scorer of recommendations, which needs torch to search but leaves small batches to the graphs."""

import numpy as np
import torch
from torch import Tensor

from ...data.requests import Requests
from .graph_scorer import GraphScorer, requests_at_once
from .scorer import Scorer


class AssistedScorer(Scorer):
    """This has the models of a `Scorer` on a CPU. Larger batches stay with torch, which has several threads."""

    def __init__(self, scorer: Scorer, graphs: GraphScorer) -> None:
        super().__init__(scorer.models, scorer.collator, scorer.device, cache_items=True)
        self._graphs = graphs

    def _is_small(self, requests: Requests) -> bool:
        return 0 < len(requests) <= requests_at_once(self.spec, requests.candidates.shape[1])

    def user_vectors(self, requests: Requests) -> Tensor:
        if self.spec.retrieves and self._is_small(requests):
            return torch.from_numpy(self._graphs.user_vectors(requests))
        return super().user_vectors(requests)

    def score(self, requests: Requests, adapt: bool) -> np.ndarray:
        return self._graphs.score(requests, adapt) if self._is_small(requests) else super().score(requests, adapt)
