"""The schedule: train the base model to early stopping, then the adapter from the base's best checkpoint."""

import logging
import math
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import pytorch_lightning as pl

from ...modules.embeddings.placement import has_torchrec
from ...slurm.jobs import requeue_if_running
from ...slurm.signals import wants_requeue
from ..runs.building import add_adapter, build_model
from ..runs.capacity import TablePlan, table_plans
from ..runs.checkpoints import Checkpoints, load
from ..runs.progress import Progress, StageProgress, headline
from ..runs.run import Run
from ..runs.tracker import Tracker
from ..runtime.world import World
from ..settings import Stage, Watch
from .averaging import combine_snapshots
from .callbacks.meter import Meter
from .callbacks.profiler import Profiler
from .callbacks.progress_bar import EpochBar
from .callbacks.supervisor import Supervisor
from .coding import code_items
from .feed import Feed
from .module import StageModule
from .start import go_on, go_on_with_moments, judge_start, weigh_against_start
from .strategy import TorchRecStrategy, reproducible

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)


def train_stages(
    world: World, folder: Path, stages: Sequence[Stage], profile: bool = False, watch: Watch | None = None
) -> Progress:
    """Train whatever is left of `stages`, or until a signal asks for a stop."""
    run = Run.open(folder)
    checkpoints = Checkpoints(run.checkpoints, world, run.settings.checkpoint.keep, run.manifest.id)
    latest, progress = checkpoints.resumable()
    if "base" in run.settings.stages and not progress.finished("base"):
        # A damaged checkpoint may have set stage 2's job back into stage 1.
        stages = list(dict.fromkeys([run.settings.stages[0], *stages]))
    tracker = Tracker(run, progress.total_steps) if world.rank == 0 else None
    exit_code = 1
    try:
        if tracker:
            layouts, settings = run.manifest.layouts, run.settings
            plans = table_plans(layouts, settings.embedding, world.ranks, has_torchrec(), settings.base.table_mean)
            tracker.log_table("sharding_plan", TablePlan._fields, plans)
        schedule = _Schedule(run, world, progress, checkpoints, tracker)
        for stage in stages:
            if not progress.finished(stage):
                schedule.train(stage, latest, profile, watch)
            if not progress.finished(stage):
                break
        exit_code = 0
    finally:
        if tracker:
            tracker.finish(exit_code)
            run.write_metrics(progress if exit_code == 0 else run.progress())
    if not progress.finished(*stages) and any(world.gather(wants_requeue())) and world.rank == 0:
        # The other ranks are still waiting for this one. Their exit would make srun kill it.
        world.say(requeue_if_running() or "Saved and stopped")
    return progress


class _Schedule:
    def __init__(
        self, run: Run, world: World, progress: Progress, checkpoints: Checkpoints, tracker: Tracker | None
    ) -> None:
        self.run, self.world, self.progress, self.checkpoints, self.tracker = run, world, progress, checkpoints, tracker
        self.model = build_model(run, world)

    def train(self, stage: Stage, latest: Path | None, profile: bool, watch: Watch | None) -> None:
        world, model, first = self.world, self.model, self.run.settings.stages[0]
        resuming = stage in self.progress.stages
        run = self.run.reading(start=stage != first and self.progress.keeps_start(first))
        if not resuming:
            self._begin(stage, run)
        if self.progress.finished(stage):
            return
        if stage == "adapter":
            add_adapter(model, run)
        progress, settings = self.progress.stages[stage], run.settings.of(stage)
        if at_start := run.manifest.start is not None and progress.step == 0 and not progress.ended:
            go_on(model, stage, run, world)
        module = StageModule(model, stage, run, progress, world)
        if at_start:
            go_on_with_moments(module.training_state(), stage, run, world)
        elif resuming and latest:
            load(latest, module.training_state(), world)
            world.say(f"Resuming the {stage} stage at step {progress.step:,}, from {latest.name}")

        feed = Feed(run, world, stage, model)
        progress.steps_per_epoch = max(feed.steps_per_epoch, 1)
        limit = min(settings.max_epochs * feed.steps_per_epoch, settings.max_steps or 2**62)
        if replay := (run.manifest.replay or {}).get(stage):
            limit = math.ceil(replay.epochs * feed.steps_per_epoch)
            progress.decayed_at = [round(epoch * feed.steps_per_epoch) for epoch in replay.decays]
        progress.max_steps = limit
        meter = Meter(world)
        supervisor = Supervisor(run, module, self.progress, meter, self.checkpoints, self.tracker, watch)
        if limit == 0 and not progress.ended:
            supervisor.accept_untrained()
        elif not progress.ended:
            if not resuming and module.base_frozen and run.manifest.start and run.manifest.start.adapter:
                supervisor.try_untrained()
            world.say(
                f"The {stage} stage has {feed.steps_per_epoch:,} steps an epoch, of up to {feed.batch_size:,} requests"
            )
            callbacks: list[pl.Callback] = [meter, *([EpochBar(module)] if world.rank == 0 else []), supervisor]
            if profile:
                callbacks.append(Profiler(run.folder / "profile" / f"{stage}-rank{world.rank}.json"))
            # A limit that was lowered past this point still leaves one step, which validates and ends the stage.
            with warnings.catch_warnings(), closing(feed.steps(progress.step, max(limit, progress.step + 1))) as steps:
                warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
                with reproducible(world.device):
                    self._trainer(callbacks).fit(module, steps)
        self.checkpoints.wait()
        while progress.ended and not progress.finished:
            if progress.snapshots or progress.to_code:
                (combine_snapshots if progress.snapshots else code_items)(model, stage, progress, run, world)
            else:
                progress.step += 1
            if progress.to_weigh and not progress.to_code:
                weigh_against_start(model, stage, self.progress, run, world)
            progress.settle()
            supervisor.save()
            self.checkpoints.wait()

    def _begin(self, stage: Stage, run: Run) -> None:
        progress = StageProgress(steps_per_epoch=1)
        if base := self.progress.stages.get("base"):
            load(self.run.checkpoints / self.progress.best_checkpoints()["base"], self.model.named_state(), self.world)
            # A new adapter is the identity, so the base's score is the one to beat.
            progress.best, progress.bar = base.best, headline(base.best) if base.best else None
            progress.base = base.best
        if self.model.codebook is not None and run.settings.trains_tables(stage) and not run.is_idle(stage):
            self.model.codebook.rotation.zero_()
            progress.to_code = True
        self.progress.stages[stage] = progress
        if (start := run.manifest.start) and run.data.manifest.report.requests["validation"]:
            # Codes and a new base each change what validation has seen of the start.
            progress.to_weigh = progress.to_code or (base is not None and start.adapter)
        if start and not base:
            judge_start(self.model, self.progress, run, self.world, self.checkpoints)

    def _trainer(self, callbacks: list[pl.Callback]) -> pl.Trainer:
        """A stage is one endless Lightning epoch: the supervisor knows the real ones, and ends it."""
        return pl.Trainer(
            strategy=TorchRecStrategy(self.world),
            accelerator=self.world.device.type,
            devices=1,
            num_nodes=self.world.ranks,
            precision="bf16-mixed" if self.run.settings.trainer.precision == "bf16" else "32-true",
            max_epochs=1,
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            default_root_dir=self.run.folder,
        )
