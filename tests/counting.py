"""Count what a GPU would wait for, and what ranks send, while a CPU runs a GPU's operations."""

import traceback
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from quorank.data import devices
from quorank.pipelines.runs.run import Run
from quorank.pipelines.training.module import StageModule
from quorank.pipelines.training.stages import train_stages

_WAITING = (
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "bincount",
)


def _within_fbgemm():
    """Its forward pass reads a step counter and the tables' widths, which it keeps on the host for that purpose."""
    return any("fbgemm_gpu" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))


class _Operations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name, options = function.overloadpacket.__name__, options or {}
        masks = name.startswith("index") and isinstance(arguments[1], list | tuple)
        masks = masks and any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if function.namespace == "c10d":
            self.counts[name] += 1
        elif name in _WAITING or masks or (name == "repeat_interleave" and "output_size" not in options):
            self.counts["synchronisations"] += not _within_fbgemm()
        return function(*arguments, **options)


class _Reads(TorchFunctionMode):
    """These reach the host without an operation."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in ("tolist", "numpy", "cpu", "__array__"):
            self.counts["synchronisations"] += not _within_fbgemm()
        return function(*arguments, **(options or {}))


def count_steps(world, folders):
    """Train each run, and return each stage's counts from the start of its step 1 to that of step 2."""
    devices.CPU_LOOPS, results, modes = False, [], []
    start = StageModule.on_train_batch_start

    def counted(self, batch, batch_idx):
        if batch_idx == 1:
            results.append(Counter())
            modes.extend(mode(results[-1]).__enter__() for mode in (_Operations, _Reads))
        while batch_idx == 2 and modes:
            modes.pop().__exit__(None, None, None)
        start(self, batch, batch_idx)

    StageModule.on_train_batch_start, torch.randn_like = counted, torch.zeros_like
    for folder in folders:
        train_stages(world, folder, Run.open(folder).settings.stages)
    return results
