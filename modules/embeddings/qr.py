"""QR embeddings that own their tables, in place of `nn.Embedding` and `nn.EmbeddingBag` in any model."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..settings import EmbeddingSettings
from .compose import Composer, pool
from .layout import Demand, plan_layouts


class QREmbedding(nn.Module):
    """Maps ids of any shape in [0, ids) to [..., dim], with at most 1/`compression` of a full table's parameters.

    `options` are the `embedding.*` settings `kind`, `combine`, `partition` and `parts`.
    """

    def __init__(self, ids: int, dim: int, compression: float, sparse: bool = False, **options: object) -> None:
        super().__init__()
        settings = EmbeddingSettings.model_validate({"compression": compression, "combine": "product", **options})
        demand = Demand("qr", ids, frequent=0)
        (self.layout,) = plan_layouts([demand], dim, settings.model_copy(update={"own_rows": False}))
        self.composer, self.sparse = Composer(self.layout), sparse
        self.weights = nn.ParameterList(torch.normal(t.mean, t.std, (t.rows, t.dim)) for t in self.layout.tables)

    def forward(self, ids: Tensor) -> Tensor:
        # Remainders of an id that is out of range would be valid rows.
        torch._assert_async(((ids >= 0) & (ids < self.layout.ids)).all(), "an id is outside the QR embedding")
        pairs = zip(self.layout.partition.split(ids), self.weights, strict=True)
        return self.composer([functional.embedding(rows, weight, sparse=self.sparse) for rows, weight in pairs])


class QREmbeddingBag(nn.Module):
    """Maps flat ids and the offsets of their bags to [bags, dim].

    Rows are combined per id and then pooled. Pooling each table first would give {0, 5} and {1, 4} one vector.
    """

    def __init__(
        self, ids: int, dim: int, compression: float, mode: str = "mean", sparse: bool = False, **options: object
    ) -> None:
        super().__init__()
        self.embedding, self.mode = QREmbedding(ids, dim, compression, sparse, **options), mode

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return pool(self.embedding(ids), offsets, self.mode)
