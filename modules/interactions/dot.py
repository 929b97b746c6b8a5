"""The dot product of a user's vector and a candidate's."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..inputs import Candidates, Embedded
from ..ops.fused import sampled_dot
from ..spec import ModelSpec
from .base import Interaction


class Dot(Interaction):
    """Scores p . q, for a user's vector p and a candidate's q. A wide table has no user, so one p is learned."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.user = None if spec.schema.has_history else nn.Parameter(torch.full((self.width,), self.width**-0.5))

    def patch_shapes(self) -> dict[str, tuple[int, ...]]:
        """Name the patch, by which each dimension's product is multiplied by 1 + patch."""
        return {"dot": (self.width,)}

    def forward(
        self, users: Tensor, candidates: Candidates, embedded: Embedded, patches: Mapping[str, Tensor]
    ) -> Tensor:
        if self.user is not None:
            users = users + self.user
        if patches:
            users = users * (1 + patches["dot"])
        return sampled_dot(users, *candidates)
