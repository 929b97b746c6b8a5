"""Rank statistics, for the code that works without torch."""

import numpy as np


def mid_ranks(values: np.ndarray) -> np.ndarray:
    """Count, for each value, the values below it and half of those equal to it."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse]


def auc(scores: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the AUC, and each row's part of its error (DeLong et al., 1988). With one class alone it is 0.5."""
    positive = labels > 0
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if not positives or not negatives:
        return 0.5, np.zeros(len(scores))
    others_below = mid_ranks(scores)
    for members in (positive, ~positive):
        others_below[members] -= mid_ranks(scores[members])
    won = np.where(positive, others_below / negatives, 1 - others_below / positives)
    area = float(won[positive].mean())
    return area, (won - area) / np.where(positive, positives, negatives)
