"""Two operations whose stock forms are slow on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def take(table: Tensor, places: Tensor) -> Tensor:
    """`table[places]`, with a backward pass that is quick and deterministic on a CPU."""
    return table.index_select(0, places.flatten()).view(*places.shape, table.shape[1])


class Dropout(nn.Module):
    """On a CPU one 64-bit draw decides eight elements, so the rate is rounded to 1/256 there."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return x
        if x.device.type != "cpu":
            return functional.dropout(x, self.rate)
        dropped = round(256 * self.rate)
        words = torch.empty(-(-x.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        keep = words.view(torch.uint8)[: x.numel()].view(x.shape).to(x.dtype).ge_(dropped)
        return x * keep.mul_(256 / (256 - dropped))
