"""An export in memory: its featurizer and its scorer."""

from collections import Counter
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from ...data.catalogue import Catalogue
from ...data.errors import QuorankError
from ...data.features.targets import predicted_labels
from ...data.featurizer.event_log import EventLog
from ...data.featurizer.featurizer import Featurizer
from ...data.folders import first_changed
from ...modules.embeddings.tables import ReplicatedTables, Tables
from ...modules.model import Model
from ...modules.spec import ModelSpec
from ..runs.migrations import migrate_weight_name
from .manifest import ExportManifest
from .scorer import Scorer, build_collator

Blend = Mapping[str, float]
"""The weight of each label's prediction in `score`."""


def build_exported(spec: ModelSpec, tables: Mapping[str, Tensor]) -> Model:
    """Build a model for scoring around whole tables. Its dense weights are still random."""
    with torch.random.fork_rng([]):
        return Model(spec, Tables(ReplicatedTables(tables))).eval().requires_grad_(False)


def _load_model(path: Path, spec: ModelSpec, device: torch.device) -> Model:
    stored = {migrate_weight_name(name): tensor for name, tensor in load_file(path, str(device)).items()}
    tables = {t.name: stored.pop(f"tables.{t.name}.weight") for layout in spec.layouts for t in layout.tables}
    model = build_exported(spec, tables).to(device)
    model.load_state_dict(stored | model.tables.state_dict(prefix="tables."))
    return model


class ExportedModel:
    """This is what `Ranker` and `TableRanker` share. All that training never saw gets a trained fallback."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.manifest = manifest = ExportManifest.read(folder)
        if changed := first_changed(folder, manifest.files):
            raise QuorankError(f"{folder / changed} is missing, damaged or from another model; export the run again")
        spec, catalogue = manifest.spec, Catalogue(folder, manifest.spec.schema.features)
        catalogue.open_all()
        models = [_load_model(folder / file, spec, device) for file in manifest.weights]
        self.scorer = Scorer(models, build_collator(spec, catalogue, folder), device, cache_items=True)
        self.featurizer = Featurizer(spec.schema, catalogue, spec.max_history, spec.needs_user)

    @classmethod
    def load(cls, folder: str | Path, device: str | torch.device = "cpu", log: str | Path | None = None) -> Self:
        """Load an export. With a `log` of events, each request's history is its user's strictly earlier events."""
        loaded = cls(Path(folder), torch.device(device))
        if log is not None:
            loaded.featurizer.log = EventLog.read(log, loaded.featurizer.schema)
        return loaded

    @property
    def tally(self) -> Counter[str]:
        """Return the counts of what has been scored, and of the fallbacks that it took."""
        return self.featurizer.tally

    def _predictions(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Turn the scorer's [candidates, objectives] into each calibrated label's probability or number."""
        predictions = {}
        for objective, own in zip(self.featurizer.schema.objectives, scores.astype(np.float64).T, strict=True):
            if objective.loss != "listwise":
                predictions[objective.label] = predicted_labels(own, objective)
        return predictions

    def _blended(self, scores: np.ndarray, blend: Blend | None) -> np.ndarray:
        """Turn them into the one `score` that orders candidates. With no blend it follows the first label."""
        schema = self.featurizer.schema
        if blend is None and schema.has_history and schema.has_rivals:
            return scores[:, 0]
        predictions = self._predictions(scores)
        blend = {schema.objective.label: 1} if blend is None else blend
        finite = all(isinstance(weight, Real) and np.isfinite(float(weight)) for weight in blend.values())
        if not (blend and finite and blend.keys() <= predictions.keys()):
            raise QuorankError(
                f"the blend {dict(blend)} must give finite weights to calibrated labels; "
                f"the model has {', '.join(predictions) or 'none'}"
            )
        return np.sum([weight * predictions[label] for label, weight in blend.items()], 0)

    def _columns(self, scores: np.ndarray, blend: Blend | None) -> dict[str, np.ndarray]:
        """Turn them into `score`, and a `score_LABEL` for each calibrated label."""
        predictions = {f"score_{label}": own for label, own in self._predictions(scores).items()}
        return {"score": self._blended(scores, blend)} | predictions
