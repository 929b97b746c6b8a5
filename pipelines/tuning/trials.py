"""Run one trial: on each fold in turn while it leads, and on each only while the pruner lets it."""

import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from ...data.errors import QuorankError, TrainingFailed
from ...data.hashing import key_of
from ..runs.history import read_history
from ..runs.progress import headline, latest_progress
from ..runs.run import Run
from ..settings import Stage, Watch, settings_from
from ..train import train
from ..training import stages  # noqa: F401  # Its import takes seconds, which are no part of a trial's time.
from .ledger import SAMPLE_RUNGS, Ledger


def fold_run(trial_folder: Path, fold: int = 0) -> Path:
    return trial_folder / f"fold-{fold}"


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, QuorankError | TrainingFailed) else repr(error)


def train_quietly(data: Path, run: Path, values: Mapping[str, Any], watch: Watch, **origin: Any) -> dict[str, Any]:
    run.parent.mkdir(parents=True, exist_ok=True)
    with (run.parent / "train.log").open("a") as log, redirect_stderr(log):
        return train(data, run, settings_from(values), devices=1, watch=watch, **origin)


@dataclass
class TrialRunner:
    ledger: Ledger
    trial: optuna.Trial
    values: dict[str, Any]
    """All of its settings."""
    folds: list[Path]
    init: Path | None
    out_of_time: Callable[[], bool]
    _pruned: bool = False
    _scores: dict[str, float] = field(default_factory=dict)

    def _train(self, fold: int, name: str, more: dict[str, Any], offset: float | None) -> float:
        """Scores are reported to the pruner plus `offset`, unless that is None."""
        run = self.ledger.folder_of(self.trial.number) / name
        # A trial that is taken over goes on from its last checkpoint.
        saved = latest_progress(run / "checkpoints").total_steps
        reported = sum(row["step"] <= saved and any("validation/" in key for key in row) for row in read_history(run))

        def watch(stage: Stage, _epoch: float, metrics: Mapping[str, float]) -> bool:
            nonlocal reported
            if metrics and stage == self.ledger.stage and offset is not None:
                self.trial.report(headline(metrics) + offset, reported := reported + 1)
                self._pruned = self.ledger.best() is not None and self.trial.should_prune()
            return self._pruned or self.out_of_time()

        started, label = time.monotonic(), {"wandb.name": f"{run.parent.name}/{name}"}
        metrics = train_quietly(self.folds[fold], run, self.values | more | label, watch, init=self.init)
        stage = metrics[self.ledger.stage]
        self.trial.set_user_attr("epochs", self.trial.user_attrs.get("epochs", 0) + stage["epochs"])
        trained = Run.open(run)
        self.trial.set_user_attr("parameters", sum(layout.parameters for layout in trained.manifest.layouts))
        # A refit stops at the best step. One more epoch stands for its start and end.
        progress = trained.progress().stages[self.ledger.stage]
        steps = min((progress.best_step or 0) + progress.steps_per_epoch, progress.step)
        pace = (time.monotonic() - started) / max(trained.progress().total_steps - saved, 1)
        self.trial.set_user_attr("seconds to best", steps * pace)
        return headline(stage["validation"])

    def _survives_samples(self, fold: int, offset: float) -> bool:
        for rung in SAMPLE_RUNGS[:-1]:
            share = self.values.get("data.sample", 1) * rung / SAMPLE_RUNGS[-1]
            self.trial.report(self._train(fold, f"sample-{rung}", {"data.sample": share}, None) + offset, rung)
            if self.trial.should_prune() or self.out_of_time():
                return False
        return True

    def run(self) -> tuple[TrialState, float | None, dict[str, Any]]:
        """Its value is its mean over folds, or where it lost early, the best trial's mean plus its lead."""
        best, by_sample = self.ledger.best(), self.ledger.pruner == "sample"
        rival: dict[str, float] = best.user_attrs["scores"] if best else {}
        rival = rival if len(rival) == len(self.folds) else {}
        level = float(np.mean(list(rival.values()))) if rival else 0.0
        rng = np.random.default_rng(key_of(self.values.get("seed", 0), self.trial.number))
        for fold in rng.permutation(len(self.folds)).tolist() if rival else range(len(self.folds)):
            offset, first = level - rival.get(str(fold), 0.0), not self._scores
            if first and by_sample and best and not self._survives_samples(fold, offset):
                return TrialState.PRUNED, None, {}
            score = self._train(fold, fold_run(Path(), fold).name, {}, offset if first and not by_sample else None)
            self._scores[str(fold)] = score
            value = level + float(np.mean([own - rival.get(name, 0.0) for name, own in self._scores.items()]))
            behind = bool(rival) and value <= level
            if self._pruned and (behind or not rival):
                return TrialState.PRUNED, None, {"scores": self._scores}
            self._pruned = False
            if behind or self.out_of_time() or len(self._scores) == len(self.folds):
                return TrialState.COMPLETE, value, {"scores": self._scores}
        raise AssertionError("there is always a fold")
