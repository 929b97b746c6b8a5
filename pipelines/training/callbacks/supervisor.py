"""What the ranks decide together between steps: to validate, to save, to stop."""

import time
from typing import Any

import pytorch_lightning as pl

from ....data.errors import TrainingFailed
from ....slurm.signals import received_signals
from ...evaluation.held_out import validate
from ...evaluation.results import title_of
from ...runs.checkpoints import Checkpoints, all_finite
from ...runs.progress import Progress, checkpoint_name, headline
from ...runs.run import Run
from ...runs.tracker import Tracker
from ...settings import Watch
from ..module import StageModule
from .meter import Meter


class Supervisor(pl.Callback):
    """This callback validates, logs, saves and stops a stage.

    Every interval counts the stage's own steps, so a resumed run validates exactly where a straight one does.
    """

    def __init__(
        self,
        run: Run,
        module: StageModule,
        progress: Progress,
        meter: Meter,
        checkpoints: Checkpoints,
        tracker: Tracker | None,
        watch: Watch | None = None,
    ) -> None:
        self._run, self._module, self._progress, self._meter = run, module, progress, meter
        self._checkpoints, self._tracker = checkpoints, tracker
        self._watch = watch
        self._world, self._stage = module.world, module.progress
        self._saved_at = time.monotonic()

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        settings, step = self._run.settings, self._stage.step
        validating = step % self._module.validation_interval == 0 or step >= self._stage.max_steps
        logging = validating or step % settings.trainer.log_steps == 0
        saving = step % (settings.checkpoint.every_steps or step + 1) == 0
        if not (logging or saving or step % settings.trainer.poll_steps == 0):
            return
        self._require(self._meter.is_finite(), "the loss")
        last = not validating and self._told_to_end({})
        validating, logging = validating or last, logging or last
        values = self._meter.read() | {"learning_rate": self._module.learning_rate} if logging else {}
        if validating:
            values |= self._validate(
                f"loss {values['loss']:.4f}, {values['requests_per_second']:,.0f} requests/s", last
            )
        if logging:
            self._progress.add_to_curves(self._module.stage, values)
        if logging and self._tracker:
            self._tracker.log(self._progress.total_steps, self._module.stage, {"epoch": self._epoch, **values})

        overdue = time.monotonic() - self._saved_at > 60 * settings.checkpoint.every_minutes
        flags = self._world.gather_numbers(len(received_signals), overdue, self._checkpoints.has_failed)
        stopping, overdue, failed = flags.any(0).tolist()
        trainer.should_stop = stopping or self._stage.ended
        if failed:
            self._checkpoints.wait()
        if saving or overdue or trainer.should_stop or self._stage.best_step == step or step in self._stage.snapshots:
            self.save()
        if logging:
            self._meter.restart()

    @property
    def _epoch(self) -> float:
        return self._stage.step / self._stage.steps_per_epoch

    def _told_to_end(self, metrics: dict[str, float]) -> bool:
        """Rank 0's watcher decides for all."""
        if self._watch is None:
            return False
        told = self._world.rank == 0 and self._watch(self._module.stage, self._epoch, metrics)
        return bool(self._world.gather_numbers(told).any())

    def _require(self, finite: bool, what: str) -> None:
        failed = self._world.gather_numbers(not finite).nonzero()[:, 0].tolist()
        if failed:
            self._checkpoints.wait()
            stage = self._module.stage
            raise TrainingFailed(
                f"{what} became NaN or infinite on rank {failed[0]} by step {self._stage.step} of the {stage} stage; "
                f"lower {stage}.learning_rate and {stage}.table_learning_rate"
            )

    def accept_untrained(self) -> None:
        """End a stage of no steps, with the model as it stands."""
        self._validate("kept as it is")
        self.save()

    def try_untrained(self) -> None:
        """Keep the model as it stands if it is the best so far, at no cost to the stage's patience."""
        stage = self._stage
        metrics = validate([self._module.model], self._run, self._world, stage.base)
        if metrics and headline(metrics) > headline(stage.best):
            stage.best, stage.best_step, stage.bar = metrics, stage.step, headline(metrics)
            self._world.say(f"The earlier adapter validates at {stage.bar:.4f} on this base")
            self.save()

    def _validate(self, training: str, last: bool = False) -> dict[str, float]:
        self._module.show_mean()
        metrics = validate([self._module.model], self._run, self._world, self._stage.base)
        self._stage.record(metrics, self._module.stage_settings, self._told_to_end(metrics) or last)
        line = f"{self._module.stage} epoch {self._epoch:.4g}, step {self._stage.step:,}: {training}"
        if metrics:
            best = " (best)" if self._stage.best_step == self._stage.step else ""
            shown = ", ".join(f"{title_of(name)} {value:.4f}" for name, value in list(metrics.items())[:2])
            line += f", validation {shown}{best}"
        self._world.say(line)
        if self._world.rank == 0:
            # The run counts as finished only once its last checkpoint is published.
            self._run.write_metrics(self._progress, finished=False)
        return {f"validation/{name}": value for name, value in metrics.items()}

    def save(self) -> None:
        """Start writing a checkpoint of the current step, and fail if its state is not finite."""
        started = time.monotonic()
        state, name = self._module.training_state(), checkpoint_name(self._module.stage, self._stage.step)
        self._require(all_finite(state), "a weight")
        self._checkpoints.save(name, state, self._progress)
        self._saved_at = time.monotonic()
        self._meter.saving_seconds += self._saved_at - started
        if self._tracker and self._stage.best_step == self._stage.step:
            self._tracker.log_best(self._module.stage, self._run.checkpoints / name)
