"""Embedding tables behind one interface. Both placements start alike and train by row-wise Adagrad."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batch import Lookup
from .codes import CodedTable
from .exchange import Exchange
from .replicated import ReplicatedTables


def held_rows(tensor: Any) -> list[tuple[int, Tensor]]:
    """Return the parts of a whole or sharded tensor that this rank holds, each with the number of its first row."""
    if not hasattr(tensor, "local_shards"):
        return [(0, tensor)]
    return [(shard.metadata.shard_offsets[0], shard.tensor) for shard in tensor.local_shards()]


class Tables(nn.Module):
    """This module puts a model's replicated and sharded tables behind one lookup.

    Only replicated tables are registered as parameters, so `.to()` never sees a shard.
    """

    def __init__(
        self, replicated: ReplicatedTables, exchange: Exchange | None = None, coded: CodedTable | None = None
    ) -> None:
        """A lone rank needs an `exchange` only if it has shards."""
        super().__init__()
        self.replicated, self.coded, self._exchange = replicated, coded, exchange
        self._groups = [replicated, exchange.shards] if exchange and exchange.shards else [replicated]
        self._frozen = False

    def freeze(self, frozen: bool) -> None:
        """Stop or resume the training of all tables."""
        self._frozen = frozen
        self.requires_grad_(not frozen)

    def forward(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Map distinct rows [n] of each table that is not sharded to their values [n, width]."""
        found = self.replicated(rows)
        return found if self.coded is None else found | self.coded(rows)

    def look_up(self, lookups: Mapping[str, Lookup]) -> dict[str, Tensor]:
        """Return the values of any tables' rows. Every rank must call this."""
        found = self({name: lookup.rows for name, lookup in lookups.items()})
        if self._exchange is None or not lookups:
            return found
        return found | self._exchange.look_up(lookups, torch.is_grad_enabled() and not self._frozen)

    def expect(self, lookups: Mapping[str, Lookup]) -> None:
        """Start sending the ids of the next training step. Every rank must call this."""
        if self._exchange is not None:
            self._exchange.expect(lookups, not self._frozen)

    def set_learning_rate(self, rate: float) -> None:
        """Set the rate of every table's next update. Call it before the forward pass."""
        for group in self._groups:
            group.set_learning_rate(rate)

    def step(self, dense: Sequence[Tensor] = ()) -> None:
        """After the backward pass, update every table by the sum of all ranks' gradients.

        The `dense` gradients travel with them, and are summed in place. Every rank must call this.
        """
        if self._exchange is not None:
            self._exchange.step(dense)
            return
        for name, (rows, gradient) in self.replicated.take_gradients().items():
            self.replicated.update(name, rows, gradient)

    def state(self) -> dict[str, Tensor]:
        """Return every table's `TABLE.weight` and `TABLE.accumulator`, sharing their memory."""
        return {name: tensor for group in self._groups for name, tensor in group.state().items()}
