"""The encoders for a whole catalogue, which add several views of the history on one residual path."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.fused import Dropout
from ..ops.packing import with_decayed_sums
from ..ops.products import Linear
from ..settings import ModelSettings
from .base import CausalEncoder, History
from .gru import GRU
from .sasrec import split_heads

_DECAYS = (0.5, 0.8, 0.95)


def _ages(history: History, last_only: bool) -> Tensor:
    """Return how many events before each query an event is: [S, 1, L] for the last events, or else [1, L, L]."""
    queries = (history.lengths - 1)[:, None] if last_only else history.positions[None]
    return (queries[..., None] - history.positions).float()


class Residual(CausalEncoder):
    """This encoder adds the latest event, decayed sums of the history and a GRU's state, between two layer norms.

    The first two reach the output unmixed. They give a sparse log what an item-to-item model would, which a GRU alone
    is slow to learn.
    """

    packs = True

    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__(settings, max_history)
        dim = settings.dim
        self.input_norm, self.output_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        nn.init.constant_(self.output_norm.weight, min(64 / dim, 1))
        self.gru, self.from_state = GRU(dim, settings.hidden), Linear(settings.hidden, dim)
        self.decays = nn.Buffer(torch.tensor(_DECAYS), persistent=False)
        self.sum_weights = nn.Parameter(torch.full((len(_DECAYS), dim), 0.05))
        self.dropout = Dropout(settings.dropout)

    def inputs(self, vectors: Tensor) -> Tensor:
        return self.input_norm(vectors)

    def states(self, history: History, last_only: bool) -> Tensor:
        recurrent = self.dropout(self.gru.states(history, last_only, self.from_state))
        return self._with_sums(history, last_only) + recurrent

    def _with_sums(self, history: History, last_only: bool) -> Tensor:
        # The factor lets these few weights learn as fast as a layer does.
        scales = 10 * self.sum_weights
        if history.packing is not None:
            x = with_decayed_sums(history.vectors.flatten(0, 1), scales, self.decays, history.packing)[:, None]
            return history.at_last(x) if last_only else x
        x, ages = history.at_last(history.vectors) if last_only else history.vectors, _ages(history, last_only)
        for n in range(len(_DECAYS)):
            # onnxruntime vectorises neither a power nor a norm.
            weights = (self.decays[n].log() * ages.clamp(min=0)).exp() * (ages >= 0)
            weights = weights / weights.square().sum(2, keepdim=True).sqrt()
            x = torch.addcmul(x, weights @ history.vectors, scales[n])
        return x

    def outputs(self, encodings: Tensor) -> Tensor:
        return self.output_norm(encodings)


class Hybrid(Residual):
    """This encoder follows `Residual`'s states with one block of causal attention and a gated layer."""

    packs = False

    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__(settings, max_history)
        dim, hidden = settings.dim, settings.hidden
        width = settings.heads * max(hidden // 2 // settings.heads, 1)
        self.attention_norm, self.feed_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.slopes = nn.Buffer(torch.linspace(1, 0.3, settings.heads)[:, None, None], persistent=False)
        self.query, self.key_value = Linear(dim, width), Linear(dim, 2 * width, bias=False)
        self.from_attended = Linear(width, dim)
        self.gates, self.from_gates = Linear(dim, 2 * hidden), Linear(hidden, dim)

    def states(self, history: History, last_only: bool) -> Tensor:
        x, heads, ages = super().states(history, False), len(self.slopes), _ages(history, last_only)[:, None]
        queries = events = self.attention_norm(x)
        if last_only:
            x, queries = history.at_last(x), history.at_last(events)
        # Each head leans towards recent events by a power of their age.
        bias = (-self.slopes * ages.clamp(min=0).log1p()).masked_fill(ages < 0, -1e4)
        keys, values = (split_heads(half, heads) for half in self.key_value(events).chunk(2, -1))
        attended = functional.scaled_dot_product_attention(split_heads(self.query(queries), heads), keys, values, bias)
        return x + self.dropout(self.from_attended(attended.transpose(1, 2).flatten(2)))

    def outputs(self, encodings: Tensor) -> Tensor:
        gate, value = self.gates(self.feed_norm(encodings)).chunk(2, 1)
        return super().outputs(encodings + self.dropout(self.from_gates(functional.silu(gate) * value)))
