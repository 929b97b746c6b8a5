"""Ada-Ranker's prediction layer. The default adds a dot product, which the paper's lacks."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..inputs import Candidates, Embedded
from ..ops.fused import sampled_dot, sampled_mlp, take
from ..ops.products import linear
from ..spec import ModelSpec
from .base import Interaction


class Mlp(Interaction):
    """Scores MLP([p, q]), for a user's vector p and a candidate's q.

    The first layer is computed once for each user and once for each distinct candidate, not for each pair.
    """

    dot: ClassVar[bool] = False

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.first = nn.Linear(2 * spec.model.dim, spec.model.head_hidden)
        # A softmax over the candidates cannot see a bias that they all share.
        self.second = nn.Linear(spec.model.head_hidden, 1, bias=spec.loss != "softmax")

    def patch_shapes(self) -> dict[str, tuple[int, ...]]:
        """Name the patches, by which a weight W becomes W * (1 + patch) and a bias b becomes b + patch."""
        hidden, inputs = self.first.weight.shape
        shapes: dict[str, tuple[int, ...]] = {"weight1": (hidden, inputs), "bias1": (hidden,), "weight2": (hidden,)}
        if self.second.bias is not None:
            shapes["bias2"] = (1,)
        return shapes | {"dot": (inputs // 2,)} if self.dot else shapes

    def forward(
        self, users: Tensor, candidates: Candidates, embedded: Embedded, patches: Mapping[str, Tensor]
    ) -> Tensor:
        for_user, for_item = self.first.weight.chunk(2, 1)
        user_part = torch.addmm(self.first.bias, users, for_user.T)
        item_part, indices = linear(candidates.vectors, for_item), candidates.indices
        second, bias = self.second.weight.expand(users.shape[0], -1), self.second.bias
        if patches:
            # Adding the patches' effect, not folding it in, makes a zero patch the identity bit for bit.
            user_patch, item_patch = patches["weight1"].chunk(2, 2)
            user_patch, item_patch = for_user * user_patch, for_item * item_patch
            user_part = user_part + (user_patch * users[:, None]).sum(2) + patches["bias1"]
            item_part = torch.baddbmm(
                take(item_part, indices), candidates.padded(), item_patch.transpose(1, 2)
            ).flatten(0, 1)
            indices = torch.arange(item_part.shape[0], device=indices.device).view_as(indices)
            second = second * (1 + patches["weight2"])
            bias = None if bias is None else bias + patches["bias2"]
            users = users * (1 + patches["dot"]) if self.dot else users
        scores = sampled_mlp(user_part, item_part, second, indices)
        if self.dot:
            scores = scores + sampled_dot(users, *candidates)
        return scores if bias is None else scores + bias


class MlpDot(Mlp):
    """Scores MLP([p, q]) + p . q."""

    dot = True
