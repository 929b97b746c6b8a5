"""One stage's trials, in an Optuna journal that many workers share.

A worker holds the lock of its trial's folder. The system releases it when the worker dies, so another can tell at once.
"""

import fcntl
import math
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from ...data.hashing import key_of
from ..evaluation.results import Estimate
from ..runtime.lock import file_lock, lock_holder, locked
from ..settings import Stage
from .curve import CurvePruner, curve_of, likely_end
from .local import Tried, propose
from .population import MOVABLE, SIZE, latest_of_members, next_generation
from .space import Choice, Space
from .study import TURN, StudyManifest

SAMPLE_RUNGS = (1, 3, 9)
"""In ninths of the data."""
_MOST_DEATHS = 2
_RANDOM_START = 3
"""Trials that a model of the scores waits for, unless it has the defaults to start from."""

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", "The reported value is ignored")
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


class _JournalLock:
    """Optuna's own locks are files, which a killed worker leaves behind to stall the others."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal

    def acquire(self) -> bool:
        self._file = self._journal.open("ab+")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        # A writer that was killed may have left half a line.
        size = self._file.seek(0, 2)
        self._file.seek(max(size - 1, 0))
        if self._file.read(1) not in (b"", b"\n"):
            self._file.truncate(self._journal.read_bytes().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self._file.close()


def _sampler(strategy: str, space: Space, seed: int) -> optuna.samplers.BaseSampler:
    match strategy:
        case "bayesian" | "local":
            return optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_START, multivariate=True, constant_liar=True, seed=seed
            )
        case "evolutionary":
            return optuna.samplers.NSGAIISampler(population_size=6, seed=seed)
        case "grid":
            return optuna.samplers.GridSampler({name: values.grid for name, values in space.items()}, seed=0)
    return optuna.samplers.RandomSampler(seed)


def _pruner(name: str) -> optuna.pruners.BasePruner:
    return {
        "curve": CurvePruner(),
        "hyperband": optuna.pruners.HyperbandPruner(1, 9),
        "sample": optuna.pruners.HyperbandPruner(SAMPLE_RUNGS[0], SAMPLE_RUNGS[1]),
        "median": optuna.pruners.MedianPruner(),
        "none": optuna.pruners.NopPruner(),
    }[name]


class Ledger:
    def __init__(self, folder: Path, manifest: StudyManifest, stage: Stage) -> None:
        self.folder, self._manifest, search = folder, manifest, manifest.search
        self.stage: Stage = stage
        # Only the base has weights to hand on, or a sample to train on.
        self.strategy = "local" if (stage, search.strategy) == ("adapter", "population") else search.strategy
        self.pruner = "curve" if (stage, search.pruner) == ("adapter", "sample") else search.pruner
        self.space = {n: v for n, v in manifest.space.items() if n.startswith("adapter.") == (stage == "adapter")}
        if self.strategy == "population":
            self.space, self.pruner = {n: v for n, v in self.space.items() if n.endswith(MOVABLE)}, "none"
        if search.auto_dsn:
            self.space = {
                n: v for n, v in self.space.items() if n not in ("table.model", "table.operations", "table.dim")
            }
        journal = folder / "journal.log"
        with file_lock(folder / TURN):
            self._storage = JournalStorage(JournalFileBackend(str(journal), _JournalLock(journal)))  # pyright: ignore[reportArgumentType]
            self.study = optuna.create_study(
                storage=self._storage,
                study_name=stage,
                direction="maximize",
                pruner=_pruner(self.pruner),
                load_if_exists=True,
            )
        self._grid = _sampler("grid", self.space, 0) if self.strategy == "grid" else None

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states or None)

    def folder_of(self, number: int) -> Path:
        return self.folder / "trials" / f"{self.stage}-{number:04d}"

    def best(self) -> FrozenTrial | None:
        """Among those with the most folds, unless the stage has been settled for another."""
        if (number := self.study.user_attrs.get("winner")) is not None:
            return self.trials()[number]
        finished = self.trials(TrialState.COMPLETE)
        whole = [trial for trial in finished if trial.user_attrs["scores"].get("0") is not None]
        return max(whole, key=lambda trial: (len(trial.user_attrs["scores"]), trial.value), default=None)

    def fallback(self) -> FrozenTrial | None:
        """The trial of the defaults, while it may yet be preferred to a best one that was only lucky."""
        search = self._manifest.search
        if search.trust_best or search.folds > 1 or self.strategy == "population" or "winner" in self.study.user_attrs:
            return None
        return next((trial for trial in self.trials(TrialState.COMPLETE) if trial.user_attrs.get("defaults")), None)

    def settle(self, winner: FrozenTrial, lead: Estimate) -> None:
        with file_lock(self.folder / TURN):
            self.study.set_user_attr("lead", lead.model_dump())
            self.study.set_user_attr("winner", winner.number)
            self._free_disk()

    def busy(self) -> bool:
        return any(lock_holder(self.folder_of(trial.number)) for trial in self.trials(TrialState.RUNNING))

    def _openings(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """The first trials' values and marks. What they leave out keeps its default."""
        manifest = self._manifest
        defaults = [] if manifest.search.cold_start else [(manifest.defaults, {"defaults": True})]
        found = [(manifest.defaults, {})] * (manifest.search.auto_dsn and self.stage == "base")
        hints = [(manifest.defaults | hint, {}) for hint in manifest.hints]
        return [
            ({name: value for name, value in values.items() if name in self.space}, marks | {"opening": True})
            for values, marks in [*defaults, *found, *hints]
        ]

    def _limit(self) -> int:
        listed = all(isinstance(values, Choice) for values in self.space.values())
        countable = self.strategy == "grid" or not self.space or (listed and self.strategy == "local")
        points = math.prod(len(values.grid) for values in self.space.values()) if self.space else 0
        return min(self._manifest.search.max_trials, max(len(self._openings()) + points, 1) if countable else 10**9)

    def _orphan(self) -> optuna.Trial | None:
        for frozen in self.trials(TrialState.RUNNING):
            if lock_holder(self.folder_of(frozen.number)):
                continue
            trial = optuna.Trial(self.study, frozen._trial_id)
            trial.set_user_attr("deaths", deaths := frozen.user_attrs.get("deaths", 0) + 1)
            if deaths < _MOST_DEATHS:
                return trial
            self._tell(trial, TrialState.FAIL, None, {"cause": "its worker died twice, perhaps for want of memory"})
        return None

    def _new(self) -> optuna.Trial | None:
        number, openings = len(self.trials()) - len(self.trials(TrialState.WAITING)), self._openings()
        if number >= self._limit():
            return None
        # A seed for each trial, so that workers never draw alike and a resumed study draws as a straight one.
        seed = key_of(self._manifest.fixed.get("seed", 0), self.stage, number) % 2**32
        self.study.sampler = self._grid or _sampler(self.strategy, self.space, seed)
        steps = self.strategy == "local" and self.space and (openings or number >= _RANDOM_START)
        if number < len(openings):
            self.study.enqueue_trial(*openings[number])
        elif (
            self.strategy == "population"
            and number >= SIZE
            and (heir := next_generation(self.trials(), self.space, seed))
        ):
            self.study.enqueue_trial(*heir)
        elif steps and (step := propose(self._tried(), self.space, seed)):
            self.study.enqueue_trial(step)
        return self.study.ask()

    def _tried(self) -> list[Tried]:
        """A trial that ended early may come close to the best one, but not pass it."""
        best = self.best()
        ceiling = best.value if best and best.value is not None else math.inf

        def score(trial: FrozenTrial) -> float | None:
            if trial.state == TrialState.RUNNING or trial is best:
                return trial.value
            if trial.state == TrialState.PRUNED and trial.intermediate_values:
                return min(likely_end(curve_of(trial), curve_of(best) if best else []), ceiling - 1e-9)
            return min(trial.value, ceiling) if trial.value is not None else -math.inf

        return [Tried(trial.params, score(trial)) for trial in self.trials() if trial.state != TrialState.WAITING]

    @contextmanager
    def next_trial(self) -> Iterator[tuple[optuna.Trial, dict[str, Any]] | None]:
        """Take over a dead worker's trial, or begin a new one. Yields it with its settings, or None if none is left."""
        with ExitStack() as held:
            with file_lock(self.folder / TURN):
                if not self.closed() and (trial := self._orphan() or self._new()):
                    held.enter_context(locked(self.folder_of(trial.number)))
                    values = self._values(trial)
                    chosen = trial, values
                else:
                    chosen = None
            yield chosen

    def _values(self, trial: optuna.Trial) -> dict[str, Any]:
        openings = self._openings()
        names = openings[trial.number][0] if trial.number < len(openings) else self.space
        for name in names:
            allowed = self.space[name]
            if isinstance(allowed, Choice):
                trial.suggest_categorical(name, allowed.grid)
            elif allowed.integer:
                trial.suggest_int(name, int(allowed.low), int(allowed.high), log=allowed.log)
            else:
                trial.suggest_float(name, allowed.low, allowed.high, log=allowed.log)
        return trial.params

    def _tell(self, trial: optuna.Trial, state: TrialState, value: float | None, facts: Mapping[str, Any]) -> None:
        for name, fact in facts.items():
            trial.set_user_attr(name, fact)
        with suppress(RuntimeError):  # The grid sampler's way to say that it is exhausted.
            self.study.tell(trial, value, state)

    def record(self, trial: optuna.Trial, state: TrialState, value: float | None, facts: Mapping[str, Any]) -> None:
        with file_lock(self.folder / TURN):
            self._tell(trial, state, value, facts)
            self._free_disk()

    def _free_disk(self) -> None:
        """Of the checkpoints that can no longer win or be built on."""
        running = self.trials(TrialState.RUNNING)
        members = latest_of_members(self.trials()) if self.strategy == "population" else []
        numbers = {trial.number for trial in [self.best(), self.fallback(), *running, *members] if trial}
        numbers |= {trial.user_attrs["parent"] for trial in running if "parent" in trial.user_attrs}
        for path in self.folder.glob(f"trials/{self.stage}-*/*/checkpoints"):
            if path.parents[1] not in map(self.folder_of, numbers):
                shutil.rmtree(path, ignore_errors=True)
                shutil.rmtree(path.with_name("rows"), ignore_errors=True)

    def closed(self) -> bool:
        return self.study.user_attrs.get("closed", False)

    def close(self, late: bool) -> bool:
        """End the stage, unless a trial is at work. A dead worker's trial is given up only when it is too `late`."""
        with file_lock(self.folder / TURN):
            if self.busy() or (self.trials(TrialState.RUNNING) and not late):
                return False
            for frozen in self.trials(TrialState.RUNNING):
                cause = {"cause": "its worker stopped, and no time was left to go on with it"}
                self._tell(optuna.Trial(self.study, frozen._trial_id), TrialState.FAIL, None, cause)
            if late and not self.best():
                return False
            self.study.set_user_attr("closed", True)
            return True


def winners(ledgers: Sequence[Ledger]) -> list[tuple[Ledger, FrozenTrial]]:
    return [(ledger, best) for ledger in ledgers if (best := ledger.best())]
