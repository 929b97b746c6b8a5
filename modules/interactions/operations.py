"""The operations of a Deep Sparse Network. R is rows, F fields, D `table.dim` and H `table.hidden`."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.fused import Dropout
from ..settings import Operation, TableModelSettings


class _Pairs(nn.Module):
    """The sum of all pairs' element-wise products, as in a factorisation machine."""

    def __init__(self, fields: int, settings: TableModelSettings) -> None:
        super().__init__()
        self.out = nn.Linear(settings.dim, settings.hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.out((x.sum(1).square() - x.square().sum(1)) / 2)


class _Mlp(nn.Module):
    def __init__(self, fields: int, settings: TableModelSettings) -> None:
        super().__init__()
        self.out = nn.Linear(fields * settings.dim, settings.hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(x.flatten(1))


class _Cross(nn.Module):
    """The product of two projections of all fields, which can weigh each pair of fields in its own way."""

    def __init__(self, fields: int, settings: TableModelSettings) -> None:
        super().__init__()
        self.both = nn.Linear(fields * settings.dim, 2 * settings.hidden)

    def forward(self, x: Tensor) -> Tensor:
        return torch.mul(*self.both(x.flatten(1)).chunk(2, 1))


class _SelfAttention(nn.Module):
    def __init__(self, fields: int, settings: TableModelSettings) -> None:
        super().__init__()
        self.project, self.out = nn.Linear(settings.dim, 3 * settings.dim), _Mlp(fields, settings)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.project(x)[:, None].chunk(3, 3)
        return self.out(functional.scaled_dot_product_attention(queries, keys, values)[:, 0] * x)


_OPERATIONS = {"mlp": _Mlp, "pairs": _Pairs, "cross": _Cross, "self_attention": _SelfAttention}


class OperationBlock(nn.Module):
    """Weighs the fields of [R, F, D], and sums the results of the operations to [R, H]."""

    def __init__(self, fields: int, settings: TableModelSettings) -> None:
        super().__init__()
        self.operations = nn.ModuleDict({name: _OPERATIONS[name](fields, settings) for name in settings.operations})
        self.dropout, self.gates = Dropout(settings.dropout), None
        if settings.attention:
            inner = max(fields // 2, 4)
            self.gates = nn.Sequential(nn.Linear(fields, inner), nn.ReLU(), nn.Linear(inner, fields), nn.Sigmoid())

    def forward(self, x: Tensor, operations: Sequence[Operation] | None = None) -> Tensor:
        if self.gates is not None:
            x = x * (2 * self.gates(x.mean(2)))[..., None]
        x = self.dropout(x)
        results = (self.operations[name](x) for name in operations or self.operations)
        return self.dropout(torch.relu(reduce(torch.add, results)))
