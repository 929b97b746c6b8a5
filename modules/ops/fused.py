"""Operations whose stock forms are slow on a CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...data.devices import eager_on_cpu
from ...data.hashing import distinct
from . import kernels
from .products import outer_sum, product

Kernel = Callable[..., None]
_AVOIDED = -1e4
_FEW_ROWS = 64


def arrays(*tensors: Tensor) -> list[np.ndarray]:
    """Return the tensors as contiguous NumPy arrays. Those of contiguous CPU tensors share their memory."""
    return [tensor.contiguous().numpy(force=True) for tensor in tensors]


@torch.library.custom_op("quorank::sum_rows", mutates_args=())
def _sum_rows_in_order(rows: Tensor, indices: Tensor, count: int) -> Tensor:
    """The compiler cannot look into this, where it would add by atomics, in any order."""
    if count > _FEW_ROWS:
        return torch.ops.aten.embedding_dense_backward(rows, indices, count, -1, False)
    # That kernel adds up each row's share serially, which is slow where few rows have all of it.
    chosen = torch.arange(count, device=rows.device)[:, None] == indices
    return torch.mm(chosen.to(rows.dtype), rows, out=rows.new_empty(count, rows.shape[1]))


_sum_rows_in_order.register_fake(lambda rows, indices, count: rows.new_empty(count, rows.shape[1]))


def sum_rows(rows: Tensor, indices: Tensor, count: int) -> Tensor:
    """Add [n, D] rows up into the [count, D] at their [n] indices, in an order that is always the same."""
    if not eager_on_cpu(rows) or rows.dtype != torch.float32:
        return _sum_rows_in_order(rows, indices, count)
    sums = rows.new_zeros(count, rows.shape[1])
    kernels.add_rows(*arrays(sums, indices, rows))
    return sums


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.count = table.shape[0]
        return table.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return sum_rows(gradients[0], ctx.saved_tensors[0], ctx.count), None


def take(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]`, with a backward pass that is quick and deterministic."""
    if table.requires_grad and torch.is_grad_enabled() and not torch.jit.is_tracing():
        return _Take.apply(table, indices.flatten()).view(*indices.shape, table.shape[1])
    return torch.embedding(table, indices)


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
    """`inputs` are the values and then the indices, which the kernels trust to be in range."""
    return _Fused.apply(forward, backward, shape, *inputs) if torch.is_grad_enabled() else _run(forward, shape, inputs)


def _has_kernels(x: Tensor) -> bool:
    return eager_on_cpu(x) and x.dtype != torch.bfloat16 and not torch.is_autocast_enabled("cpu")


def take_product(left: Tensor, right: Tensor, left_ids: Tensor, right_ids: Tensor) -> Tensor:
    """Return `left[left_ids] * right[right_ids]` as [n, D], for [n] indices into each table."""
    if _has_kernels(left):
        shape = len(left_ids), left.shape[1]
        return _fused(kernels.multiply, kernels.multiply_back, shape, left, right, left_ids, right_ids)
    return take(left, left_ids) * take(right, right_ids)


class _AddTaken(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, table: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.count = len(table)
        return _run(kernels.add_taken, vectors.shape, (vectors, table, indices))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradients[0], sum_rows(gradients[0], ctx.saved_tensors[0], ctx.count), None


def add_taken(vectors: Tensor, table: Tensor, indices: Tensor) -> Tensor:
    """Return `vectors + table[indices]` as [n, D], for [n] indices."""
    return _AddTaken.apply(vectors, table, indices) if _has_kernels(vectors) else vectors + take(table, indices)


def sampled_dot(rows: Tensor, table: Tensor, indices: Tensor) -> Tensor:
    """Return the [T, C] dot products of [T, D] rows with the rows of a [U, D] table at [T, C] indices."""
    if _has_kernels(rows):
        return _fused(kernels.dot, kernels.dot_back, indices.shape, rows, table, indices)
    return _dots(take(table, indices), rows)


def sampled_mlp(rows: Tensor, table: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    """Return the [T, C] values of `relu(row + table's row) . weight`.

    The weights are [T, D], and the other shapes are those of `sampled_dot`.
    """
    if _has_kernels(rows):
        return _fused(kernels.mlp, kernels.mlp_back, indices.shape, rows, table, weights, indices)
    return _dots((take(table, indices) + rows[:, None]).relu(), weights)


def _dots(vectors: Tensor, rows: Tensor) -> Tensor:
    """Multiply [T, C, D] by [T, D]. A compiler fuses the sum, and onnxruntime is quicker at the matrix product."""
    return (vectors @ rows[..., None]).squeeze(2) if torch.jit.is_tracing() else (vectors * rows[:, None]).sum(2)


class _SharedLogSumExp(torch.autograd.Function):
    """It keeps one [T, N] matrix and passes over it three times, where stock operations make six such matrices."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: Tensor, offsets: Tensor, avoided: Tensor) -> Tensor:
        weights, highest = product(rows, table.T), rows.new_empty(len(rows))
        kernels.below_highest(_AVOIDED, *arrays(highest, weights, offsets, avoided))
        # NumPy's is twice as quick as torch's.
        np.exp(weights.numpy(), out=weights.numpy())
        totals = weights.sum(1)
        ctx.save_for_backward(rows, table, weights, totals)
        return highest + totals.log()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, table, weights, totals = ctx.saved_tensors
        scale = (gradients[0] / totals)[:, None]
        return product(weights, table) * scale, outer_sum(weights, rows * scale), None, None


def shared_logsumexp(rows: Tensor, table: Tensor, offsets: Tensor, avoided: Tensor) -> Tensor:
    """Return [T]: the logsumexp of each row's dot products with an [N, D] table, plus [N] offsets.

    The products that are `avoided`, as [T, N], do not count.
    """
    if _has_kernels(rows):
        return _SharedLogSumExp.apply(rows, table, offsets, avoided)
    return ((rows @ table.T).float() + offsets).masked_fill(avoided, _AVOIDED).logsumexp(1)


def distinct_rows(rows: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """Return the distinct `rows`, in any order, and each given row's index among them. All must be below `bound`."""
    if not rows.is_cpu:
        return rows.unique(return_inverse=True)
    found, inverse = distinct(rows.numpy(), bound)
    return torch.from_numpy(found), torch.from_numpy(inverse)


def adagrad_step(weight: Tensor, accumulator: Tensor, rows: Tensor, gradient: Tensor, rate: float, eps: float) -> None:
    """Apply row-wise Adagrad in place to [n] distinct `rows`, whose gradient is [n, D]."""
    if eager_on_cpu(weight):
        kernels.adagrad(rate, eps, *arrays(weight, accumulator, rows, gradient))
        return
    accumulator.index_add_(0, rows, gradient.square().mean(1))
    weight.index_add_(0, rows, gradient * (-rate / (accumulator[rows].sqrt() + eps))[:, None])


class Dropout(nn.Module):
    """This dropout decides eight elements with one 64-bit draw on a CPU, so the rate is rounded to 1/256 there."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        """Zero random elements in training, and scale up the rest to keep the mean."""
        if not self.training or not self.rate:
            return x
        if not eager_on_cpu(x):
            return functional.dropout(x, self.rate)
        dropped = round(256 * self.rate)
        words = torch.empty(-(-x.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        keep = words.view(torch.uint8)[: x.numel()].view(x.shape).to(x.dtype).ge_(dropped)
        return x * keep.mul_(256 / (256 - dropped))
