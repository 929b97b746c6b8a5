"""Statistics of the strictly earlier rows that share a key, within a window of time."""

import numpy as np
from numba import njit

from ..hashing import combined, numbered
from ..transforms import Statistic

_PRIOR_ROWS = 2


def window_statistic(
    statistic: Statistic, times: np.ndarray, keys: np.ndarray, values: np.ndarray | None, window: float, prior: float
) -> np.ndarray:
    """Compute each row's statistic over the earlier rows with its key. All arrays are [rows].

    `times` ascend. A row at time t sees those in [t - window, t), and a row with no key gets NaN.

    A rate is the mean of the known labels, drawn towards `prior` while there are few.
    """
    groups, count = numbered(keys)
    amounts, pairs = np.ones(len(times)), np.zeros(0, np.int32)
    if values is not None and statistic == "distinct":
        amounts, pairs = np.where(values == 0, np.nan, 1), numbered(combined(keys, values))[0]
    elif values is not None:
        # Sums of float32 values are all but exact in float64, so a result does not depend on where a replay begins.
        amounts = np.where(np.abs(values) < 1e38, values, np.nan).astype(np.float32).astype(np.float64)
    rows, total, latest = _slide(times, groups, count, amounts, pairs, window)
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


@njit(cache=True, nogil=True)
def _slide(
    times: np.ndarray, groups: np.ndarray, count: int, amounts: np.ndarray, pairs: np.ndarray, window: float
) -> np.ndarray:
    """Return [3, rows]: the count of the key's rows that have an amount, their sum, and their latest time.

    With `pairs`, each pair counts once.
    """
    running, result, pair_counts = np.zeros((count, 3)), np.empty((3, len(times))), np.zeros(len(pairs), np.int32)
    entered = left = 0
    for row in range(len(times)):
        while True:
            if times[entered] < times[row]:
                event, sign, entered = entered, 1, entered + 1
            elif times[left] < times[row] - window:
                event, sign, left = left, -1, left + 1
            else:
                break
            if np.isnan(amounts[event]):
                continue
            if len(pairs):
                pair_counts[pairs[event]] += sign
                if pair_counts[pairs[event]] != (sign > 0):
                    continue
            group = groups[event]
            running[group, 0] += sign
            running[group, 1] = running[group, 1] + sign * amounts[event] if running[group, 0] else 0.0
            if sign > 0:
                running[group, 2] = times[event]
        for part in range(3):
            result[part, row] = running[groups[row], part]
    return result
