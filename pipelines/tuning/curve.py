"""Stop a trial whose learning curve will not reach the best score."""

from collections.abc import Sequence

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

_POWERS = (0.5, 1.0, 2.0)
_RECENT, _HORIZON = 4, 5


def optimistic_end(scores: Sequence[float]) -> float:
    """Fit `a - b / t^c` to the latest scores for a few c, and give the highest value at five times their length."""
    times = np.arange(1, len(scores) + 1)[-_RECENT:]
    recent, ends = np.array(scores[-_RECENT:]), [max(scores)]
    for power in _POWERS:
        line = np.polynomial.Polynomial.fit(times**-power, recent, 1)
        ends.append(float(line((_HORIZON * len(scores)) ** -power) + 2 * np.std(line(times**-power) - recent)))
    return max(ends)


class CurvePruner(optuna.pruners.BasePruner):
    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        scores = [score for _, score in sorted(trial.intermediate_values.items())]
        finished = [other.value for other in study.get_trials(False, [TrialState.COMPLETE]) if other.value is not None]
        return len(scores) >= 2 and bool(finished) and optimistic_end(scores) < max(finished)
