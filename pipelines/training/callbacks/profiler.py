"""`quorank train --profile`: a trace of a few steps of each stage, on each rank."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

_SKIPPED, _TRACED = 5, 10


class Profiler(pl.Callback):
    """This callback writes a Chrome trace of a few steps to `path`, after a short warm-up."""

    def __init__(self, path: Path) -> None:
        def write(profile: torch.profiler.profile) -> None:
            path.parent.mkdir(exist_ok=True)
            profile.export_chrome_trace(str(path))

        schedule = torch.profiler.schedule(wait=0, warmup=_SKIPPED, active=_TRACED, repeat=1)
        self._profile = torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True)

    def on_train_start(self, *args: Any, **kwargs: Any) -> None:
        self._profile.start()

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._profile.step()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._profile.stop()

    on_exception = on_train_end
