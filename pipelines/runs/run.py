"""A run folder: what is in it. Imports no torch."""

import json
import math
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from ...data.assignment import write_assignment
from ...data.dataset import Dataset, Split
from ...data.errors import QuorankError
from ...data.folders import Manifest, write_text
from ...modules.embeddings.layout import FieldLayout
from ...modules.spec import ModelSpec
from ..settings import Settings, Stage, load_settings
from .fields import assign_fields
from .migrations import migrate_run
from .progress import Progress, latest_progress, list_checkpoints
from .warm_start import grow_fields

SLURM_FOLDER = "slurm"
"""Job scripts and logs, which `submit` puts in the run folder before training makes the rest."""
STUDY_FILE, STUDY_RUN, STUDY_OUTCOME = "study.json", "run", "outcome.json"
_MOST_CANDIDATES_A_STEP = 1 << 21


class Replay(BaseModel):
    """A replay is a stage's schedule as validation found it, for a refit that has nothing to validate on."""

    epochs: float
    decays: list[float]


class RunManifest(Manifest):
    """This manifest records a run's data, its tables and what it started from."""

    FILE = "run.json"
    DESCRIBES = "a run (make one with `quorank train`)"
    VERSION = 3

    id: str
    data: Path
    fingerprint: str
    layouts: list[FieldLayout]
    init: Path | None = None
    """The run whose weights this one starts from."""
    init_checkpoint: str | None = None
    refit: Path | None = None
    replay: dict[Stage, Replay] | None = None
    study: Path | None = None
    """Where the run's study was when this was written. The paths within it are read relative to where it is now."""

    @classmethod
    def migrated(cls, content: dict[str, Any], folder: Path) -> dict[str, Any]:
        return migrate_run(content)


def run_folder(path: str | Path) -> Path:
    """Resolve the folder of a run. A finished study stands for its best run."""
    folder = Path(path).resolve()
    if not (folder / STUDY_FILE).exists():
        return folder
    if not (folder / STUDY_OUTCOME).exists():
        raise QuorankError(f"the study {path} is not finished; wait for it, or run its `quorank tune` command again")
    return folder / STUDY_RUN


def validated_folder(path: str | Path) -> Path:
    """Resolve the folder of a run that has not trained on the validation split.

    It is `run_folder`, except that a study stands for its winning trial.
    """
    folder = run_folder(path)
    return (folder != Path(path).resolve() and Run.open(folder).manifest.refit) or folder


def study_of(run: Path) -> Path | None:
    """Return the folder of the study that a run lies in, if there is one."""
    return next((folder for folder in run.parents[:3] if (folder / STUDY_FILE).exists()), None)


@dataclass(frozen=True)
class Run:
    """A run is a training folder with its manifest and settings."""

    folder: Path
    manifest: RunManifest
    settings: Settings

    @classmethod
    def open(cls, folder: str | Path) -> "Run":
        """Open a run, or the best run of a finished study."""
        folder = run_folder(folder)
        manifest = RunManifest.read(folder)
        if manifest.study and (study := study_of(folder)):
            # A study's runs point at its data and its trials, which move when it does.
            for name in ("data", "init", "refit"):
                if (path := getattr(manifest, name)) and path.is_relative_to(manifest.study):
                    setattr(manifest, name, study / path.relative_to(manifest.study))
        return cls(folder, manifest, load_settings(folder / "config.yaml"))

    def write(self) -> None:
        """Write the run's manifest, settings and row assignments. Only the holder of the lock may call this."""
        for draft in self.checkpoints.glob(".*.tmp"):
            shutil.rmtree(draft, ignore_errors=True)
        if not list_checkpoints(self.checkpoints):
            self._assign_rows()
        write_text(self.folder / "config.yaml", yaml.safe_dump(self.settings.model_dump(mode="json"), sort_keys=False))
        self.manifest.model_copy(update={"study": study_of(self.folder)}).write(self.folder)

    def _assign_rows(self) -> None:
        if self.manifest.init is None:
            assign_fields(self.folder, self.data, self.manifest.layouts, self.settings)
            return
        earlier = RunManifest.read(self.manifest.init).layouts
        for layout, assignment in grow_fields(self.manifest.init, earlier, self.data, self.settings):
            write_assignment(self.folder, layout.name, assignment)

    @property
    def checkpoints(self) -> Path:
        """Return the folder of its checkpoints."""
        return self.folder / "checkpoints"

    @cached_property
    def data(self) -> Dataset:
        """Open its prepared data, and refuse data that has changed since the run was planned."""
        data = Dataset(self.manifest.data)
        if data.manifest.fingerprint != self.manifest.fingerprint:
            raise QuorankError(
                f"{data.folder} has changed since {self.folder} was trained on it; put the old data back"
            )
        return data

    @cached_property
    def spec(self) -> ModelSpec:
        """Return the shape of its base model, whose schema has only the features that it reads."""
        schema, layouts, settings = self.data.schema, self.manifest.layouts, self.settings
        used = {layout.name for layout in layouts}
        statistics = schema.statistics if settings.model.statistics and settings.model.features else None
        features = [f for f in schema.features if f.name in used or f.transform or f.kind == "id"]
        schema = schema.model_copy(update={"features": features, "statistics": statistics})
        return ModelSpec(schema, layouts, settings.model, settings.table, settings.data.max_history)

    def split_of(self, stage: Stage) -> Split:
        """Name the split that a stage trains on."""
        on_events = stage == "base" and self.settings.base.train_on == "events"
        return "logged" if self.data.manifest.logged and not on_events else "train"

    def stores_requests(self, stage: Stage) -> bool:
        """Tell whether a stage trains on stored requests, and not on events among sampled negatives."""
        return self.split_of(stage) == "logged" or not self.data.schema.has_history

    def batch_size(self, stage: Stage) -> int:
        """Resolve the number of requests in a step of a stage, over all ranks."""
        if (size := self.settings.of(stage).batch_size) != "auto":
            return size
        stored = self.stores_requests(stage)
        per_user = None if stored else self.settings.targets_per_user(stage)
        targets = int(self.data.sizes(self.split_of(stage)).sampled(per_user).sum())
        width = self.data.manifest.most_candidates if stored else self.settings.data.negatives
        if not self.data.schema.has_history:
            # Its steps are so cheap that their fixed cost counts.
            size = max(32, min(targets // 40, 1024), min(targets // 1024, 65_536))
            return max(min(size, _MOST_CANDIDATES_A_STEP // (16 * width)), 1)
        # Enough steps an epoch for a small log to learn, and batches that fill many GPUs for a large one.
        return min(max(32, min(targets // 128, 2048), min(targets // 4096, 65_536)), _MOST_CANDIDATES_A_STEP // width)

    def learning_rates(self, stage: Stage) -> tuple[float, float]:
        """Resolve the rates of the dense layers and of the tables. A small batch is noisy, and wants small steps."""
        scale = math.sqrt(min(self.batch_size(stage), 2048) / 512) if stage == "base" else 1
        dense, tables = self.settings.of(stage).learning_rate, self.settings.of(stage).table_learning_rate
        return 3e-3 * scale if dense == "auto" else dense, 0.05 * scale if tables == "auto" else tables

    def progress(self) -> Progress:
        """Read its progress from the latest checkpoint."""
        return latest_progress(self.checkpoints)

    def stages(self, only: Stage | None) -> list[Stage]:
        """List the stages to train: all of them, or `only` that one if the run is ready for it."""
        if only and only not in self.settings.stages:
            raise QuorankError(f"--stage {only}: with these settings the only stage is {self.settings.stages[0]}")
        if only == "adapter" and "base" in self.settings.stages and not self.progress().finished("base"):
            raise QuorankError(f"--stage adapter needs a finished base stage, and {self.folder} has none")
        return [stage for stage in self.settings.stages if only in (None, stage)]

    def best_checkpoint(self) -> Path:
        """Return the checkpoint of the run's model, and refuse a run that has none yet."""
        names = list(self.progress().best_checkpoints().values())
        if not names:
            raise QuorankError(f"{self.folder} has no validated checkpoint yet; let `quorank train` go on")
        return self.checkpoints / names[-1]

    def metrics(self, progress: Progress) -> dict[str, Any]:
        """Summarise `progress` as the content of `metrics.json`."""
        best = progress.best_checkpoints()
        return {
            "finished": progress.finished(*self.settings.stages),
            "adapter_helped": "adapter" in best,
            "compression": {layout.name: layout.compression for layout in self.manifest.layouts},
            **{
                name: {
                    "steps": s.step,
                    "epochs": s.step / s.steps_per_epoch,
                    "checkpoint": best.get(name),
                    "validation": s.best,
                }
                for name, s in progress.stages.items()
            },
        }

    def write_metrics(self, progress: Progress, **overrides: Any) -> None:
        """Write `metrics.json`, with `overrides` on top."""
        write_text(self.folder / "metrics.json", json.dumps(self.metrics(progress) | overrides, indent=1) + "\n")
