"""QR tables and the adapter inside a TorchRec model of your own.

Run with: torchrun --standalone --nproc-per-node 2 examples/own_torchrec_model.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan

from quorank.modules.adapter import Adapter
from quorank.modules.embeddings.compose import Composer
from quorank.modules.embeddings.layout import Demand, plan_layouts
from quorank.modules.settings import EmbeddingSettings

ITEMS, DIM, CANDIDATES = 1_000_000, 16, 10
(LAYOUT,) = plan_layouts([Demand("item", ITEMS, frequent=0)], DIM, EmbeddingSettings(compression=100, own_rows=False))
NAMES = [table.name for table in LAYOUT.tables]


def to_rows(ids: Tensor) -> KeyedJaggedTensor:
    """Split ids in your loader, not in `forward`, so that TorchRec's pipelines can overlap the exchange."""
    lengths = torch.full((len(NAMES),), ids.numel())
    return KeyedJaggedTensor(NAMES, torch.cat(LAYOUT.partition.split(ids.flatten())), lengths=lengths)


class Scorer(nn.Module):
    """This model scores each candidate against one learned query, which the adapter changes for each request."""

    def __init__(self) -> None:
        super().__init__()
        configs = [
            EmbeddingConfig(table.rows, table.dim, table.name, feature_names=[table.name]) for table in LAYOUT.tables
        ]
        self.tables = EmbeddingCollection(configs, device=torch.device("meta"))
        self.composer = Composer(LAYOUT)
        self.query = nn.Parameter(torch.ones(DIM))
        self.adapter = Adapter(DIM, {"query": (DIM,)})

    def forward(self, rows: KeyedJaggedTensor) -> Tensor:
        """Map the table rows of each request's candidates to [requests, CANDIDATES] scores."""
        looked_up = self.tables(rows)
        items = self.composer([looked_up[name].values() for name in NAMES])
        indices = torch.arange(len(items)).view(-1, CANDIDATES)
        adaptation = self.adapter(items, indices, indices >= 0)
        query = self.query.expand(len(indices), 1, DIM) * (1 + adaptation.patches["query"][:, None])
        return (adaptation.modulate(query, torch.arange(len(indices))) * items[indices]).sum(2)


def main() -> None:
    """Train on one random batch for each rank, with the tables sharded by rows, and print the first and last loss."""
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    scorer, sharder = Scorer(), EmbeddingCollectionSharder(fused_params={"learning_rate": 1.0})
    by_rows = {name: row_wise(compute_kernel="fused") for name in NAMES}
    plan = ShardingPlan({"tables": construct_module_sharding_plan(scorer.tables, by_rows, sharder, device_type="cpu")})
    model = DistributedModelParallel(scorer, device=torch.device("cpu"), plan=plan, sharders=[sharder])
    optimizer = torch.optim.Adam([scorer.query, *scorer.adapter.parameters()], 0.005)

    rows, losses = to_rows(torch.randint(ITEMS, (32, CANDIDATES))), []
    for _ in range(20):
        loss = -model(rows).log_softmax(1)[:, 0].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
