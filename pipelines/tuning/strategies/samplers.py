"""Strategies that leave every trial to one of Optuna's samplers."""

import math

from optuna.samplers import BaseSampler, GridSampler, NSGAIISampler, TPESampler

from ..space import Space
from .base import Strategy

STARTUP_TRIALS = 3
"""A model of the scores waits for this many trials, unless it has the defaults to start from."""


class Bayesian(Strategy):
    """This strategy models the scores over the whole space."""

    def sampler(self, seed: int) -> BaseSampler:
        """Return a multivariate TPE sampler that keeps clear of running trials."""
        return TPESampler(n_startup_trials=STARTUP_TRIALS, multivariate=True, constant_liar=True, seed=seed)


class Evolutionary(Strategy):
    """This strategy crosses and mutates the settings of good trials."""

    def sampler(self, seed: int) -> BaseSampler:
        """Return an NSGA-II sampler with generations of six."""
        return NSGAIISampler(population_size=6, seed=seed)


class Grid(Strategy):
    """This strategy tries each point of a grid once, in random order."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self._sampler = GridSampler({name: allowed.grid for name, allowed in space.items()}, seed=0)

    def sampler(self, seed: int) -> BaseSampler:
        """Return the same sampler for every seed, since all workers must agree on the order."""
        return self._sampler

    def trial_limit(self) -> float:
        """Return the number of points in the grid."""
        return math.prod(len(allowed.grid) for allowed in self.space.values())
