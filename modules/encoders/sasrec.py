"""SASRec (Kang and McAuley, 2018). Positions count from the oldest event, so that a prefix is a history too."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.fused import Dropout
from ..settings import ModelSettings
from .base import CausalEncoder, History


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape [S, L, D] to [S, heads, L, D / heads]."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


class _Block(nn.Module):
    """The block is pre-norm.

    Dropout is on the residual branches, not the attention weights, which keeps the fused kernel.
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        dim, self.heads = settings.dim, settings.heads
        self.attention_norm, self.feed_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.query, self.key_value = nn.Linear(dim, dim), nn.Linear(dim, 2 * dim, bias=False)
        self.out = nn.Linear(dim, dim)
        self.feed = nn.Sequential(nn.Linear(dim, settings.hidden), nn.ReLU(), nn.Linear(settings.hidden, dim))
        self.dropout = Dropout(settings.dropout)

    def forward(self, x: Tensor, history: History, last_only: bool) -> Tensor:
        normed = self.attention_norm(x)
        keys, values = (split_heads(half, self.heads) for half in self.key_value(normed).chunk(2, -1))
        mask = None
        if last_only:
            x, normed, mask = history.at_last(x), history.at_last(normed), history.visible(True)[:, None]
        queries = split_heads(self.query(normed), self.heads)
        attended = functional.scaled_dot_product_attention(queries, keys, values, mask, is_causal=not last_only)
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed(self.feed_norm(x)))


class SASRec(CausalEncoder):
    """SASRec adds learned positions to the history and applies blocks of causal self-attention."""

    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__(settings, max_history)
        self.scale = settings.dim**0.5
        self.positions = nn.Parameter(0.02 * torch.randn(max_history, settings.dim))
        self.blocks = nn.ModuleList(_Block(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.dim)
        nn.init.constant_(self.norm.weight, 0.25)

    def states(self, history: History, last_only: bool) -> Tensor:
        x = self.scale * (history.vectors + self.positions[: history.vectors.shape[1]])
        for block in self.blocks:
            x = block(x, history, last_only and block is self.blocks[-1])
        return self.norm(x)
