"""How far a run has come, and the checkpoint folders that record it. Imports no torch."""

import re
from pathlib import Path

from pydantic import BaseModel

from ..data.folders import DamagedError, Manifest, first_changed
from .settings import Stage, StageSettings

_NAME = re.compile(r"(base|adapter)-(\d+)")


def checkpoint_name(stage: Stage, step: int) -> str:
    return f"{stage}-{step:09d}"


class StageProgress(BaseModel):
    """With the weights and optimizer state, this is all that a resumed stage needs: the rest follows from `step`."""

    step: int = 0
    steps_per_epoch: int = 0
    max_steps: int = 0
    best_step: int | None = None
    """None before the first validation, and for an adapter that has not beaten the base."""
    best: dict[str, float] = {}
    bar: float | None = None
    """The GAUC at the last validation that counted as progress."""
    stale: int = 0
    decayed_at: list[int] = []
    """The steps after which the learning rates fall."""
    finished: bool = False

    @property
    def decays(self) -> int:
        return sum(step <= self.step for step in self.decayed_at)

    def record(self, metrics: dict[str, float], settings: StageSettings) -> None:
        """Apply early stopping and the learning-rate schedule. With nothing to validate on, the latest is best."""
        if not metrics or not self.best or metrics["gauc"] > self.best["gauc"]:
            self.best, self.best_step = metrics, self.step
        if not metrics or self.bar is None or metrics["gauc"] > self.bar + settings.min_gain:
            self.bar, self.stale = metrics.get("gauc"), 0
        else:
            self.stale, self.decayed_at = self.stale + 1, [*self.decayed_at, self.step]
        self.finished = self.stale >= settings.patience or self.step >= self.max_steps


class Progress(BaseModel):
    stages: dict[Stage, StageProgress] = {}
    """Those begun, in order."""

    @property
    def total_steps(self) -> int:
        return sum(stage.step for stage in self.stages.values())

    def finished(self, *stages: Stage) -> bool:
        return all(stage in self.stages and self.stages[stage].finished for stage in stages)

    def best_checkpoints(self) -> dict[Stage, str]:
        """The last one is the run's model."""
        return {name: checkpoint_name(name, s.best_step) for name, s in self.stages.items() if s.best_step is not None}


class CheckpointManifest(Manifest):
    FILE = "checkpoint.json"
    DESCRIBES = "a whole checkpoint"

    progress: Progress
    files: dict[str, str]


def list_checkpoints(folder: Path) -> list[str]:
    """Oldest first."""
    matches = [match for path in folder.glob("*") if (match := _NAME.fullmatch(path.name))]
    return [match[0] for match in sorted(matches, key=lambda match: (match[1] != "base", int(match[2])))]


def latest_progress(folder: Path) -> Progress:
    for name in reversed(list_checkpoints(folder)):
        try:
            return CheckpointManifest.read(folder / name).progress
        except (DamagedError, FileNotFoundError):
            continue
    return Progress()


def damage(path: Path, share: int = 0, shares: int = 1) -> str | None:
    """Say what is wrong with a checkpoint, if anything, looking at one share of its files."""
    try:
        files = list(CheckpointManifest.read(path).files.items())
    except DamagedError as error:
        return str(error)
    changed = first_changed(path, dict(files[share::shares]))
    return changed and f"{path} is damaged: {changed} is missing or fails its checksum"
