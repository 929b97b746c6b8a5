"""The ranking model: tables, encoder, head and adapter. It does not know where its tables are placed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.batch import Batch, Lookup
from ..data.fields import POPULARITY, USER, Field
from .adapter import Adaptation, Adapter
from .embeddings.compose import Composer, pool
from .embeddings.layout import FieldLayout
from .embeddings.tables import Tables
from .encoders.base import CausalEncoder, History, encoder_class
from .head import Head
from .ops import Dropout, take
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


class RankingModel(nn.Module):
    def __init__(
        self,
        settings: ModelSettings,
        max_history: int,
        fields: Mapping[str, Field],
        layouts: Sequence[FieldLayout],
        tables: Tables,
    ) -> None:
        super().__init__()
        self.tables = tables
        self.network = Network(settings, max_history, layouts)
        self.adapter: Adapter | None = None
        self._table_names = {layout.name: [table.name for table in layout.tables] for layout in layouts}
        of_items = {POPULARITY, *(name for name, field in fields.items() if field.owner == "item")}
        self._roles = {n: "items" if n in of_items else "user" if n == USER else "side" for n in self._table_names}
        self.item_fields = [name for name, role in self._roles.items() if role == "items"]

    def named_state(self) -> dict[str, Tensor]:
        """Dense weights, tables and their accumulators, named alike for every placement. They share our memory."""
        dense = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith("tables.")}
        return dense | {f"tables.{name}": tensor for name, tensor in self.tables.state().items()}

    def compile_dense(self) -> None:
        """Piece by piece, since the number of buckets around them changes from batch to batch."""
        encoder = self.network.encoder
        method = "states" if isinstance(encoder, CausalEncoder) else "forward"
        for module, name in ((encoder, method), (self.network.head, "forward"), (self.adapter, "forward")):
            if module is not None and name not in vars(module):
                setattr(module, name, torch.compile(getattr(module, name), dynamic=True))

    def embed(self, batch: Batch) -> Embedded:
        return self.sum_fields(self.field_vectors(batch.lookups, batch.bags), len(batch.readout))

    def field_vectors(self, lookups: Mapping[str, Lookup], bags: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Of the fields that have lookups."""
        values = self.tables({name: lookup.rows for name, lookup in lookups.items()})
        vectors = {}
        for field, tables in self._table_names.items():
            if tables[0] not in lookups:
                continue
            parts = [(values[table], lookups[table].inverse) for table in tables]
            if field in bags and len(parts) == 1:
                # With nothing to combine, the bag pools straight from the table.
                vectors[field] = pool(parts[0][0], bags[field], places=parts[0][1])
            else:
                vector = cast(Composer, self.network.composers[field]).gather(parts)
                vectors[field] = pool(vector, bags[field]) if field in bags else vector
        return vectors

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


def places_per_batch(device: torch.device) -> int:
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
