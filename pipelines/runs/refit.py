"""Repeat a finished run's settings and schedule on data that has nothing to validate on. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path

from ...data.errors import QuorankError
from ...modules.embeddings.layout import FieldLayout
from ..settings import Settings, Stage, settings_from, values_of
from .progress import StageProgress, require_latest
from .run import Replay, Run, study_of


class Refit:
    """A refit reads a finished run's settings and schedule, so that a new run can repeat them."""

    def __init__(self, folder: str | Path) -> None:
        self.tuned = tuned = Run.open(folder)
        self._base = _base_of(tuned)
        self.init = self._base.origin("init").folder if self._base.manifest.init else None
        self.is_update = bool(self._base.manifest.start and self._base.manifest.start.update)
        require_latest(tuned.checkpoints)
        progress = tuned.progress()
        if not progress.finished(*tuned.settings.stages):
            raise QuorankError(f"{tuned.folder} is not finished, so there is no schedule to repeat; let it finish")
        self._stages = progress.stages
        require_latest(self._base.checkpoints)
        if base := self._base.progress().stages.get("base"):
            self._stages["base"] = base
        planned, kept = self._base.manifest.layouts, self._base.best_layouts(self._base.progress())
        self.rejected_codes = planned != kept
        """Whether validation found that codes cost too much, which a refit could not see."""
        self.replay: dict[Stage, Replay] = {n: _replay(s) for n, s in self._stages.items() if s.best_step is not None}

    def settings(self, given: Settings) -> Settings:
        """Return the finished run's settings, overridden by those that `given` sets. A new stage length is refused."""
        values = values_of(self.tuned.settings) | {"wandb.name": None}
        values |= {name: value for name, value in values_of(self._base.settings).items() if name.startswith("base.")}
        for name, value in values_of(given, True).items():
            if name.endswith((".max_epochs", ".max_steps")) and value not in (0, values[name]):
                raise QuorankError(f"--refit repeats the number of epochs that validated best; leave out {name}")
        values |= {
            f"{name}.snapshots": 1
            for name, stage in self._stages.items()
            if not stage.combined and values[f"{name}.average"] != "none"
        }
        values |= values_of(given, True)
        return settings_from(values | ({} if "adapter" in self.replay else {"adapter.max_epochs": 0}))

    def combined_alike(self, layouts: Sequence[FieldLayout], settings: Settings) -> list[FieldLayout]:
        """Give each layout whose `combine` is `auto` the one that the finished run used.

        What `auto` stands for may have changed since that run was planned.
        """
        before = {old.name: old.combine for old in self.tuned.manifest.layouts if len(old.tables) > 1}
        return [
            new.model_copy(update={"combine": before.get(new.name, new.combine)})
            if settings.embedding.of(new.name).combine == "auto"
            else new
            for new in layouts
        ]


def _base_of(tuned: Run) -> Run:
    """Return the run that trained the base, since a study's winner may be an adapter on another trial's base."""
    if not study_of(tuned.folder) or tuned.manifest.init is None:
        return tuned
    base = tuned.origin("init")
    if tuned.settings.base.max_epochs or base.manifest.init:
        raise QuorankError(f"{tuned.folder} came from a population, whose changing settings cannot be repeated")
    return base


def _replay(stage: StageProgress) -> Replay:
    averaging_steps = 1 if stage.combined and not stage.ensemble else 0
    steps = max([(stage.step_before_codes or stage.best_step or 0) - averaging_steps, *stage.ensemble])
    return Replay(
        epochs=steps / stage.steps_per_epoch, decays=[step / stage.steps_per_epoch for step in stage.decayed_at]
    )
