"""From the rows that a batch looked up to vectors. `data.batch` defines T, C, R, U and E, and D is `model.dim`."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.batch import Batch, Bucket, Lookup
from ..data.requests import RANK_BOUND
from ..data.schema import PREFIXES, USER
from .embeddings.compose import Composer, pool
from .ops.fused import take
from .spec import ModelSpec

_PIECES = 8
"""A number's vector is linear in each of so many equal pieces of its rank."""
_PIECE = 2 * RANK_BOUND / _PIECES


class Candidates(NamedTuple):
    """This holds the candidates' vectors, each stored once however many requests share it."""

    vectors: Tensor
    """[N, width]."""
    indices: Tensor
    """[T, C] among the N."""

    def padded(self) -> Tensor:
        """Return them as [T, C, width]."""
        return take(self.vectors, self.indices)


class Embedded(NamedTuple):
    """This holds a batch as vectors. A sum to which the model has no feature to add is zero."""

    batch: Batch
    fields: Mapping[str, Tensor]
    """By field, a vector for each of its ids or bags."""
    items: Tensor
    """[U, D] the sum of an item's id and attributes."""
    events: Tensor | None
    """[E, D] the sum of an event's features, if it has any."""
    user: Tensor
    """[T, D] the user's id."""
    context: Tensor
    """[T, D] the sum of the user's attributes and the request's features."""
    candidates: Candidates
    """The sum of a candidate's item and features, D wide."""

    def events_of(self, bucket: Bucket) -> Tensor:
        """Return the [S, L, D] vectors of a bucket's events, each the sum of its item and its features."""
        vectors = take(self.items, bucket.items)
        return vectors if self.events is None or bucket.events is None else vectors + take(self.events, bucket.events)

    def histories(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each request's [T, L, D] events, their [T, L] items and its length, if no sequence is shared."""
        buckets, readout = self.batch.buckets, self.batch.readout
        width = max([bucket.items.shape[1] for bucket in buckets] or [1])
        vectors, items = [self.events_of(bucket) for bucket in buckets], [bucket.items for bucket in buckets]
        if len(buckets) > 1:
            vectors = [functional.pad(own, (0, 0, 0, width - own.shape[1])) for own in vectors]
            items = [functional.pad(own, (0, width - own.shape[1])) for own in items]
        events = torch.cat([*vectors, self.items.new_zeros(1, width, self.items.shape[1])])
        return (
            take(events.flatten(1), readout).unflatten(1, (width, -1)),
            torch.cat([*items, readout.new_zeros(1, width)])[readout],
            torch.cat([*(bucket.lengths for bucket in buckets), readout.new_zeros(1)])[readout],
        )


class PiecewiseLinear(nn.Module):
    """This module embeds ranks so that near values get near vectors. The median and a missing value get 0."""

    def __init__(self, numbers: int, dim: int, std: float = 0.05) -> None:
        super().__init__()
        self.starts = nn.Buffer(_PIECE * torch.arange(_PIECES // 2)[:, None], persistent=False)
        self.slopes = nn.Parameter(std * torch.randn(numbers, 1, dim).repeat(1, _PIECES, 1))

    def forward(self, ranks: Tensor) -> Tensor:
        """Map [n, numbers] ranks to [n, D]."""
        # Mirrored, the pieces below 0 are like those above, so all share their bounds. With the numbers innermost,
        # the loops are long enough to vectorise.
        ramps = (torch.cat([ranks, -ranks], 1)[:, None] - self.starts).clamp(0, _PIECE)
        below, above = self.slopes.chunk(2, 1)
        return ramps.flatten(1) @ torch.cat([above, -below.flip(1)]).transpose(0, 1).flatten(0, 1)


class Projection(nn.Module):
    """This module maps a feature's whitened vectors to the model's width. A missing vector gives 0."""

    def __init__(self, width: int, dim: int, std: float = 0.05) -> None:
        super().__init__()
        self.weight = nn.Parameter(std * width**-0.5 * torch.randn(width, dim))

    def forward(self, vectors: Tensor) -> Tensor:
        """Map [n, width] vectors to [n, D]."""
        return vectors.float() @ self.weight


class Inputs(nn.Module):
    """This module composes each field's vectors from its rows, and adds up those of one scope."""

    def __init__(self, spec: ModelSpec, candidate_numbers: bool = True) -> None:
        """Without `candidate_numbers`, those are left to the interaction."""
        super().__init__()
        self.composers = nn.ModuleDict({layout.name: Composer(layout) for layout in spec.layouts})
        self._tables = {layout.name: [table.name for table in layout.tables] for layout in spec.layouts}
        self._dim = spec.model.dim
        # The tables that a sparse interaction has for packed features are of other widths.
        summed = [layout for layout in spec.layouts if not (layout.members and spec.sparse)]
        self._scopes = {layout.name: spec.features_of(layout)[0].scope for layout in summed if layout.name != USER}
        self._members = {layout.name: len(layout.members) for layout in summed}
        counts = {s: spec.schema.numbers(s) for s in PREFIXES if candidate_numbers or s != "candidate"}
        self.numbers = nn.ModuleDict(
            {scope: PiecewiseLinear(count, self._dim) for scope, count in counts.items() if count and summed}
        )
        vectors = [feature for feature in spec.schema.features if feature.width]
        self._vector_keys = {feature.name: feature.vector_key for feature in vectors}
        self.projections = nn.ModuleDict({feature.name: Projection(feature.width, self._dim) for feature in vectors})

    def compose(
        self, values: Mapping[str, Tensor], lookups: Mapping[str, Lookup], bags: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Compose the vectors of the fields that have lookups, from the `values` of their tables' rows."""
        vectors = {}
        for field, tables in self._tables.items():
            if tables[0] not in lookups:
                continue
            parts = [(values[table], lookups[table].inverse) for table in tables]
            if field in bags and len(parts) == 1:
                # With nothing to combine, the bag pools straight from the table.
                vectors[field] = pool(parts[0][0], bags[field], indices=parts[0][1])
            else:
                vector = cast(Composer, self.composers[field]).gather(parts)
                vectors[field] = pool(vector, bags[field]) if field in bags else vector
        return vectors

    def item_vectors(self, fields: Mapping[str, Tensor], numbers: Mapping[str, Tensor]) -> Tensor:
        """Return the [U, D] sums of items' fields and numbers."""
        return self._sums(self._with_projections(fields, numbers), numbers)["item"]

    def _with_projections(self, fields: Mapping[str, Tensor], numbers: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Add each vector feature's projection to its field, which so far says only whether the vector is missing."""
        keys = {name: key for name, key in self._vector_keys.items() if name in fields}
        return {**fields, **{name: fields[name] + self.projections[name](numbers[key]) for name, key in keys.items()}}

    def _sums(self, fields: Mapping[str, Tensor], numbers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Add up the given fields and numbers by scope."""
        sums: dict[str, Tensor] = {}
        for field, vectors in fields.items():
            if scope := self._scopes.get(field):
                vectors = (
                    vectors.unflatten(0, (-1, members)).sum(1) if (members := self._members[field]) > 1 else vectors
                )
                sums[scope] = sums[scope] + vectors if scope in sums else vectors
        for scope, ranks in numbers.items():
            if scope in self.numbers:
                sums[scope] = sums.get(scope, 0) + self.numbers[scope](ranks)
        return sums

    def forward(self, batch: Batch, fields: Mapping[str, Tensor], items: Tensor | None = None) -> Embedded:
        """Embed a batch whose fields are composed. `items` stands in for the fields and numbers of its items."""
        fields = self._with_projections(fields, batch.numbers)
        sums, zero = self._sums(fields, batch.numbers), torch.zeros(1, self._dim, device=batch.mask.device)
        nobody = zero.expand(batch.readout.shape[0], -1)
        items = sums.get("item", zero) if items is None else items
        context = sums.get("user", nobody)
        if "request" in sums:
            context = context + sums["request"]
        candidates = Candidates(items, batch.candidates)
        if batch.rows is not None and "candidate" in sums:
            candidates = Candidates(take(items, batch.rows.items) + sums["candidate"], batch.rows.indices)
        return Embedded(batch, fields, items, sums.get("event"), fields.get(USER, nobody), context, candidates)
