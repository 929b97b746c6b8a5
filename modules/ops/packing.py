"""Sequences without their padding, for CPUs. S is sequences, L their padded length, E their events and D a width."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.devices import eager_on_cpu
from .fused import arrays
from .kernels import kernel


def can_pack(vectors: Tensor) -> bool:
    """Tell whether the loops over packed events can take these vectors."""
    return eager_on_cpu(vectors) and not torch.is_autocast_enabled("cpu")


class Packing(NamedTuple):
    """A packing orders events step by step. A step holds the sequences up to the last that reaches it."""

    starts: np.ndarray
    """Each step's first row, and then E."""
    sources: Tensor
    """[E] each row's index in [S * L]."""
    rows: Tensor
    """[S, L] each position's row, which is 0 for padding."""
    last: Tensor
    """[S, 1] the rows of the last events."""

    @classmethod
    def of(cls, lengths: Tensor, width: int) -> "Packing":
        """Pack sequences of these lengths that are padded to `width`."""
        starts, *others = _pack(lengths.numpy(), width)
        return cls(starts, *map(torch.from_numpy, others))


@kernel
def _pack(lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    counts = np.zeros(lengths.max() + 1, np.int64)
    for s in range(len(lengths)):
        counts[1 : lengths[s] + 1] = s + 1
    starts = np.cumsum(counts)
    sources, packed_rows = np.empty(starts[-1], np.int64), np.zeros((len(lengths), width), np.int64)
    for t in range(len(starts) - 1):
        for s in range(counts[t + 1]):
            sources[starts[t] + s], packed_rows[s, t] = s * width + t, starts[t] + s
    return starts, sources, packed_rows, (starts[lengths - 1] + np.arange(len(lengths))).reshape(-1, 1)


class _DecayedSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, weights: Tensor, decays: Tensor, starts: np.ndarray) -> Tensor:
        norms = (decays[:, None] ** (2 * torch.arange(len(starts) - 1))).cumsum(1).rsqrt()
        ctx.save_for_backward(vectors, weights, decays, norms)
        ctx.starts, result = starts, torch.empty(vectors.shape)
        _sum_forwards(starts, *arrays(result, vectors, weights, decays, norms))
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        vectors, weights, *_ = ctx.saved_tensors
        of_vectors, of_weights = torch.empty(vectors.shape), torch.zeros(weights.shape)
        _sum_backwards(ctx.starts, *arrays(of_vectors, of_weights, gradients[0], *ctx.saved_tensors))
        return of_vectors, of_weights, None, None


def with_decayed_sums(vectors: Tensor, weights: Tensor, decays: Tensor, packing: Packing) -> Tensor:
    """Add to each of [E, D] packed events its sequence's sums so far, under N decays, times their [N, D] weights.

    The factors of a sum are scaled to unit length.
    """
    return _DecayedSums.apply(vectors, weights, decays, packing.starts)


@kernel
def _sum_forwards(
    starts: np.ndarray, out: np.ndarray, vectors: np.ndarray, weights: np.ndarray, decays: np.ndarray, norms: np.ndarray
) -> None:
    sums = np.empty(weights.shape, np.float32)
    for s in range(starts[1]):
        sums[:] = 0
        for t in range(len(starts) - 1):
            if starts[t] + s >= starts[t + 1]:
                break
            result, x = out[starts[t] + s], vectors[starts[t] + s]
            for k in range(len(x)):
                result[k] = x[k]
            for n in range(len(decays)):
                total, weight, decay, norm = sums[n], weights[n], decays[n], norms[n, t]
                for k in range(len(x)):
                    total[k] = decay * total[k] + x[k]
                    result[k] += norm * weight[k] * total[k]


@kernel
def _sum_backwards(
    starts: np.ndarray,
    of_vectors: np.ndarray,
    of_weights: np.ndarray,
    gradients: np.ndarray,
    vectors: np.ndarray,
    weights: np.ndarray,
    decays: np.ndarray,
    norms: np.ndarray,
) -> None:
    sums = np.empty(weights.shape, np.float32)
    for s in range(starts[1]):
        sums[:] = 0
        for t in range(len(starts) - 2, -1, -1):
            if starts[t] + s >= starts[t + 1]:
                continue
            result, gradient, x = of_vectors[starts[t] + s], gradients[starts[t] + s], vectors[starts[t] + s]
            for k in range(len(x)):
                result[k] = gradient[k]
            for n in range(len(decays)):
                total, weight, of_weight, decay, norm = sums[n], weights[n], of_weights[n], decays[n], norms[n, t]
                for k in range(len(x)):
                    total[k] = decay * total[k] + norm * gradient[k]
                    result[k] += weight[k] * total[k]
                for k in range(len(x)):
                    of_weight[k] += x[k] * total[k]
