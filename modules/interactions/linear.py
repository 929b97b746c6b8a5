"""A sparse linear model: a weight for each value of each feature. R is the candidates of all T requests."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ...data.requests import STATISTICS
from ...data.schema import ITEM, Scope
from ..inputs import Candidates, Embedded
from ..ops.fused import sampled_dot, take
from ..spec import ModelSpec
from .base import Interaction

_ROW_SCOPES: tuple[Scope, ...] = ("candidate", "request", "user")


class SparseInteraction(Interaction):
    """The linear part, and the access to each candidate's features, that the linear model and the DSN share.

    A packed feature has a table of weights. Any other has a vector, which is projected to its weight. An item's id
    and attributes count as one feature.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        schema, settings = spec.schema, spec.table
        self.has_history = schema.has_history
        scopes: dict[str, Scope] = {layout.name: spec.features_of(layout)[0].scope for layout in spec.layouts}
        self.layouts = [layout for layout in spec.layouts if scopes[layout.name] in _ROW_SCOPES or layout.name == ITEM]
        self._scopes: dict[str, Scope] = {layout.name: scopes[layout.name] for layout in self.layouts}
        self._linear = [layout.name for layout in self.layouts if layout.linear]
        reads_numbers = (
            spec.interaction == "dsn" or bool(schema.statistics)
            if settings.numbers == "auto"
            else settings.numbers != "buckets"
        )
        numeric = [f.source for scope in _ROW_SCOPES for f in schema.of(scope) for _ in range(f.numbers)]
        # The statistics follow the candidates' own numbers.
        own = sum(feature.numbers for feature in schema.of("candidate"))
        numeric[own:own] = [STATISTICS] * (schema.numbers("candidate") - own)
        self.numeric_sources = numeric if reads_numbers else []
        # Adagrad's steps ignore a gradient's size, so weights that should be small need a small unit.
        self._unit = schema.l2**-0.5
        self._l2 = 4 * (schema.l2 if settings.l2 == "auto" else settings.l2) * self._unit**2
        self._deep_l2 = settings.deep_l2
        objective, self._columns = schema.objectives[spec.output], slice(4 * spec.output, 4 * spec.output + 4)
        self.bias = nn.Parameter(torch.tensor(objective.prior if objective.loss == "binary" else 0.0))
        self.slopes = nn.Parameter(torch.zeros(len(self.numeric_sources))) if reads_numbers else None
        unpacked = [layout for layout in self.layouts if not layout.members]
        self.projections = nn.ParameterDict({f"of_{f.name}": torch.full((f.dim,), f.dim**-0.5) for f in unpacked})

    def by_row(self, embedded: Embedded, values: Tensor, scope: Scope) -> Tensor:
        """Repeat the values of items or of requests for each of their candidates."""
        rows = embedded.batch.rows
        assert rows is not None
        return values if scope == "candidate" else take(values, rows.items if scope == "item" else rows.requests)

    def field(self, embedded: Embedded, name: str) -> Tensor:
        """Return a field's vectors, as [R * its features, width]."""
        return self.by_row(embedded, embedded.items if name == ITEM else embedded.fields[name], self._scopes[name])

    def numbers(self, embedded: Embedded) -> Tensor:
        """Return [R, numbers]."""
        given = embedded.batch.numbers
        parts = [self.by_row(embedded, given[scope], scope) for scope in _ROW_SCOPES if scope in given]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def weights(self, embedded: Embedded, by_feature: bool) -> list[Tensor]:
        """Return matrices of R rows, whose sum over all columns is the linear part's score without its bias.

        With `by_feature`, each feature has a column of its own.
        """
        weights = []
        if self.slopes is not None and self.numeric_sources:
            numbers = self.numbers(embedded)
            weights.append(numbers * self.slopes if by_feature else (numbers @ self.slopes)[:, None])
        for layout in self.layouts:
            if layout.linear:
                # A value's weight is the sum of 4 columns of its row, since a sharded table's rows are at least 4 wide.
                rows = self.field(embedded, layout.name)[:, self._columns].unflatten(0, (-1, len(layout.members)))
                weights.append(self._unit * (rows.sum(2) if by_feature else rows.flatten(1).sum(1, keepdim=True)))
            elif not layout.members:
                weights.append(self.field(embedded, layout.name) @ self.projections[f"of_{layout.name}"][:, None])
        return weights

    def penalties(self, embedded: Embedded) -> Iterator[Tensor]:
        """Yield each packed value's L2 penalty, spread over its rows so that an epoch applies it once.

        Of a multi-valued feature, the mean of a cell's values is penalised.
        """
        for name, rarity in (embedded.batch.rarity or {}).items():
            vectors, strength = embedded.fields[name], self._l2 if name in self._linear else self._deep_l2
            if vectors.requires_grad and strength:
                yield strength / 2 * (vectors.square().sum(1) * rarity).sum()


class Linear(SparseInteraction):
    """Scores the sum of a candidate's weights, plus with a history the dot product of the user and the candidate.

    The adapter reads those terms, and rescales each for the request.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        features = sum(len(layout.members) or 1 for layout in self.layouts)
        self._terms = len(self.numeric_sources) + features
        self.width = self._terms + (spec.model.dim if self.has_history else 0)

    def patch_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.width,)}

    def candidates(self, embedded: Embedded) -> Candidates:
        rows, parts = embedded.batch.rows, self.weights(embedded, by_feature=True)
        assert rows is not None
        if self.has_history:
            summed = embedded.candidates
            parts.append(summed.vectors if summed.indices is rows.indices else take(summed.vectors, rows.items))
        return Candidates(torch.cat(parts, 1), rows.indices)

    def forward(
        self, users: Tensor, candidates: Candidates, embedded: Embedded, patches: Mapping[str, Tensor]
    ) -> Tensor:
        factors = users.new_ones(users.shape[0], self._terms)
        if self.has_history:
            factors = torch.cat([factors, users], 1)
        if patches:
            factors = factors * (1 + patches["weight"])
        return self.bias + sampled_dot(factors, *candidates)
