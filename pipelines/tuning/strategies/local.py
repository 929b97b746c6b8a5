"""Bayesian search near the best trial.

Optuna's samplers spend their first dozens of trials all over the space, and most of it is far worse than the defaults.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from ..curve import curve_of, likely_end
from ..space import Choice, Space, has_effect
from .base import Proposal, best_trial
from .samplers import STARTUP_TRIALS, Bayesian

Values = Mapping[str, Any]


class Observation(NamedTuple):
    """An observation pairs a trial's values with its score, which is None while it runs."""

    values: Values
    score: float | None


class Direction(NamedTuple):
    """A direction moves the settings of one purpose together, since alone they hide each other's effect.

    Each part is -1, 0 or 1.
    """

    speed: int
    regularisation: int
    size: int

    def sign_of(self, name: str) -> int:
        """Return 1 if the setting rises in this direction, -1 if it falls, and otherwise 0."""
        signs = {
            ("learning_rate",): self.speed,
            ("damping",): -self.speed,
            ("dropout", "l2", "hide_rare", "weight_decay"): self.regularisation,
            ("dim", "hidden"): self.size,
        }
        return next((sign for endings, sign in signs.items() if name.endswith(endings)), 0)


_FIRST_DIRECTIONS, _FIRST_STEP = (Direction(1, -1, 1), Direction(1, 1, 0), Direction(-1, 1, -1)), 0.3
"""These ask whether the best so far underfits, is merely slow, or overfits."""
_PERTURBED, _STEP = (1, 4), (0.1, 0.4)
"""These bound how many settings a random step changes, and by which share of their ranges."""
_CANDIDATES, _DIRECTED_SHARE, _SWITCH_EVERY, _TRIALS_PER_OPTION = 64, 0.25, 4, 3
_LENGTH_SCALE, _NOISE, _EXPLORATION = 0.35, 0.15, 0.5
_MOMENTUM, _PATIENCE, _MAX_OBSERVATIONS = 0.6, 5, 400


class Local(Bayesian):
    """This strategy steps away from the best trial, and shares its trials with TPE once that stops paying."""

    def propose(self, trials: Sequence[FrozenTrial], seed: int) -> Proposal | None:
        """Take a step, once there are the defaults, a warm start or a few random trials to step from."""
        if not self.space or (len(trials) < STARTUP_TRIALS and not any("opening" in t.user_attrs for t in trials)):
            return None
        best = best_trial(trials)
        values = next_step([Observation(trial.params, _score(trial, best)) for trial in trials], self.space, seed)
        return Proposal(values) if values else None

    def trial_limit(self) -> float:
        """Return the number of points in the space, which is infinite if it holds a range."""
        return math.prod(len(one.grid) if isinstance(one, Choice) else math.inf for one in self.space.values())


def _score(trial: FrozenTrial, best: FrozenTrial | None) -> float | None:
    """A trial that ended early may come close to the best one, but not pass it."""
    ceiling = best.value if best and best.value is not None else math.inf
    if trial.state == TrialState.RUNNING:
        return None
    if trial.state == TrialState.PRUNED and trial.intermediate_values:
        return min(likely_end(curve_of(trial), curve_of(best) if best else []), ceiling - 1e-9)
    return min(trial.value, ceiling) if trial.value is not None else -math.inf


def next_step(history: Sequence[Observation], space: Space, seed: int) -> dict[str, Any] | None:
    """Continue a step that has just won. Otherwise take a planned one if it is due, or a random one.

    None leaves the trial to a search of the whole space, as every other one is once the best has stood for long.
    """
    running = [trial for trial in history if trial.score is None]
    scored = sorted((t for t in history if t.score is not None), key=lambda t: -(t.score or 0))[:_MAX_OBSERVATIONS]
    best = (scored or running)[0].values
    stale = next(age for age, trial in enumerate(reversed(history)) if trial.values is best)
    if stale >= _PATIENCE and len(history) % 2:
        return None
    exploration = _EXPLORATION * (1 + min(stale, _PATIENCE) / 2)
    seen, rng = [_effective(trial.values) for trial in history], np.random.default_rng(seed)
    onward = [_extrapolated(scored[1].values, best, space)] if len(scored) > 1 and not stale else []
    for steps in (onward, _planned(best, seen, space), [_random_step(best, space, rng) for _ in range(_CANDIDATES)]):
        # A default may lie outside the space, and then a trial of the defaults has no value for it.
        candidates = [random_point(space, rng) | values for values in steps]
        if fresh := [values for values in candidates if _effective(values) not in seen]:
            mean, deviation = _posterior([*scored, *running], fresh, space)
            return fresh[int(np.argmax(mean + exploration * deviation))]
    return None


def _effective(values: Values) -> dict[str, Any]:
    return {name: value for name, value in values.items() if has_effect(name, values)}


def random_point(space: Space, rng: np.random.Generator) -> dict[str, Any]:
    """Draw a value for every setting of the space."""
    return {n: str(rng.choice(a.grid)) if isinstance(a, Choice) else a.at(rng.random()) for n, a in space.items()}


def step_along(start: Values, space: Space, direction: Direction, step: float) -> dict[str, Any]:
    """Move each range by the share `step` of its width, and each list of sizes to its next size."""
    values = dict(start)
    for name, value in _effective(start).items():
        if not (sign := direction.sign_of(name)):
            continue
        if not isinstance(allowed := space[name], Choice):
            values[name] = allowed.at(allowed.coordinate_of(value) + sign * step)
        elif all(map(str.isdecimal, allowed.grid)):
            sizes = sorted(allowed.grid, key=int)
            values[name] = sizes[np.clip(sizes.index(value) + sign, 0, len(sizes) - 1)]
    return values


def _extrapolated(before: Values, after: Values, space: Space) -> dict[str, Any]:
    """Go further the same way, but not as far again."""
    values = dict(after)
    for name in before.keys() & after.keys():
        if not isinstance(allowed := space[name], Choice) and before[name] != after[name]:
            start, end = allowed.coordinate_of(before[name]), allowed.coordinate_of(after[name])
            values[name] = allowed.at(end + _MOMENTUM * (end - start))
    return values


def _planned(best: Values, seen: Sequence[Values], space: Space) -> list[dict[str, Any]]:
    """After the first directions, change one choice and nothing else, so that none is written off for bad company."""
    if len(seen) <= len(_FIRST_DIRECTIONS):
        return [step_along(best, space, _FIRST_DIRECTIONS[len(seen) - 1], _FIRST_STEP)]
    if len(seen) % _SWITCH_EVERY:
        return []
    options = [
        (sum(values.get(name) == option for values in seen), {**best, name: option})
        for name, allowed in space.items()
        if isinstance(allowed, Choice) and has_effect(name, best)
        for option in allowed.grid
        if option != best.get(name)
    ]
    fewest = min([_TRIALS_PER_OPTION - 1, *(trials for trials, _ in options)])
    return [values for trials, values in options if trials == fewest]


def _random_step(start: Values, space: Space, rng: np.random.Generator) -> dict[str, Any]:
    """Step in a random direction, or perturb a few settings one by one."""
    if rng.random() < _DIRECTED_SHARE:
        return step_along(start, space, Direction(*rng.integers(-1, 2, 3).tolist()), rng.uniform(*_STEP))
    values = dict(start)
    for name in rng.permutation(list(_effective(start)))[: rng.integers(*_PERTURBED, endpoint=True)].tolist():
        if isinstance(allowed := space[name], Choice):
            values[name] = str(rng.choice([one for one in allowed.grid if one != start[name]] or allowed.grid))
        else:
            least = 1 / (allowed.high - allowed.low) if allowed.integer else 0
            origin, step = allowed.coordinate_of(start[name]), max(rng.uniform(*_STEP), least) * rng.choice([-1, 1])
            values[name] = allowed.at(origin + step if -0.1 < origin + step < 1.1 else origin - step)
    return values


def _posterior(ranked: Sequence[Observation], points: Sequence[Values], space: Space) -> tuple[np.ndarray, np.ndarray]:
    """Return a Gaussian process's mean and standard deviation at the points. `ranked` runs from best to running."""
    # By rank, one disaster does not flatten the rest. A running trial counts as middling, which keeps workers apart.
    scored = sum(trial.score is not None for trial in ranked)
    quantiles = [NormalDist().inv_cdf(1 - rank / (scored + 1)) for rank in range(1, scored + 1)]
    known, asked = _coordinates([trial.values for trial in ranked], space), _coordinates(points, space)
    cross = _kernel(known, asked)
    weights = np.linalg.solve(_kernel(known, known) + _NOISE * np.eye(len(known)), cross)
    return np.pad(quantiles, (0, len(ranked) - scored)) @ weights, np.sqrt(1 - (weights * cross).sum(0))


def _coordinates(points: Sequence[Values], space: Space) -> np.ndarray:
    """Return [points, settings], in length scales. The values of a choice, and an absent one, are all far apart."""

    def coordinate(name: str, values: Values) -> float:
        if name not in values:
            return -10
        if isinstance(allowed := space[name], Choice):
            return 10 * allowed.grid.index(values[name])
        return allowed.coordinate_of(values[name]) / _LENGTH_SCALE

    return np.array([[coordinate(name, values) for name in space] for values in points])


def _kernel(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Half of it is a sum over single settings, whose effects a few trials can show."""
    by_setting = np.exp(-((some[:, None] - others[None]) ** 2) / 2)
    return (by_setting.mean(2) + np.exp((by_setting - 1).sum(2) / 2)) / 2
