"""A GRU layer."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..ops.fused import take
from ..ops.gru_loops import recur_packed
from ..ops.packing import Packing, can_pack
from ..ops.products import linear
from ..ops.recurrence import recur
from .base import History


class GRU(nn.Module):
    """This has the weights of a one-layer `nn.GRU`, which is slow on a CPU and cannot be compiled."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        shapes = (3 * hidden, dim), (3 * hidden, hidden), (3 * hidden,), (3 * hidden,)
        self.weight_ih_l0, self.weight_hh_l0, self.bias_ih_l0, self.bias_hh_l0 = (
            nn.Parameter(torch.empty(shape).uniform_(-(hidden**-0.5), hidden**-0.5)) for shape in shapes
        )

    def states(
        self, history: History, last_only: bool = False, then: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Tensor:
        """Return a state for each of the history's vectors, or with `last_only` [S, 1, width] at the last events.

        `then` is applied to each state. The states at padded positions are arbitrary.
        """
        vectors = history.vectors
        if history.packing is not None:
            states = self._packed(vectors.flatten(0, 1), history.packing)[:, None]
        elif can_pack(vectors):
            packing = Packing.of(history.lengths, vectors.shape[1])
            states = self._packed(take(vectors.flatten(0, 1), packing.sources), packing)
            return then(take(states, packing.last)) if last_only else take(then(states), packing.rows)
        else:
            states = self._padded(vectors)
        return then(history.at_last(states) if last_only else states)

    def _packed(self, vectors: Tensor, packing: Packing) -> Tensor:
        inputs = linear(vectors, self.weight_ih_l0)
        return recur_packed(inputs, self.bias_ih_l0, self.weight_hh_l0, self.bias_hh_l0, packing.starts)

    def _padded(self, vectors: Tensor) -> Tensor:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            # This becomes ONNX's own GRU.
            first = vectors.new_zeros(1, vectors.shape[0], self.weight_hh_l0.shape[1])
            return torch.gru(vectors, first, list(self.parameters()), True, 1, 0.0, False, False, True)[0]
        inputs = linear(vectors.transpose(0, 1), self.weight_ih_l0, self.bias_ih_l0).float()
        return recur(inputs, self.weight_hh_l0, self.bias_hh_l0)[0].transpose(0, 1)
