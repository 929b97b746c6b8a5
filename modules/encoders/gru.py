"""`nn.GRU`, with a quicker recurrence for CPUs.

There the stock one spends most of its time starting some thirty small operations a step. This one starts two, and
skips the sequences that have ended.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn
from torch.nn import functional

from ..ops import eager_on_cpu
from .base import History

_kernel = njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract", "nsz"})
_ONE, _TWO = np.float32(1), np.float32(2)
_TAYLOR = tuple(np.float32(1 / divisor) for divisor in (5040, 720, 120, 24, 6, 2, 1))


class GRU(nn.GRU):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__(dim, hidden, batch_first=True)

    def states(self, history: History) -> Tensor:
        """[S, L, hidden]. Those past a sequence's end mean nothing."""
        if history.vectors.is_cuda:
            # cuDNN would run in float16 under any autocast, with no loss scaling, and otherwise in TF32.
            with torch.autocast("cuda", enabled=False), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                return self(history.vectors.float())[0]
        if not eager_on_cpu(history.vectors) or torch.is_autocast_enabled("cpu"):
            return self(history.vectors)[0]
        input_weight, weight, input_bias, bias = self.parameters()
        inputs = functional.linear(history.vectors.transpose(0, 1).contiguous(), input_weight, input_bias)
        # At each position, the sequences up to the last that reaches it. Buckets come longest first.
        reaches = history.lengths > history.positions[:, None]
        active = (reaches * torch.arange(1, reaches.shape[1] + 1)).amax(1).tolist()
        return _Recurrence.apply(inputs, weight, bias, active).transpose(0, 1)


class _Recurrence(torch.autograd.Function):
    """Time-major. `gates` holds reset, update and the recurrent part of the new state; `new` holds that state."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, active: list[int]) -> Tensor:
        length, sequences, width = inputs.shape
        gates, new = torch.empty_like(inputs), inputs.new_empty(length, sequences, width // 3)
        states, transposed = inputs.new_zeros(length + 1, sequences, width // 3), weight.T.contiguous()
        arrays = [tensor.detach().numpy() for tensor in (inputs, bias, gates, new, states)]
        for t, (count, state, gate) in enumerate(zip(active, states.unbind(), gates.unbind(), strict=False)):
            if count < sequences:
                state, gate = state[:count], gate[:count]
            torch.mm(state, transposed, out=gate)
            _step(t, count, *arrays)
        ctx.save_for_backward(weight, gates, new, states)
        ctx.active = active
        return states[1:]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        weight, gates, new, states = ctx.saved_tensors
        for_inputs, for_gates, carried = torch.empty_like(gates), torch.empty_like(gates), torch.zeros_like(states[0])
        tensors = (gradients[0].contiguous(), gates, new, states, carried, for_inputs, for_gates)
        arrays = [tensor.detach().numpy() for tensor in tensors]
        for t, count in reversed(list(enumerate(ctx.active))):
            _step_back(t, count, *arrays)
            carried[:count].addmm_(for_gates[t, :count], weight)
        if not ctx.needs_input_grad[1]:
            return for_inputs, None, None, None
        return for_inputs, for_gates.flatten(0, 1).T @ states[:-1].flatten(0, 1), for_gates.sum((0, 1)), None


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
    t: int, count: int, inputs: np.ndarray, bias: np.ndarray, gates: np.ndarray, new: np.ndarray, states: np.ndarray
) -> None:
    hidden = new.shape[2]
    for s in range(count):
        x, gate, fresh, before, after = inputs[t, s], gates[t, s], new[t, s], states[t, s], states[t + 1, s]
        for j in range(3 * hidden):
            gate[j] += bias[j]
        for j in range(2 * hidden):
            gate[j] = _ONE / (_TWO + _expm1(-gate[j] - x[j]))
        x, update, recurrent = x[2 * hidden :], gate[hidden:], gate[2 * hidden :]
        for j in range(hidden):
            m = _expm1(_TWO * (x[j] + gate[j] * recurrent[j]))
            fresh[j] = m / (m + _TWO)
        for j in range(hidden):
            after[j] = fresh[j] + update[j] * (before[j] - fresh[j])


@_kernel
def _step_back(
    t: int,
    count: int,
    for_states: np.ndarray,
    gates: np.ndarray,
    new: np.ndarray,
    states: np.ndarray,
    carried: np.ndarray,
    for_inputs: np.ndarray,
    for_gates: np.ndarray,
) -> None:
    hidden = new.shape[2]
    for_inputs[t, count:] = 0
    for_gates[t, count:] = 0
    for s in range(count):
        reset, update, recurrent = gates[t, s], gates[t, s, hidden:], gates[t, s, 2 * hidden :]
        for_reset, for_update, for_new = for_inputs[t, s], for_inputs[t, s, hidden:], for_inputs[t, s, 2 * hidden :]
        total, given, fresh, before = carried[s], for_states[t, s], new[t, s], states[t, s]
        for_gate, for_recurrent = for_gates[t, s], for_gates[t, s, 2 * hidden :]
        for j in range(hidden):
            total[j] += given[j]
        for j in range(hidden):
            for_new[j] = total[j] * (_ONE - update[j]) * (_ONE - fresh[j] * fresh[j])
        for j in range(hidden):
            for_update[j] = total[j] * (before[j] - fresh[j]) * update[j] * (_ONE - update[j])
        for j in range(hidden):
            for_reset[j] = for_new[j] * recurrent[j] * reset[j] * (_ONE - reset[j])
        for j in range(2 * hidden):
            for_gate[j] = for_reset[j]
        for j in range(hidden):
            for_recurrent[j] = for_new[j] * reset[j]
        for j in range(hidden):
            total[j] *= update[j]
