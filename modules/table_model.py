"""The model of a wide table: a sparse linear part, and unless it is to stay linear, a Deep Sparse Network."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.batch import Batch
from ..data.table.schema import Schema
from .base_model import Model
from .embeddings.compose import Composer
from .embeddings.layout import FieldLayout
from .embeddings.tables import Tables
from .interactions.operations import Fusion, Interactions
from .ops.fused import take
from .settings import Operation, TableModelSettings


class Structure(NamedTuple):
    """A part of a super-network."""

    operations: Sequence[Operation]
    widths: Tensor
    """[F] how many of each field's dimensions are used."""


class TableNetwork(nn.Module):
    def __init__(self, settings: TableModelSettings, schema: Schema, layouts: Sequence[FieldLayout]) -> None:
        super().__init__()
        self.composers = nn.ModuleDict({layout.name: Composer(layout) for layout in layouts})
        self._linear = {layout.name: len(layout.members) for layout in layouts if layout.linear}
        self._deep = {layout.name: len(layout.members) for layout in layouts if not layout.linear}
        self.deep_features = [
            schema.fitted[m].feature for layout in layouts if not layout.linear for m in layout.members
        ]
        target, self._dim = schema.target, settings.dim
        prior = target.prior if target.task == "binary" else 0.0
        # Adagrad's steps ignore a gradient's size, so weights that should be small need a small unit.
        self.unit = schema.l2**-0.5
        self.bias = nn.Parameter(torch.tensor(prior))
        self.slopes = nn.Parameter(torch.zeros(len(schema.knots))) if settings.reads_numbers else None
        self.head = Fusion(settings) if self._deep else None
        if self._deep:
            narrow = [layout for layout in layouts if not layout.linear and layout.dim != settings.dim]
            self.widen = nn.ParameterDict(
                {f.name: torch.randn(len(f.members), f.dim, settings.dim) * f.dim**-0.5 for f in narrow}
            )
            sources = [feature.source if feature.buckets else None for feature in self.deep_features]
            pairs = [
                (n, sources.index(s)) for n, s in enumerate(schema.knots) if s in sources and settings.reads_numbers
            ]
            self.numeric = nn.Buffer(torch.tensor(pairs, dtype=torch.long).view(-1, 2), persistent=False)
            self.directions = nn.Parameter(0.3 * torch.randn(len(pairs), settings.dim))
            self.interactions = Interactions(len(sources), settings)

    def linear(self, vectors: Mapping[str, Tensor], numbers: Tensor) -> Tensor:
        """[R]. A value's weight is the sum of its row, since a sharded table's rows are at least 4 wide."""
        total = self.bias.expand(len(numbers)) if self.slopes is None else self.bias + numbers @ self.slopes
        for name, fields in self._linear.items():
            total = total + self.unit * vectors[name].view(len(numbers), 4 * fields).sum(1)
        return total

    def deep(self, vectors: Mapping[str, Tensor], numbers: Tensor, structure: Structure | None) -> Tensor:
        """[R, H]."""
        groups = []
        for name, fields in self._deep.items():
            x = vectors[name].view(len(numbers), fields, vectors[name].shape[1])
            groups.append(torch.einsum("rfw,fwd->rfd", x, self.widen[name]) if name in self.widen else x)
        x = torch.cat(groups, 1) if len(groups) > 1 else groups[0]
        if len(self.directions):
            x = x.index_add(1, self.numeric[:, 1], (numbers[:, self.numeric[:, 0], None] * self.directions).to(x.dtype))
        if structure is None:
            return self.interactions(x)
        kept = torch.arange(self._dim) < structure.widths[:, None]
        return self.interactions(x * kept.to(x.device, non_blocking=True), structure.operations)


class TableModel(Model):
    def __init__(
        self, settings: TableModelSettings, schema: Schema, layouts: Sequence[FieldLayout], tables: Tables
    ) -> None:
        super().__init__(layouts, tables)
        self.network = TableNetwork(settings, schema, layouts)
        self.settings, self.target = settings, schema.target
        self.structure: Structure | None = None
        """What a super-network is to be judged as. By default it is whole."""
        self._l2 = schema.l2 if settings.l2 == "auto" else settings.l2
        self._linear = {layout.name for layout in layouts if layout.linear}

    def adapted_shapes(self) -> tuple[int, dict[str, tuple[int, ...]]]:
        return self.settings.hidden, cast(Fusion, self.network.head).patch_shapes()

    def _dense_parts(self) -> list[tuple[nn.Module | None, str]]:
        return [(getattr(self.network, "interactions", None), "forward"), (self.network.head, "forward")]

    def _random_structure(self) -> Structure:
        """Each operation and each field is whole about half of the time."""
        kept: list[Operation] = [name for name in self.settings.operations if torch.rand(()) < 0.5]
        options = torch.tensor([*self.settings.widths, *[self.settings.dim] * len(self.settings.widths)])
        return Structure(kept, options[torch.randint(len(options), (len(self.network.deep_features),))])

    def _score(self, vectors: Mapping[str, Tensor], batch: Batch, adapt: bool) -> Tensor:
        assert batch.numbers is not None
        scores = take(self.network.linear(vectors, batch.numbers).float()[:, None], batch.candidates)[..., 0]
        if self.network.head is None:
            return scores
        structure = self._random_structure() if self.training and self.settings.supernet else self.structure
        hidden = self.network.deep(vectors, batch.numbers, structure)
        rows, patches = take(hidden, batch.candidates), {}
        if adapt and self.adapter:
            adaptation = self.adapter(hidden, batch.candidates, batch.mask)
            rows, patches = adaptation.modulate(rows, torch.arange(len(rows), device=rows.device)), adaptation.patches
        return scores + self.network.head(rows, patches).float()

    def forward(self, batch: Batch, adapt: bool = True) -> Tensor:
        """[T, C] logits, or predictions of a numeric label in its own units."""
        scores = self._score(self.field_vectors(batch.lookups, batch.bags), batch, adapt)
        return scores if self.target.task == "binary" else self.target.mean + self.target.std * scores.double()

    def summed_loss(self, batch: Batch) -> Tensor:
        """A value's penalty is spread over its rows, so that an epoch applies it once however rare the value is."""
        vectors = self.field_vectors(batch.lookups, batch.bags)
        scores = self._score(vectors, batch, adapt=True)
        if self.target.task == "binary":
            losses = functional.binary_cross_entropy_with_logits(scores, batch.labels.float(), reduction="none")
        else:
            # This has the curvature of a log loss at even odds, so that the same penalties suit both.
            losses = (scores - ((batch.labels - self.target.mean) / self.target.std).float()).square() / 8
        loss = (losses * batch.mask).sum()
        for name, vector in vectors.items():
            strength = 4 * self._l2 * self.network.unit**2 if name in self._linear else self.settings.deep_l2
            if vector.requires_grad and strength and batch.rarity:
                loss = loss + strength / 2 * (vector.square().sum(1) * batch.rarity[name]).sum()
        return loss
