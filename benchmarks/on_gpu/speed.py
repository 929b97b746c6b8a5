"""Requests a second and the share of time that the device is busy, in real training and in the plain recipe."""

import json
import statistics
import time
from collections.abc import Mapping
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from plain import Plain
from torch.nn import functional
from torch.profiler import ProfilerActivity

from quorank.data.dataset import Dataset
from quorank.pipelines.settings import Stage, settings_from
from quorank.pipelines.train import train

from .checks import STAGES
from .logs import zipf

HISTORY, CANDIDATES, STEPS_A_TICK = 50, 20, 10
_WINDOWS, _PLAIN_BATCHES = 3, 8


class Gauge:
    """A gauge lets a loop warm up, times a few windows of it, and then traces a shorter one."""

    def __init__(self, device: str, trace: Path, seconds: float) -> None:
        """The warm-up and each window take at least `seconds`, and one tick."""
        self._on_gpu, self._trace, self._seconds = device == "cuda", trace, seconds
        self._marks: list[tuple[float, float]] = []
        self._profile: torch.profiler.profile | None = None
        self._due = 0.0

    def tick(self, requests: float) -> bool:
        """Note that so many requests are done in all. Return whether the measurement is over."""
        if time.perf_counter() < self._due:
            return False
        if self._on_gpu:
            torch.cuda.synchronize()
        if self._profile is not None:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._trace))
            return True
        self._marks.append((time.perf_counter(), requests))
        if len(self._marks) == _WINDOWS + 2:
            # Tracing the host as well would slow it down, and leave the GPU waiting.
            activity = ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU
            self._profile = torch.profiler.profile(activities=[activity])
            self._profile.start()
        self._due = time.perf_counter() + (self._seconds if self._profile is None else self._seconds / 3)
        return False

    def result(self) -> tuple[float, float | None]:
        """Return the median requests a second, and the share of the trace in which a kernel or copy ran, if any did."""
        rates = [(after - before) / (stop - start) for (start, before), (stop, after) in pairwise(self._marks[1:])]
        kinds = ("kernel", "gpu_memcpy", "gpu_memset") if self._on_gpu else ("cpu_op",)
        events = json.loads(self._trace.read_text())["traceEvents"]
        spans = sorted((event["ts"], event["ts"] + event["dur"]) for event in events if event.get("cat") in kinds)
        if not spans:
            return statistics.median(rates), None
        starts, ends = np.array(spans).T
        idle = np.maximum(starts[1:] - np.maximum.accumulate(ends)[:-1], 0).sum()
        return statistics.median(rates), float(1 - idle / (ends.max() - starts[0]))


def endless(batch: int) -> dict[str, Any]:
    """Give the settings under which only the gauge ends a stage."""
    own = {"batch_size": batch, "max_epochs": 10**6, "validate_every_steps": 10**9}
    return {f"{stage}.{name}": value for stage in STAGES for name, value in own.items()} | {
        "validation.max_requests": 256,
        "trainer.poll_steps": STEPS_A_TICK,
        "wandb.mode": "disabled",
    }


def of_quorank(data: Path, run: Path, values: dict[str, Any], seconds: float) -> list[tuple[float, float | None]]:
    """Measure both stages within `train`, so with its loader, sampler, Lightning and logging."""
    settings = settings_from(values)
    targets = {
        stage: int(Dataset(data).sizes("train").sampled(settings.targets_per_user(stage)).sum()) for stage in STAGES
    }
    gauges = {stage: Gauge(settings.trainer.accelerator, run / f"{stage}.json", seconds) for stage in STAGES}

    def watch(stage: Stage, epoch: float, metrics: Mapping[str, float]) -> bool:
        return bool(metrics) or gauges[stage].tick(epoch * targets[stage])

    train(data, run, settings, devices=1, watch=watch)
    return [gauge.result() for gauge in gauges.values()]


def of_plain(work: Path, device: str, items: int, batch: int, seconds: float) -> list[tuple[float, float | None]]:
    """Measure both stages on batches that are already on the device, so with no loader at all."""
    ids = zipf(items, (_PLAIN_BATCHES, batch, HISTORY + CANDIDATES), np.random.default_rng(2))
    batches = [[part.contiguous() for part in own.split(HISTORY, 1)] for own in torch.from_numpy(ids).to(device)]
    labels, results = torch.zeros(batch, CANDIDATES, device=device), []
    labels[:, 0] = 1
    torch.set_flush_denormal(True)
    for stage in STAGES:
        model = Plain(items + 1, 0, "gru4rec", HISTORY, adapted=stage == "adapter").to(device)
        optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad])
        gauge = Gauge(device, work / f"plain-{stage}.json", seconds)
        for step in count(1):
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(model(*batches[step % _PLAIN_BATCHES]), labels).backward()
            optimizer.step()
            if step % STEPS_A_TICK == 0 and gauge.tick(step * batch):
                break
        results.append(gauge.result())
    return results
