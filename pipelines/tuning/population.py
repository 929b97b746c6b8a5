"""Population-based training (Jaderberg et al., 2017). A trial is one generation of one member."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from .space import Range, Space

SIZE, EPOCHS = 4, 2
"""Members, and epochs in a generation."""
MOVABLE = ("learning_rate", "dropout", "l2", "damping", "hide_rare", "weight_decay")
"""Settings that can change under trained weights."""


def _member(trial: FrozenTrial) -> int:
    return trial.user_attrs.get("member", trial.number)


def latest_of_members(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    return list({_member(trial): trial for trial in trials if trial.state == TrialState.COMPLETE}.values())


def next_generation(
    trials: Sequence[FrozenTrial], space: Space, seed: int
) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The values and marks of the idle member that has waited longest. One in the worse half copies the best."""
    latest, busy = latest_of_members(trials), {_member(t) for t in trials if t.state == TrialState.RUNNING}
    last_turn = {_member(trial): trial.number for trial in trials}
    if not (idle := [trial for trial in latest if _member(trial) not in busy]):
        return None
    own, ranked = min(idle, key=lambda t: last_turn[_member(t)]), sorted(latest, key=lambda t: -(t.value or 0))
    parent = own if 2 * ranked.index(own) < len(ranked) else ranked[0]
    rng, values = np.random.default_rng(seed), dict(parent.params)
    for name in values if parent is not own else ():
        if isinstance(allowed := space[name], Range):
            values[name] = allowed.typed(values[name] * rng.choice([2 / 3, 1.5]))
    return values, {"member": _member(own), "parent": parent.number}
