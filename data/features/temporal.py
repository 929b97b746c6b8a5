"""Statistics of the strictly earlier rows that share a key, within a window of time."""

import numpy as np
from numba import njit

from ..hashing import combined, numbered
from ..transforms import Statistic

_PRIOR_ROWS = 2


def window_statistic(
    statistic: Statistic, times: np.ndarray, keys: np.ndarray, values: np.ndarray | None, window: float, prior: float
) -> np.ndarray:
    """`times` ascend. A row at time t sees those in [t - window, t), and a row with no key gets NaN.

    A rate is the mean of the known labels, drawn towards `prior` while there are few.
    """
    owners, count = numbered(keys)
    amounts, pairs = np.ones(len(times)), np.zeros(0, np.int32)
    if values is not None and statistic == "distinct":
        amounts, pairs = np.where(values == 0, np.nan, 1), numbered(combined(keys, values))[0]
    elif values is not None:
        # Sums of float32 values are all but exact in float64, so a result does not depend on where a replay begins.
        amounts = np.where(np.abs(values) < 1e38, values, np.nan).astype(np.float32).astype(np.float64)
    rows, total, latest = _slide(times, owners, count, amounts, pairs, window)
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
    times: np.ndarray, owners: np.ndarray, count: int, amounts: np.ndarray, pairs: np.ndarray, window: float
) -> np.ndarray:
    """For each row: its key's rows with an amount, their sum, and their latest time. With `pairs`, each counts once."""
    running, result, held = np.zeros((count, 3)), np.empty((3, len(times))), np.zeros(len(pairs), np.int32)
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
                held[pairs[event]] += sign
                if held[pairs[event]] != (sign > 0):
                    continue
            owner = owners[event]
            running[owner, 0] += sign
            running[owner, 1] = running[owner, 1] + sign * amounts[event] if running[owner, 0] else 0.0
            if sign > 0:
                running[owner, 2] = times[event]
        for part in range(3):
            result[part, row] = running[owners[row], part]
    return result
