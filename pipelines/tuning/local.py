"""Bayesian search near the best trial.

Optuna's samplers spend their first dozens of trials all over the space, and most of it is far worse than the defaults.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from .moves import STEP, Tilt, Values, completed, continued, moved, switched, tilted
from .space import Choice, Space, has_effect

_FIRST_TILTS, _FIRST_STEP = (Tilt(1, -1, 1), Tilt(1, 1, 0), Tilt(-1, 1, -1)), 0.3
"""Whether the best so far underfits, is merely slow, or overfits."""
_CANDIDATES, _TILTED_SHARE, _SWITCH_EVERY = 64, 0.25, 4
_LENGTH, _NOISE, _CURIOSITY = 0.35, 0.15, 0.5
_PATIENCE, _MOST_REMEMBERED = 5, 400


class Tried(NamedTuple):
    values: Values
    score: float | None
    """None while it runs."""


def propose(tried: Sequence[Tried], space: Space, seed: int) -> dict[str, Any] | None:
    """A step that has just won is continued. Otherwise take a planned one if it is due, or a random one.

    None leaves the trial to a search of the whole space, as every other one is once the best has stood for long.
    """
    running = [trial for trial in tried if trial.score is None]
    scored = sorted((t for t in tried if t.score is not None), key=lambda t: -(t.score or 0))[:_MOST_REMEMBERED]
    best = (scored or running)[0].values
    stale = next(age for age, trial in enumerate(reversed(tried)) if trial.values is best)
    if stale >= _PATIENCE and len(tried) % 2:
        return None
    curiosity = _CURIOSITY * (1 + min(stale, _PATIENCE) / 2)
    seen, rng = [_effective(trial.values) for trial in tried], np.random.default_rng(seed)
    onward = [continued(scored[1].values, best, space)] if len(scored) > 1 and not stale else []
    for kind in (onward, _planned(best, seen, space), _random_steps(best, space, rng)):
        candidates = [completed(values, space, rng) for values in kind]
        if fresh := [values for values in candidates if _effective(values) not in seen]:
            return _most_promising(fresh, scored, running, space, curiosity)
    return None


def _most_promising(
    candidates: Sequence[dict[str, Any]],
    scored: Sequence[Tried],
    running: Sequence[Tried],
    space: Space,
    curiosity: float,
) -> dict[str, Any]:
    """By a Gaussian process. `scored` begins with the best."""
    # By rank, one disaster does not flatten the rest. A running trial counts as middling, which keeps workers apart.
    ranks = [NormalDist().inv_cdf(1 - place / (len(scored) + 1)) for place in range(1, len(scored) + 1)]
    targets = np.array(ranks + [0] * len(running))
    known, asked = _places([trial.values for trial in [*scored, *running]], space), _places(candidates, space)
    across = _likeness(known, asked)
    weights = np.linalg.solve(_likeness(known, known) + _NOISE * np.eye(len(known)), across)
    doubt = np.sqrt(1 - (weights * across).sum(0))
    return candidates[int(np.argmax(targets @ weights + curiosity * doubt))]


def _effective(values: Values) -> dict[str, Any]:
    return {name: value for name, value in values.items() if has_effect(name, values)}


def _planned(best: Values, seen: Sequence[Values], space: Space) -> list[dict[str, Any]]:
    if len(seen) <= len(_FIRST_TILTS):
        return [tilted(best, space, _FIRST_TILTS[len(seen) - 1], _FIRST_STEP)]
    return switched(best, seen, space) if len(seen) % _SWITCH_EVERY == 0 else []


def _random_steps(best: Values, space: Space, rng: np.random.Generator) -> list[dict[str, Any]]:
    return [
        tilted(best, space, Tilt(*rng.integers(-1, 2, 3).tolist()), rng.uniform(*STEP))
        if rng.random() < _TILTED_SHARE
        else moved(best, space, rng)
        for _ in range(_CANDIDATES)
    ]


def _places(points: Sequence[Values], space: Space) -> np.ndarray:
    """[points, settings], in length scales. The values of a choice, and an absent one, are all far apart."""

    def place(name: str, values: Values) -> float:
        if name not in values:
            return -10
        allowed = space[name]
        if isinstance(allowed, Choice):
            return 10 * allowed.grid.index(values[name])
        return allowed.place_of(values[name]) / _LENGTH

    return np.array([[place(name, values) for name in space] for values in points])


def _likeness(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Half of it is a sum over single settings, whose effects a few trials can show."""
    alike = np.exp(-((some[:, None] - others[None]) ** 2) / 2)
    return (alike.mean(2) + np.exp((alike - 1).sum(2) / 2)) / 2
