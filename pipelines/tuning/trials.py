"""Run one trial: on each fold in turn while it leads, and on each only while the pruner lets it."""

import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from ...data.errors import QuorankError, TrainingFailed
from ...data.hashing import key_of
from ..runs.history import read_history
from ..runs.progress import Progress, headline, latest_progress
from ..runs.run import Run
from ..settings import Stage, Watch, settings_from
from ..train import train
from ..training import stages  # noqa: F401  # Its import takes seconds, which are no part of a trial's time.
from .trial_store import SAMPLE_RUNGS, TrialStore


def cause_of(error: Exception) -> str:
    """Describe an error in one line, with its type unless it is one of Quorank's own."""
    return str(error) if isinstance(error, QuorankError | TrainingFailed) else repr(error)


def train_quietly(data: Path, run: Path, values: Mapping[str, Any], watch: Watch, **origin: Any) -> dict[str, Any]:
    """Train on one device, with the progress written to `train.log` beside the run."""
    run.parent.mkdir(parents=True, exist_ok=True)
    with (run.parent / "train.log").open("a") as log, redirect_stderr(log):
        # Every trial has other graphs, and few train for long enough to repay compiling them.
        return train(data, run, settings_from({"trainer.compile": False, **values}), devices=1, watch=watch, **origin)


def _validations(run: Path, progress: Progress, stage: Stage) -> int:
    """Count a stage's validations up to its last checkpoint. For an older one, only the metrics file tells."""
    if stage not in progress.stages:
        return 0
    return progress.stages[stage].validations or sum(
        row["step"] <= progress.total_steps and any("validation/" in key for key in row) for row in read_history(run)
    )


@dataclass
class TrialRunner:
    """A trial runner trains one trial, and reports its scores to the pruner."""

    store: TrialStore
    trial: optuna.Trial
    values: dict[str, Any]
    """These are all of its settings, the fixed ones included."""
    folds: list[Path]
    init: Path | None
    out_of_time: Callable[[], bool]
    _pruned: bool = False

    def _train(self, fold: int, run: Path, more: dict[str, Any], offset: float | None) -> float:
        """Scores are reported to the pruner plus `offset`, unless that is None."""
        # A trial that is taken over goes on from its last checkpoint.
        before = latest_progress(run / "checkpoints")
        saved, reported = before.total_steps, _validations(run, before, self.store.stage)

        def watch(stage: Stage, _epoch: float, metrics: Mapping[str, float]) -> bool:
            nonlocal reported
            if metrics and stage == self.store.stage and offset is not None:
                self.trial.report(headline(metrics) + offset, reported := reported + 1)
                self._pruned = self.store.best() is not None and self.trial.should_prune()
            return self._pruned or self.out_of_time()

        started, label = time.monotonic(), {"wandb.name": f"{run.parent.name}/{run.name}"}
        metrics = train_quietly(self.folds[fold], run, self.values | more | label, watch, init=self.init)
        stage, trained = metrics[self.store.stage], Run.open(run)
        self.trial.set_user_attr("epochs", self.trial.user_attrs.get("epochs", 0) + stage["epochs"])
        self.trial.set_user_attr("parameters", sum(layout.parameters for layout in trained.manifest.layouts))
        # A refit stops at the best step. One more epoch stands for its start and end.
        progress = trained.progress()
        own = progress.stages[self.store.stage]
        steps = min((own.best_step or 0) + own.steps_per_epoch, own.step)
        pace = (time.monotonic() - started) / max(progress.total_steps - saved, 1)
        self.trial.set_user_attr("seconds to best", steps * pace)
        return headline(stage["validation"])

    def _survives_samples(self, fold: int, offset: float) -> bool:
        for rung in SAMPLE_RUNGS[:-1]:
            share = self.values.get("data.sample", 1) * rung / SAMPLE_RUNGS[-1]
            run = self.store.folder_of(self.trial.number) / f"sample-{rung}"
            self.trial.report(self._train(fold, run, {"data.sample": share}, None) + offset, rung)
            if self.trial.should_prune() or self.out_of_time():
                return False
        return True

    def run(self) -> tuple[TrialState, float | None, dict[str, Any]]:
        """Train fold by fold, and return the trial's state, value and attributes.

        Its value is its mean over folds, or where it lost early, the best trial's mean plus its lead.
        """
        best, by_sample = self.store.best(), self.store.pruner == "sample"
        incumbent: dict[str, float] = best.user_attrs["scores"] if best else {}
        incumbent = incumbent if len(incumbent) == len(self.folds) else {}
        level = float(np.mean(list(incumbent.values()))) if incumbent else 0.0
        rng = np.random.default_rng(key_of(self.values.get("seed", 0), self.trial.number))
        order = rng.permutation(len(self.folds)).tolist() if incumbent else range(len(self.folds))
        scores, value = dict[str, float](), level
        for fold in order:
            offset, run = level - incumbent.get(str(fold), 0.0), self.store.run_of(self.trial.number, fold)
            if not scores and by_sample and best and not self._survives_samples(fold, offset):
                return TrialState.PRUNED, None, {}
            scores[str(fold)] = self._train(fold, run, {}, None if scores or by_sample else offset)
            value = level + float(np.mean([own - incumbent.get(name, 0.0) for name, own in scores.items()]))
            behind = bool(incumbent) and value <= level
            if self._pruned and (behind or not incumbent):
                return TrialState.PRUNED, None, {"scores": scores}
            self._pruned = False
            if behind or self.out_of_time():
                break
        return TrialState.COMPLETE, value, {"scores": scores}
