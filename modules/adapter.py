"""Ada-Ranker's adapter (Fan et al., 2022). It knows nothing of the encoder, and only the shapes of its patches."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .ops.fused import take
from .settings import AdapterShape

_INITIAL_LOG_SIGMA, _MAX_LOG_SIGMA = -3.0, 2.0


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def _zero_mlp(inputs: int, outputs: int) -> nn.Sequential:
    mlp = _mlp(inputs, inputs, outputs)
    for parameter in mlp[-1].parameters():
        nn.init.zeros_(parameter)
    return mlp


class CandidateSetEncoder(nn.Module):
    """This neural process summarises a candidate set as z. It samples only in training.

    The paper's reads raw embeddings. Ours normalises them first, so that their scale does not matter.
    """

    def __init__(self, item_dim: int, shape: AdapterShape) -> None:
        super().__init__()
        self.stochastic = shape.summary == "stochastic"
        self.norm = nn.LayerNorm(item_dim, elementwise_affine=False)
        self.per_item = _mlp(item_dim, shape.dim, shape.dim) if self.stochastic else nn.Linear(item_dim, shape.dim)
        if self.stochastic:
            self.hidden, self.mean, self.log_sigma = (nn.Linear(shape.dim, shape.dim) for _ in range(3))
            nn.init.constant_(self.log_sigma.bias, _INITIAL_LOG_SIGMA)

    def forward(self, items: Tensor, candidates: Tensor, mask: Tensor) -> Tensor:
        """Summarise each of T sets, given as [T, C] indices among [U, D] items, as one row of z."""
        encoded = self.per_item(self.norm(items))
        weights = mask / mask.sum(1, keepdim=True).clamp(min=1)
        pooled = (weights[:, None].to(encoded.dtype) @ take(encoded, candidates))[:, 0]
        if not self.stochastic:
            return pooled
        hidden = self.hidden(pooled).relu()
        z = self.mean(hidden)
        return z + torch.randn_like(z) * self.log_sigma(hidden).clamp(max=_MAX_LOG_SIGMA).exp() if self.training else z


class ParameterPool(nn.Module):
    """A pool gives a mix of slots, weighted by softmax(z . key)."""

    def __init__(self, dim: int, slots: int, size: int) -> None:
        super().__init__()
        self.keys = nn.Parameter(torch.randn(slots, dim) * dim**-0.5)
        self.slots = nn.Parameter(torch.zeros(slots, size))

    def forward(self, z: Tensor) -> Tensor:
        """Mix the slots for each row of z, and return [T, width]."""
        return (z @ self.keys.T).softmax(1) @ self.slots


class Adaptation(NamedTuple):
    """An adaptation is what the adapter makes of T candidate sets. All of it is zero for a new adapter."""

    film: Tensor | None
    """[T, 2 * D]: gamma - 1, then beta."""
    patches: dict[str, Tensor]
    """[T, *shape] by name."""

    def modulate(self, vectors: Tensor, targets: Tensor) -> Tensor:
        """Apply FiLM to the [S, L, D] histories of the given [S] targets."""
        if self.film is None:
            return vectors
        scale, shift = take(self.film, targets)[:, None].chunk(2, 2)
        return torch.addcmul(shift, vectors, 1 + scale)


class Adapter(nn.Module):
    """The adapter turns each candidate set into changes to the base model.

    Unlike the paper's, it learns offsets from the identity, so that training starts at the base model.
    """

    def __init__(
        self,
        item_dim: int,
        patch_shapes: Mapping[str, tuple[int, ...]],
        shape: AdapterShape | None = None,
        film_dim: int | None = None,
    ) -> None:
        """It reads vectors of `item_dim`, and by default modulates vectors of that width too."""
        super().__init__()
        shape = shape or AdapterShape()
        self.summary = CandidateSetEncoder(item_dim, shape)
        self.film = nn.ModuleList(_zero_mlp(shape.dim, film_dim or item_dim) for _ in range(2 * shape.film))
        self._shapes = {} if shape.patches == "none" else dict(patch_shapes)
        self.patches = nn.ModuleDict(
            {
                name: ParameterPool(shape.dim, shape.slots, math.prod(size))
                if shape.patches == "pool"
                else _zero_mlp(shape.dim, math.prod(size))
                for name, size in self._shapes.items()
            }
        )

    def forward(self, items: Tensor, candidates: Tensor, mask: Tensor) -> Adaptation:
        """Adapt to [T, C] indices among [U, D] items, of which those under `mask` count."""
        z = self.summary(items, candidates, mask)
        film = torch.cat([mlp(z) for mlp in self.film], 1) if len(self.film) else None
        return Adaptation(film, {name: make(z).unflatten(1, self._shapes[name]) for name, make in self.patches.items()})
