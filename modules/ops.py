"""Operations whose stock forms are slow on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def eager_on_cpu(x: Tensor) -> bool:
    """Tracing and compiling need stock operations."""
    return x.device.type == "cpu" and not torch.jit.is_tracing() and not torch.compiler.is_compiling()


def take(table: Tensor, places: Tensor) -> Tensor:
    """`table[places]`, with a backward pass that is quick and deterministic on a CPU."""
    return table.index_select(0, places.flatten()).view(*places.shape, table.shape[1])


class _SampledDot(torch.autograd.Function):
    """Each of the three products is an embedding-bag kernel, so no [T, C, D] tensor is ever made."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows, table, places)
        bags, width = torch.arange(len(rows)), places.shape[1]
        return torch.ops.aten._embedding_bag_per_sample_weights_backward(
            rows.contiguous(), table, places.flatten(), bags * width, bags.repeat_interleave(width), 0
        ).view_as(places)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (gradient,), (rows, table, places) = gradients, ctx.saved_tensors
        for_rows = functional.embedding_bag(places, table, per_sample_weights=gradient.contiguous(), mode="sum")
        if not ctx.needs_input_grad[1]:
            return for_rows, None, None
        ordered, order = places.flatten().sort(stable=True)
        starts, weights = torch.searchsorted(ordered, torch.arange(len(table))), gradient.flatten()[order]
        for_table = functional.embedding_bag(
            order // places.shape[1], rows, starts, per_sample_weights=weights, mode="sum"
        )
        return for_rows, for_table, None


def sampled_dot(rows: Tensor, table: Tensor, places: Tensor) -> Tensor:
    """[T, C]: the dot product of each of [T, D] rows with the rows of a [U, D] table at its [T, C] places."""
    if eager_on_cpu(rows) and len(rows):
        return _SampledDot.apply(rows.to(table.dtype), table, places)
    return (take(table, places) * rows[:, None]).sum(2)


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
