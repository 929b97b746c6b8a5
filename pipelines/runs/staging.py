"""The copy in host memory that a checkpoint is written from, while training changes the original."""

import mmap
import weakref

import torch
from torch import Tensor
from torch.cuda._pin_memory_utils import pin_memory, unpin_memory

_ALIGNMENT = 64


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Staging:
    """This copies tensors into one block of host memory, which is used again and, beside a GPU, pinned.

    Nothing that is done to a tensor after `start` can reach its copy.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._block = device, mmap.mmap(-1, _ALIGNMENT, mmap.MAP_PRIVATE)
        self._arrived: torch.cuda.Event | None = None
        self._unpin: weakref.finalize | None = None

    def start(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return the copies, which may be read after `wait`. They replace those of the last call."""
        copies = self._buffers(tensors)
        if self._device.type == "cuda":
            self._start_from_gpu(tensors, copies)
        else:
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor.detach())
        return copies

    def wait(self) -> None:
        """Wait until the copies are whole. Any thread may call this."""
        if self._arrived is not None:
            self._arrived.synchronize()

    def _start_from_gpu(self, tensors: list[Tensor], copies: list[Tensor]) -> None:
        """The host does not wait. Where the GPU has room for a snapshot, the next steps do not wait either."""
        stream = training = torch.cuda.current_stream(self._device)
        tensors = [tensor.detach() for tensor in tensors]
        if torch.cuda.mem_get_info(self._device)[0] > 2 * sum(tensor.nbytes for tensor in tensors):
            # A copy within the GPU is some fifty times as fast as one to the host.
            tensors, stream = [tensor.clone() for tensor in tensors], torch.cuda.Stream(self._device)
            stream.wait_stream(training)
        with torch.cuda.stream(stream):
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
                if tensor.is_cuda:
                    tensor.record_stream(stream)
        self._arrived = torch.cuda.Event(blocking=True)
        self._arrived.record(stream)

    def _buffers(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each buffer is a storage of its own. The checkpoint library would copy a view of a larger one again."""
        if (size := sum(_aligned(tensor.nbytes) for tensor in tensors)) > len(self._block):
            self._allocate(size)
        buffers, offset = [], 0
        for tensor in tensors:
            if tensor.numel():
                buffer = torch.frombuffer(self._block, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
            else:
                buffer = torch.empty(0, dtype=tensor.dtype)
            buffers.append(buffer.view(tensor.shape))
            offset += _aligned(tensor.nbytes)
        return buffers

    def _allocate(self, size: int) -> None:
        if self._unpin:
            self._unpin()
        self._block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        if self._device.type == "cuda":
            # torch's own pinned memory is rounded up to a power of two, and never given back.
            whole = torch.frombuffer(self._block, dtype=torch.uint8)
            pin_memory(whole.data_ptr(), size)
            self._unpin = weakref.finalize(self, lambda: unpin_memory(whole.data_ptr()))
            self._unpin.atexit = False
