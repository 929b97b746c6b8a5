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


def likely_end(scores: Sequence[float], finished: Sequence[Sequence[float]]) -> float:
    """The best so far, plus what the finished curves typically gained from the same point on."""
    gains = [max(curve) - max(curve[: len(scores)]) for curve in finished if curve]
    return max(scores) + (float(np.median(gains)) if gains else 0.0)


def curve_of(trial: FrozenTrial) -> list[float]:
    return [score for _, score in sorted(trial.intermediate_values.items())]


def is_hopeless(scores: Sequence[float], best: Sequence[float], best_end: float) -> bool:
    """A curve may rise again after a plateau, so one that is still rising and ahead of the `best` always goes on."""
    if len(scores) < 2 or scores[-1] > max([*scores[:-1], *(best[: len(scores)] or [best_end])]):
        return False
    return optimistic_end(scores) < best_end


class CurvePruner(optuna.pruners.BasePruner):
    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        best = max(study.get_trials(False, [TrialState.COMPLETE]), key=lambda other: other.value or 0, default=None)
        return best is not None and is_hopeless(curve_of(trial), curve_of(best), best.value or 0)
