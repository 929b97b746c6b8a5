"""An adapter that lets each candidate compare itself with its rivals. T is requests, C candidates, O objectives."""

import torch
from torch import Tensor, nn

from .ops.fused import Dropout
from .settings import AdapterShape

_HEADS = 4
_STEPS = (0.15, 0.3, 0.6, 1.2, 3.5)
"""A difference of ranks is read piecewise-linearly between these sizes, on either side of zero."""


class RivalAdapter(nn.Module):
    """Corrects the base model's scores. A new one corrects nothing.

    Several heads each weigh the request's candidates, by what they are and by their scores. A candidate is then
    shown how its numbers and its score differ from each head's mean, and where they stand in the list. The work is
    linear in the number of candidates, but for a sort.
    """

    def __init__(
        self, width: int, compared: int, objectives: int, shape: AdapterShape, recency: bool, dropout: float = 0
    ) -> None:
        """It reads vectors of `width`, and compares so many numbers besides the scores.

        With `recency`, the last number says how long ago the user last had the candidate.
        """
        super().__init__()
        dim, compared = shape.dim, compared + objectives
        self.norm, self.encode = nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width + objectives, dim)
        self.weigh = nn.Linear(dim, _HEADS, bias=False)
        # The heads start as the plain mean, leaning a little and much to the best scores, and on the latest item.
        leanings, score = torch.zeros(compared, _HEADS), compared - objectives
        leanings[score] = torch.tensor([0.0, 1.0, 4.0, 0.0 if recency else 2.0])
        if recency:
            leanings[score - 1, -1] = -16.0
        self.leanings = nn.Parameter(leanings)
        bounds = torch.tensor([*(-step for step in reversed(_STEPS)), 0, *_STEPS])
        self.slopes = nn.Buffer(1 / bounds.diff(), persistent=False)
        self.middles = nn.Buffer((bounds[:-1] * self.slopes + 0.5).repeat(compared * _HEADS), persistent=False)
        self.of_differences = nn.Linear(compared * (_HEADS * len(self.slopes) + 1), 2 * dim)
        self.of_self, self.of_summary = nn.Linear(dim, 2 * dim), nn.Linear(_HEADS * dim, 2 * dim)
        self.dropout, self.hidden, self.out = Dropout(dropout), nn.Linear(2 * dim, dim), nn.Linear(dim, objectives)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, vectors: Tensor, numbers: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
        """Map [T, C, width] vectors, [T, C, compared] numbers and [T, C, O] scores to [T, C, O] corrections."""
        encoded = self.encode(torch.cat([self.norm(vectors), scores], 2)).relu()
        compared = torch.cat([numbers, scores], 2)
        logits = self.weigh(encoded) + compared @ self.leanings
        weights = logits.masked_fill(~mask[..., None], -1e9).softmax(1).transpose(1, 2)
        differences = (compared[:, :, None] - (weights @ compared)[:, None]).flatten(2)
        # Only the product has the few steps as its innermost loop, which is slow.
        ramps = ((differences[..., None] * self.slopes).flatten(2) - self.middles).clamp(-0.5, 0.5)
        hidden = self.of_differences(torch.cat([ramps, _standing(compared.detach(), mask)], 2))
        hidden = hidden + self.of_self(encoded) + self.of_summary((weights @ encoded).flatten(1))[:, None]
        return self.out(self.hidden(self.dropout(hidden.relu())).relu())


def _standing(values: Tensor, mask: Tensor) -> Tensor:
    """Map [T, C, N] to each value's share of rivals below it less that above it, from -1 to 1."""
    values, absent = values.transpose(1, 2).contiguous(), ~mask[:, None]
    size = mask.sum(1).clamp(min=1)[:, None, None]
    # Equal values keep their order both ways, so they cancel out.
    from_below = _places(values.masked_fill(absent, torch.inf), descending=False)
    from_above = _places(values.masked_fill(absent, -torch.inf), descending=True)
    return ((from_below - from_above) / size).transpose(1, 2)


def _places(values: Tensor, descending: bool) -> Tensor:
    """Give each of [T, N, C] values its place in a stable sort."""
    # ONNX's sort is always stable, and its exporter does not take the option.
    options = {} if torch.jit.is_tracing() else {"stable": True}
    order = values.sort(dim=2, descending=descending, **options).indices
    return order.scatter(2, order, torch.arange(values.shape[2], device=values.device).expand_as(values))
