"""The interaction for real traffic. T is requests, C candidates, L events, M members and O objectives.

Each candidate attends over the history, as in DIN (Zhou et al., 2018), but by a dot product with a softmax. The
result joins the candidate's numbers in a network of several members that share most weights, as in TabM (Gorishniy et
al., 2025), whose members here part after the first layer.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..inputs import Candidates, Embedded, PiecewiseLinear
from ..ops.fused import Dropout, take
from ..spec import ModelSpec
from .base import Interaction


class HistoryAttention(nn.Module):
    """Reads the history once for each candidate. An event counts by its likeness, its item and how recent it is."""

    def __init__(self, dim: int, max_history: int) -> None:
        super().__init__()
        self.query, self.key_value = nn.Linear(dim, dim), nn.Linear(dim, 2 * dim)
        self.same_item, self.by_age = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.zeros(max_history, 1))

    def forward(self, candidates: Tensor, embedded: Embedded) -> Tensor:
        """Map [T, C, D] candidates to [T, C, D], which is zero without a history."""
        events, items, lengths = embedded.histories()
        keys, values = self.key_value(events).chunk(2, 2)
        age = lengths[:, None] - 1 - torch.arange(events.shape[1], device=events.device)
        # Index 0 is every unknown item, and those are not the same.
        same = (embedded.batch.candidates[:, :, None] == items[:, None]) & (items[:, None] > 0)
        logits = self.query(candidates) @ keys.transpose(1, 2) + self.same_item * same
        logits = logits + take(self.by_age, age.clamp(min=0)).transpose(1, 2)
        # A candidate may also attend to nothing, which has a logit of 0.
        logits = nn.functional.pad(logits.masked_fill(age[:, None] < 0, -torch.inf), (1, 0))
        return logits.softmax(2)[..., 1:] @ values


class Attention(Interaction):
    """Scores every objective with every member. Each member learns on its own, and the model takes their mean."""

    all_objectives = True
    reads_numbers = True
    reads_history = True

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        settings, objectives = spec.model, spec.schema.objectives
        dim, members, self.width = settings.dim, settings.members, settings.hidden
        numbers = spec.schema.numbers("candidate")
        self.numbers = PiecewiseLinear(numbers, self.width, 0.5 * numbers**-0.5) if numbers else None
        self.of_candidate, self.of_user = nn.Linear(dim, self.width), nn.Linear(dim, self.width, bias=False)
        self.attention = HistoryAttention(dim, spec.max_history) if spec.schema.has_history else None
        self.of_pair = nn.Linear(2 * dim, self.width, bias=False) if spec.schema.has_history else None
        # Random signs make the members differ from the start.
        self.scales = nn.Parameter(torch.randn(members, self.width).sign())
        self.shifts = nn.Parameter(torch.zeros(members, self.width))
        self.second, self.dropout = nn.Linear(self.width, self.width // 2), Dropout(settings.dropout)
        self.heads = nn.Parameter(torch.randn(members, self.width // 2, len(objectives)) * (2 * self.width) ** -0.5)
        self.bias = nn.Parameter(torch.tensor([o.prior if o.loss == "binary" else 0.0 for o in objectives]))

    def patch_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight1": (self.width,), "bias1": (self.width,)}

    def candidates(self, embedded: Embedded) -> Candidates:
        vectors, rows = self.of_candidate(embedded.candidates.vectors), embedded.batch.rows
        if self.numbers is None or rows is None:
            return Candidates(vectors, embedded.candidates.indices)
        if embedded.candidates.indices is not rows.indices:
            vectors = take(vectors, rows.items)
        return Candidates(vectors + self.numbers(embedded.batch.numbers["candidate"]), rows.indices)

    def forward(
        self, users: Tensor, candidates: Candidates, embedded: Embedded, patches: Mapping[str, Tensor]
    ) -> Tensor:
        hidden = candidates.padded() + self.of_user(users)[:, None]
        if self.attention is not None and self.of_pair is not None:
            own = embedded.candidates.padded()
            read = self.attention(own, embedded)
            hidden = hidden + self.of_pair(torch.cat([read, own * (read + users[:, None])], 2))
        if patches:
            hidden = torch.addcmul(patches["bias1"][:, None], hidden, 1 + patches["weight1"][:, None])
        members = torch.addcmul(self.shifts[:, None], hidden.flatten(0, 1), self.scales[:, None])
        scores = self.second(self.dropout(members.relu_())).relu_() @ self.heads + self.bias
        return scores.transpose(0, 1).unflatten(0, hidden.shape[:2])
