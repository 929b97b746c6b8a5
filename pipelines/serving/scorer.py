"""The scorer in torch, behind validation, `evaluate` and retrieval, and behind ranking on a GPU."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...data.assignment import RowMap
from ...data.batch import Batch, map_tensors
from ...data.catalogue import Catalogue
from ...data.collate import Collator, Field
from ...data.devices import CPU
from ...data.requests import PADDING, Requests, RequestSet
from ...data.schema import ITEM
from ...modules.inputs import Embedded
from ...modules.model import Model
from ...modules.spec import ModelSpec
from .item_cache import ItemCache
from .stored_model import read_row_maps


def build_collator(
    spec: ModelSpec, catalogue: Catalogue, folder: Path, *, device: torch.device = CPU, ranks: int = 1
) -> Collator:
    """Make the collator of the run or export in `folder`, whose files the caller has checked."""
    return collator_of(spec, catalogue, read_row_maps(spec, folder), device, ranks)


def collator_of(
    spec: ModelSpec, catalogue: Catalogue, row_maps: Mapping[str, RowMap], device: torch.device = CPU, ranks: int = 1
) -> Collator:
    """Make a model's collator, given each field's row map."""
    fields = [Field(own.name, spec.features_of(own), own.members, row_maps[own.name]) for own in spec.layouts]
    return Collator(catalogue, fields, spec.has_candidate_rows, spec.schema.statistics is not None, device, ranks)


def positions_per_batch(device: torch.device) -> int:
    """Say how many events and candidates a rank scores at once. A CPU is quickest when they fit its cache."""
    return 1 << 19 if device.type == "cuda" else 1 << 15


def requests_per_batch(spec: ModelSpec, device: torch.device, candidates: int) -> int:
    """Say how many requests of so many candidates a rank scores at once."""
    history = spec.max_history if spec.schema.has_history else 0
    packed = sum(feature.transform is not None for feature in spec.schema.features)
    width = packed + spec.schema.numbers("candidate") / 4 if spec.schema.has_history else packed
    return max(int(positions_per_batch(device) / (history + candidates * max(width / 4, 1))), 1)


class Scorer:
    """A scorer scores by the mean of one model or of an ensemble's, with no dropout, sampling or gradients."""

    def __init__(
        self, models: Sequence[Model], collator: Collator, device: torch.device, cache_items: bool = False
    ) -> None:
        """With `cache_items` it composes each item's vector only once, so the weights must not change."""
        self.models, self.collator, self.device, self.spec = models, collator, device, models[0].spec
        self._caches, self._exported = [], cache_items
        if cache_items and self.spec.schema.has_history:
            shape = collator.catalogue.features[ITEM].size, self.spec.model.dim
            self._caches = [ItemCache(partial(self._compose, model), *shape, device) for model in models]

    def _compose(self, model: Model, items: np.ndarray) -> Tensor:
        lookups, bags, numbers, _ = map_tensors(self.collator.of_items(items), lambda tensor: tensor.to(self.device))
        return model.network.inputs.item_vectors(model.fields(lookups, bags), numbers)

    def item_vectors(self, items: np.ndarray) -> Tensor:
        """Return the [items, width] vectors by which retrieval finds them. An ensemble's stand side by side."""
        with self._evaluating():
            return torch.cat([self._compose(model, items) for model in self.models], 1).float()

    def user_vectors(self, requests: Requests) -> Tensor:
        """Return the [requests, width] vectors whose dot products with those of the items are retrieval's scores."""
        with self._scoring():
            pairs = zip(self.models, self._embedded(requests), strict=True)
            return torch.cat([model.network.users(own) for model, own in pairs], 1).float() / len(self.models)

    def _scoring(self) -> AbstractContextManager[None]:
        return torch.inference_mode() if self._exported else self._evaluating()

    def _embedded(self, requests: Requests) -> list[Embedded]:
        batch = self.collator(requests, look_up_items=not self._caches)
        items = [cache(batch.items.numpy()) for cache in self._caches] or [None] * len(self.models)
        batch = batch if self.device.type == "cpu" else batch.map(lambda tensor: tensor.to(self.device))
        return [model.embed(batch, own) for model, own in zip(self.models, items, strict=True)]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        training = [model for model in self.models if model.training]
        for model in training:
            model.eval()
        try:
            # A fused lookup on a CPU fails under `inference_mode`.
            with torch.no_grad():
                yield
        finally:
            for model in training:
                model.train()

    def embed(self, batch: Batch) -> list[Embedded]:
        """Embed a batch that is on the device, once for each model."""
        with self._evaluating():
            return [model.embed(batch) for model in self.models]

    def score_embedded(self, embedded: Sequence[Embedded], adapt: bool, positioned: bool = False) -> Tensor:
        """Return the [requests, candidates, objectives] scores of what `embed` gave."""
        with self._evaluating():
            return self._mean(embedded, adapt, positioned)

    def score_batch(self, batch: Batch, adapt: bool = True, positioned: bool = False) -> Tensor:
        """Return the [requests, candidates, objectives] scores of a batch that is on the device."""
        return self.score_embedded(self.embed(batch), adapt, positioned)

    def _mean(self, embedded: Sequence[Embedded], adapt: bool, positioned: bool = False) -> Tensor:
        scores = [model.score(own, adapt, positioned) for model, own in zip(self.models, embedded, strict=True)]
        return torch.stack(scores).mean(0) if len(scores) > 1 else scores[0]

    def score(self, requests: Requests, adapt: bool) -> np.ndarray:
        """Return the scores of every candidate, request after request."""
        with self._scoring():
            return self._mean(self._embedded(requests), adapt).cpu().numpy()[requests.candidates != PADDING]

    def score_all(self, requests: RequestSet, adapt: bool, rank: int = 0, ranks: int = 1) -> np.ndarray:
        """Score any number of requests in batches. The candidates of other ranks' shares get 0."""
        scores = np.zeros((len(requests.labels), len(self.spec.schema.objectives)))
        for chosen in filter(len, requests.batches(partial(requests_per_batch, self.spec, self.device), rank, ranks)):
            batch, candidates = requests.take(chosen, self.spec.max_history)
            scores[candidates] = self.score(batch, adapt)
        return scores
