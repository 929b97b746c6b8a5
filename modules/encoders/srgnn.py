"""SR-GNN (Wu et al., 2019): one gated step over the graph of a history's transitions. It is not causal."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..settings import ModelSettings
from .base import Encoder, History
from .narm import AttentiveReadout


def _gated(cell: nn.GRUCell, inputs: Tensor, states: Tensor) -> Tensor:
    """Do as the cell does, whose own kernel for GPUs the compiler cannot trace."""
    reset, update, new = functional.linear(inputs, cell.weight_ih, cell.bias_ih).chunk(3, -1)
    of_reset, of_update, of_new = functional.linear(states, cell.weight_hh, cell.bias_hh).chunk(3, -1)
    new = (new + (reset + of_reset).sigmoid() * of_new).tanh()
    return new + (update + of_update).sigmoid() * (states - new)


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
        nodes = _gated(self.cell, torch.cat(messages, -1), nodes)
        return self.readout(node_of @ nodes, history, last_only=True)[:, 0]
