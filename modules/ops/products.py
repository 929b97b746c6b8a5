"""Quicker float32 matrix products on AMD's processors with AVX-512.

MKL, torch's default, is less than half as fast there as oneDNN. But oneDNN compiles a kernel for each new shape, so it
gets only round numbers of rows, and MKL gets the rest.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...data.devices import eager_on_cpu

_ROWS, _FEW_ROWS = 64, 20
_LONG_TABLE = 4096
"""From so many rows on, one product is worth a kernel of its own."""
_SETTING_LOCK = threading.Lock()
_CPU = torch.cpu.get_capabilities()
_SLOW_MKL = "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_bf16") and not _CPU.get("amx_tile")


@contextmanager
def _in_onednn() -> Iterator[None]:
    """Allowing bfloat16 is how torch is asked for oneDNN, which takes up the allowance only with AMX."""
    setting = cast(Any, torch.backends.mkldnn).matmul
    with _SETTING_LOCK:
        before, setting.fp32_precision = setting.fp32_precision, "bf16"
        try:
            yield
        finally:
            setting.fp32_precision = before


def _quick_rows(rows: Tensor) -> int:
    unit = max(_ROWS, 1 << len(rows).bit_length() >> 6)
    return len(rows) // unit * unit if _SLOW_MKL and len(rows) >= 4 * _ROWS else 0


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows @ matrix`, with no gradient."""
    if not (cut := _quick_rows(rows)):
        return rows @ matrix
    result = rows.new_empty(len(rows), matrix.shape[1])
    with _in_onednn():
        torch.mm(rows[:cut], matrix, out=result[:cut])
    torch.mm(rows[cut:], matrix, out=result[cut:])
    return result


def all_dots(queries: Tensor, table: Tensor) -> Tensor:
    """Return `queries @ table.T` for a long table, with no gradient. It changes no setting, so threads may call it."""
    if _SLOW_MKL and table.is_cpu and len(table) >= _LONG_TABLE and len(queries):
        return _by_onednn(queries, table)
    return queries @ table.T


def _by_onednn(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")


class StepProducts:
    """This multiplies the rows of one step of a recurrence after another by `weight.T`, with no gradient."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._transposed = weight.contiguous(), weight.T.contiguous()

    def __call__(self, rows: Tensor, first: int, count: int) -> np.ndarray:
        """Multiply `count` rows from `first` on. Up to an eighth more are read, so that few shapes occur."""
        if not _SLOW_MKL or count < _FEW_ROWS:
            return torch.mm(rows[first : first + count], self._transposed).numpy()
        unit = 1 << count.bit_length() - 4
        return _by_onednn(rows[first : first - -count // unit * unit], self._weight).numpy()


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right`, with no gradient."""
    if not (cut := _quick_rows(left)):
        return left.T @ right
    with _in_onednn():
        result = left[:cut].T @ right[:cut]
    return result.addmm_(left[cut:].T, right[cut:])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), gradient = ctx.saved_tensors, gradients[0].contiguous()
        of_rows, of_weight = ctx.needs_input_grad
        return product(gradient, weight) if of_rows else None, outer_sum(gradient, rows) if of_weight else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do as `functional.linear` does."""
    eager = eager_on_cpu(x) and not torch.is_autocast_enabled("cpu")
    if not (_SLOW_MKL and eager and x.numel() >= 4 * _ROWS * x.shape[-1]):
        return functional.linear(x, weight, bias)
    result = _Product.apply(x.flatten(0, -2), weight)
    return (result if bias is None else result.add_(bias)).unflatten(0, x.shape[:-1])


class Linear(nn.Linear):
    """This is `nn.Linear`, by way of `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
