"""HSTU (Zhai et al., 2024), with the relative position bias and without the one for time."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.fused import Dropout, take
from ..settings import ModelSettings
from .base import CausalEncoder, History
from .sasrec import split_heads


class _Block(nn.Module):
    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__()
        dim, self.heads, self.max_history = settings.dim, settings.heads, max_history
        self.norm, self.read_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.gate_query, self.key_value = nn.Linear(dim, 2 * dim), nn.Linear(dim, 2 * dim)
        self.bias_by_distance = nn.Parameter(0.02 * torch.randn(max_history, 1))
        self.out, self.dropout = nn.Linear(dim, dim), Dropout(settings.dropout)

    def forward(self, x: Tensor, history: History, last_only: bool) -> Tensor:
        normed = self.norm(x)
        keys, values = (split_heads(half, self.heads) for half in functional.silu(self.key_value(normed)).chunk(2, -1))
        if last_only:
            x, normed = history.at_last(x), history.at_last(normed)
        gate, queries = functional.silu(self.gate_query(normed)).chunk(2, -1)
        visible = history.visible(last_only)[:, None]
        distance = (visible.sum(-1, keepdim=True) - 1 - history.positions).clamp(min=0)
        logits = split_heads(queries, self.heads) @ keys.transpose(2, 3) + take(self.bias_by_distance, distance)[..., 0]
        attended = (functional.silu(logits) * (visible / self.max_history)) @ values
        return x + self.out(self.dropout(gate * self.read_norm(attended.transpose(1, 2).flatten(2))))


class HSTU(CausalEncoder):
    """HSTU stacks blocks of gated attention, whose weights are a SiLU divided by `max_history`, not a softmax."""

    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__(settings, max_history)
        self.scale = settings.dim**0.5
        self.blocks = nn.ModuleList(_Block(settings, max_history) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.dim)
        nn.init.constant_(self.norm.weight, 0.25)

    def states(self, history: History, last_only: bool) -> Tensor:
        x = self.scale * history.vectors
        for block in self.blocks:
            x = block(x, history, last_only and block is self.blocks[-1])
        return self.norm(x)
