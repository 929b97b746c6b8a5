"""QR embeddings that own their tables, in place of `nn.Embedding` and `nn.EmbeddingBag` in any model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...data.partition import Partition
from ..ops.fused import adagrad_step, distinct_rows, take_product
from ..settings import EmbeddingSettings
from .compose import Composer, pool
from .layout import Demand, FieldLayout, plan_layouts


class QREmbedding(nn.Module):
    """This module embeds the ids in [0, ids) with at most 1/`compression` of a full table's parameters.

    `options` are the `embedding.*` settings `kind`, `combine`, `partition` and `parts`.
    """

    def __init__(self, ids: int, dim: int, compression: float, sparse: bool = False, **options: object) -> None:
        super().__init__()
        settings = EmbeddingSettings.model_validate({"compression": compression, **options})
        demand = Demand("qr", ids, frequent=0)
        (self.layout,) = plan_layouts([demand], dim, settings.model_copy(update={"own_rows": False}))
        self.composer, self.sparse = Composer(self.layout), sparse
        self.weights = nn.ParameterList(torch.normal(t.mean, t.std, (t.rows, t.dim)) for t in self.layout.tables)

    def forward(self, ids: Tensor) -> Tensor:
        """Map ids of any shape to [..., dim]."""
        # Remainders of an id that is out of range would be valid rows.
        torch._assert_async(((ids >= 0) & (ids < self.layout.ids)).all(), "an id is outside the QR embedding")
        pairs = zip(self.layout.partition.split(ids), self.weights, strict=True)
        return self.composer([functional.embedding(rows, weight, sparse=self.sparse) for rows, weight in pairs])


class QREmbeddingBag(nn.Module):
    """This module pools the QR embeddings of each bag of ids.

    Rows are combined per id and then pooled. Pooling each table first would give {0, 5} and {1, 4} one vector.
    """

    def __init__(
        self, ids: int, dim: int, compression: float, mode: str = "mean", sparse: bool = False, **options: object
    ) -> None:
        super().__init__()
        self.embedding, self.mode = QREmbedding(ids, dim, compression, sparse, **options), mode

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        """Map [n] ids and the [bags] offsets at which their bags start to [bags, dim]."""
        return pool(self.embedding(ids), offsets, self.mode)


class QRFeatures(nn.Module):
    """This module embeds F one-hot features by the product of two rows, with all features in one pair of tables.

    It trains itself, on one process, by row-wise Adagrad: call `step` after each backward pass. Its tables are
    buffers, which your optimizer does not see.
    """

    def __init__(self, ids: Sequence[int], dim: int, compression: float, learning_rate: float = 0.05) -> None:
        super().__init__()
        settings = EmbeddingSettings(compression=compression, own_rows=False)
        layouts = plan_layouts([Demand(str(n), n, frequent=0, is_id=False) for n in ids], dim, settings)
        # A feature that stays full has one remainder row, which all its ids share.
        sizes = torch.tensor([(*layout.partition.sizes, 1)[:2] for layout in layouts]).T
        self.limits, self.radices = nn.Buffer(torch.tensor(ids)), nn.Buffer(sizes[1])
        self.first_rows = nn.Buffer(sizes.cumsum(1) - sizes)
        partition = Partition(divisors=(1, 1), sizes=tuple(sizes.sum(1).tolist()))
        tables = FieldLayout(name="", ids=0, dim=dim, partition=partition, combine="product").tables
        self.quotients, self.remainders = (nn.Buffer(torch.normal(t.mean, t.std, (t.rows, dim))) for t in tables)
        self.accumulators = nn.Buffer(torch.zeros(sum(partition.sizes)))
        self.learning_rate = learning_rate
        self._lookups: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

    def forward(self, ids: Tensor) -> Tensor:
        """Map [B, F] ids to [B, F, dim]. In training, remember the rows that were read for `step`."""
        torch._assert_async(((ids >= 0) & (ids < self.limits)).all(), "an id is outside its QR feature")
        quotient = ids.div(self.radices, rounding_mode="trunc")
        all_rows = quotient + self.first_rows[0], ids - quotient * self.radices + self.first_rows[1]
        tables = self.quotients, self.remainders
        accumulators = self.accumulators.split([len(table) for table in tables])
        values, indices = [], []
        for table, accumulator, table_rows in zip(tables, accumulators, all_rows, strict=True):
            rows, inverse = distinct_rows(table_rows.flatten(), len(table))
            values.append(table.index_select(0, rows).requires_grad_(self.training and torch.is_grad_enabled()))
            indices.append(inverse)
            if values[-1].requires_grad:
                self._lookups.append((table, accumulator, rows, values[-1]))
        return take_product(values[0], values[1], indices[0], indices[1]).view(*ids.shape, self.quotients.shape[1])

    def step(self) -> None:
        """Update the rows that were read since the last step."""
        for table, accumulator, rows, values in self._lookups:
            if values.grad is not None:
                adagrad_step(table, accumulator, rows, values.grad, self.learning_rate, 1e-8)
        self._lookups.clear()
