"""Running means of the weights, in which recent steps count most (Shamir and Zhang, 2013)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor

from ...data.devices import empty
from ...modules.embeddings.tables import held_rows

_RECENCY = 4
"""Step t moves the mean by this over t, so the mean spans about the last fifth of the steps, however many they are."""
_STEPS_BETWEEN, _WEIGHTS_A_MOVE = 8, 1 << 25
"""The tables' mean moves once in so many steps, for each so many weights that they have."""
_ROWS_AT_ONCE = 1 << 14


class RunningMean:
    """Between steps the model holds the dense weights' mean, so validation and checkpoints need not know of it.

    During a step it holds the optimizer's own `iterates`.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = list(parameters.values())
        self.iterates = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        self._means = [parameter.detach().clone() for parameter in self._parameters]

    @torch.no_grad()
    def before_step(self, step: int) -> None:
        """Put the mean aside, and the iterates in its place."""
        torch._foreach_copy_(self._means, self._parameters)
        if step:
            torch._foreach_copy_(self._parameters, list(self.iterates.values()))

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        """Put the new iterates aside, and the new mean in their place."""
        torch._foreach_copy_(list(self.iterates.values()), self._parameters)
        torch._foreach_lerp_(self._parameters, self._means, max(1 - _RECENCY / (step + 1), 0.0))


def _copy_of_rows(rows: Tensor) -> Tensor:
    return empty(rows.shape, rows.device).copy_(rows.detach())


def _copy_of(table: Any) -> Tensor:
    """Copy a whole or sharded table, keeping its shards where they are."""
    if not isinstance(table, ShardedTensor):
        return _copy_of_rows(table)
    shards = [Shard(_copy_of_rows(shard.tensor), shard.metadata) for shard in table.local_shards()]
    return ShardedTensor._init_from_local_shards_and_global_metadata(shards, table.metadata())


class TableMean:
    """This is the same mean of the embedding tables, which are too large to be put aside at every step.

    The mean moves every few steps, and takes the tables' place only when `show` asks for it.
    """

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        self.iterates = {name: _copy_of(table) for name, table in tables.items()}
        """These hold the mean during training, and the optimizer's own rows while the mean is shown."""
        self._pairs = [
            (held.detach(), aside)
            for name, table in tables.items()
            for (_, held), (_, aside) in zip(held_rows(table), held_rows(self.iterates[name]), strict=True)
        ]
        weights = sum(table.size().numel() for table in tables.values())
        self._every, self._shown = _STEPS_BETWEEN * (1 + weights // _WEIGHTS_A_MOVE), True
        self._is_latest = False
        """Whether the mean is the latest rows, as it is in the first steps, and so has not been put aside."""

    def show(self, shown: bool) -> None:
        """Put the mean into the model, or the optimizer's own rows back."""
        if shown == self._shown:
            return
        self._shown = shown
        for held, aside in self._pairs:
            if self._is_latest:
                aside.copy_(held)
                continue
            for ours, theirs in zip(held.split(_ROWS_AT_ONCE), aside.split(_ROWS_AT_ONCE), strict=True):
                before = ours.clone()
                ours.copy_(theirs)
                theirs.copy_(before)

    def after_step(self, step: int) -> None:
        """Move the mean, if it is due."""
        weight = min(_RECENCY * self._every / (step + 1), 1.0)
        self._is_latest = step + 1 < _RECENCY * self._every
        if (step + 1) % self._every == 0 and not self._is_latest:
            for held, mean in self._pairs:
                mean.lerp_(held, weight)
