"""`quorank train`: start a run, resume it, or find it finished."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..modules.embeddings.layout import FieldLayout
from ..slurm.environment import external_place, is_first_process
from ..slurm.jobs import current_job, record_job
from ..slurm.signals import Interrupted, deferring_signals
from .launch import launch
from .progress import damage
from .run import SLURM_FOLDER, Run, locked
from .settings import Settings, Stage


def train(
    data: str | Path,
    out: str | Path,
    settings: Settings | None = None,
    devices: int | None = None,
    stage: Stage | None = None,
) -> dict[str, Any]:
    """Train both stages, or only `stage`, and return the content of `metrics.json`.

    `devices` is the number of ranks on this node: by default one for each GPU, or one on a CPU. On SIGUSR1, SIGTERM
    or Ctrl-C this saves and raises `Interrupted`; the same call then resumes.
    """
    with deferring_signals():
        external_place(devices)
        first, settings = is_first_process(), settings or Settings()
        run = Run.plan(data, out, settings)
        with locked(run.folder) if first else nullcontext():
            # Another job may have moved the run on before we had the lock.
            run = Run.plan(data, out, settings)
            stages = run.stages(stage)
            progress = run.progress()
            if progress.finished(*stages) and _models_intact(run):
                _say(first, f"{out} is already finished" + (f" with its {stage} stage" if stage else ""))
                if first:
                    run.write_metrics(progress)
            else:
                if first:
                    run.write()
                    if job := current_job():
                        record_job(run.folder / SLURM_FOLDER, job)
                    _say(
                        first,
                        *(
                            _describe(layout)
                            for layout in run.manifest.layouts
                            if layout.compression > 1 or layout.name == "item"
                        ),
                    )
                work = f"{__package__}.training.stages:train_stages"
                progress = launch(work, (run.folder, stages), devices, run.settings.trainer)
    if not progress.finished(*stages):
        raise Interrupted(f"stopped on a signal after {progress.total_steps:,} steps; the same command resumes {out}")
    return run.metrics(progress)


def _models_intact(run: Run) -> bool:
    return all(damage(run.checkpoints / name) is None for name in run.progress().best_checkpoints().values())


def _describe(layout: FieldLayout) -> str:
    own = f", {max(layout.own_rows - 2, 0):,} with a row of their own" if layout.own_rows else ""
    return f"{layout.name}: {layout.ids:,} ids{own}, {layout.parameters:,} parameters, compression {layout.compression:.2f}x"


def _say(first: bool, *lines: str) -> None:
    if first:
        print(*lines, sep="\n", file=sys.stderr)
