"""Notice a column that predicts the label too well to have been known before it."""

import numpy as np

from ...statistics import auc, mid_ranks

_SAMPLE = 50_000
_SUSPECT = 0.95


def leak_note(name: str, indices: np.ndarray, labels: np.ndarray, training: np.ndarray) -> list[str]:
    """Return a warning if a column alone predicts the label suspiciously well.

    Half of a sample of training rows gives each value's mean label, and the other half judges it.
    """
    rows = np.flatnonzero(training)
    rows = np.random.default_rng(0).choice(rows, min(len(rows), _SAMPLE), replace=False)
    fit, judged, size = rows[::2], rows[1::2], int(indices.max()) + 1
    totals = np.bincount(indices[fit], labels[fit] - labels[fit].mean(), size)
    guess, truth = (totals / (np.bincount(indices[fit], minlength=size) + 1))[indices[judged]], labels[judged]
    if len(judged) < 20 or np.ptp(guess) == 0 or np.ptp(truth) == 0:
        return []
    if np.isin(truth, (0, 1)).all():
        measure, score = "an AUC", auc(guess, truth)[0]
    else:
        measure, score = "a rank correlation", np.corrcoef(mid_ranks(guess), mid_ranks(truth))[0, 1]
    advice = "if it is not known before the label, leave it out with --roles NAME:ignore"
    return [f"warning: {name!r} alone gives {measure} of {score:.3f}; {advice}"] if score >= _SUSPECT else []
