"""Population-based training (Jaderberg et al., 2017). A trial is one generation of one member."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from ..space import Range, Space
from .base import Proposal, Strategy

_MEMBERS, _GENERATION_EPOCHS = 4, 2
_MUTABLE = ("learning_rate", "dropout", "l2", "damping", "hide_rare", "weight_decay")
"""Settings with these endings can change under trained weights."""


def _member(trial: FrozenTrial) -> int:
    return trial.user_attrs.get("member", trial.number)


class Population(Strategy):
    """Members train in turns, and a poor one goes on from the best one's weights with perturbed settings."""

    inherits_weights = True

    def __init__(self, space: Space) -> None:
        super().__init__({name: allowed for name, allowed in space.items() if name.endswith(_MUTABLE)})

    def propose(self, trials: Sequence[FrozenTrial], seed: int) -> Proposal | None:
        """Continue the idle member that has waited longest. One in the worse half copies the best."""
        latest, busy = self.possible_parents(trials), {_member(t) for t in trials if t.state == TrialState.RUNNING}
        idle, last_turn = [t for t in latest if _member(t) not in busy], {_member(t): t.number for t in trials}
        if len(trials) < _MEMBERS or not idle:
            return None
        own, ranked = min(idle, key=lambda t: last_turn[_member(t)]), sorted(latest, key=lambda t: -(t.value or 0))
        parent = own if 2 * ranked.index(own) < len(ranked) else ranked[0]
        rng, values = np.random.default_rng(seed), dict(parent.params)
        for name in values:
            if parent is not own and isinstance(allowed := self.space[name], Range):
                values[name] = allowed.clipped(values[name] * rng.choice([2 / 3, 1.5]))
        return Proposal(values, parent.number, {"member": _member(own)})

    def possible_parents(self, trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
        """Return each member's latest finished generation."""
        return list({_member(trial): trial for trial in trials if trial.state == TrialState.COMPLETE}.values())

    def overrides(self, number: int, run_seed: int) -> dict[str, Any]:
        """Train for one generation, under a new seed so that it does not repeat its parent's batches."""
        return {"base.max_epochs": _GENERATION_EPOCHS, "seed": run_seed + number}
