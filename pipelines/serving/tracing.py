"""Run torch's ONNX exporter on a function of an export's models."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.onnx import symbolic_helper

from .graph_inputs import CANDIDATES
from .traceable import Tensors, Traceable

_OPSET = 18
_lock = threading.Lock()


def _unflatten(graph: Any, tensor: Any, dim: Any, sizes: Any) -> Any:
    """The exporter cannot infer the shape of its own form of this, and then takes the example's sizes for fixed."""
    rank = symbolic_helper._get_tensor_rank(tensor)
    assert rank is not None
    dim = cast(int, symbolic_helper._get_const(dim, "i", "dim")) % rank

    def size(axis: int) -> Any:
        known = symbolic_helper._get_tensor_dim_size(tensor, axis)
        if known is None:
            return graph.op("Shape", tensor, start_i=axis, end_i=axis + 1)
        return graph.op("Constant", value_t=torch.tensor([known]))

    packed = symbolic_helper._is_packed_list(sizes)
    new: Any = symbolic_helper._unpack_list(sizes) if packed else symbolic_helper._get_const(sizes, "is", "sizes")
    middle = [symbolic_helper._unsqueeze_helper(graph, own, [0]) for own in new] if packed else [sizes]
    shape = graph.op("Concat", *map(size, range(dim)), *middle, *map(size, range(dim + 1, rank)), axis_i=0)
    result = graph.op("Reshape", tensor, shape)
    before = [symbolic_helper._get_tensor_dim_size(tensor, axis) for axis in range(rank)]
    inner = [None if packed or own < 0 else own for own in new]
    return result.setType(tensor.type().with_sizes([*before[:dim], *inner, *before[dim + 1 :]]))


def _chunk(graph: Any, tensor: Any, chunks: Any, dim: Any, _outputs: int | None = None) -> Any:
    """The exporter's own forms of this take a dozen operations, or refuse a size that it could not infer."""
    chunks, dim = (symbolic_helper._maybe_get_const(own, "i") for own in (chunks, dim))
    return graph.op("Split", tensor, axis_i=dim, num_outputs_i=chunks, outputs=chunks)


_OWN_FORMS = {"aten::unflatten": _unflatten, "aten::unsafe_chunk": _chunk, "prim::ConstantChunk": _chunk}


@contextmanager
def _exporting() -> Iterator[None]:
    """The exporter's state is global, so one thread has it at a time."""
    with _lock, warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        for name, form in _OWN_FORMS.items():
            torch.onnx.register_custom_op_symbolic(name, form, _OPSET)
            stack.callback(torch.onnx.unregister_custom_op_symbolic, name, _OPSET)
        yield


class _Call(nn.Module):
    def __init__(self, held: Traceable, names: list[str], function: Callable[[Tensors], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.held, self._names, self._function = held, names, function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._function(dict(zip(self._names, inputs, strict=True)))


def trace(
    traceable: Traceable,
    function: Callable[[Tensors], tuple[Tensor, ...]],
    examples: Mapping[str, tuple[Tensor, list[str | int]]],
    outputs: list[str],
    file: Any,
    with_weights: bool,
) -> None:
    """Write a function of the inputs as ONNX. Without its weights, each is an input named `held.` and its own name."""
    axes = {name: {n: a for n, a in enumerate(own) if isinstance(a, str)} for name, (_, own) in examples.items()}
    with _exporting():
        # The newer exporter unrolls a GRU, which would fix the history's length.
        torch.onnx.export(
            _Call(traceable, list(examples), function).eval(),
            tuple(tensor for tensor, _ in examples.values()),
            file,
            export_params=with_weights,
            # Otherwise weights that happen to be equal would become one.
            keep_initializers_as_inputs=not with_weights,
            input_names=list(examples),
            output_names=outputs,
            dynamic_axes=axes | dict.fromkeys(outputs, axes[CANDIDATES]),
            opset_version=_OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
