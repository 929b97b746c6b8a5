"""`quorank train`: start a run, resume it, or find it finished."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..data.assignment import RESERVED_OWN_ROWS
from ..data.drafts import RESUME_WITH_ROOM, writing_to
from ..data.errors import QuorankError
from ..data.folders import is_read_only
from ..data.schema import ITEM
from ..slurm.jobs import current_job, record_job
from ..slurm.signals import Interrupted, deferring_signals
from .runs.planning import plan_run
from .runs.progress import Progress, damage, list_checkpoints
from .runs.run import SLURM_FOLDER, Run
from .runtime.launch import check_devices, count_ranks, launch, on_first_process
from .runtime.lock import locked
from .settings import Settings, Stage, TrainerSettings, Watch


def train(
    data: str | Path,
    out: str | Path,
    settings: Settings | None = None,
    devices: int | None = None,
    stage: Stage | None = None,
    init: str | Path | None = None,
    refit: str | Path | None = None,
    profile: bool = False,
    watch: Watch | None = None,
) -> dict[str, Any]:
    """Train both stages, or only `stage`, and return the content of `metrics.json`.

    `devices` is the number of ranks on this node: by default one for each GPU, or one on a CPU. On SIGUSR1, SIGTERM
    or Ctrl-C this saves and raises `Interrupted`; the same call then resumes.

    `init` is a run whose model to start from, which can win. On data that was appended to since, the run trains on what
    is new. `refit` is a finished run whose settings and schedule to repeat on data with nothing held out. `profile`
    writes a trace of each stage's steps 6 to 15 into the run's folder `profile`.

    `watch` gets the stage, the epoch and any new validation metrics every few steps, and ends the stage by returning
    True.
    """
    settings = settings or Settings()

    def begin() -> tuple[Path, TrainerSettings, list[Stage], Progress | None]:
        """Lock the run and set it up. Return its folder, its trainer, the stages, and its progress if they are done."""
        run = plan_run(data, out, settings, init, refit)
        if writable := not is_read_only(run.folder):
            held.enter_context(locked(run.folder))
            # Another job may have moved the run on before we had the lock.
            run = plan_run(data, out, settings, init, refit)
        stages, progress = run.stages(stage), run.progress()
        finished = progress.finished(*stages) and _intact(run)
        if finished:
            if writable:
                run.write()
                run.write_metrics(progress)
            print(f"{out} is already finished{f' with its {stage} stage' if stage else ''}", file=sys.stderr)
        elif writable:
            run.settle_paces(stages, count_ranks(devices, run.settings.trainer))
            _set_up(run)
        else:
            raise QuorankError(f"{out} is in a read-only place, so it cannot be trained there; choose another --out")
        return run.folder, run.settings.trainer, stages, progress if finished else None

    with deferring_signals(), writing_to(out, RESUME_WITH_ROOM), ExitStack() as held:
        check_devices(devices)
        folder, trainer, stages, progress = on_first_process(begin, settings.trainer)
        if progress is None:
            work = f"{__package__}.training.stages:train_stages"
            progress = launch(work, (folder, stages, profile, watch), devices, trainer)
    if not progress.finished(*stages):
        raise Interrupted(f"stopped on a signal after {progress.total_steps:,} steps; the same command resumes {out}")
    return Run.open(folder).metrics(progress)


def _intact(run: Run) -> bool:
    run.files.check()
    needed = {*run.progress().needed_checkpoints(), *list_checkpoints(run.checkpoints)[-1:]}
    return all(damage(run.checkpoints / name) is None for name in needed)


def _set_up(run: Run) -> None:
    for layout in run.manifest.layouts:
        if layout.compression > 1 or layout.name == ITEM:
            own = f", {layout.own_rows - RESERVED_OWN_ROWS:,} with a row of their own" if layout.own_rows else ""
            size = f"{layout.parameters:,} parameters, compression {layout.compression:.2f}x"
            size += " as codes, which are learned when the table is trained" if layout.codes else ""
            print(f"{layout.name}: {layout.ids:,} ids{own}, {size}", file=sys.stderr)
    run.write()
    if job := current_job():
        record_job(run.folder / SLURM_FOLDER, job)
