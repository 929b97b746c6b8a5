"""Decide what `train` would do with a folder: start, resume, go on from an earlier run, or refit. Writes nothing."""

import uuid
from collections.abc import Callable
from pathlib import Path

from ...data import assignment
from ...data.dataset import Dataset
from ...data.errors import QuorankError
from ...modules.embeddings.placement import has_torchrec, sharded_tables
from ..runtime.lock import CLAIM, LOCK
from ..settings import OPERATIONAL, Settings, settings_from, values_of
from .defaults import with_defaults
from .fields import plan_fields
from .inheriting import REGULARISERS, SHAPE, inherited_values, is_update, plan_start, require_descendant
from .progress import list_checkpoints
from .refit import Refit
from .run import SLURM_FOLDER, Run, RunManifest, validated_folder
from .warm_start import START_FOLDER, grow_fields

_LIMITS = (".max_epochs", ".max_steps", ".patience")
Origin = str | Path | None


def plan_run(data: str | Path, out: str | Path, settings: Settings, init: Origin = None, refit: Origin = None) -> Run:
    """Plan a run. Settings that are not given keep the values of a run that is resumed, refitted or started from."""
    dataset, folder = Dataset(Path(data).resolve()), Path(out).resolve()
    dataset.check_files()
    init, refit = (validated_folder(path) if path else None for path in (init, refit))
    if list_checkpoints(folder / "checkpoints"):
        run = _resumed(Run.open(folder), dataset, settings)
        if {init, refit} - {None, run.manifest.init, run.manifest.refit}:
            raise QuorankError(f"{out} was not started from {init or refit}; train into another --out")
    else:
        _require_ours(folder)
        run = _new(folder, dataset, settings, init, refit)
    if run.settings.base.train_on == "requests" and not dataset.manifest.logged:
        raise QuorankError(f"base.train_on is requests, but {data} has no logged ones; prepare it with --requests")
    if "adapter" in run.settings.stages and not dataset.schema.has_rivals:
        raise QuorankError("an adapter compares a request's candidates, so it needs data prepared with --group")
    if run.settings.base.train_on == "events" and dataset.schema.has_history and run.spec.schema.needs_logged_requests:
        raise QuorankError(
            "base.train_on events learns one binary label, and no candidate features or statistics; leave it out"
        )
    if run.spec.retrieves and not _keeps_to_events(dataset, run.settings):
        raise QuorankError(
            "data.shared_negatives trains a base model on a log's events; leave it out for logged requests, "
            "unless base.train_on is events, and for adapter.schedule joint"
        )
    if run.settings.base.average == "snapshots" and len(run.settings.stages) == 2:
        raise QuorankError("an adapter needs one base model; use base.average weights, or adapter.average snapshots")
    for stage in run.settings.stages:
        coded = run.settings.trains_tables(stage) and any(layout.codes for layout in run.manifest.layouts)
        if coded and run.settings.of(stage).average == "snapshots":
            raise QuorankError(f"embedding.order learned codes one table; use {stage}.average weights")
        if not dataset.manifest.report.requests[run.split_of(stage)] and run.settings.of(stage).max_epochs:
            raise QuorankError(f"{data} has nothing to train on: no user has two events besides the held-out ones")
    sharded_tables(run.manifest.layouts, run.settings.embedding, 1, has_torchrec())
    return run


def _keeps_to_events(data: Dataset, settings: Settings) -> bool:
    """Tell whether the base stage learns from events, or from nothing."""
    on_requests = data.manifest.logged and settings.base.train_on != "events" and settings.base.max_epochs > 0
    return "base" in settings.stages and not on_requests


def _require_ours(folder: Path) -> None:
    if not folder.exists() or (folder / RunManifest.FILE).exists():
        return
    # A start that was killed may have written these before its manifest.
    ours = {
        SLURM_FOLDER,
        LOCK,
        CLAIM,
        *([assignment.FOLDER, START_FOLDER, "config.yaml"] if (folder / LOCK).exists() else []),
    }
    if not folder.is_dir() or any(path.name not in ours and not path.match(".*.tmp") for path in folder.iterdir()):
        raise QuorankError(f"{folder} holds other files and is not a run; choose another --out")


def _require_unchanged(earlier: Run, settings: Settings, fixed: Callable[[str], bool], fix: str) -> None:
    before = values_of(earlier.settings)
    for name, value in values_of(settings).items():
        if value != before.get(name) and fixed(name) and not name.endswith(".placement"):
            was = before.get(name, "its default")
            raise QuorankError(f"{name} is {value}, but {earlier.folder} was trained with {was}; restore it, or {fix}")


def _resumed(run: Run, data: Dataset, given: Settings) -> Run:
    if run.manifest.fingerprint != data.manifest.fingerprint:
        raise QuorankError(f"{data.folder} is not the data that {run.folder} was started on; train into another --out")
    settings, progress = settings_from(values_of(run.settings) | values_of(given, True)), run.progress()
    same_stages = settings.stages[: len(progress.stages)] == list(progress.stages)

    def fixed(name: str) -> bool:
        section = name.split(".")[0]
        if section not in ("base", "adapter"):
            return name == "trainer.precision" or not name.startswith(OPERATIONAL)
        # A stage may change freely until it begins, and in its limits until it ends.
        begun = section in progress.stages and (progress.finished(section) or not name.endswith(_LIMITS))
        return begun or not same_stages

    _require_unchanged(run, settings, fixed, "train into another --out")
    return Run(run.folder, run.manifest.model_copy(update={"data": data.folder}), settings)


def _new(folder: Path, data: Dataset, settings: Settings, init: Origin, refit: Origin) -> Run:
    if init and refit:
        raise QuorankError("give --init or --refit, not both; a refit starts where its run did")
    # A run that died before its first checkpoint keeps its W&B id.
    run_id = RunManifest.read(folder).id if (folder / RunManifest.FILE).exists() else uuid.uuid4().hex[:12]
    manifest = RunManifest(id=run_id, data=data.folder, fingerprint=data.manifest.fingerprint, layouts=[])
    validates, repeated = data.manifest.report.requests["validation"] > 0, Refit(refit) if refit else None
    if repeated:
        if validates:
            raise QuorankError(
                f"--refit needs data with nothing held out; make it with `quorank prepare --append {data.folder} "
                "--split none --out ALL`"
            )
        settings, init = repeated.settings(settings), repeated.init
        manifest.refit, manifest.replay = repeated.tuned.folder, repeated.replay
        manifest.adapter_reorders = repeated.tuned.adapter_reorders
    update = False
    if earlier := Run.open(init) if init else None:
        require_descendant(earlier, data)
        # A refit repeats its run's number of epochs, so they must be epochs of the same kind.
        update = repeated.is_update if repeated else is_update(earlier, data, settings)
        settings = _inherited(earlier, data, settings, update)
    settings = with_defaults(data, settings)
    for stage in () if validates or repeated else settings.stages:
        if not settings.of(stage).model_fields_set & {"max_epochs", "max_steps"}:
            raise QuorankError(
                f"{data.folder} has no validation requests to stop by; use --refit RUN, or set {stage}.max_epochs"
            )
    if earlier:
        earlier.files.check()
        manifest.init, manifest.init_checkpoint = earlier.folder, earlier.best_checkpoint().name
        manifest.start = plan_start(earlier, data, settings, update)
        # An update's validation is too small to judge codes by, so it has them if the earlier model had.
        judges_codes = settings.base.max_epochs and not update
        layouts = earlier.manifest.layouts if judges_codes else earlier.best_layouts(earlier.progress())
        grown = grow_fields(earlier.rows, earlier.manifest.fingerprint, layouts, data, settings)
        manifest.layouts = [layout for layout, _ in grown]
    elif settings.base.max_epochs == 0:
        raise QuorankError("base.max_epochs 0 keeps an earlier run's base model, so it needs --init RUN")
    else:
        layouts = plan_fields(data, settings)
        manifest.layouts = repeated.combined_alike(layouts, settings) if repeated else layouts
    if repeated and repeated.rejected_codes:
        manifest.layouts = [layout.model_copy(update={"codes": None}) for layout in manifest.layouts]
    return Run(folder, manifest, settings)


def _inherited(earlier: Run, data: Dataset, given: Settings, update: bool) -> Settings:
    kept, asked = inherited_values(earlier, data, given, update), values_of(given, True)
    if not _keeps_to_events(data, settings_from(kept | asked)):
        kept["data.shared_negatives"] = 0
    settings = settings_from(kept | asked)
    _require_unchanged(
        earlier, settings, lambda n: n.startswith(SHAPE) and n not in REGULARISERS, "train without --init"
    )
    return settings
