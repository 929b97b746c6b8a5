"""Losses and speeds between two log lines."""

import resource
import time
from typing import Any

import pytorch_lightning as pl
import torch

from ...runtime.world import World
from ..feed import Step


class Meter(pl.Callback):
    """A meter adds up losses and timings. The loss stays on the device, so that a step never waits for it."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.saving_seconds = 0.0
        """This process has stood still for checkpoints for this long."""
        self.restart()

    def restart(self) -> None:
        """Reset the sums, and start timing a new interval."""
        self._loss = torch.zeros((), device=self._world.device)
        self._fallbacks = torch.zeros((), dtype=torch.int64, device=self._world.device)
        self._steps = self._requests = 0
        self._waited, self._since = 0.0, time.perf_counter()

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Step, batch_idx: int
    ) -> None:
        self._loss += outputs["loss"]
        self._steps += 1
        self._requests += batch.global_size
        if batch.fallbacks is not None:
            self._fallbacks += batch.fallbacks
        self._waited += batch.waited

    def is_finite(self) -> bool:
        """Return whether this rank's losses since the last restart are finite."""
        return bool(self._loss.isfinite())

    def read(self) -> dict[str, float]:
        """Return the loss and speed since the last restart, and peak memory. Every rank must call this."""
        on_gpu = self._world.device.type == "cuda"
        memory = (
            torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        )
        loss, waited, fallbacks, memories = self._world.gather_numbers(
            float(self._loss), self._waited, int(self._fallbacks), memory
        ).T
        seconds = time.perf_counter() - self._since
        return {
            "loss": float(loss.sum()) / self._steps,
            "requests_per_second": self._requests / seconds,
            "loader_wait_share": float(waited.max()) / seconds,
            "checkpoint_stall_seconds": self.saving_seconds,
            "sampler_fallbacks": float(fallbacks.sum()),
            **{f"peak_memory_gib/rank{rank}": value / 2**30 for rank, value in enumerate(memories.tolist())},
        }
