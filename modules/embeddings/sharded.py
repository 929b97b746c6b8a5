"""Tables sharded by TorchRec, which plans, places and holds them. This is the only importer of TorchRec.

A GPU reads and updates its shards by FBGEMM's fused kernels. Rows travel by `exchange.py`, since TorchRec's own
exchange takes five all-to-alls and eight synchronisations for each width of table.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingEnv

from ...data.devices import eager_on_cpu, send
from ...data.errors import QuorankError
from ...data.integer_ops import distinct
from ...data.jagged import offsets_of
from ..ops import kernels
from ..ops.fused import arrays
from .layout import Table
from .placement import RESERVED_SHARE, sharding_type
from .replicated import initialise
from .tables import held_rows

# Their notices are addressed to TorchRec's own callers, not to ours.
logging.getLogger("torchrec").setLevel(logging.ERROR)
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)

_EXAMPLES = 2048


def _collections(tables: Sequence[Table]) -> nn.ModuleDict:
    """Build one collection for each width, on the meta device, so that no rank ever holds a whole table."""
    configs = defaultdict(list)
    for table in tables:
        config = EmbeddingConfig(name=table.name, num_embeddings=table.rows, embedding_dim=table.dim)
        config.feature_names, config.init_fn = [table.name], lambda weight: weight
        configs[f"width{table.dim}"].append(config)
    return nn.ModuleDict({key: EmbeddingCollection(c, device=torch.device("meta")) for key, c in configs.items()})


def _sharders(eps: float) -> list[Any]:
    fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "eps": eps, "learning_rate": 0.0}
    return [EmbeddingCollectionSharder(fused_params=fused)]


def _planner(tables: Sequence[Table], ranks: int, local_ranks: int, device: torch.device) -> EmbeddingShardingPlanner:
    # Left free, the planner may pick data-parallel or column-wise tables, which change the update rule.
    constraints = {
        table.name: ParameterConstraints(sharding_types=[sharding_type(table, ranks)], compute_kernels=["fused"])
        for table in tables
    }
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    return EmbeddingShardingPlanner(
        topology=Topology(world_size=ranks, local_world_size=local_ranks, compute_device=device.type, hbm_cap=memory),
        constraints=constraints,
        storage_reservation=FixedPercentageStorageReservation(RESERVED_SHARE),
    )


class _Shard(NamedTuple):
    first_row: int
    weight: Tensor
    accumulator: Tensor


class ShardedTables:
    """These are the `Shards` of one rank. Every rank must build them together."""

    def __init__(self, tables: Sequence[Table], seed: int, device: torch.device, local_ranks: int, eps: float) -> None:
        self.widths, self._eps, self._rate = {table.name: table.dim for table in tables}, eps, 0.0
        collections, sharders, group = _collections(tables), _sharders(eps), dist.group.WORLD
        assert group is not None
        try:
            plan = _planner(tables, group.size(), local_ranks, device).collective_plan(collections, sharders, group)
        except PlannerError as error:
            raise QuorankError(
                "the tables do not fit these devices; see `quorank plan`, or set embedding.memory"
            ) from error
        self._model: Any = DistributedModelParallel(
            collections, ShardingEnv.from_process_group(group), device, plan, sharders, init_data_parallel=False
        )
        weights, optimizer = self._model.state_dict(), self._model.fused_optimizer.state_dict()["state"]
        self._held: dict[str, _Shard] = {}
        self._state: dict[str, Any] = {}
        for table in tables:
            key = f"width{table.dim}.embeddings.{table.name}.weight"
            self._state[f"{table.name}.weight"] = weights[key]
            # A rank that holds no shard of a table has no accumulator for it either.
            if key in optimizer:
                self._state[f"{table.name}.accumulator"] = optimizer[key][f"{table.name}.momentum1"]
            for first_row, shard in held_rows(weights[key]):
                initialise(shard, table, first_row, seed)
                ((_, accumulator),) = held_rows(self._state[f"{table.name}.accumulator"])
                self._held[table.name] = _Shard(first_row, shard.detach(), accumulator)
        self._fused = not eager_on_cpu(torch.empty(0, device=device))
        self._kernels = [
            ([table.name for table in kernel.config.embedding_tables], kernel.emb_module)
            for collection in self._model.module.values()
            for lookup in collection._lookups
            for kernel in lookup._emb_modules
        ]

    def by_owner(self, name: str, counts: Sequence[int]) -> Sequence[int]:
        assert len(counts) == dist.get_world_size(), "the collator must know the number of ranks"
        shards = self._state[f"{name}.weight"].metadata().shards_metadata
        if len(shards) == len(counts):
            return counts
        return [sum(counts) if rank == shards[0].placement.rank() else 0 for rank in range(len(counts))]

    def _local(self, name: str, rows: Mapping[str, Tensor]) -> Tensor:
        return rows[name] - self._held[name].first_row

    def read(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = {name: own.new_empty(0, self.widths[name], dtype=torch.float32) for name, own in rows.items()}
        asked = {name: self._local(name, rows) for name, own in rows.items() if len(own)}
        if not self._fused:
            return values | {name: self._held[name].weight.index_select(0, own) for name, own in asked.items()}
        for names, kernel in self._kernels:
            if present := [name for name in names if name in asked]:
                ids, counts = torch.cat([asked[name] for name in present]), [len(asked.get(n, ())) for n in names]
                # The kernel shares its work out by example, so each table's rows are cut into many.
                lengths = np.diff(np.outer(counts, np.arange(_EXAMPLES + 1)) // _EXAMPLES).ravel()
                found = kernel(ids, send(offsets_of(lengths), ids.device)).split(counts)
                values |= {name: own for name, own in zip(names, found, strict=True) if name in asked}
        return values

    def update(self, rows: Mapping[str, Tensor], values: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        names = [name for name, own in values.items() if len(own)]
        if self._fused:
            torch.autograd.backward([values[name] for name in names], [gradients[name] for name in names])
            return
        # FBGEMM's backward kernel for CPUs takes many times as long.
        for name in names:
            _, weight, accumulator = self._held[name]
            found, places, _ = distinct(self._local(name, rows), len(weight))
            arguments = arrays(weight, accumulator, found, places, gradients[name])
            kernels.adagrad_of_parts(self._rate, self._eps, *arguments)

    def set_learning_rate(self, rate: float) -> None:
        self._rate = rate
        for _, kernel in self._kernels if self._fused else ():
            kernel.set_learning_rate(rate)

    def state(self) -> dict[str, Tensor]:
        return self._state
