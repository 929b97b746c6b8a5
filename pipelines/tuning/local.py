"""Bayesian search near the best trials.

Optuna's samplers spend their first dozens of trials all over the space, and most of it is far worse than the defaults.
"""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from .space import Choice, Space, has_effect

_CANDIDATES, _PARENTS = 64, 3
_MOVED, _STEP = (1, 4), (0.1, 0.4)
"""How many settings a candidate changes, and by which share of their ranges."""
_LENGTH, _NOISE, _CURIOSITY = 0.35, 0.15, 0.5
_SWITCH_EVERY, _FAIR_TRIALS = 4, 3
_MOST_REMEMBERED = 400
Values = Mapping[str, Any]


class Tried(NamedTuple):
    values: Values
    score: float | None
    """None while it runs."""


def propose(tried: Sequence[Tried], space: Space, seed: int) -> dict[str, Any]:
    """Of some random steps from the best trials, the one that a Gaussian process of their ranks expects most of."""
    rng = np.random.default_rng(seed)
    tried = sorted(tried, key=lambda trial: (trial.score is None, -(trial.score or 0)))
    running = [trial for trial in tried if trial.score is None]
    scored = tried[: len(tried) - len(running)][:_MOST_REMEMBERED]
    parents = (scored or running)[: min(1 + len(scored) // 6, _PARENTS)]
    candidates = [_moved(parents[n % len(parents)].values, space, rng) for n in range(_CANDIDATES)]
    seen = [_effective(trial.values) for trial in tried]
    switches = _switched(parents[0].values, seen, space) if len(tried) % _SWITCH_EVERY == 0 else []
    fresh = ([values for values in some if _effective(values) not in seen] for some in (switches, candidates))
    candidates = next(filter(None, fresh), candidates)
    # By rank, one disaster does not flatten the rest. A running trial counts as middling, which keeps workers apart.
    ranks = [NormalDist().inv_cdf(1 - place / (len(scored) + 1)) for place in range(1, len(scored) + 1)]
    targets = np.array(ranks + [0] * len(running))
    known, asked = _places([trial.values for trial in [*scored, *running]], space), _places(candidates, space)
    across = _likeness(known, asked)
    weights = np.linalg.solve(_likeness(known, known) + _NOISE * np.eye(len(known)), across)
    doubt = np.sqrt(1 - (weights * across).sum(0))
    return candidates[int(np.argmax(targets @ weights + _CURIOSITY * doubt))]


def _effective(values: Values) -> dict[str, Any]:
    return {name: value for name, value in values.items() if has_effect(name, values)}


def _switched(best: Values, seen: Sequence[Values], space: Space) -> list[dict[str, Any]]:
    """The best with one choice changed and nothing else, so that no choice is written off for bad company."""
    return [
        {**best, name: option}
        for name, allowed in space.items()
        if isinstance(allowed, Choice) and best.keys() == space.keys()
        for option in allowed.grid
        if sum(values.get(name) == option for values in seen) < _FAIR_TRIALS
    ]


def _moved(parent: Values, space: Space, rng: np.random.Generator) -> dict[str, Any]:
    values, names = dict(parent), [name for name in space if has_effect(name, parent)]
    chosen = rng.permutation(names)[: rng.integers(*_MOVED, endpoint=True)].tolist()
    # A default may lie outside the space.
    for name in [*chosen, *(name for name in space if name not in parent)]:
        if isinstance(allowed := space[name], Choice):
            values[name] = str(rng.choice([one for one in allowed.grid if one != parent.get(name)] or allowed.grid))
        elif name in parent:
            least = allowed.integer / (allowed.high - allowed.low)
            place, step = allowed.place_of(parent[name]), max(rng.uniform(*_STEP), least) * rng.choice([-1, 1])
            values[name] = allowed.at(place + step if -0.1 < place + step < 1.1 else place - step)
        else:
            values[name] = allowed.at(rng.random())
    return values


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
