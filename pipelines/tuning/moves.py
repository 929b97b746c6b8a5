"""Steps from one point of a search space to another."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .space import Choice, Space, has_effect

_MOVED, STEP = (1, 4), (0.1, 0.4)
"""How many settings a random step changes, and by which share of their ranges."""
_FAIR_TRIALS, _ONWARD = 3, 0.6
Values = Mapping[str, Any]


class Tilt(NamedTuple):
    """A direction, each part -1, 0 or 1. Settings of one purpose hide each other's effect unless they move together."""

    pace: int
    restraint: int
    size: int

    def sign_of(self, name: str) -> int:
        signs = {
            ("learning_rate",): self.pace,
            ("damping",): -self.pace,
            ("dropout", "l2", "hide_rare", "weight_decay"): self.restraint,
            ("dim", "hidden"): self.size,
        }
        return next((sign for endings, sign in signs.items() if name.endswith(endings)), 0)


def tilted(parent: Values, space: Space, tilt: Tilt, step: float) -> dict[str, Any]:
    values = dict(parent)
    for name, value in parent.items():
        if not (sign := tilt.sign_of(name) * has_effect(name, parent)):
            continue
        if not isinstance(allowed := space[name], Choice):
            values[name] = allowed.at(allowed.place_of(value) + sign * step)
        elif all(map(str.isdecimal, allowed.grid)):
            sizes = sorted(allowed.grid, key=int)
            values[name] = sizes[np.clip(sizes.index(value) + sign, 0, len(sizes) - 1)]
    return values


def continued(before: Values, after: Values, space: Space) -> dict[str, Any]:
    """Further the same way, but not as far again."""
    values = dict(after)
    for name in before.keys() & after.keys():
        if not isinstance(allowed := space[name], Choice) and before[name] != after[name]:
            start, end = allowed.place_of(before[name]), allowed.place_of(after[name])
            values[name] = allowed.at(end + _ONWARD * (end - start))
    return values


def completed(values: Values, space: Space, rng: np.random.Generator) -> dict[str, Any]:
    """A default may lie outside the space, and then a trial of the defaults has no value for it."""
    drawn = {n: str(rng.choice(a.grid)) if isinstance(a, Choice) else a.at(rng.random()) for n, a in space.items()}
    return drawn | dict(values)


def switched(best: Values, seen: Sequence[Values], space: Space) -> list[dict[str, Any]]:
    """The best with one choice changed and nothing else, so that no choice is written off for bad company."""
    options = [
        (sum(values.get(name) == option for values in seen), {**best, name: option})
        for name, allowed in space.items()
        if isinstance(allowed, Choice) and has_effect(name, best)
        for option in allowed.grid
        if option != best.get(name)
    ]
    fewest = min([_FAIR_TRIALS - 1, *(trials for trials, _ in options)])
    return [values for trials, values in options if trials == fewest]


def moved(parent: Values, space: Space, rng: np.random.Generator) -> dict[str, Any]:
    values, names = dict(parent), [name for name in parent if has_effect(name, parent)]
    for name in rng.permutation(names)[: rng.integers(*_MOVED, endpoint=True)].tolist():
        if isinstance(allowed := space[name], Choice):
            values[name] = str(rng.choice([one for one in allowed.grid if one != parent[name]] or allowed.grid))
        else:
            least = allowed.integer / (allowed.high - allowed.low)
            place, step = allowed.place_of(parent[name]), max(rng.uniform(*STEP), least) * rng.choice([-1, 1])
            values[name] = allowed.at(place + step if -0.1 < place + step < 1.1 else place - step)
    return values
