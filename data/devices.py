"""Moving arrays to a device and numbers back from it, and working beside the stream that the model computes on."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .batch import map_tensors

CPU = torch.device("cpu")
CPU_LOOPS = True
"""Whether a CPU runs Numba loops. Without them it runs the very operations that a GPU does."""

# The mapped arrays are only read.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def has_loops(x: Tensor) -> bool:
    """Tell whether Numba loops work on `x`. The loader asks this, since another thread may be compiling meanwhile."""
    return CPU_LOOPS and x.is_cpu


def eager_on_cpu(x: Tensor) -> bool:
    """Return whether `x` is on a CPU and outside tracing and compiling, which need stock operations."""
    return has_loops(x) and not torch.compiler.is_compiling() and not torch.jit.is_tracing()


def empty(shape: Sequence[int], device: torch.device) -> Tensor:
    """Allocate a large float32 tensor. NumPy asks for huge pages, in which scattered rows are quicker to reach."""
    return torch.from_numpy(np.empty(shape, np.float32)) if device.type == "cpu" else torch.empty(shape, device=device)


def resident(array: np.ndarray, device: torch.device) -> Tensor:
    """Return an array that stays on the device, for any stream to read. On a CPU it is not copied."""
    return torch.from_numpy(array).to(device)


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Start copying an array to the device, on the current stream. On a CPU it is not copied."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def read_counts(counts: Sequence[Tensor]) -> list[list[int]]:
    """Read several vectors of counts. This waits for the current stream, once for all of them."""
    numbers = iter(torch.cat(list(counts)).tolist() if counts else ())
    return [[next(numbers) for _ in range(len(own))] for own in counts]


class SideStream:
    """On a GPU, work that is queued here does not wait for the model's. On a CPU it simply runs."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def running(self) -> AbstractContextManager[Any]:
        """Return a context in which this thread's work goes to this stream, and its device."""
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def borrow(self, tensors: Any) -> None:
        """Keep the memory of finished tensors of another stream from being reused while this one reads them."""
        if (stream := self._stream) is not None:
            map_tensors(tensors, lambda tensor: tensor.record_stream(stream) or tensor)

    def hand_over(self, tensors: Any) -> None:
        """Let the current stream use tensors that were made here. The host does not wait."""
        if self._stream is not None:
            current = torch.cuda.current_stream(self._stream.device)
            current.wait_stream(self._stream)
            map_tensors(tensors, lambda tensor: tensor.record_stream(current) or tensor)
