"""Tables that every rank holds whole, and the initial values of any table."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...data.devices import empty
from ...data.hashing import key_of
from ..ops.fused import adagrad_step
from .layout import Table

_INIT_ROWS = 4096


def initialise(weight: Tensor, table: Table, first_row: int, seed: int) -> None:
    """Fill rows from `first_row` on. A row's values depend on its number, not on the shard that holds it."""
    last_row = first_row + len(weight)
    for start in range(first_row - first_row % _INIT_ROWS, last_row, _INIT_ROWS):
        generator = torch.Generator().manual_seed(key_of(seed, table.name, start))
        chunk = torch.empty(min(_INIT_ROWS, table.rows - start), table.dim).normal_(
            table.mean, table.std, generator=generator
        )
        low, high = max(start, first_row), min(start + _INIT_ROWS, last_row)
        weight.detach()[low - first_row : high - first_row] = chunk[low - start : high - start]


class ReplicatedTables(nn.Module):
    """These tables train by row-wise Adagrad, and a step touches only the rows that it read."""

    def __init__(self, weights: Mapping[str, Tensor], eps: float = 1e-6) -> None:
        super().__init__()
        self.names, self._eps, self._rate = list(weights), eps, 0.0
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        self.weights = nn.ParameterList(weights.values())
        self._accumulators = {name: weight.new_zeros(len(weight)) for name, weight in weights.items()}

    @classmethod
    def create(cls, tables: Sequence[Table], seed: int, device: torch.device, eps: float = 1e-6) -> "ReplicatedTables":
        """Allocate the tables and fill them with the initial values that `seed` gives under any placement."""
        weights = {table.name: empty((table.rows, table.dim), device) for table in tables}
        for table in tables:
            initialise(weights[table.name], table, 0, seed)
        return cls(weights, eps)

    def _named(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.weights.parameters(), strict=True))

    def forward(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Map distinct rows [n] of each table to their values [n, width], skipping tables that `rows` leaves out."""
        return {
            n: functional.embedding(rows[n], weight, sparse=True) for n, weight in self._named().items() if n in rows
        }

    def set_learning_rate(self, rate: float) -> None:
        """Set the rate of the next update."""
        self._rate = rate

    def take_gradients(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the rows of each table that has a gradient, in the order of their lookup, with it. Then forget it."""
        gradients = {}
        for name, weight in self._named().items():
            if weight.grad is not None:
                gradients[name], weight.grad = (weight.grad._indices()[0], weight.grad._values()), None
        return gradients

    def update(self, name: str, rows: Tensor, gradient: Tensor) -> None:
        """Apply a gradient to rows of one table. Only a row whose gradient is zero may repeat another."""
        weight = self.weights[self.names.index(name)].detach()
        adagrad_step(weight, self._accumulators[name], rows, gradient, self._rate, self._eps)

    def state(self) -> dict[str, Tensor]:
        """Return `TABLE.weight` and `TABLE.accumulator`, sharing their memory."""
        state = {}
        for name, weight in self._named().items():
            state |= {f"{name}.weight": weight.detach(), f"{name}.accumulator": self._accumulators[name]}
        return state
