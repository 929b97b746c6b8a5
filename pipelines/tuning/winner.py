"""Make the study's run: the winner trained again with the validation split added, or else the winner as it is."""

import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ...data.dataset import Dataset
from ...data.errors import TrainingFailed
from ...data.folders import publishing
from ...data.prepare.log import prepare_fold
from ...data.prepare.splitting import FINAL
from ..lock import taking_turns
from ..run import STUDY_RUN, Run, RunManifest
from .ledger import Ledger
from .study import StudyManifest
from .trials import fold_run, train_quietly

GROWTH = 1.25
"""Of a training's time, for the added rows and to be safe."""


class _OutOfTime(Exception):
    pass


class Winner:
    def __init__(self, study: Path, manifest: StudyManifest) -> None:
        self._manifest, self._data, self.run = manifest, study / "data", study / STUDY_RUN
        self._refits = not manifest.search.no_refit and manifest.search.strategy != "population"

    def refit_seconds(self, ledgers: Sequence[Ledger]) -> float:
        """0 if there is to be none. It may take up to a third of the budget."""
        bests = filter(None, (ledger.best() for ledger in ledgers))
        seconds = GROWTH * sum(best.user_attrs["seconds to best"] for best in bests)
        return seconds if self._refits and seconds <= self._manifest.budget / 3 else 0.0

    def prepare_data(self, wait: bool) -> None:
        """It is done early, since its time is hard to foresee."""
        if not self._data.exists():
            with taking_turns(self._data.with_name(".data"), wait) as ours:
                if ours and not self._data.exists():
                    prepare_fold(Dataset(self._manifest.data), self._data, FINAL)

    def write(self, ledgers: Sequence[Ledger], seconds_left: Callable[[], float]) -> None:
        ledger, best = [(ledger, best) for ledger in ledgers if (best := ledger.best())][-1]
        source, begun = fold_run(ledger.folder_of(best.number)), (self.run / RunManifest.FILE).exists()
        if begun and Run.open(self.run).metrics(Run.open(self.run).progress())["finished"]:
            return
        needed = self.refit_seconds(ledgers) / GROWTH
        with suppress(_OutOfTime):
            if needed and (begun or needed < seconds_left()) and self._refit(source, seconds_left):
                return
        shutil.rmtree(self.run, ignore_errors=True)
        with publishing(self.run) as draft:
            shutil.copytree(source, draft, ignore=shutil.ignore_patterns("wandb"), dirs_exist_ok=True)

    def _refit(self, source: Path, seconds_left: Callable[[], float]) -> bool:
        def watch(*_: object) -> bool:
            if seconds_left() < 0:
                raise _OutOfTime
            return False

        self.prepare_data(wait=True)
        try:
            train_quietly(self._data, self.run, {"wandb.name": "final"}, watch, refit=source)
        except TrainingFailed as error:
            print(f"The final training failed, so the winning trial is kept: {error}", file=sys.stderr)
            return False
        return True
