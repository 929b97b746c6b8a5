"""Tables sharded by TorchRec, and updated inside FBGEMM's backward kernel. The only importer of TorchRec."""

import logging
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingEnv

from ...data.errors import QuorankError
from .layout import Table
from .placement import RESERVED_SHARE, sharding_type
from .tables import held_rows, initialise

# Their notices are addressed to TorchRec's own callers, not to ours.
logging.getLogger("torchrec").setLevel(logging.ERROR)
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)

_EXAMPLES = 256
"""A lookup is cut into this many, since FBGEMM gives each example one GPU thread when it sorts ids by shard."""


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


class ShardedTables:
    """This `TableGroup` spreads its tables over the ranks. Every rank must build it and look up in it together."""

    def __init__(self, tables: Sequence[Table], seed: int, device: torch.device, local_ranks: int, eps: float) -> None:
        self.names = [table.name for table in tables]
        collections, sharders, group = _collections(tables), _sharders(eps), dist.group.WORLD
        assert group is not None
        self._names_by_collection = {key: [c.name for c in _configs(module)] for key, module in collections.items()}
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
        self._prefetched: deque[tuple[Tensor, Any]] = deque(maxlen=2)
        self._state: dict[str, Any] = {}
        for table in tables:
            key = f"width{table.dim}.embeddings.{table.name}.weight"
            self._state[f"{table.name}.weight"] = weights[key]
            # A rank that holds no shard of a table has no accumulator for it either.
            if key in optimizer:
                self._state[f"{table.name}.accumulator"] = optimizer[key][f"{table.name}.momentum1"]
            for first_row, shard in held_rows(weights[key]):
                initialise(shard, table, first_row, seed)

    def _send_ids(self, rows: Mapping[str, Tensor]) -> list[tuple[Any, Any, Any]]:
        """Every rank sends the same number of examples, however many rows it asks for."""
        sent = []
        for key, names in self._names_by_collection.items():
            values, counts = torch.cat([rows[name] for name in names]), [len(rows[name]) for name in names]
            cuts = torch.tensor(counts)[:, None] * torch.arange(_EXAMPLES + 1) // _EXAMPLES
            lengths = cuts.diff().flatten().to(values.device, non_blocking=True)
            ids = KeyedJaggedTensor(keys=names, values=values, lengths=lengths, stride=_EXAMPLES, length_per_key=counts)
            module = self._model.module[key]
            context = module.create_context()
            sent.append((module, context, module.input_dist(context, ids).wait()))
        return sent

    def expect(self, rows: Mapping[str, Tensor]) -> None:
        self._prefetched.append((rows[self.names[0]], self._send_ids(rows)))

    def __call__(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sent = next((sent for first, sent in self._prefetched if first is rows[self.names[0]]), None)
        pending = [
            module.compute_and_output_dist(context, ids.wait()) for module, context, ids in sent or self._send_ids(rows)
        ]
        return {name: jagged.values() for result in pending for name, jagged in result.wait().items()}

    def set_learning_rate(self, rate: float) -> None:
        for group in self._model.fused_optimizer.param_groups:
            group["lr"] = rate
        # This is what pushes the rate into the kernels, which read it during the forward pass.
        self._model.fused_optimizer.zero_grad()

    def step(self) -> None:
        """Do nothing, since the backward pass has already updated the rows."""

    def state(self) -> dict[str, Tensor]:
        return self._state


def _configs(collection: Any) -> list[EmbeddingConfig]:
    return collection.embedding_configs()
