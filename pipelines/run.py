"""A run folder: what is in it, who may write it, and which changes it accepts on resume. Imports no torch."""

import fcntl
import json
import os
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

import yaml

from ..data.dataset import Dataset
from ..data.errors import QuorankError
from ..data.folders import Manifest, write_text
from ..modules.embeddings.layout import FieldLayout
from ..modules.embeddings.placement import has_torchrec, sharded_tables
from ..slurm.jobs import current_job
from .fields import assign_fields, plan_fields
from .progress import Progress, latest_progress, list_checkpoints
from .settings import Settings, Stage, flatten, load_settings, settings_from

SLURM_FOLDER = "slurm"
"""Job scripts and logs, which `submit` puts in the run folder before training makes the rest."""
_LOCK = ".lock"
_FREE_TO_CHANGE = ("checkpoint.", "wandb.", "data.workers", "trainer.")
_LIMITS = (".max_epochs", ".max_steps", ".patience")


class RunManifest(Manifest):
    FILE = "run.json"
    DESCRIBES = "a run (make one with `quorank train`)"

    id: str
    data: Path
    fingerprint: str
    layouts: list[FieldLayout]


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: RunManifest
    settings: Settings

    @classmethod
    def open(cls, folder: str | Path) -> "Run":
        folder = Path(folder).resolve()
        return cls(folder, RunManifest.read(folder), load_settings(folder / "config.yaml"))

    @classmethod
    def plan(cls, data: str | Path, folder: str | Path, settings: Settings) -> "Run":
        """Check that `folder` can start or resume with these data and settings. Writes nothing.

        On resume, settings that were not given keep the run's values.
        """
        dataset, folder = Dataset(Path(data).resolve()), Path(folder).resolve()
        dataset.check_files()
        if dataset.manifest.report.requests["train"] == 0:
            raise QuorankError(f"{data} has nothing to train on: no user has two events besides the held-out ones")
        fingerprint = dataset.manifest.fingerprint
        if list_checkpoints(folder / "checkpoints"):
            earlier = cls.open(folder)
            if earlier.manifest.fingerprint != fingerprint:
                raise QuorankError(f"{data} is not the data that {folder} was started on; train into another --out")
            settings = _merged(earlier, settings)
            manifest = earlier.manifest.model_copy(update={"data": dataset.folder})
        else:
            _require_ours(folder)
            layouts = plan_fields(dataset, settings)
            run_id = RunManifest.read(folder).id if (folder / RunManifest.FILE).exists() else uuid.uuid4().hex[:12]
            manifest = RunManifest(id=run_id, data=dataset.folder, fingerprint=fingerprint, layouts=layouts)
        sharded_tables(manifest.layouts, settings.embedding, 1, has_torchrec())
        return cls(folder, manifest, settings)

    def write(self) -> None:
        """Only the holder of the lock may call this."""
        for draft in self.checkpoints.glob(".*.tmp"):
            shutil.rmtree(draft, ignore_errors=True)
        if not list_checkpoints(self.checkpoints):
            assign_fields(self.folder, Dataset(self.manifest.data), self.manifest.layouts, self.settings)
        write_text(self.folder / "config.yaml", yaml.safe_dump(self.settings.model_dump(mode="json"), sort_keys=False))
        self.manifest.write(self.folder)

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @cached_property
    def data(self) -> Dataset:
        data = Dataset(self.manifest.data)
        if data.manifest.fingerprint != self.manifest.fingerprint:
            raise QuorankError(
                f"{data.folder} has changed since {self.folder} was trained on it; put the old data back"
            )
        return data

    def batch_size(self, stage: Stage) -> int:
        if (size := self.settings.of(stage).batch_size) != "auto":
            return size
        targets = int(self.data.sizes("train").sampled(self.settings.targets_per_user(stage)).sum())
        # Enough steps an epoch for a small log to learn, and batches that fill many GPUs for a large one.
        return max(32, min(targets // 128, 2048), min(targets // 4096, 65_536))

    def progress(self) -> Progress:
        return latest_progress(self.checkpoints)

    def stages(self, only: Stage | None) -> list[Stage]:
        if only == "adapter" and "base" in self.settings.stages and not self.progress().finished("base"):
            raise QuorankError(f"--stage adapter needs a finished base stage, and {self.folder} has none")
        return [stage for stage in self.settings.stages if only in (None, stage)]

    def best_checkpoint(self) -> Path:
        names = list(self.progress().best_checkpoints().values())
        if not names:
            raise QuorankError(f"{self.folder} has no validated checkpoint yet; let `quorank train` go on")
        return self.checkpoints / names[-1]

    def metrics(self, progress: Progress) -> dict[str, Any]:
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
        write_text(self.folder / "metrics.json", json.dumps(self.metrics(progress) | overrides, indent=1) + "\n")


def _require_ours(folder: Path) -> None:
    if not folder.exists() or (folder / _LOCK).exists() or (folder / RunManifest.FILE).exists():
        return
    if not folder.is_dir() or any(path.name not in (SLURM_FOLDER, _LOCK) for path in folder.iterdir()):
        raise QuorankError(f"{folder} holds other files and is not a run; choose another --out")


def _merged(earlier: Run, given: Settings) -> Settings:
    before = flatten(earlier.settings.model_dump(mode="json"))
    merged = settings_from(before | flatten(given.model_dump(mode="json", exclude_unset=True)))
    progress = earlier.progress()
    for name, value in flatten(merged.model_dump(mode="json")).items():
        section = name.split(".")[0]
        free = (name.startswith(_FREE_TO_CHANGE) and name != "trainer.precision") or name.endswith(".placement")
        if section in ("base", "adapter"):
            # A stage may change freely until it begins, and in its limits until it ends.
            free = section not in progress.stages or (name.endswith(_LIMITS) and not progress.finished(section))
        if value != before.get(name) and not (free and merged.stages[: len(progress.stages)] == list(progress.stages)):
            raise QuorankError(
                f"{name} is {value}, but {earlier.folder} was trained with {before.get(name, 'its default')}; "
                "restore it, or train into another --out"
            )
    return merged


def _try_lock(file: TextIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise QuorankError(f"{file.name} cannot be locked ({error.strerror}); use a file system with flock") from error
    return True


def lock_holder(folder: Path) -> str | None:
    if not (folder / _LOCK).is_file():
        return None
    with (folder / _LOCK).open() as file:
        return None if _try_lock(file, fcntl.LOCK_SH) else file.read() or "another process"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the run's lock. The system releases it when the holder dies, so it is never stale."""
    _require_ours(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("a") as file:
        # `status` may hold it for an instant.
        deadline = time.monotonic() + 1
        while not _try_lock(file, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise QuorankError(f"{folder} is being trained by {lock_holder(folder)}; wait, or choose another --out")
            time.sleep(0.1)
        job = current_job()
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}" + (f" (SLURM job {job})" if job else ""))
        file.flush()
        yield
