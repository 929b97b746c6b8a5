"""Your own encoder. With this folder's parent on PYTHONPATH: --model.encoder examples.own_encoder:DecayedMean"""

import torch
from torch import Tensor, nn

from quorank.modules.encoders.base import Encoder, History
from quorank.modules.settings import ModelSettings


class DecayedMean(Encoder):
    """This encoder takes a mean of the history that fades with age, at a learned rate."""

    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__(settings, max_history)
        self.decay = nn.Parameter(torch.tensor(0.3))
        self.out = nn.Linear(settings.dim, settings.dim)

    def forward(self, history: History) -> Tensor:
        age = history.lengths[:, None] - 1 - history.positions
        weights = (-self.decay * age).masked_fill(age < 0, -torch.inf).softmax(1)
        return self.out((weights[..., None] * history.vectors).sum(1))
