"""How far the features of new requests have drifted from those of training, whose counts the catalogue has."""

import numpy as np

from ...data.catalogue import Catalogue
from ...data.requests import PADDING, Requests
from ...data.schema import PACKED, Feature
from ...modules.spec import ModelSpec
from ..explanation.causes import causes_of
from ..explanation.typical import is_missing, training_counts
from .results import Drift

_NUMERIC_BINS, _COMMON_VALUES, _LEAST_SHARE = 10, 20, 0.01
_UNSEEN, _OTHER = 0, 1
"""The bins of the values that training never met, and of rare or missing ones."""
_BINS = 2 + _COMMON_VALUES


def _bins(catalogue: Catalogue, feature: Feature, counts: np.ndarray) -> np.ndarray:
    """Give each index its bin. Numbers go by deciles, and each common value has a bin of its own."""
    bins = np.full(len(counts), _OTHER, np.int8)
    if feature.kind == "numeric":
        numbers = ~is_missing(catalogue, feature)
        below = counts[numbers].cumsum() - counts[numbers]
        bins[numbers] = 2 + _NUMERIC_BINS * below // max(counts[numbers].sum(), 1)
    else:
        common = np.flatnonzero(counts >= _LEAST_SHARE * counts.sum())
        common = common[np.argsort(-counts[common], kind="stable")[:_COMMON_VALUES]]
        bins[common] = 2 + np.arange(len(common))
    bins[counts == 0] = _UNSEEN
    return bins


def stability_index(expected: np.ndarray, found: np.ndarray) -> float:
    """Return the population stability index of two histograms. Half a row in each bin keeps it finite."""
    used = expected + found > 0
    before, now = ((counts[used] + 0.5) / (counts[used] + 0.5).sum() for counts in (expected, found))
    return float((now - before) @ np.log(now / before))


class Histograms:
    """These count the values of every request that passes, in a few bins for each feature."""

    def __init__(self, spec: ModelSpec, catalogue: Catalogue) -> None:
        self._schema = spec.schema
        self._catalogue = catalogue
        # A history's events are mostly the very ones of training.
        self._features = {c.name: c.features[0] for c in causes_of(spec) if c.features and c.scope != "event"}
        self._columns = {feature.name: column for column, feature in enumerate(spec.schema.features)}
        counts = {name: training_counts(catalogue, feature) for name, feature in self._features.items()}
        self._bins = {name: _bins(catalogue, self._features[name], own) for name, own in counts.items()}
        self._expected = [np.bincount(self._bins[name], own, _BINS) for name, own in counts.items()]
        self.found = np.zeros((len(counts), _BINS), np.int64)

    def add(self, requests: Requests) -> None:
        """Count a batch."""
        shown = requests.candidates != PADDING
        if self._schema.objective.loss == "listwise":  # A sampled negative is not something that happened.
            shown &= requests.labels > 0
        owners = {"item": requests.candidates[shown], "user": requests.user}
        for found, (name, feature) in zip(self.found, self._features.items(), strict=True):
            if feature.scope in owners:
                indices = self._catalogue.cells(feature.name, owners[feature.scope]).values
            else:
                cells = requests.features[feature.scope][feature.key]
                indices = cells[:, self._columns[feature.name]] if feature.key == PACKED else cells.values
            found += np.bincount(self._bins[name].take(indices - feature.first), minlength=_BINS)

    def compute(self, found: np.ndarray) -> dict[str, Drift]:
        """Judge the counts that all ranks have `found`. The feature that has drifted most comes first."""
        drifts = {}
        for name, expected, own in zip(self._features, self._expected, found, strict=True):
            # Where values are many, new ones are no sign of drift, so they count among the rare ones.
            merged = (np.append(counts[:2].sum(), counts[2:]) for counts in (expected, own))
            if own.any() and expected.any():
                drifts[name] = Drift(psi=stability_index(*merged), unseen=own[_UNSEEN] / own.sum())
        return dict(sorted(drifts.items(), key=lambda entry: (-entry[1].psi, -entry[1].unseen)))
