"""A GRU's float32 recurrence for CPUs, over packed events.

There the stock one spends most of its time starting some thirty small operations a step. This one starts two, and
does no work on padding.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from ...data.jagged import ranges
from .fused import arrays
from .products import StepProducts, outer_sum

_kernel = njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract", "nsz"})
_ONE, _TWO = np.float32(1), np.float32(2)
_TAYLOR = tuple(np.float32(1 / divisor) for divisor in (5040, 720, 120, 24, 6, 2, 1))


def recur_packed(inputs: Tensor, input_bias: Tensor, weight: Tensor, bias: Tensor, starts: np.ndarray) -> Tensor:
    """Map [E, 3H] projected inputs, in the order of a `Packing` with these `starts`, to their [E, H] states."""
    if torch.is_grad_enabled():
        return _Recurrence.apply(inputs, input_bias, weight, bias, starts)
    return _recur(inputs, input_bias, weight, bias, starts, False)[2]


def _recur(
    inputs: Tensor, input_bias: Tensor, weight: Tensor, bias: Tensor, starts: np.ndarray, keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gates (reset, update, the new state's recurrent part), the new states, and the states.

    Without `keep`, every step writes the first two over the last step's, which keeps them in the cache.
    """
    sequences, hidden, bounds = int(starts[1]), weight.shape[1], starts.tolist()
    kept = len(inputs) if keep else sequences
    gates, new = torch.empty(kept, 3 * hidden), torch.empty(kept, hidden)
    states, products = torch.empty(len(inputs) + sequences, hidden), np.zeros((sequences, 3 * hidden), np.float32)
    shared = arrays(inputs, input_bias, bias, gates, new, states)
    if sequences == 1 and not keep:
        _recur_alone(products, *arrays(weight), *shared)
        return gates, new, states[: len(inputs)]
    multiply, before = StepProducts(weight.detach()), -1
    for start, stop in pairwise(bounds):
        if start:
            products = multiply(states, before, stop - start)
        _step(start, stop, before, start if keep else 0, products, *shared)
        before = start
    return gates, new, states[: len(inputs)]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, input_bias: Tensor, weight: Tensor, bias: Tensor, starts: Any) -> Tensor:
        gates, new, states = _recur(inputs, input_bias, weight, bias, starts, True)
        ctx.save_for_backward(weight, gates, new, states)
        ctx.starts = starts
        return states

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, gates, new, states = ctx.saved_tensors
        bounds, keep = ctx.starts.tolist(), ctx.needs_input_grad[2]
        grad_inputs, carried = torch.empty_like(gates), torch.zeros(bounds[1], states.shape[1])
        grad_gates = torch.empty(bounds[1] + (len(gates) if keep else bounds[1]), gates.shape[1])
        shared = arrays(gradients[0], gates, new, states, carried, grad_inputs, grad_gates)
        multiply, later, products = StepProducts(weight.detach().T), 0, carried.numpy()
        for before, (start, stop) in reversed(list(zip([-1, *bounds], pairwise(bounds), strict=False))):
            gate_row = start if keep else 0
            _step_back(start, stop, before, gate_row, later, products, *shared)
            if start:
                later, products = stop - start, multiply(grad_gates, gate_row, stop - start)
        if not keep:
            return grad_inputs, None, None, None, None
        counts, grad_gates = np.diff(ctx.starts), grad_gates[: len(gates)]
        earlier = states.index_select(0, torch.from_numpy(ranges(ctx.starts[:-2], counts[1:])))
        return grad_inputs, grad_inputs.sum(0), outer_sum(grad_gates[bounds[1] :], earlier), grad_gates.sum(0), None


@njit(inline="always", cache=True)
def _expm1(x: np.float32) -> np.float32:
    """Numba does not vectorise `exp`. This is a Taylor series at x / 32, doubled five times."""
    y = np.float32(-18) if x < -18 else np.float32(18) if x > 18 else x
    y *= np.float32(1 / 32)
    a, b, c, d, e, f, g = _TAYLOR
    m = y * (g + y * (f + y * (e + y * (d + y * (c + y * (b + y * a))))))
    for _ in range(5):
        m *= m + _TWO
    return m


@_kernel
def _step(
    start: int,
    stop: int,
    previous: int,
    gate_row: int,
    products: np.ndarray,
    inputs: np.ndarray,
    input_bias: np.ndarray,
    bias: np.ndarray,
    gates: np.ndarray,
    new: np.ndarray,
    states: np.ndarray,
) -> None:
    """Rows `start` to `stop` follow those from `previous`, whose states gave `products`. Gates go from `gate_row`."""
    hidden = new.shape[1]
    zero, last_bias = np.zeros(hidden, np.float32), input_bias[2 * hidden :]
    for s in range(stop - start):
        x, gate, candidate, after = inputs[start + s], gates[gate_row + s], new[gate_row + s], states[start + s]
        before = states[previous + s] if start else zero
        product = products[s]
        for j in range(3 * hidden):
            gate[j] = product[j] + bias[j]
        for j in range(2 * hidden):
            gate[j] = _ONE / (_TWO + _expm1(-gate[j] - x[j] - input_bias[j]))
        x, update, recurrent = x[2 * hidden :], gate[hidden:], gate[2 * hidden :]
        for j in range(hidden):
            m = _expm1(_TWO * (x[j] + last_bias[j] + gate[j] * recurrent[j]))
            candidate[j] = m / (m + _TWO)
        for j in range(hidden):
            after[j] = candidate[j] + update[j] * (before[j] - candidate[j])


@njit(nogil=True, cache=True, fastmath={"contract", "nsz", "reassoc"})
def _gate_products(out: np.ndarray, weight: np.ndarray, state: np.ndarray) -> None:
    """Compute `weight @ state`, three rows at a time, so that they share each load of the state."""
    for j in range(0, len(weight), 3):
        first, second, third = weight[j], weight[j + 1], weight[j + 2]
        a = b = c = np.float32(0)
        for k in range(len(state)):
            a, b, c = a + first[k] * state[k], b + second[k] * state[k], c + third[k] * state[k]
        out[j], out[j + 1], out[j + 2] = a, b, c


@_kernel
def _recur_alone(
    products: np.ndarray,
    weight: np.ndarray,
    inputs: np.ndarray,
    input_bias: np.ndarray,
    bias: np.ndarray,
    gates: np.ndarray,
    new: np.ndarray,
    states: np.ndarray,
) -> None:
    """Run a single sequence, whose products are too small to be worth a call each."""
    for t in range(len(inputs)):
        if t:
            _gate_products(products[0], weight, states[t - 1])
        _step(t, t + 1, t - 1, 0, products, inputs, input_bias, bias, gates, new, states)


@_kernel
def _step_back(
    start: int,
    stop: int,
    previous: int,
    gate_row: int,
    later: int,
    products: np.ndarray,
    grad_states: np.ndarray,
    gates: np.ndarray,
    new: np.ndarray,
    states: np.ndarray,
    carried: np.ndarray,
    grad_inputs: np.ndarray,
    grad_gates: np.ndarray,
) -> None:
    """The first `later` sequences have a next step, whose gates' gradients gave `products`."""
    hidden = new.shape[1]
    zero = np.zeros(hidden, np.float32)
    for s in range(stop - start):
        row = start + s
        reset, update, recurrent = gates[row], gates[row, hidden:], gates[row, 2 * hidden :]
        grad_reset, grad_update, grad_new = grad_inputs[row], grad_inputs[row, hidden:], grad_inputs[row, 2 * hidden :]
        total, grad_output, candidate = carried[s], grad_states[row], new[row]
        before = states[previous + s] if start else zero
        grad_gate, grad_recurrent = grad_gates[gate_row + s], grad_gates[gate_row + s, 2 * hidden :]
        product = products[s] if s < later else zero
        for j in range(hidden):
            total[j] += grad_output[j] + product[j]
        for j in range(hidden):
            grad_new[j] = total[j] * (_ONE - update[j]) * (_ONE - candidate[j] * candidate[j])
        for j in range(hidden):
            grad_update[j] = total[j] * (before[j] - candidate[j]) * update[j] * (_ONE - update[j])
        for j in range(hidden):
            grad_reset[j] = grad_new[j] * recurrent[j] * reset[j] * (_ONE - reset[j])
        for j in range(2 * hidden):
            grad_gate[j] = grad_reset[j]
        for j in range(hidden):
            grad_recurrent[j] = grad_new[j] * reset[j]
        for j in range(hidden):
            total[j] *= update[j]
