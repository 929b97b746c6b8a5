"""All that ranks send each other in a step.

| When | Collective | Holds |
|---|---|---|
| A step ahead, between hosts | all-gather | How many rows each rank will ask of each other |
| A step ahead, on a side stream | all-to-all | The rows' numbers, of all tables |
| Before the forward pass | all-to-all | The values of the sharded tables' rows |
| After the backward pass | all-to-all | Their gradients |
| Beside that | all-reduce | The dense gradients, and those of the replicated rows that any rank touched |

The counts reach the host without the device, so no step waits for it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ...data.batch import Lookup
from ...data.devices import SideStream
from ...data.integer_ops import distinct
from .replicated import ReplicatedTables


class Shards(Protocol):
    """These are one rank's shards of the sharded tables. Rows go by their numbers in the whole table."""

    widths: dict[str, int]

    def by_owner(self, name: str, counts: Sequence[int]) -> Sequence[int]:
        """Turn the counts of a lookup's rows in each equal block of a table into their counts on each rank."""
        ...

    def read(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the values of rows that this rank holds, which may repeat."""
        ...

    def update(self, rows: Mapping[str, Tensor], values: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        """Apply the gradients of what `read` gave for those rows."""
        ...

    def set_learning_rate(self, rate: float) -> None:
        """Set the rate of the next update. Call it before `read`."""
        ...

    def state(self) -> dict[str, Tensor]:
        """Return `TABLE.weight` and `TABLE.accumulator`, sharing their memory."""
        ...


class _Transfer:
    """This is one all-to-all, of a part of each of several tables for each rank. It starts at once."""

    def __init__(self, outgoing: Tensor, sent: np.ndarray, received: np.ndarray, widths: Sequence[int]) -> None:
        """`outgoing` is by rank and then by table. `sent` and `received` count its rows, as [ranks, tables]."""
        self._widths, self._sizes = widths, received * widths
        self.outgoing, self.incoming = outgoing, outgoing.new_empty(int(self._sizes.sum()))
        splits = self._sizes.sum(1).tolist(), (sent * widths).sum(1).tolist()
        self._work: Any = dist.all_to_all_single(self.incoming, outgoing, *splits, async_op=True)

    @classmethod
    def of_vectors(cls, vectors: Sequence[Tensor], sent: np.ndarray, received: np.ndarray) -> "_Transfer":
        """Send each table's [rows, width] vectors, which are in the order of the ranks."""
        widths, flat = [own.shape[1] for own in vectors], [own.flatten() for own in vectors]
        if len(flat) == 1:
            return cls(flat[0], sent, received, widths)
        sizes = cast(list[list[int]], (sent * widths).T.tolist())
        parts = [own.split_with_sizes(of_table) for own, of_table in zip(flat, sizes, strict=True)]
        return cls(_by_rank(parts), sent, received, widths)

    def result(self) -> list[Tensor]:
        """Return each table's [rows, width] arrivals, in the order of the ranks."""
        self._work.wait()
        if (tables := len(self._widths)) == 1:
            return [self.incoming.view(-1, self._widths[0])]
        parts = self.incoming.split_with_sizes(cast(list[int], self._sizes.ravel().tolist()))
        return [torch.cat(parts[table::tables]).view(-1, width) for table, width in enumerate(self._widths)]


def _by_rank(parts: Sequence[Sequence[Tensor]]) -> Tensor:
    """Join parts that are given by table and then by rank."""
    return torch.cat([part for of_rank in zip(*parts, strict=True) for part in of_rank])


@dataclass
class _Route:
    """A route follows one batch's rows to their owners and back. The sharded tables come first in it."""

    first_rows: Tensor
    sharded: list[str]
    replicated: list[str]
    sent: np.ndarray
    received: np.ndarray
    ids: _Transfer
    served_rows: dict[str, Tensor] = field(default_factory=dict)
    served_values: dict[str, Tensor] = field(default_factory=dict)
    values: dict[str, Tensor] = field(default_factory=dict)


class Exchange:
    """An exchange joins the tables of all ranks. Every rank must make each call, with lookups of the same tables."""

    def __init__(self, replicated: ReplicatedTables, shards: Shards | None, device: torch.device, hosts: Any) -> None:
        """`hosts` is a gloo group of all ranks."""
        self.shards, self._replicated, self._hosts = shards, replicated, hosts
        self._rank, self._ranks, self._side = dist.get_rank(), dist.get_world_size(), SideStream(device)
        self._expected: _Route | None = None
        self._awaiting_gradients: _Route | None = None

    def _route(self, lookups: Mapping[str, Lookup], trains: bool) -> _Route | None:
        """Start sending the rows' numbers: a sharded table's to their owners, and a replicated one's to all."""
        shards = self.shards
        counts = {n: shards.by_owner(n, lookups[n].counts) for n in shards.widths if n in lookups} if shards else {}
        parts = [lookups[name].rows.split_with_sizes(own) for name, own in counts.items()]
        replicated = [name for name in self._replicated.names if trains and name in lookups]
        parts += [[lookups[name].rows] * self._ranks for name in replicated]
        if not parts:
            return None
        sent = np.array([[part.shape[0] for part in of_table] for of_table in parts], np.int32).T.copy()
        everyones = np.tile(sent, (self._ranks, 1, 1))
        if self._ranks > 1:
            dist.all_gather(list(torch.from_numpy(everyones)), torch.from_numpy(sent), self._hosts)
        received = everyones[:, self._rank]
        ids = _Transfer(_by_rank(parts).int(), sent, received, [1] * len(parts))
        return _Route(next(iter(lookups.values())).rows, list(counts), replicated, sent, received, ids)

    def expect(self, lookups: Mapping[str, Lookup], trains: bool) -> None:
        """Start sending the ids of a later lookup, whose rows are finished, and will be these very tensors."""
        self._side.borrow([lookup.rows for lookup in lookups.values()])
        with self._side.running():
            self._expected = self._route(lookups, trains)

    def look_up(self, lookups: Mapping[str, Lookup], trains: bool) -> dict[str, Tensor]:
        """Return the values of the sharded tables' rows. If it `trains`, `step` will apply their gradients."""
        if self._expected is not None and self._expected.first_rows is next(iter(lookups.values())).rows:
            route, self._expected = self._expected, None
            # Only this stream waits for the transfer, so the side stream must not reuse either buffer before it has.
            self._side.hand_over([route.ids.outgoing, route.ids.incoming])
        elif (route := self._route(lookups, trains)) is None:
            return {}
        if trains:
            self._awaiting_gradients = route
        names, count = route.sharded + route.replicated, len(route.sharded)
        route.served_rows = {name: rows[:, 0].long() for name, rows in zip(names, route.ids.result(), strict=True)}
        if self.shards is None or not count:
            return {}
        with torch.set_grad_enabled(trains):
            route.served_values = self.shards.read({name: route.served_rows[name] for name in route.sharded})
        served = [route.served_values[name].detach() for name in route.sharded]
        values = _Transfer.of_vectors(served, route.received[:, :count], route.sent[:, :count]).result()
        route.values = {name: own.requires_grad_(trains) for name, own in zip(route.sharded, values, strict=True)}
        return route.values

    @torch.no_grad()
    def step(self, dense: Sequence[Tensor]) -> None:
        """After the backward pass, update the tables, and sum the `dense` gradients over the ranks in place."""
        route, self._awaiting_gradients = self._awaiting_gradients, None
        returning = None
        if route and (count := len(route.sharded)):
            gradients = [torch.zeros_like(own) if own.grad is None else own.grad for own in route.values.values()]
            returning = _Transfer.of_vectors(gradients, route.sent[:, :count], route.received[:, :count])
        touched = self._touched(route) if route else {}
        summed = [*(gradient for _, gradient in touched.values()), *dense]
        total = torch.cat([tensor.flatten() for tensor in summed]) if summed and self._ranks > 1 else None
        summing = None if total is None else dist.all_reduce(total, async_op=True)
        if route and returning and self.shards:
            returned = dict(zip(route.sharded, returning.result(), strict=True))
            self.shards.update(route.served_rows, route.served_values, returned)
        if summing is not None and total is not None:
            summing.wait()
            parts = total.split_with_sizes([tensor.numel() for tensor in summed])
            torch._foreach_copy_(summed, [part.view_as(tensor) for part, tensor in zip(parts, summed, strict=True)])
        for name, (rows, gradient) in touched.items():
            self._replicated.update(name, rows, gradient)

    def _touched(self, route: _Route) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the rows of each replicated table that any rank read, and this rank's gradient of them."""
        touched, own = {}, self._replicated.take_gradients()
        for column, name in enumerate(route.replicated, len(route.sharded)):
            size, width = self._replicated.shapes[name]
            rows, places, _ = distinct(route.served_rows[name], size)
            touched[name] = rows, torch.zeros(len(rows), width, device=rows.device)
            if name in own:
                first, (_, gradient) = int(route.received[: self._rank, column].sum()), own[name]
                touched[name][1].index_copy_(0, places[first : first + len(gradient)], gradient)
        return touched
