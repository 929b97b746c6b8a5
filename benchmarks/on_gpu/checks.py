"""Both stages on a device against the CPU, and resumed against straight."""

import shutil
from pathlib import Path
from typing import Any

import torch

from quorank.data import devices
from quorank.pipelines.runs.checkpoints import State, read_state
from quorank.pipelines.runs.history import read_history
from quorank.pipelines.runs.progress import checkpoint_name, list_checkpoints
from quorank.pipelines.settings import Stage, settings_from
from quorank.pipelines.train import train

STAGES: tuple[Stage, ...] = ("base", "adapter")
STEPS, STOP = 8, 3
MOST_IN_LOSS, MOST_IN_WEIGHTS = 1e-3, 0.05
BRIEF = {
    "base.batch_size": 256,
    "adapter.batch_size": 128,
    "base.max_steps": STEPS,
    "adapter.max_steps": STEPS,
    "checkpoint.every_steps": STOP,
    "checkpoint.keep": 99,
    "validation.max_requests": 256,
    "trainer.log_steps": 1,
    "trainer.threads": 1,
    "wandb.mode": "disabled",
    # Rounding to codes would turn a last bit into another code.
    "embedding.order": "arbitrary",
}
NO_NOISE = {"model.dropout": 0, "adapter.summary": "mean"}
"""Each kind of device has a random generator of its own."""


def _trained(data: Path, run: Path, values: dict[str, Any]) -> Path:
    train(data, run, settings_from(BRIEF | values), devices=1)
    return run


def _state(run: Path, stage: Stage, step: int = STEPS) -> State:
    return read_state(run / "checkpoints" / checkpoint_name(stage, step))


def _weights(run: Path, stage: Stage, step: int) -> torch.Tensor:
    state = _state(run, stage, step)
    names = sorted(name for name in state if not name.startswith("adam.") and not name.endswith(".accumulator"))
    return torch.cat([state[name].flatten() for name in names])


def against_cpu(data: Path, work: Path, model: dict[str, Any], on_device: dict[str, Any]) -> list[tuple[str, bool]]:
    """Compare each step's loss, and how the weights moved in each stage's later steps, with those of the CPU."""
    cpu = _trained(data, work / "cpu", model | NO_NOISE | {"trainer.accelerator": "cpu"})
    # In a rehearsal, this makes the CPU run the operations that a GPU would.
    devices.CPU_LOOPS = False
    ours, results = _trained(data, work / "device", model | NO_NOISE | on_device), []
    for stage in STAGES:
        losses = [torch.tensor([r["loss"] for r in read_history(run) if r["stage"] == stage]) for run in (ours, cpu)]
        moves = [_weights(run, stage, STEPS) - _weights(run, stage, STOP) for run in (ours, cpu)]
        loss = float((losses[0] - losses[1]).abs().max() / losses[1].abs().max())
        move = float((moves[0] - moves[1]).norm() / moves[1].norm())
        results.append((f"loss {loss:.0e}, weights {move:.0e}", loss <= MOST_IN_LOSS and move <= MOST_IN_WEIGHTS))
    return results


def resumed(data: Path, work: Path, model: dict[str, Any], on_device: dict[str, Any]) -> list[tuple[str, bool]]:
    """Go on from within each stage, with dropout, and compare every bit at the end with the straight run's."""
    devices.CPU_LOOPS = False
    straight, results = _trained(data, work / "straight", model | on_device), []
    for stage in STAGES:
        run = shutil.copytree(straight, work / stage)
        names = list_checkpoints(run / "checkpoints")
        for later in names[names.index(checkpoint_name(stage, STOP)) + 1 :]:
            shutil.rmtree(run / "checkpoints" / later)
        ours, theirs = _state(_trained(data, run, model | on_device), stage), _state(straight, stage)
        differing = [name for name in theirs if not torch.equal(ours[name], theirs[name])]
        results.append(
            (f"{len(differing)} tensors differ, such as {differing[0]}" if differing else "exact", not differing)
        )
    return results
