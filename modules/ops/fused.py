"""Operations whose stock forms are slow on a CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...data.hashing import distinct
from . import kernels

Kernel = Callable[..., None]


def eager_on_cpu(x: Tensor) -> bool:
    """Tracing and compiling need stock operations."""
    return x.is_cpu and not torch.compiler.is_compiling() and not torch.jit.is_tracing()


def arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.contiguous().numpy(force=True) for tensor in tensors]


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, places: Tensor) -> Tensor:
        ctx.places, ctx.shape = places, table.shape
        return table.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        for_table = gradients[0].new_zeros(ctx.shape)
        kernels.add_rows(*arrays(for_table, ctx.places, gradients[0]))
        return for_table, None


def take(table: Tensor, places: Tensor) -> Tensor:
    """`table[places]`, with a backward pass that is quick and deterministic on a CPU."""
    if table.requires_grad and table.dtype == torch.float32 and eager_on_cpu(table):
        return _Take.apply(table, places.flatten()).view(*places.shape, table.shape[1])
    return torch.embedding(table, places)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Kernel, backward: Kernel, shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.kernel = backward
        return _run(forward, shape, inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        sums = [tensor.new_zeros(tensor.shape) for tensor in inputs if tensor.is_floating_point()]
        ctx.kernel(*arrays(gradients[0], *sums, *inputs))
        return None, None, None, *sums, *[None] * (len(inputs) - len(sums))


def _run(kernel: Kernel, shape: tuple[int, ...], inputs: tuple[Tensor, ...]) -> Tensor:
    out = inputs[0].new_empty(shape)
    kernel(out.numpy(), *arrays(*inputs))
    return out


def _fused(forward: Kernel, backward: Kernel, shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
    """`inputs` are the values and then the places, which the kernels trust to be in range."""
    return _Fused.apply(forward, backward, shape, *inputs) if torch.is_grad_enabled() else _run(forward, shape, inputs)


def _has_kernels(x: Tensor) -> bool:
    return eager_on_cpu(x) and x.dtype != torch.bfloat16 and not torch.is_autocast_enabled("cpu")


def take_product(left: Tensor, right: Tensor, at_left: Tensor, at_right: Tensor) -> Tensor:
    """[n, D]: `left[at_left] * right[at_right]`."""
    if _has_kernels(left):
        shape = len(at_left), left.shape[1]
        return _fused(kernels.multiply, kernels.multiply_back, shape, left, right, at_left, at_right)
    return take(left, at_left) * take(right, at_right)


def sampled_dot(rows: Tensor, table: Tensor, places: Tensor) -> Tensor:
    """[T, C]: the dot product of each of [T, D] rows with the rows of a [U, D] table at its [T, C] places."""
    if _has_kernels(rows):
        return _fused(kernels.dot, kernels.dot_back, places.shape, rows, table, places)
    return (take(table, places) * rows[:, None]).sum(2)


def sampled_mlp(rows: Tensor, table: Tensor, weights: Tensor, places: Tensor) -> Tensor:
    """[T, C]: like `sampled_dot`, but `relu(row + table's row) . weight`, with [T, D] weights."""
    if _has_kernels(rows):
        return _fused(kernels.mlp, kernels.mlp_back, places.shape, rows, table, weights, places)
    return ((take(table, places) + rows[:, None]).relu() * weights[:, None]).sum(2)


def distinct_rows(rows: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """The distinct values below `bound`, in any order, and each given one's place among them."""
    if not rows.is_cpu:
        return rows.unique(return_inverse=True)
    found, inverse = distinct(rows.numpy(), bound)
    return torch.from_numpy(found), torch.from_numpy(inverse)


def adagrad_step(weight: Tensor, accumulator: Tensor, rows: Tensor, gradient: Tensor, rate: float, eps: float) -> None:
    """Row-wise Adagrad on distinct `rows`, in place."""
    if weight.is_cpu:
        kernels.adagrad(rate, eps, *arrays(weight, accumulator, rows, gradient))
        return
    accumulator.index_add_(0, rows, gradient.square().mean(1))
    weight.index_add_(0, rows, gradient * (-rate / (accumulator[rows].sqrt() + eps))[:, None])


class Dropout(nn.Module):
    """On a CPU one 64-bit draw decides eight elements, so the rate is rounded to 1/256 there."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return x
        if not eager_on_cpu(x):
            return functional.dropout(x, self.rate)
        dropped = round(256 * self.rate)
        words = torch.empty(-(-x.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        keep = words.view(torch.uint8)[: x.numel()].view(x.shape).to(x.dtype).ge_(dropped)
        return x * keep.mul_(256 / (256 - dropped))
