"""Statistics of the strictly earlier rows that share a key, within a window of time."""

import numpy as np

from ..hashing import combined, numbered
from ..transforms import Statistic
from .timeline import Timeline, Totals

_PRIOR_ROWS = 2
_SUMS = Totals(np.arange(2), np.zeros(2))


def window_statistic(
    statistic: Statistic, times: np.ndarray, keys: np.ndarray, values: np.ndarray | None, window: float, prior: float
) -> np.ndarray:
    """Compute a statistic for rows whose `times` ascend. A row at time t sees those in [t - window, t).

    A row with no key gets NaN. A rate is the mean of the known labels, drawn towards `prior` while there are few.
    """
    # Sums of float32 values are all but exact in float64, so a result does not depend on where a replay begins.
    amounts = np.ones(len(times))
    if values is not None and statistic != "distinct":
        amounts = np.where(np.abs(values) < 1e38, values, np.nan).astype(np.float32).astype(np.float64)

    def timeline(rows: np.ndarray) -> Timeline:
        return Timeline.build(keys[rows], times[rows], np.stack([np.ones(len(times)), amounts], 1)[rows], _SUMS)

    if values is not None and statistic == "distinct":
        entering, leaving = map(timeline, _runs(times, combined(keys, values), values != 0, window))
    else:
        entering = leaving = timeline(~np.isnan(amounts))
    entered, _, latest = entering.before(keys, times)
    rows, total = (entered - leaving.before(keys, times - window)[0]).T
    with np.errstate(invalid="ignore"):
        match statistic:
            case "mean":
                result = total / rows
            case "rate":
                result = (total + _PRIOR_ROWS * prior) / (rows + _PRIOR_ROWS)
            case "since_last":
                result = np.where(rows > 0, times - latest, np.nan)
            case _:
                result = total
    return np.where(keys == 0, np.nan, result)


def _runs(times: np.ndarray, pairs: np.ndarray, present: np.ndarray, window: float) -> tuple[np.ndarray, np.ndarray]:
    """Mark the first and the last row of each run of one value, within which it never leaves the window."""
    numbers = numbered(pairs)[0]
    order = np.argsort(numbers, kind="stable")
    joined = (np.diff(numbers[order]) == 0) & (times[order[:-1]] >= times[order[1:]] - window)
    first, last = present.copy(), present.copy()
    first[order[1:][joined]], last[order[:-1][joined]] = False, False
    return first, last
