"""NextItNet (Yuan et al., 2019): residual blocks of two dilated causal convolutions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.fused import Dropout
from ..settings import ModelSettings
from .base import CausalEncoder, History

_KERNEL = 3


class _Convolution(nn.Module):
    """The convolution is one matrix product over shifted copies, which needs no transposes around the layer norm."""

    def __init__(self, dim: int, dilation: int) -> None:
        super().__init__()
        self.dilation, self.linear, self.norm = dilation, nn.Linear(_KERNEL * dim, dim), nn.LayerNorm(dim)

    def forward(self, x: Tensor) -> Tensor:
        padded = functional.pad(x, (0, 0, (_KERNEL - 1) * self.dilation, 0))
        taps = [padded.narrow(1, tap * self.dilation, x.shape[1]) for tap in range(_KERNEL)]
        return self.norm(self.linear(torch.cat(taps, -1))).relu()


class NextItNet(CausalEncoder):
    """NextItNet stacks residual blocks of causal convolutions, whose dilations cycle through 1, 2, 4 and 8."""

    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__(settings, max_history)
        dim, self.scale = settings.dim, settings.dim**0.5
        self.blocks = nn.ModuleList(
            nn.Sequential(_Convolution(dim, dilation), _Convolution(dim, 2 * dilation), Dropout(settings.dropout))
            for dilation in (4 ** (layer % 2) for layer in range(settings.layers))
        )
        self.out = nn.Linear(dim, dim)

    def states(self, history: History, last_only: bool) -> Tensor:
        x = self.scale * history.vectors
        for block in self.blocks:
            x = x + block(x)
        return self.out(history.at_last(x) if last_only else x) / self.scale
