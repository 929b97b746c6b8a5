"""The model of a log: tables, encoder, head and adapter. It does not know where its tables are placed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.batch import Batch
from ..data.schema import POPULARITY, USER, Field
from .adapter import Adaptation
from .base_model import Model
from .embeddings.compose import Composer
from .embeddings.layout import FieldLayout
from .embeddings.tables import Tables
from .encoders.base import CausalEncoder, History, encoder_class
from .interactions.mlp import Head
from .ops.fused import Dropout, take
from .settings import ModelSettings


class Embedded(NamedTuple):
    items: Tensor
    """[U, D] an item's id and attributes, summed."""
    user: Tensor
    """[T, D] the user's id, or zeros."""
    side: Tensor
    """[T, D] the user's attributes and the context, summed, or zeros."""


class Network(nn.Module):
    """The dense part of the base model."""

    def __init__(self, settings: ModelSettings, max_history: int, layouts: Sequence[FieldLayout]) -> None:
        super().__init__()
        self.composers = nn.ModuleDict({layout.name: Composer(layout) for layout in layouts})
        self.encoder = encoder_class(settings.encoder)(settings, max_history)
        self.head = Head(settings)
        self.no_history = nn.Parameter(torch.zeros(1, settings.dim))
        self.dropout = Dropout(settings.dropout)

    def forward(self, embedded: Embedded, batch: Batch, adaptation: Adaptation | None) -> Tensor:
        states = []
        for bucket in batch.buckets:
            vectors = self.dropout(take(embedded.items, bucket.items))
            if adaptation is not None:
                vectors = adaptation.modulate(vectors, bucket.targets)
            history = History(vectors, bucket.lengths, bucket.items, take(embedded.user, bucket.targets))
            if batch.shared:
                assert isinstance(self.encoder, CausalEncoder)
                states.append(self.encoder.states(history, last_only=False).flatten(0, 1))
            else:
                states.append(self.encoder(history))
        users = take(torch.cat([*states, self.no_history]), batch.readout) + embedded.side
        if embedded.user.requires_grad:
            # A rank whose batch has no history must still join the sharded user table's backward exchange.
            users = users + 0 * embedded.user
        return self.head(users, embedded.items, batch.candidates, adaptation.patches if adaptation else {})


class RankingModel(Model):
    def __init__(
        self,
        settings: ModelSettings,
        max_history: int,
        fields: Mapping[str, Field],
        layouts: Sequence[FieldLayout],
        tables: Tables,
    ) -> None:
        super().__init__(layouts, tables)
        self.network, self._settings = Network(settings, max_history, layouts), settings
        of_items = {POPULARITY, *(name for name, field in fields.items() if field.owner == "item")}
        self._roles = {n: "items" if n in of_items else "user" if n == USER else "side" for n in self._table_names}
        self.item_fields = [name for name, role in self._roles.items() if role == "items"]

    def adapted_shapes(self) -> tuple[int, dict[str, tuple[int, ...]]]:
        return self._settings.dim, self.network.head.patch_shapes()

    def _dense_parts(self) -> list[tuple[nn.Module | None, str]]:
        encoder = self.network.encoder
        return [
            (encoder, "states" if isinstance(encoder, CausalEncoder) else "forward"),
            (self.network.head, "forward"),
        ]

    def embed(self, batch: Batch) -> Embedded:
        return self.sum_fields(self.field_vectors(batch.lookups, batch.bags), len(batch.readout))

    def sum_fields(self, vectors: Mapping[str, Tensor], targets: int) -> Embedded:
        sums: dict[str, Tensor] = {}
        for field, vector in vectors.items():
            role = self._roles[field]
            sums[role] = sums[role] + vector if role in sums else vector
        zeros = sums["items"].new_zeros(1, sums["items"].shape[1]).expand(targets, -1)
        return Embedded(sums["items"], sums.get("user", zeros), sums.get("side", zeros))

    def score(self, embedded: Embedded, batch: Batch, adapt: bool) -> Tensor:
        adaptation = self.adapter(embedded.items, batch.candidates, batch.mask) if adapt and self.adapter else None
        return self.network(embedded, batch, adaptation)

    def forward(self, batch: Batch, adapt: bool = True) -> Tensor:
        """Return [T, C] logits. Those outside `batch.mask` mean nothing."""
        return self.score(self.embed(batch), batch, adapt)

    def summed_loss(self, batch: Batch) -> Tensor:
        return summed_loss(self(batch), batch, self._settings.loss)


def positions_per_batch(device: torch.device) -> int:
    """History positions and candidates that a rank scores at once. A CPU is quickest when they fit its cache."""
    return 1 << 19 if device.type == "cuda" else 1 << 15


def summed_loss(scores: Tensor, batch: Batch, kind: str) -> Tensor:
    """The sum over targets. Every target weighs the same, however many candidates or positives it has."""
    if kind == "bce":
        losses = functional.binary_cross_entropy_with_logits(scores, batch.labels, reduction="none")
        weights = batch.mask.float()
    else:
        losses = -scores.masked_fill(~batch.mask, -1e9).log_softmax(1)
        weights = batch.labels
    return (losses * (weights / weights.sum(1, keepdim=True).clamp(min=1))).sum()
