"""Requests a second in both stages and in evaluation. Quorank's are those of real runs, with loader and attributes."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from plain import Plain
from torch.nn import functional

from quorank.data.loading.blocks import EventOrder
from quorank.data.loading.stream import training_stream
from quorank.data.sampling.lists import ListSampler
from quorank.pipelines.evaluation.held_out import validate
from quorank.pipelines.runs.building import add_adapter, build_model
from quorank.pipelines.runs.history import read_history
from quorank.pipelines.runs.run import Run
from quorank.pipelines.runtime.world import joined
from quorank.pipelines.train import train
from quorank.slurm.environment import Place

from .bench import LARGE, REPEATS, SMALL, Bench, Row, judged, quorank, ratio, spread

_OTHERS = {"hstu": 20, "narm": 20, "nextitnet": 20, "shan": 20, "srgnn": 3, "mf": 3}


def windows(stage: str, steps: int) -> dict[str, Any]:
    """Settings for a run that logs one window of steps to warm up, and one for each repeat."""
    others = {"adapter.max_epochs": 0} if stage == "base" else {"base.max_steps": 1}
    timed = {f"{stage}.max_steps": (REPEATS + 1) * steps, f"{stage}.validate_every_steps": 10**6}
    return others | timed | {"trainer.log_steps": steps, "validation.max_requests": 1}


def speeds(run: Path) -> list[float]:
    return [row["requests_per_second"] for row in read_history(run)[-REPEATS:]]


def _trained(bench: Bench, log: str, settings: Mapping[str, Any]) -> Path:
    run, inline = bench.scratch(), {"data.workers": 0 if bench.device.type == "cpu" else 4}
    train(bench.data(log).folder, run, bench.settings(inline | dict(settings)), devices=1)
    return run


def _plain(bench: Bench, log: str, encoder: str, history: int, stage: str) -> list[float]:
    """At the better of two batch sizes. Where a small batch is slow already, a large one only leaves the cache."""
    small = _plain_at(bench, log, encoder, history, stage, 256)
    return max(small, _plain_at(bench, log, encoder, history, stage, 2048), key=np.median) if small[0] > 4000 else small


def _plain_at(bench: Bench, log: str, encoder: str, history: int, stage: str, size: int) -> list[float]:
    data = bench.data(log)
    requests = training_stream(data, EventOrder(history, user_events=True), size, seed=0).requests(0)
    candidates = ListSampler(data, 19, torch.device("cpu")).draw(requests, 0).candidates.clamp(min=0).numpy()
    arrays = requests.sequences.padded(0, history), candidates, requests.user, np.eye(1, 20).repeat(len(requests), 0)
    *batch, labels = (torch.tensor(array, device=bench.device).long() for array in arrays)
    items, users = (data.catalogue.features[name].size for name in ("item", "user"))
    model = Plain(items, users, encoder, history, adapted=stage != "base").to(bench.device).train(stage != "evaluation")
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad])

    def step() -> None:
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(model(*batch), labels.float()).backward()
        optimizer.step()

    torch.set_flush_denormal(True)
    work = torch.no_grad()(lambda: model(*batch)) if stage == "evaluation" else step
    calls = 1 + int(0.3 / min(bench.seconds(work) for _ in range(2)))
    return bench.rates((lambda: [work() for _ in range(calls)], calls * len(requests)))[0]


def _race(bench: Bench, stage: str, encoder: str, history: int, goal: int | None, log: str = LARGE) -> Iterator[Row]:
    shape = {"model.encoder": encoder, "data.max_history": history}
    shared = stage == "base" and encoder != "srgnn"
    run = _trained(bench, log, shape | windows(stage, 30 if shared else 4))
    label = f"{encoder}, history {history}" + ("" if log == LARGE else f", {log}")
    plain = _plain(bench, log, encoder, history, stage)
    yield ratio(f"stage {1 + (stage != 'base')}, {label}", speeds(run), plain, goal)
    if stage == "adapter":
        yield ratio(
            f"evaluation, {label}", _evaluation(bench, run), _plain(bench, log, encoder, history, "evaluation"), goal
        )


def _evaluation(bench: Bench, folder: Path) -> list[float]:
    stored, requests = Run.open(folder), 1400
    limit = stored.settings.validation.model_copy(update={"max_requests": requests})
    run = Run(folder, stored.manifest, stored.settings.model_copy(update={"validation": limit}))
    with joined(Place(), run.settings.trainer) as world:
        model = build_model(run, world)
        add_adapter(model, run)
        return bench.rates((lambda: validate([model], run, world, {}), requests))[0]


def stage_1(bench: Bench) -> Iterator[Row]:
    for encoder in ("gru4rec", "sasrec"):
        for history, goal in ((50, 25), (200, 100)):
            yield from _race(bench, "base", encoder, history, goal)
        yield from _race(bench, "base", encoder, 50, None, SMALL)
    for encoder, goal in _OTHERS.items():
        yield from _race(bench, "base", encoder, 50, goal)


def stage_2(bench: Bench) -> Iterator[Row]:
    for encoder, history, goal in (("gru4rec", 50, 2), ("gru4rec", 200, 3), ("sasrec", 50, 3), ("sasrec", 200, 3)):
        yield from _race(bench, "adapter", encoder, history, goal)


def pipeline(bench: Bench) -> Iterator[Row]:
    for log in (SMALL, LARGE):
        folder, start = bench.scratch(), time.perf_counter()
        options = bench.options({"base.max_epochs": 4, "adapter.max_epochs": 0})
        quorank("train", bench.data(log).folder, "--out", folder, options=options)
        rows, whole = read_history(folder), time.perf_counter() - start
        targets = int(bench.data(log).sizes("train").targets.sum())
        stepping = (
            np.diff([0, *(row["epoch"] for row in rows)]) * targets / [row["requests_per_second"] for row in rows]
        )
        waiting = np.average([row["loader_wait_share"] for row in rows][1:], weights=stepping[1:])
        # The last save follows the last line.
        stalled = rows[-1]["checkpoint_stall_seconds"] / (stepping.sum() * 3 / 4)
        yield Row(f"waiting for data, {log}", f"{waiting:.1%}", "", "", judged("under 3%", waiting < 0.03))
        yield Row(f"stalled on checkpoints, {log}", f"{stalled:.1%}", "", "", judged("under 2%", stalled < 0.02))
        yield Row(f"`quorank train`, four epochs of {log}", spread([whole], " s"), "", "")
