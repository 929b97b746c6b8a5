"""How far a run has come, and the checkpoint folders that record it. Imports no torch."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...data.checked_files import first_changed
from ...data.errors import DamagedError
from ...data.folders import Manifest
from ..settings import Stage, StageSettings

CATALOGUE_NDCG, NDCG_AND_GAIN = "catalogue ndcg@10", "catalogue ndcg@10 plus gauc gain"
"""What stages 1 and 2 stop by, in a model of the whole catalogue."""
_NAME = re.compile(r"(base|adapter)-(\d+)")
RETRAIN = "run `quorank train` again to go on from an earlier checkpoint"
_MOST_POINTS = 400


def headline(metrics: Mapping[str, float]) -> float:
    """Return the first metric, which is the one that training stops by. More is better."""
    return next(iter(metrics.values()))


def checkpoint_name(stage: Stage, step: int) -> str:
    """Name the checkpoint of a stage's step."""
    return f"{stage}-{step:09d}"


class StageProgress(BaseModel):
    """This records how far one stage has come.

    With the weights and optimizer state, it is all that a resumed stage needs: the rest follows from `step`.
    """

    step: int = 0
    steps_per_epoch: int = 0
    max_steps: int = 0
    best_step: int | None = None
    """None before the first validation, and for an adapter that has not beaten the base."""
    best: dict[str, float] = {}
    base: dict[str, float] = {}
    """In stage 2, the best metrics of stage 1."""
    bar: float | None = None
    """The score at the last validation that counted as progress."""
    validations: int = 0
    """Older checkpoints do not count them."""
    stale: int = 0
    decayed_at: list[int] = []
    """The steps after which the learning rates fall."""
    snapshots: dict[int, float] = {}
    """The scores of the best validated steps, while they wait to be combined."""
    ended: bool = False
    """No step is left. The stage is finished once any snapshots are combined."""
    combined: bool = False
    ensemble: list[int] = []
    """The steps whose mean score is the stage's model, if that is not the best one's alone."""
    to_code: bool = False
    """The stage is not finished until its item table has been turned into codes."""
    before_codes: dict[str, float] = {}
    step_before_codes: int | None = None
    """The best metrics and step of the full table, once codes have taken its place."""
    to_weigh: bool = False
    """Nor is it finished until its model has been weighed against the one that the run started from."""
    finished: bool = False
    also_kept: list[int] = []
    """The steps of the starting model and of the table before its codes, whose checkpoints stay."""

    @property
    def decays(self) -> int:
        """Count the decays of the learning rate up to the current step."""
        return sum(step <= self.step for step in self.decayed_at)

    def record(self, metrics: dict[str, float], settings: StageSettings, last: bool = False) -> None:
        """Apply early stopping and the learning-rate schedule. With nothing to validate on, the latest is best."""
        score = headline(metrics) if metrics else None
        self.validations += 1
        if score is None or not self.best or score > headline(self.best):
            self.best, self.best_step, self.step_before_codes = metrics, self.step, None
        if score is None or self.bar is None or score > self.bar + settings.min_gain:
            self.bar, self.stale = score, 0
        else:
            self.stale, self.decayed_at = self.stale + 1, [*self.decayed_at, self.step]
        if settings.average != "none":
            scores = self.snapshots | {self.step: self.step if score is None else score}
            self.snapshots = dict(sorted(scores.items(), key=lambda pair: -pair[1])[: settings.snapshots])
        self.ended = last or self.stale >= settings.patience or self.step >= self.max_steps
        self.settle()

    def settle(self) -> None:
        """Mark the stage as finished if it has ended, and nothing is left to do to its model."""
        self.finished = self.ended and not (self.snapshots or self.to_code or self.to_weigh)

    def take_start(self, metrics: dict[str, float], step: int | None, coded: bool) -> None:
        """Make the model that the run started from, which is saved at `step`, the one to beat."""
        self.best, self.best_step, self.bar = metrics, step, headline(metrics) if metrics else None
        self.step_before_codes, self.before_codes = step if coded else None, {}
        self.combined, self.ensemble, self.also_kept = False, [], [] if step is None else [step]


class StartScores(BaseModel):
    """This holds the validation metrics of the model that a run started from."""

    base: dict[str, float]
    whole: dict[str, float]
    """With its adapter, if it has one."""
    restored: bool = False
    """Whether stage 2 ended by going back to it."""


class Progress(BaseModel):
    """This records how far a run has come, stage by stage."""

    stages: dict[Stage, StageProgress] = {}
    """Those begun, in order."""
    start: StartScores | None = None
    curves: list[dict[str, Any]] = []
    """The report's learning curves, as rows of the metrics file. A crash may cut that file short, but not these."""

    def add_to_curves(self, stage: Stage, values: Mapping[str, float]) -> None:
        """Keep the current step's loss and validation metrics. A long run's earlier points are thinned evenly."""
        drawn = {name: value for name, value in values.items() if name == "loss" or name.startswith("validation/")}
        if len(self.curves) >= _MOST_POINTS:
            # Widths are powers of two, so that each thinning halves the points of the one before.
            width, firsts = 2 ** (4 * self.total_steps // _MOST_POINTS).bit_length(), {}
            for row in self.curves:
                # A validation's row is longer, and does not give way to one of the loss alone.
                firsts.setdefault((row["stage"], len(row), row["step"] // width), row)
            self.curves = list(firsts.values())
        self.curves.append({"step": self.total_steps, "stage": stage, **drawn})

    @property
    def total_steps(self) -> int:
        """Count the steps of all stages together."""
        return sum(stage.step for stage in self.stages.values())

    def finished(self, *stages: Stage) -> bool:
        """Tell whether all of the given stages have finished."""
        return all(stage in self.stages and self.stages[stage].finished for stage in stages)

    def keeps_start(self, stage: Stage) -> bool:
        """Tell whether the best model of a stage, or else of the only one, is the one that the run started from."""
        if self.start is None:
            return False
        first = next(iter(self.stages.values()))
        return first.best_step == 0 and (self.start.restored or not self.stages.get(stage, first).best_step)

    def members(self) -> dict[Stage, list[str]]:
        """Name the checkpoints of each stage's model: its best one, or those of its ensemble."""
        return {
            stage: [checkpoint_name(stage, step) for step in self.stages[stage].ensemble] or [best]
            for stage, best in self.best_checkpoints().items()
        }

    def needed_checkpoints(self) -> set[str]:
        """Name the checkpoints that must be kept: the bests, the snapshots and the members of ensembles."""
        names = set(self.best_checkpoints().values())
        for name, stage in self.stages.items():
            names.update(checkpoint_name(name, step) for step in [*stage.snapshots, *stage.ensemble, *stage.also_kept])
        return names

    def best_checkpoints(self) -> dict[Stage, str]:
        """Name each stage's best checkpoint. The last one is the run's model."""
        return {name: checkpoint_name(name, s.best_step) for name, s in self.stages.items() if s.best_step is not None}


class CheckpointManifest(Manifest):
    """This manifest marks a checkpoint as whole, and records the run's progress at that step."""

    FILE = "checkpoint.json"
    DESCRIBES = "a whole checkpoint"
    VERSION = 2

    progress: Progress
    files: dict[str, str]
    run: str | None = None
    """The id of its run, which an older checkpoint lacks."""


def list_checkpoints(folder: Path) -> list[str]:
    """List the names of the checkpoints in a folder, oldest first."""
    matches = [match for path in folder.glob("*") if (match := _NAME.fullmatch(path.name))]
    return [match[0] for match in sorted(matches, key=lambda match: (match[1] != "base", int(match[2])))]


def remove_unfinished(folder: Path) -> None:
    """Delete the checkpoints that were being written or deleted. Only the job that holds the run's lock may."""
    for draft in folder.glob(".*.tmp"):
        shutil.rmtree(draft, ignore_errors=True)


def latest_progress(folder: Path) -> Progress:
    """Read the progress of the newest checkpoint that has a readable manifest. With none, nothing has begun."""
    for name in reversed(list_checkpoints(folder)):
        try:
            return CheckpointManifest.read(folder / name).progress
        except (DamagedError, FileNotFoundError):
            continue
    return Progress()


def require_latest(folder: Path) -> None:
    """Refuse a run whose newest checkpoint has no readable manifest, since an earlier one names another model."""
    for name in list_checkpoints(folder)[-1:]:
        try:
            CheckpointManifest.read(folder / name)
        except DamagedError as error:
            # A job that is training may just have replaced it by a newer one.
            if (folder / name).exists():
                raise DamagedError(f"{error}, or {RETRAIN}") from error


def require_own(folder: Path, run: str) -> None:
    """Refuse the checkpoints of another run, such as are left when one run is copied over another."""
    for name in list_checkpoints(folder):
        try:
            owner = CheckpointManifest.read(folder / name).run
        except (DamagedError, FileNotFoundError):
            continue
        if owner not in (None, run):
            raise DamagedError(f"{folder / name} is a checkpoint of another run; move it away")


def damage(path: Path, share: int = 0, shares: int = 1) -> str | None:
    """Say what is wrong with a checkpoint, if anything, looking at one share of its files."""
    try:
        files = list(CheckpointManifest.read(path).files.items())
    except DamagedError as error:
        return str(error)
    changed = first_changed(path, dict(files[share::shares]))
    return changed and f"{path / changed} is missing or fails its checksum"
