"""A GRU's recurrence in stock operations, for training on a GPU or compiled. L is steps, S sequences, H the state.

`torch.compile` cannot trace `nn.GRU`, and would take minutes over an unrolled loop. So each pass's loop is one
operation that it does not look into, and all that needs no loop lies outside, where it is fused. cuDNN is not used, so
both passes are in full float32.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("quorank::recur", mutates_args=())
def recur(inputs: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Map [L, S, 3H] projected inputs to the [L, S, H] states, the gates, and the new states that they mix in."""
    (states, gates, new), hidden = _outputs(inputs, weight, bias), weight.shape[1]
    gates.copy_(bias)
    gates[..., : 2 * hidden] += inputs[..., : 2 * hidden]
    before = states.new_zeros(states.shape[1:])
    for own, gate, candidate, state in zip(inputs[..., 2 * hidden :], gates, new, states, strict=True):
        reset, update, recurrent = gate.addmm_(before, weight.T).chunk(3, 1)
        gate[:, : 2 * hidden].sigmoid_()
        torch.addcmul(own, reset, recurrent, out=candidate).tanh_()
        before = torch.lerp(candidate, before, update, out=state)
    return states, gates, new


def _outputs(inputs: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = *inputs.shape[:2], weight.shape[1]
    return inputs.new_empty(shape), inputs.new_empty(inputs.shape), inputs.new_empty(shape)


@torch.library.custom_op("quorank::carry_back", mutates_args=())
def _carry_back(gradients: Tensor, slopes: Tensor, updates: Tensor, weight: Tensor) -> Tensor:
    """Add to each state's gradient what reaches it from later ones. `slopes` is [L, S, 3, H], of state by gate."""
    totals = gradients.clone(memory_format=torch.contiguous_format)
    for step in range(len(totals) - 1, 0, -1):
        of_gates = (totals[step, :, None] * slopes[step]).flatten(1)
        totals[step - 1].addcmul_(totals[step], updates[step]).addmm_(of_gates, weight)
    return totals


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[1], *output)
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, gradients: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    weight, states, gates, new = ctx.saved_tensors
    reset, update, recurrent = gates.chunk(3, 2)
    before = torch.cat([torch.zeros_like(states[:1]), states[:-1]])
    by_new = (1 - update) * (1 - new.square())
    by_gate = by_new * recurrent * reset * (1 - reset), (before - new) * update * (1 - update), by_new * reset
    slopes = torch.stack(by_gate, 2)
    totals = _carry_back(gradients, slopes, update, weight)
    of_gates = (totals[:, :, None] * slopes).flatten(2)
    of_inputs = torch.cat([of_gates[..., : 2 * weight.shape[1]], totals * by_new], 2)
    if not ctx.needs_input_grad[1]:
        return of_inputs, None, None
    return of_inputs, of_gates.flatten(0, 1).T @ before.flatten(0, 1), of_gates.sum((0, 1))


recur.register_fake(_outputs)
recur.register_autograd(_backward, setup_context=_remember)
_carry_back.register_fake(lambda gradients, *_: gradients.new_empty(gradients.shape))
