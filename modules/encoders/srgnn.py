"""SR-GNN (Wu et al., 2019): one gated step over the graph of a history's transitions. It is not causal."""

import torch
from torch import Tensor, nn

from ..settings import ModelSettings
from .base import Encoder, History
from .narm import AttentiveReadout


class SRGNN(Encoder):
    """SR-GNN updates each distinct item from its neighbours in the history, then applies the attentive readout.

    A transition counts once however often it occurs, where the paper weighs an edge by its count.
    """

    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__(settings, max_history)
        dim = settings.dim
        self.incoming, self.outgoing = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.cell = nn.GRUCell(2 * dim, dim)
        self.readout = AttentiveReadout(dim, settings)

    def forward(self, history: History) -> Tensor:
        # An item's node sits at the position where the item first occurs.
        same = (history.items[:, :, None] == history.items[:, None]).float()
        node_of = same * (same.cumsum(2) == 1) * history.visible(True).transpose(1, 2)
        edges = (node_of[:, :-1].transpose(1, 2) @ node_of[:, 1:]).clamp(max=1)
        nodes = history.vectors
        messages = [
            adjacency / adjacency.sum(2, keepdim=True).clamp(min=1) @ transform(nodes)
            for adjacency, transform in ((edges.transpose(1, 2), self.incoming), (edges, self.outgoing))
        ]
        nodes = self.cell(torch.cat(messages, -1).flatten(0, 1), nodes.flatten(0, 1)).view_as(nodes)
        return self.readout(node_of @ nodes, history, last_only=True)[:, 0]
