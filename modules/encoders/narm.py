"""NARM (Li et al., 2017): a GRU's last state, beside an attentive sum of all its states."""

import torch
from torch import Tensor, nn

from ..ops.fused import Dropout
from ..settings import ModelSettings
from .base import CausalEncoder, History
from .gru import GRU


class AttentiveReadout(nn.Module):
    """The readout of both NARM and SR-GNN joins the current state with an attentive sum of the states so far.

    It computes out([h_t, sum over j <= t of v . sigmoid(A h_t + B h_j) h_j]).
    """

    def __init__(self, width: int, settings: ModelSettings) -> None:
        super().__init__()
        inner = settings.dim // 2
        self.query, self.key = nn.Linear(width, inner), nn.Linear(width, inner, bias=False)
        self.weigh = nn.Linear(inner, 1, bias=False)
        self.out, self.dropout = nn.Linear(2 * width, settings.dim), Dropout(settings.dropout)
        nn.init.zeros_(self.weigh.weight)

    def forward(self, states: Tensor, history: History, last_only: bool) -> Tensor:
        """Map [S, L, width] states to [S, L, D], or with `last_only` to [S, 1, D]."""
        current = history.at_last(states) if last_only else states
        weights = self.weigh((self.query(current)[:, :, None] + self.key(states)[:, None]).sigmoid_())[..., 0]
        attended = (weights * history.visible(last_only)) @ states
        return self.out(self.dropout(torch.cat([current, attended], -1)))


class NARM(CausalEncoder):
    """NARM applies the attentive readout to the states of one GRU."""

    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__(settings, max_history)
        self.gru = GRU(settings.dim, settings.hidden)
        self.readout = AttentiveReadout(settings.hidden, settings)

    def states(self, history: History, last_only: bool) -> Tensor:
        return self.readout(self.gru.states(history), history, last_only)
