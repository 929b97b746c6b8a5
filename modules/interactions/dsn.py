"""A Deep Sparse Network. R is the candidates of all T requests, F fields, and H is `table.hidden`.

4Paradigm published only an outline of theirs. This one follows it: a width for each field, attention over the fields,
then several operations whose results are fused. The outline has no history; ours joins it in at the fusion.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..inputs import Candidates, Embedded
from ..ops.fused import take
from ..settings import Operation
from ..spec import ModelSpec
from .linear import SparseInteraction
from .operations import OperationBlock


class Structure(NamedTuple):
    """A part of a super-network."""

    operations: Sequence[Operation]
    widths: Tensor
    """[F] how many of each field's dimensions are used."""


class DeepSparseNetwork(SparseInteraction):
    """Scores the linear part plus the network. With no field wider than 0, it is the linear part alone."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._settings = settings = spec.table
        self._deep = [layout for layout in self.layouts if not layout.linear]
        self.deep_features = [feature for layout in self._deep for feature in spec.features_of(layout)]
        self.structure: Structure | None = None
        """What a super-network is to be judged as. By default it is whole."""
        self.width = settings.hidden
        if not self._deep:
            return
        self.first = nn.Linear(settings.hidden, max(settings.hidden // 2, 1))
        self.second = nn.Linear(self.first.out_features, 1, bias=False)
        others = [layout for layout in self._deep if layout.dim != settings.dim]
        self.widen = nn.ParameterDict(
            {f.name: torch.randn(len(f.members) or 1, f.dim, settings.dim) * f.dim**-0.5 for f in others}
        )
        # A number moves its own field's vector along a direction.
        sources = [None if f.transform and not f.transform.buckets else f.source for f in self.deep_features]
        pairs = [(n, sources.index(source)) for n, source in enumerate(self.numeric_sources) if source in sources]
        self.numeric = nn.Buffer(torch.tensor(pairs, dtype=torch.long).view(-1, 2), persistent=False)
        self.directions = nn.Parameter(0.3 * torch.randn(len(pairs), settings.dim))
        self.block = OperationBlock(len(sources), settings)
        if self.has_history:
            self.history = nn.Linear(spec.model.dim, settings.hidden)

    def patch_shapes(self) -> dict[str, tuple[int, ...]]:
        if not self._deep:
            return {}
        inner = self.first.out_features
        return {"weight1": tuple(self.first.weight.shape), "bias1": (inner,), "weight2": (inner,), "bias2": (1,)}

    def _random_structure(self) -> Structure:
        """Each operation and each field is whole about half of the time."""
        settings = self._settings
        kept: list[Operation] = [name for name in settings.operations if torch.rand(()) < 0.5]
        options = torch.tensor([*settings.widths, *[settings.dim] * len(settings.widths)])
        return Structure(kept, options[torch.randint(len(options), (len(self.deep_features),))])

    def _moved(self, x: Tensor, numbers: Tensor) -> Tensor:
        """Add each of [R, n] numbers times its direction to its field of [R, F, D]."""
        if not torch.jit.is_tracing():
            return x.index_add(1, self.numeric[:, 1], (numbers[..., None] * self.directions).to(x.dtype))
        # ONNX has no `index_add`.
        fields = torch.arange(len(self.deep_features))
        placed = (self.numeric[:, 1:] == fields).float()[..., None] * self.directions[:, None]
        return x + (numbers @ placed.flatten(1)).view(-1, len(fields), self._settings.dim)

    def candidates(self, embedded: Embedded) -> Candidates:
        """Return the [R, H] results of the operations."""
        rows = embedded.batch.rows
        assert rows is not None
        if not self._deep:
            return Candidates(self.bias.new_zeros(rows.items.shape[0], self.width), rows.indices)
        structure = self._random_structure() if self.training and self._settings.supernet else self.structure
        groups = []
        for layout in self._deep:
            x = self.field(embedded, layout.name).unflatten(0, (-1, len(layout.members) or 1))
            if layout.name in self.widen:
                # Each field has a matrix of its own. onnxruntime is slow at the einsum that would say so.
                x = (x.transpose(0, 1) @ self.widen[layout.name]).transpose(0, 1)
            groups.append(x)
        x = torch.cat(groups, 1) if len(groups) > 1 else groups[0]
        if len(self.directions):
            x = self._moved(x, self.numbers(embedded)[:, self.numeric[:, 0]])
        if structure is None:
            return Candidates(self.block(x), rows.indices)
        kept = torch.arange(self._settings.dim) < structure.widths[:, None]
        return Candidates(self.block(x * kept.to(x.device, non_blocking=True), structure.operations), rows.indices)

    def forward(
        self, users: Tensor, candidates: Candidates, embedded: Embedded, patches: Mapping[str, Tensor]
    ) -> Tensor:
        rows = embedded.batch.rows
        assert rows is not None
        linear = sum(self.weights(embedded, by_feature=False), start=self.bias.expand(rows.items.shape[0], 1))
        scores = take(linear.float(), rows.indices)[..., 0]
        if not self._deep:
            return scores
        results = candidates.padded()
        if self.has_history:
            products = users[:, None] * embedded.candidates.padded()
            results, scores = results + self.history(products).relu(), scores + products.sum(2)
        hidden = self.first(results)
        if not patches:
            return scores + self.second(hidden.relu())[..., 0]
        patch = (self.first.weight * patches["weight1"]).transpose(1, 2)
        hidden = (hidden + results @ patch + patches["bias1"][:, None]).relu()
        change = hidden @ (self.second.weight * patches["weight2"])[..., None]
        return scores + ((self.second(hidden) + change)[..., 0] + patches["bias2"])
