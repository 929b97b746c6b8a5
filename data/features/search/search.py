"""Greedy selection: candidates race on growing samples, and a winner stays if a refit confirms it."""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import combinations

import numpy as np

from ...statistics import auc
from ...transforms import RECENT_RATES, FeatureList, Transform
from . import candidates
from .linear import FoldModel
from .sample import Sample

_SWEEPS = 10
_ROWS_A_ROUND, _LEAST_ROWS = 20_000_000, 4000
_FINALISTS, _MOST_REFUSALS = 24, 3
_BEAM, _DEEP_BACKTRACKS = 48, 4
_MOST_FEATURES = 100
_MOST_L2 = 32
"""Many useless columns would push the one penalty so high that a strong feature could not show its strength."""
_BARREN_KEYS = 4
_FIRST_L2 = 4.0
"""The search halves and doubles it."""


class Search:
    """A search adds features to a linear model one by one, while they improve its held-out loss."""

    def __init__(self, sample: Sample, spent: Callable[[], float]) -> None:
        """`spent` gives the share of the budget that is gone. At 1 the search ends with what it has."""
        self._sample, self._spent, objective = sample, spent, sample.schema.objective
        self.found = list(sample.schema.listed.features)
        own = [f for f in sample.schema.column_transforms if f.column not in sample.schema.named("multi")]
        binary = objective.loss == "binary"
        labels = sample.labels if binary else (sample.labels - objective.mean) / objective.std
        coded = list(map(sample.keep, [*own, *self.found]))
        self.model = FoldModel(labels, sample.folds, binary, coded, sample.schema.listed.l2 or _FIRST_L2).refitted(
            _SWEEPS
        )
        self._settle()
        self._start = self._score = self._validation_score()
        self._promises: dict[Transform, float] = {}

    def _validation_score(self) -> float | None:
        """AUC, or R2."""
        scores, labels = self.model.validation_scores(), self.model.labels[self.model.training :]
        if len(labels) < 2 or not labels.var():
            return None
        return (
            auc(scores, labels)[0] if self.model.binary else 1 - float(((scores - labels) ** 2).mean() / labels.var())
        )

    def _settle(self) -> None:
        """Walk the penalty while that helps. A candidate must beat the model after as many more sweeps as it gets."""
        self._control = self.model.refitted(_SWEEPS)
        for factor in (0.5, 2.0):
            while self._spent() < 1 and 0.1 < factor * self._control.l2 <= _MOST_L2:
                self.model, other = self._control, self._control.refitted(_SWEEPS, l2=factor * self._control.l2)
                self._control = self.model.refitted(_SWEEPS)
                if other.losses().sum() >= self._control.losses().sum():
                    break
                self.model, self._control = other, other.refitted(_SWEEPS)

    def _promise(self, feature: Transform, rows: int) -> float:
        promise = self.model.promise(self._sample.coded(feature, rows))
        self._promises[feature] = promise
        return promise

    def _race(self, runners: Sequence[Transform], until: float) -> list[Transform]:
        """Drop the worse half and double the rows, until the best few have run on all of them."""
        taken, everything = {feature.name for feature in self.found}, self._sample.training
        runners = [runner for runner in runners if runner.name not in taken]
        cost = sum(10 if runner.statistic else 1 for runner in runners)
        rows = min(max(_ROWS_A_ROUND // max(cost, 1), _LEAST_ROWS), everything)
        while True:
            promises = {runner: self._promise(runner, rows) for runner in runners if self._spent() < until}
            runners = sorted(promises, key=promises.__getitem__, reverse=True) or runners[:_FINALISTS]
            if rows == everything or not promises:
                return runners[:_FINALISTS]
            hopeful = min(len(runners) // 2, sum(promise > 0 for promise in promises.values()))
            runners, rows = runners[: max(hopeful, _FINALISTS)], min(2 * rows, everything)

    def _simplest(self, feature: Transform) -> Transform:
        """Drop the parts of a cross that it does as well without."""
        taken = {found.name for found in self.found}
        for parts in combinations(feature.cross, len(feature.cross) - 1) if len(feature.cross) > 2 else ():
            shorter = Transform(cross=parts)
            if shorter.name not in taken and self._promise(shorter, self._sample.training) >= self._promises[feature]:
                return self._simplest(shorter)
        return feature

    def _select(self, runners: Sequence[Transform], sigmas: float = 1.5, until: float = 1.0) -> list[Transform]:
        """Keep those whose refit lowers the held-out loss by `sigmas` standard errors. Return them."""
        finalists, kept, refusals = self._race(runners, until), [], 0
        # The best of n useless candidates promises about 2 ln n, since the folds count each pair of rows twice.
        by_chance = sigmas**2 * math.log(len(self._promises) + 2)
        while finalists and refusals < _MOST_REFUSALS and self._spent() < 1 and len(self.found) < _MOST_FEATURES:
            if not refusals:
                finalists.sort(key=lambda feature: -self._promise(feature, self._sample.training))
            if self._promises[best := finalists.pop(0)] < by_chance:
                break
            best = self._simplest(best)
            trial = self.model.refitted(_SWEEPS, self._sample.coded(best, len(self._sample.labels)))
            falls = self._control.losses() - trial.losses()
            if falls.sum() <= sigmas * np.linalg.norm(falls):
                refusals += 1
                continue
            self.model, self._control, refusals = trial, trial.refitted(_SWEEPS), 0
            before, self._score = self._score, self._validation_score()
            gain = None if before is None or self._score is None else round(self._score - before, 5)
            self.found.append(best.model_copy(update={"gain": gain}))
            kept.append(best)
            finalists = [feature for feature in finalists if feature != best]
        if kept:
            self._settle()
        return kept

    def _cross(self) -> None:
        """A beam search that grows what it kept. When that stalls it backtracks, to the best crosses not yet grown."""
        parts = candidates.atoms(self._sample, self.found)
        grown: set[Transform] = set()
        kept, beam, backtracks = [], parts, 0
        while beam and self._spent() < 1 and len(self.found) < _MOST_FEATURES:
            grown.update(beam)
            runners = candidates.crosses(beam, parts)
            if new := self._select([f for f in runners if not backtracks or f not in self._promises]):
                kept += new
                beam, backtracks = [*parts, *kept], 0
                continue
            waiting = sorted(
                (f for f in self._promises if f.cross and f not in grown), key=lambda f: -self._promises[f]
            )
            backtracks += 1
            if backtracks > _DEEP_BACKTRACKS:
                # Three columns can matter though no two of them do, so every pair gets its turn, the smallest first.
                waiting = sorted((f for f in waiting if len(f.cross) == 2), key=self._values_of)
            beam = waiting[:_BEAM]

    def _values_of(self, cross: Transform) -> int:
        return math.prod(self._sample.keep(part).size for part in cross.cross)

    def run(self, kinds: Collection[str]) -> FeatureList:
        """Search for features of the given kinds, and return those that are worth keeping."""
        if "buckets" in kinds:
            # There are few of these, so chance has little to choose from.
            while self._select(candidates.buckets(self._sample), sigmas=1.0, until=0.3) and self._spent() < 0.3:
                pass
        if "temporal" in kinds and self._sample.timed:
            until = 0.5 if "crosses" in kinds else 0.9
            barren = 0
            for group in candidates.statistics(self._sample, RECENT_RATES in kinds):
                if self._spent() < until and barren < _BARREN_KEYS:
                    barren = 0 if self._select(group, until=until) else barren + 1
        if "crosses" in kinds:
            self._cross()
        worse = self._start is not None and self._score is not None and self._score < self._start
        return FeatureList(
            l2=self.model.l2, features=self._sample.schema.listed.features if worse else tuple(self.found)
        )
