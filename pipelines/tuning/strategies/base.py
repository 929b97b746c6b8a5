"""The interface between a study and the strategy that chooses its trials."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial, TrialState

from ..space import Space


class Proposal(NamedTuple):
    """A proposal describes the next trial."""

    values: dict[str, Any]
    """The strategy's sampler draws any setting of the space that these leave out."""
    parent: int | None = None
    """The trial starts from the weights of the trial with this number."""
    attrs: Mapping[str, Any] = {}
    """These are stored in the trial's `user_attrs`, where later proposals can read them."""


class Strategy:
    """A strategy chooses the trials of one stage. As it stands, this one is random search.

    Every worker has its own instance and any may be killed, so a choice must follow from the trials and the seed alone.
    """

    inherits_weights = False
    """Trials go on from earlier ones. That rules out pruning, the check of the lead and the final training."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def propose(self, trials: Sequence[FrozenTrial], seed: int) -> Proposal | None:
        """Choose the next trial, given all that have begun, in order. None leaves the choice to the sampler."""
        return None

    def sampler(self, seed: int) -> BaseSampler:
        """Return the Optuna sampler that draws whatever `propose` leaves open."""
        return RandomSampler(seed)

    def trial_limit(self) -> float:
        """Return how many trials exhaust the space, apart from the defaults and warm starts."""
        return math.inf

    def possible_parents(self, trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
        """Return the trials that a later proposal may name as its parent, so that their checkpoints are kept."""
        return []

    def overrides(self, number: int, run_seed: int) -> dict[str, Any]:
        """Return the settings that trial `number` must train with, whatever the user and the space say."""
        return {}


def best_trial(trials: Sequence[FrozenTrial]) -> FrozenTrial | None:
    """Return the best of the finished trials that have the most folds, the first fold among them."""
    whole = [trial for trial in trials if trial.state == TrialState.COMPLETE and "0" in trial.user_attrs["scores"]]
    return max(whole, key=lambda trial: (len(trial.user_attrs["scores"]), trial.value), default=None)
