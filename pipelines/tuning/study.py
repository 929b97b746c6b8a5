"""A study folder: what was asked for, and how much time is gone. Imports neither torch nor Optuna."""

import math
import os
import re
import socket
import time
import uuid
from pathlib import Path
from typing import Any

from ...data.errors import QuorankError
from ...data.folders import Manifest, read_record, write_record
from ..runs.migrations import migrate_study
from ..runs.planning import plan_run
from ..runs.run import SLURM_FOLDER, STUDY_FILE
from ..runtime.launch import MAX_LOCAL_RANKS
from ..settings import OPERATIONAL, Settings, values_of
from .settings import SearchSettings
from .space import Space, inside, resolved, space_for
from .warm_start import meta_features, nearest_settings

STUDY_LOCK = ".turn"
"""Whoever holds its lock may change the study."""


class StudyManifest(Manifest):
    """A study's manifest records what was asked for, so that every worker and every resumption agrees."""

    FILE = STUDY_FILE
    DESCRIBES = "a study (make one with `quorank tune`)"
    VERSION = 2

    data: Path
    fingerprint: str
    budget: float
    search: SearchSettings
    fixed: dict[str, Any]
    """The user gave these settings, but for any warm-up that follows from them."""
    space: Space
    defaults: dict[str, Any]
    """The default settings lie at this point of the space."""
    hints: list[dict[str, Any]]
    """These settings won earlier studies."""
    adapts: bool
    meta: dict[str, float]

    @classmethod
    def migrated(cls, content: dict[str, Any], folder: Path) -> dict[str, Any]:
        return migrate_study(content)


def plan_study(
    data: str | Path, out: Path, budget: float, search: SearchSettings, settings: Settings, workers: int | None
) -> StudyManifest:
    """Check a new study, or one to go on with. Writes nothing."""
    if not 0 < budget < math.inf or not 0 <= (workers or 0) <= MAX_LOCAL_RANKS:
        raise QuorankError(f"--budget must be a positive number of seconds, and --workers at most {MAX_LOCAL_RANKS}")
    run, fixed = plan_run(data, out / "unplanned", settings), values_of(settings, only_given=True)
    if not run.data.manifest.report.requests["validation"]:
        raise QuorankError(f"{data} has no validation split to compare trials on")
    if search.auto_dsn and (run.data.schema.has_history or run.spec.interaction != "dsn"):
        raise QuorankError("--auto-dsn is for a wide table and table.model dsn")
    if search.strategy == "population" and (search.folds > 1 or search.auto_dsn):
        raise QuorankError("a population shares weights, so it takes neither --folds nor --auto-dsn")
    space, meta = space_for(run, fixed, search.space), meta_features(run.data)
    if run.settings.adapter.schedule == "joint" or "adapter.schedule" in space:
        raise QuorankError("a study trains its adapters on one base; set adapter.schedule to frozen or finetune")
    if "adapter" in run.settings.stages and "table.model" in space:
        raise QuorankError("a study gives a linear model no adapter; to vary table.model, set adapter.max_epochs 0")
    if (out / STUDY_FILE).exists():
        earlier = _resumed(StudyManifest.read(out), run.manifest.fingerprint, search, fixed, out)
        return earlier.model_copy(update={"budget": budget, "data": run.data.folder})
    if out.exists() and (not out.is_dir() or {path.name for path in out.glob("[!.]*")} - {SLURM_FOLDER, STUDY_FILE}):
        raise QuorankError(f"{out} holds other files and is not a study: it has no {STUDY_FILE}; choose another --out")
    # Trials give their rates, which would turn off the warm-up that the defaults have.
    paces = {f"{stage}.warmup_steps": run.pace(stage).warmup_steps for stage in run.settings.stages}
    warmups = {name: steps for name, steps in paces.items() if steps and name not in space}
    return StudyManifest(
        data=run.data.folder,
        fingerprint=run.manifest.fingerprint,
        budget=budget,
        search=search,
        fixed=warmups | fixed,
        space=space,
        defaults=inside(space, resolved(run)),
        hints=[inside(space, values) for values in nearest_settings(search.warm_start, meta)],
        adapts="adapter" in run.settings.stages,
        meta=meta,
    )


def _resumed(
    earlier: StudyManifest, fingerprint: str, search: SearchSettings, fixed: dict[str, Any], out: Path
) -> StudyManifest:
    if earlier.fingerprint != fingerprint:
        raise QuorankError(f"{out} was started on other data; tune into another --out")
    before = earlier.search.model_dump() | earlier.fixed
    for name, value in (search.model_dump(exclude_unset=True) | fixed).items():
        if value != before.get(name) and not name.startswith(OPERATIONAL):
            was = before.get(name, "its default")
            raise QuorankError(f"{name} is {value}, but {out} was started with {was}; restore it, or use another --out")
    return earlier.model_copy(update={"fixed": earlier.fixed | fixed})


def _span(path: Path) -> tuple[float, ...]:
    """Read when a worker started and when it was last seen. An older file holds just the two numbers."""
    if older := re.fullmatch(rb"([\d.]+) ([\d.]+)", path.read_bytes()):
        return float(older[1]), float(older[2])
    record = read_record(path)
    return record["start"], record["stop"]


class Clock:
    """A clock counts the time during which any worker was at work. A queue, or a wait after a kill, is free."""

    def __init__(self, study: Path, started: float) -> None:
        self._folder, self._started, self._read_at, self._elapsed = study / "clock", started, -math.inf, 0.0
        self._own = self._folder / f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:6]}"
        self._pause = 1.0

    def elapsed(self) -> float:
        """Note that this worker is alive, and return the seconds of the budget that are gone."""
        if (now := time.time()) - self._read_at > self._pause:
            write_record(self._own, {"start": self._started, "stop": now})
            self._elapsed, self._read_at, end = 0.0, now, -math.inf
            spans = sorted(map(_span, self._folder.glob("[!.]*")))
            for start, stop in spans:
                self._elapsed, end = self._elapsed + max(stop - max(start, end), 0), max(end, stop)
            # Many workers, or a long study, need not ask the file system so often.
            self._pause = max(1.0, len(spans) / 4, self._elapsed / 200)
        return self._elapsed + now - self._read_at
