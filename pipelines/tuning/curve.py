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


def _underestimate(best: Sequence[float], validations: int) -> float:
    """Return how far the best curve outdid its extrapolation from the same point. Some rise again after a plateau."""
    return max(max(best) - optimistic_end(best[:validations]), 0) if len(best) > validations > 1 else 0


def likely_end(scores: Sequence[float], best: Sequence[float]) -> float:
    """Estimate the score that a curve would have reached, given the best trial's curve."""
    if len(scores) == 1:
        return scores[0]
    return (max(scores) + optimistic_end(scores)) / 2 + _underestimate(best, len(scores))


def curve_of(trial: FrozenTrial) -> list[float]:
    """Return a trial's validation scores in order."""
    return [score for _, score in sorted(trial.intermediate_values.items())]


def is_hopeless(scores: Sequence[float], best: Sequence[float], best_end: float) -> bool:
    """Tell whether even a generous extrapolation of the scores stays below `best_end`."""
    return len(scores) > 1 and optimistic_end(scores) + 2 * _underestimate(best, len(scores)) < best_end


class CurvePruner(optuna.pruners.BasePruner):
    """This pruner ends a trial whose extrapolated curve falls short of the best finished trial."""

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        """Tell whether the trial should end now."""
        best = max(study.get_trials(False, [TrialState.COMPLETE]), key=lambda other: other.value or 0, default=None)
        return best is not None and is_hopeless(curve_of(trial), curve_of(best), best.value or 0)
