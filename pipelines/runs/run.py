"""A run folder: what is in it. Imports no torch."""

import json
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, Field

from ...data import assignment
from ...data.checked_files import CheckedFiles
from ...data.dataset import DataManifest, Dataset, Split
from ...data.drafts import scratch_folder
from ...data.errors import DamagedError, QuorankError
from ...data.folders import Manifest, checksum, checksums, sync, write_text
from ...data.loading.replay import Mix
from ...data.settings import read_yaml
from ...modules.embeddings.layout import FieldLayout
from ...modules.spec import ModelSpec
from ..settings import Settings, Stage, flatten, settings_from
from .fields import assign_fields
from .migrations import migrate_run, migrate_settings
from .moving import find_moved
from .pace import Pace, choose_pace, fixed_pace, split_of, stores_requests
from .progress import (
    CATALOGUE_NDCG,
    Progress,
    latest_progress,
    list_checkpoints,
    remove_unfinished,
    require_latest,
    require_own,
)
from .warm_start import START_FOLDER, Start, grow_fields, start_assignment

SLURM_FOLDER = "slurm"
"""Job scripts and logs, which `submit` puts in the run folder before training makes the rest."""
STUDY_FILE, STUDY_RUN, STUDY_OUTCOME = "study.json", "run", "outcome.json"
CONFIG = "config.yaml"
_CONFIG_HEADING = "# A copy of the settings, to read or to give to --config. Editing it does not change the run.\n"


class Replay(BaseModel):
    """A replay is a stage's schedule as validation found it, for a refit that has nothing to validate on."""

    epochs: float
    decays: list[float]


class RunManifest(Manifest):
    """This manifest records a run's data, settings and tables, and what it started from."""

    FILE = "run.json"
    DESCRIBES = "a run (make one with `quorank train`)"
    VERSION = 4

    id: str
    data: Path
    fingerprint: str
    layouts: list[FieldLayout]
    init: Path | None = None
    """The run whose weights this one starts from."""
    init_checkpoint: str | None = None
    start: Start | None = None
    refit: Path | None = None
    replay: dict[Stage, Replay] | None = None
    adapter_reorders: bool = False
    """What validation found of the run that this one repeats."""
    study: Path | None = None
    """Where the run's study was when this was written. The paths within it are read relative to where it is now."""
    folder: Path | None = None
    """Where the run itself was. Older runs lack this and what follows."""
    origin_ids: dict[str, str] = Field(default_factory=dict)
    """The ids of the runs `init` and `refit`, since other runs may come to lie at their paths."""
    settings: dict[str, Any] | None = None
    paces: dict[Stage, Pace] = Field(default_factory=dict)
    scales: bool = True
    """Whether `auto` follows the ranks and the batch. In an older run, and in a refit of one, it does not."""
    files: dict[str, str] | None = None
    """Size and checksum of every file that `Run._write_fixed_files` wrote."""

    @classmethod
    def migrated(cls, content: dict[str, Any], folder: Path) -> dict[str, Any]:
        return (migrate_run(content) if content["format_version"] < 3 else content) | {"scales": False}


def run_folder(path: str | Path) -> Path:
    """Resolve the folder of a run. A finished study stands for its best run."""
    folder = Path(path).resolve()
    if not (folder / STUDY_FILE).exists():
        if (folder / STUDY_OUTCOME).exists():
            raise DamagedError(f"{folder / STUDY_FILE} is missing; restore it")
        return folder
    if not (folder / STUDY_OUTCOME).exists():
        raise QuorankError(
            f"the study {path} is not finished: it has no {STUDY_OUTCOME}; "
            "wait for it, or run its `quorank tune` command again"
        )
    return folder / STUDY_RUN


def validated_folder(path: str | Path) -> Path:
    """Resolve the folder of a run that has not trained on the validation split.

    It is `run_folder`, except that a study stands for its winning trial.
    """
    folder = run_folder(path)
    if folder != Path(path).resolve() and (run := Run.open(folder)).manifest.refit:
        return run.origin("refit").folder
    return folder


def study_of(run: Path) -> Path | None:
    """Return the folder of the study that a run lies in, if there is one."""
    return next((folder for folder in run.parents[:3] if (folder / STUDY_FILE).exists()), None)


def _follow_moves(manifest: RunManifest, folder: Path) -> None:
    """Point a manifest at where its data and the runs that it came from are now."""
    study = study_of(folder) if manifest.study else None
    then, now = (manifest.study, study) if study else (manifest.folder, folder)
    for name in ("data", "init", "refit"):
        if (path := getattr(manifest, name)) is None:
            continue
        if then and study and path.is_relative_to(then):
            # A study's own data and trials go where it goes, whatever now lies where it was.
            path = study / path.relative_to(then)
        elif name == "data":
            path = find_moved(path, then, now, lambda place: DataManifest.read(place).fingerprint, manifest.fingerprint)
        elif known := manifest.origin_ids.get(name):
            path = find_moved(path, then, now, lambda place: RunManifest.read(place).id, known)
        setattr(manifest, name, path)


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
        _follow_moves(manifest, folder)
        if manifest.settings is not None:
            return cls(folder, manifest, settings_from(migrate_settings(flatten(manifest.settings))))
        try:
            return cls(folder, manifest, settings_from(migrate_settings(flatten(read_yaml(folder / CONFIG)))))
        except QuorankError as error:
            raise DamagedError(f"{folder / CONFIG} is damaged: {error}") from error

    def write(self) -> None:
        """Write the run's manifest, settings and row assignments. Only the holder of the lock may call this."""
        require_own(self.checkpoints, self.manifest.id)
        remove_unfinished(self.checkpoints)
        manifest, settings = self.manifest, self.settings.model_dump(mode="json")
        if list_checkpoints(self.checkpoints):
            manifest.files = dict(self.files.recorded)
        else:
            manifest.files = self._publish_fixed_files()
            origins = {"init": manifest.init, "refit": manifest.refit}
            manifest.origin_ids = {name: RunManifest.read(path).id for name, path in origins.items() if path}
        write_text(self.folder / CONFIG, _CONFIG_HEADING + yaml.safe_dump(settings, sort_keys=False))
        places = {"folder": self.folder, "study": study_of(self.folder)}
        manifest.model_copy(update=places | {"settings": settings}).write(self.folder)

    def _publish_fixed_files(self) -> dict[str, str]:
        """Write them aside, so that no file of the user's is among those that are recorded."""
        with scratch_folder(self.folder) as draft:
            self._write_fixed_files(draft)
            files = checksums(draft)
            for name in files:
                sync(draft / name)
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(self.folder / name)
        return files

    def _write_fixed_files(self, draft: Path) -> None:
        """Write the files that training never changes. Whatever is written here is checked before the run is used."""
        if (start := self.manifest.start) is None:
            assign_fields(draft, self.data, self.manifest.layouts, self.settings)
            return
        earlier = self.origin("init")
        earlier.files.check()
        (draft / START_FOLDER).mkdir()
        source = earlier.rows, start.fingerprint
        for layout, rows in grow_fields(*source, earlier.manifest.layouts, self.data, self.settings):
            assignment.write_assignment(draft, layout.name, rows)
            assignment.write_assignment(draft / START_FOLDER, layout.name, start_assignment(*source, layout, self.data))

    @cached_property
    def rows(self) -> Path:
        """Return the folder with the row assignment of its best model. In a start that won, new ids have no rows."""
        keeps_start = self.manifest.start is not None and self.progress().keeps_start(self.settings.stages[0])
        return self.reading(keeps_start).rows

    def reading(self, start: bool) -> "Run":
        """Return the run with the starting model's row assignment, or with its own, whichever model is best so far."""
        twin = copy(self)
        vars(twin)["rows"] = self.folder / START_FOLDER if start else self.folder
        return twin

    def copy_rows(self, target: Path) -> None:
        """Copy its best model's row assignment into the folder of an export."""
        name = self.rows.relative_to(self.folder) / assignment.FOLDER
        with scratch_folder(target) as draft:
            self.files.copy(name.as_posix(), draft)
            (draft / name).rename(target / assignment.FOLDER)

    @cached_property
    def files(self) -> CheckedFiles:
        """Return its fixed files. An older run has no checksums, so its files are taken as they are found."""
        recorded = self.manifest.files
        if recorded is None:
            recorded = {}
            for layout in self.manifest.layouts:
                # Opening it at least finds a file that is missing or cut short.
                assignment.read_assignment(self.folder, layout.name)
                name = f"{assignment.FOLDER}/{layout.name}.npy"
                recorded[name] = checksum(self.folder / name)
        return CheckedFiles(self.folder, recorded, "train into another --out")

    def origin(self, name: Literal["init", "refit"]) -> "Run":
        """Open the run that this one started from or repeats, and refuse another that has taken its place."""
        earlier = Run.open(getattr(self.manifest, name))
        if self.manifest.origin_ids.get(name, earlier.manifest.id) != earlier.manifest.id:
            raise QuorankError(f"{earlier.folder} is no longer the run that {self.folder} came from; put that one back")
        return earlier

    @property
    def checkpoints(self) -> Path:
        """Return the folder of its checkpoints."""
        return self.folder / "checkpoints"

    @cached_property
    def data(self) -> Dataset:
        """Open its prepared data, and refuse data that has changed since the run was planned."""
        if not self.manifest.data.exists():
            raise QuorankError(
                f"{self.manifest.data}, the data of {self.folder}, does not exist; put it back, or say where it is "
                f"with `quorank train DATA --out {self.folder}`"
            )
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
        retrieves = settings.data.shared_negatives > 0
        return ModelSpec(
            schema, layouts, settings.model, settings.table, settings.data.max_history, retrieves=retrieves
        )

    def split_of(self, stage: Stage) -> Split:
        """Name the split that a stage trains on."""
        return split_of(self.data, self.settings, stage)

    def stores_requests(self, stage: Stage) -> bool:
        """Tell whether a stage trains on stored requests, and not on events among sampled negatives."""
        return stores_requests(self.data, self.settings, stage)

    def pace(self, stage: Stage) -> Pace:
        """Return a stage's batch, learning rates and warm-up. Until they are settled, they are those of one rank."""
        if not self.manifest.scales:
            return fixed_pace(self.data, self.settings, stage)
        return self.manifest.paces.get(stage) or choose_pace(self.data, self.settings, stage)

    def settle_paces(self, stages: Sequence[Stage], ranks: int) -> None:
        """Resolve the pace of those of `stages` that have not begun, for `write` to store.

        A stage keeps the ranks that it was first planned for, and a refit takes those of the run that it repeats.
        """
        manifest, begun = self.manifest, self.progress().stages
        planned = dict(manifest.paces)
        if manifest.refit and not begun:
            repeated = self.origin("refit").manifest
            manifest.scales, planned = repeated.scales, dict(repeated.paces)
        for stage in stages if manifest.scales else ():
            if stage not in begun:
                own_ranks = planned[stage].ranks if stage in planned else 1 if manifest.refit else ranks
                manifest.paces[stage] = choose_pace(self.data, self.settings, stage, own_ranks)

    def batch_size(self, stage: Stage) -> int:
        """Return the number of requests in a step of a stage, over all ranks."""
        return self.pace(stage).batch_size

    def mix(self, stage: Stage) -> Mix | None:
        """Say which targets an update's stage trains on. Any other run takes all."""
        start = self.manifest.start
        if start is None or not start.update:
            return None
        return Mix.of(self.data, self.split_of(stage), start.learned[stage], self.settings.update.replay)

    def is_idle(self, stage: Stage) -> bool:
        """Tell whether a stage takes no step: it has no epochs, or nothing is new."""
        mix, replay = self.mix(stage), (self.manifest.replay or {}).get(stage)
        nothing = (mix is not None and not mix.sizes.targets.any()) or (replay is not None and not replay.epochs)
        return nothing or not self.settings.of(stage).max_epochs

    def dense_rate_share(self, stage: Stage) -> float:
        """Return the share of its dense learning rate that a stage takes, which is less where it updates a model."""
        start = self.manifest.start
        goes_on = start and start.update and (start.adapter or stage == self.settings.stages[0])
        return self.settings.update.rate if goes_on else 1.0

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
        require_latest(self.checkpoints)
        require_own(self.checkpoints, self.manifest.id)
        names = list(self.progress().best_checkpoints().values())
        if not names:
            raise QuorankError(f"{self.folder} has no validated checkpoint yet; let `quorank train` go on")
        return self.checkpoints / names[-1]

    @property
    def adapter_reorders(self) -> bool:
        """Tell whether `recommend` should use the adapter. Retrieval's order stands unless validation beat it."""
        adapter = self.progress().stages.get("adapter")
        if adapter is not None and CATALOGUE_NDCG in adapter.base:
            return adapter.best[CATALOGUE_NDCG] > adapter.base[CATALOGUE_NDCG]
        return self.manifest.adapter_reorders or not self.spec.retrieves

    def best_layouts(self, progress: Progress) -> list[FieldLayout]:
        """Return the layouts of its best model, which has no codes until they are learned, or if they were not kept."""
        moved = [progress.stages[stage] for stage in progress.best_checkpoints() if self.settings.trains_tables(stage)]
        if moved and moved[-1].step_before_codes is None:
            return [layout.model_copy(update={"codes": None}) for layout in self.manifest.layouts]
        return self.manifest.layouts

    def metrics(self, progress: Progress) -> dict[str, Any]:
        """Summarise `progress` as the content of `metrics.json`."""
        best, start = progress.best_checkpoints(), progress.start
        return {
            **({"start": {"validation": start.whole, "kept": progress.keeps_start("adapter")}} if start else {}),
            "finished": progress.finished(*self.settings.stages),
            "adapter_helped": "adapter" in best,
            "compression": {layout.name: layout.compression for layout in self.best_layouts(progress)},
            **{
                name: {
                    "steps": s.step,
                    "epochs": s.step / s.steps_per_epoch,
                    "checkpoint": best.get(name),
                    "validation": s.best,
                    **({"validation_before_codes": s.before_codes} if s.before_codes else {}),
                }
                for name, s in progress.stages.items()
            },
        }

    def write_metrics(self, progress: Progress, **overrides: Any) -> None:
        """Write `metrics.json`, with `overrides` on top."""
        write_text(self.folder / "metrics.json", json.dumps(self.metrics(progress) | overrides, indent=1) + "\n")
