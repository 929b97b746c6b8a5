"""One worker of a study: trials of the base, then of the adapter, then the finish if no other has done it."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, get_args

from optuna.trial import TrialState

from ...data.dataset import Dataset
from ...data.errors import QuorankError, TrainingFailed
from ...data.folders import write_text
from ...data.prepare.log.preparation import prepare_fold
from ...modules.settings import Operation
from ...slurm.jobs import requeue_if_running
from ...slurm.signals import Interrupted, deferring_signals, received_signals, wants_requeue
from ..runtime.launch import launch
from ..runtime.lock import file_lock
from ..settings import Stage, settings_from
from .finish import finish
from .ledger import Ledger
from .outcome import Outcome
from .population import EPOCHS
from .study import Clock, StudyManifest
from .trials import TrialRunner, cause_of, fold_run, train_quietly
from .winner import Winner

_BASE_SHARE, _SUPERNET_SHARE = 0.7, 0.25
_GRACE = 0.05
"""The share of the budget by which the final training may run over."""
_MOST_FAILURES_IN_A_ROW = 20


def work(folder: Path, started: float, threads: int | None = None) -> None:
    """`started` is when the command began, by `time.time`."""
    with deferring_signals():
        _Worker(folder, started, threads).run()


class _Worker:
    def __init__(self, folder: Path, started: float, threads: int | None) -> None:
        self.folder, self.manifest, self.clock = folder, StudyManifest.read(folder), Clock(folder, started)
        self.data, self.search = Dataset(self.manifest.data), self.manifest.search
        self.fixed = {"wandb.group": folder.name, "trainer.threads": threads} | self.manifest.fixed
        # After the last training come the evaluation on the test split, and two reports.
        requests = self.data.manifest.report.requests["test"]
        finishing = 2.5 + requests * (3e-5 * self.data.manifest.most_candidates if self.data.manifest.table else 1.2e-3)
        self.deadline = self.manifest.budget - min(finishing, self.manifest.budget / 3)
        self.winner, self.ledgers = Winner(folder, self.manifest, self.fixed), list[Ledger]()

    def run(self) -> None:
        if (self.folder / Outcome.FILE).exists():
            return
        base = Ledger(self.folder, self.manifest, "base")
        with file_lock(self.folder / ".setup"):
            folds, structure = self._folds(), self._structure()
        self._stage(base, _BASE_SHARE if self.manifest.adapts else 1, folds, {"adapter.max_epochs": 0}, structure, None)
        if not (best := base.best()):
            failed = [trial.user_attrs["cause"] for trial in base.trials(TrialState.FAIL)]
            raise TrainingFailed(f"no trial finished; the first failed with: {failed[0] if failed else 'no cause'}")
        if self.manifest.adapts:
            adapters, init = Ledger(self.folder, self.manifest, "adapter"), fold_run(base.folder_of(best.number))
            self._stage(adapters, 1, folds[:1], {"base.max_epochs": 0}, {}, init)
        self._finish(structure)

    def _finish(self, structure: dict[str, Any]) -> None:
        """One worker does it. The others stand by in case it dies, unless that would hold nodes of a cluster."""
        limit = self.deadline + _GRACE * self.manifest.budget
        while not (self.folder / Outcome.FILE).exists():
            with file_lock(self.folder / ".finish", wait=False) as ours:
                if ours and not (self.folder / Outcome.FILE).exists():
                    self.winner.write(self.ledgers, lambda: limit - self.clock.elapsed())
                    finish(self.folder, self.manifest, self.ledgers, structure, self.clock)
            if ours or "SLURM_ARRAY_TASK_ID" in os.environ:
                return
            self._pause()

    def _folds(self) -> list[Path]:
        folders = [self.folder / "folds" / str(fold) for fold in range(1, self.search.folds)]
        for fold, folder in enumerate(folders, 1):
            if not folder.exists():
                prepare_fold(self.data, folder, fold)
            if not Dataset(folder).manifest.report.requests["validation"]:
                raise QuorankError(f"{self.data.folder} has too little history for {self.search.folds} folds")
        return [self.data.folder, *folders]

    def _structure(self) -> dict[str, Any]:
        if not self.search.auto_dsn:
            return {}
        run, until = self.folder / "supernet" / "run", _SUPERNET_SHARE * self.deadline
        if not (found := run.with_name("structure.json")).exists():
            whole = {"table.operations": get_args(Operation), "table.supernet": True, "base.patience": 5}
            values = whole | self.fixed | {"wandb.name": "supernet", "adapter.max_epochs": 0}
            train_quietly(self.data.folder, run, values, lambda *_: self.clock.elapsed() > until)
            arguments = run, max(1.4 * until - self.clock.elapsed(), 0.2 * until)
            chosen = launch(f"{__package__}.supernet:choose_structure", arguments, 1, settings_from(values).trainer)
            write_text(found, json.dumps(chosen))
        return json.loads(found.read_text())

    def _stage(
        self,
        ledger: Ledger,
        share: float,
        folds: list[Path],
        stage_only: dict[str, Any],
        structure: dict[str, Any],
        init: Path | None,
    ) -> None:
        """However small the budget, one trial is run, if only for a few steps."""
        self.ledgers.append(ledger)
        failures = 0
        while not ledger.closed():
            if self.winner.reserve(self.ledgers)(0):
                self.winner.prepare_data(wait=False)
            out_of_time = self._timer(share)
            late = out_of_time() and bool(ledger.best() or ledger.busy())
            with nullcontext() if late else ledger.next_trial() as chosen:
                if chosen is None:
                    # Until it is closed, a worker may yet die and leave its trial to us.
                    if not ledger.close(late):
                        self._pause()
                    continue
                trial, values = chosen
                values = self.fixed | ({} if trial.user_attrs.get("defaults") else structure) | values | stage_only
                if ledger.strategy == "population":
                    values |= {"base.max_epochs": EPOCHS, "seed": self.fixed.get("seed", 0) + trial.number}
                parent = trial.user_attrs.get("parent")
                start = init if parent is None else fold_run(ledger.folder_of(parent))
                runner = TrialRunner(ledger, trial, values, folds, start, out_of_time)
                failures = failures + 1 if (cause := self._try(runner, ledger.stage)) else 0
            if failures == _MOST_FAILURES_IN_A_ROW:
                raise TrainingFailed(f"{failures} trials in a row failed, the last with: {cause}")
        with file_lock(self.folder / ".setup"):
            self._settle(ledger)

    def _settle(self, ledger: Ledger) -> None:
        """The best of many leads by chance alone, and may then be worse than the defaults on new data."""
        if (defaults := ledger.fallback()) and (best := ledger.best()) and best.number != defaults.number:
            runs = tuple(fold_run(ledger.folder_of(trial.number)) for trial in (best, defaults))
            lead = launch(f"{__package__}.lead:lead_of", runs, 1, settings_from(self.fixed).trainer)
            ledger.settle(best if lead.is_positive else defaults, lead)

    def _timer(self, share: float) -> Callable[[], bool]:
        """Tells when a trial that begins now must end, to leave time for the final training."""
        reserve, started = self.winner.reserve(self.ledgers), self.clock.elapsed()
        return lambda: (now := self.clock.elapsed()) > share * (self.deadline - reserve(now - started))

    def _pause(self) -> None:
        self._stop_if_asked()
        self.clock.elapsed()
        time.sleep(0.2)

    def _stop_if_asked(self) -> None:
        if received_signals:
            if wants_requeue():
                requeue_if_running()
            raise Interrupted(f"stopped on a signal; the same command resumes {self.folder}")

    def _try(self, runner: TrialRunner, stage: Stage) -> str | None:
        """Return the cause, if it failed."""
        try:
            self._stop_if_asked()
            state, value, facts = runner.run()
        except Interrupted:
            # It did not die, so taking it over must not count against it.
            runner.trial.set_user_attr("deaths", runner.trial.user_attrs.get("deaths", 0) - 1)
            self._stop_if_asked()
            raise
        except Exception as error:
            state, value, facts = TrialState.FAIL, None, {"cause": cause_of(error)}
        runner.ledger.record(runner.trial, state, value, facts | {"seconds": self.clock.elapsed()})
        result = facts.get("cause") or ("ended early" if value is None else f"{value:.4f}")
        print(f"{self.clock.elapsed():.0f} s: {stage} trial {runner.trial.number + 1}: {result}", file=sys.stderr)
        return facts.get("cause")
