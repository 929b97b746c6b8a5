"""An id's rows, combined into its vector."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.fused import add_taken, take, take_product
from .layout import PATH_WIDTH, FieldLayout


class Composer(nn.Module):
    """A composer combines the rows that an id reads from each of `layout.tables` into its vector.

    Beyond Shi et al.: an id's own row is added last; `features` projects the parts back to `dim`, which is what a
    network's first layer would do with them; and the transformations of `path` are residual.
    """

    def __init__(self, layout: FieldLayout) -> None:
        super().__init__()
        self.combine, self.parts = layout.combine, len(layout.partition.sizes)
        if self.combine == "features":
            self.projection = nn.Linear(self.parts * layout.dim, layout.dim, bias=False)

    def forward(self, rows: Sequence[Tensor]) -> Tensor:
        """Combine one [..., width] tensor for each table into [..., dim]."""
        vector, *others = rows[: self.parts]
        match self.combine:
            case "sum":
                vector = sum(others, start=vector)
            case "product":
                vector = math.prod(others, start=vector)
            case "concat":
                vector = torch.cat([vector, *others], -1)
            case "features":
                vector = self.projection(torch.cat([vector, *others], -1))
            case "path":
                for weights in others:
                    down, up = weights.unflatten(-1, (2, PATH_WIDTH, vector.shape[-1])).unbind(-3)
                    hidden = torch.tanh((down * vector.unsqueeze(-2)).sum(-1, keepdim=True) + 0.5)
                    vector = vector + (hidden * up).sum(-2) / PATH_WIDTH
        return sum(rows[self.parts :], start=vector)

    def gather(self, parts: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """Look up and combine into [n, dim], given each table's [rows, width] values and [n] indices into them."""
        if self.combine != "product" or self.parts != 2:
            return self([take(*part) for part in parts])
        (left, left_ids), (right, right_ids), *own = parts
        vectors = take_product(left, right, left_ids, right_ids)
        return add_taken(vectors, *own[0]) if own else vectors


def pool(vectors: Tensor, offsets: Tensor, mode: str = "mean", indices: Tensor | None = None) -> Tensor:
    """Pool [ids, dim] vectors, or those at `indices`, into the bags that start at `offsets`."""
    indices = torch.arange(len(vectors), device=vectors.device) if indices is None else indices
    return functional.embedding_bag(indices, vectors, offsets, mode=mode)
