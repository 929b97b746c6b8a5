"""The prediction layer. T is targets, C candidates, U distinct items and D is `model.dim`."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..ops.fused import sampled_dot, sampled_mlp, take
from ..settings import ModelSettings


class Head(nn.Module):
    """score = MLP([p, q]) + p . q, for a user's vector p and a candidate's q. The paper has the MLP alone.

    The first layer is computed once for each user and once for each distinct item, not for each pair.
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.first = nn.Linear(2 * settings.dim, settings.head_hidden)
        # A softmax over the candidates cannot see a bias that they all share.
        self.second = nn.Linear(settings.head_hidden, 1, bias=settings.loss == "bce")
        self.dot = settings.head == "mlp_dot"

    def patch_shapes(self) -> dict[str, tuple[int, ...]]:
        """What an adapter may patch. A weight W becomes W * (1 + patch), and a bias b becomes b + patch."""
        hidden, inputs = self.first.weight.shape
        shapes: dict[str, tuple[int, ...]] = {"weight1": (hidden, inputs), "bias1": (hidden,), "weight2": (hidden,)}
        if self.second.bias is not None:
            shapes["bias2"] = (1,)
        return shapes | {"dot": (inputs // 2,)} if self.dot else shapes

    def forward(self, users: Tensor, items: Tensor, candidates: Tensor, patches: Mapping[str, Tensor]) -> Tensor:
        """Score [T, D] users against [T, C] places among [U, D] items. Each patch is [T, *shape]."""
        for_user, for_item = self.first.weight.chunk(2, 1)
        user_part = torch.addmm(self.first.bias, users, for_user.T)
        item_part, places = items @ for_item.T, candidates
        second, bias = self.second.weight.expand(users.shape[0], -1), self.second.bias
        if patches:
            # Adding the patches' effect, not folding it in, makes a zero patch the identity bit for bit.
            user_patch, item_patch = patches["weight1"].chunk(2, 2)
            user_patch, item_patch = for_user * user_patch, for_item * item_patch
            user_part = user_part + (user_patch * users[:, None]).sum(2) + patches["bias1"]
            item_part = torch.baddbmm(
                take(item_part, candidates), take(items, candidates), item_patch.transpose(1, 2)
            ).flatten(0, 1)
            places = torch.arange(item_part.shape[0], device=items.device).view_as(candidates)
            second = second * (1 + patches["weight2"])
            bias = None if bias is None else bias + patches["bias2"]
            users = users * (1 + patches["dot"]) if self.dot else users
        scores = sampled_mlp(user_part, item_part, second, places)
        if self.dot:
            scores = scores + sampled_dot(users, items, candidates)
        return (scores if bias is None else scores + bias).float()
