"""SHAN (Ying et al., 2018): the user attends to all past items, then to that summary and the latest few."""

import torch
from torch import Tensor, nn

from ..settings import ModelSettings
from .base import CausalEncoder, History

_SHORT_TERM = 3


class SHAN(CausalEncoder):
    """SHAN pools the whole history, then pools that summary with the last three items. The user is the query."""

    uses_user_id = True

    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__(settings, max_history)
        self.long_term, self.short_term = nn.Linear(settings.dim, settings.dim), nn.Linear(settings.dim, settings.dim)

    def states(self, history: History, last_only: bool) -> Tensor:
        items, user, visible = history.vectors, history.user[:, :, None], history.visible(last_only)
        long_logits = (self.long_term(items).relu() @ user).transpose(1, 2)
        summary = torch.where(visible, long_logits, -torch.inf).softmax(-1) @ items

        recent = visible & (history.positions >= visible.sum(-1, keepdim=True) - _SHORT_TERM)
        short_logits = torch.where(recent, (self.short_term(items).relu() @ user).transpose(1, 2), -torch.inf)
        weights = torch.cat([self.short_term(summary).relu() @ user, short_logits], -1).softmax(-1)
        return weights[..., :1] * summary + weights[..., 1:] @ items
