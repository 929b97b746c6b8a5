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
from ...data.checked_files import CheckedFiles
from ...data.errors import DamagedError, QuorankError
from ...data.features.targets import predicted_labels
from ...data.featurizer.event_log import EventLog
from ...data.featurizer.featurizer import Featurizer
from ...data.featurizer.item_file import ItemFile
from ...data.schema import ITEM
from ...modules.embeddings.codes import Codebook, CodedTable
from ...modules.embeddings.replicated import ReplicatedTables
from ...modules.embeddings.tables import Tables
from ...modules.model import Model
from ...modules.spec import ModelSpec
from ..runs.migrations import migrate_weight_name
from .manifest import ExportManifest
from .scorer import Scorer, build_collator

Blend = Mapping[str, float]
"""The weight of each label's prediction in `score`."""
_EXPORT_AGAIN = "export the run again, since the file may be from another model"


def build_exported(spec: ModelSpec, tables: Mapping[str, Tensor], coded: CodedTable | None = None) -> Model:
    """Build a model for scoring around whole tables. Its dense weights are still random."""
    with torch.random.fork_rng([]):
        return Model(spec, Tables(ReplicatedTables(tables), coded=coded)).eval().requires_grad_(False)


def _mismatch(folder: Path, cause: str) -> DamagedError:
    """An older manifest has no checksum of its own, so an edit shows only when the model is built."""
    return DamagedError(f"{folder / ExportManifest.FILE} does not fit the files beside it ({cause}); export again")


def _load_model(path: Path, spec: ModelSpec, device: torch.device) -> Model:
    # Weights that were mapped, as they are by default, would change with the file.
    stored = {migrate_weight_name(name): own for name, own in load_file(path, str(device), backend="pread").items()}
    tables, coded = {}, None
    for layout in spec.layouts:
        if layout.codes:
            codebook = Codebook(layout.codes, layout.dim)
            codebook.load_state_dict({name: stored.pop(f"codebook.{name}") for name in ("rotation", "centroids")})
            coded = CodedTable(layout.name, stored.pop(f"tables.{layout.name}.codes"), codebook)
        else:
            tables |= {table.name: stored.pop(f"tables.{table.name}.weight") for table in layout.tables}
    model = build_exported(spec, tables, coded).to(device)
    try:
        model.load_state_dict(stored | model.tables.state_dict(prefix="tables."))
    except RuntimeError as error:
        raise _mismatch(path.parent, str(error).splitlines()[-1].strip()) from error
    return model


class ExportedModel:
    """This is what `Ranker` and `TableRanker` share. All that training never saw gets a trained fallback."""

    def __init__(
        self, folder: Path, device: torch.device, allow_code: bool = False, items: ItemFile | None = None
    ) -> None:
        self.manifest = manifest = ExportManifest.read(folder)
        if not allow_code:
            manifest.require_no_code(folder)
        spec, files = manifest.spec, CheckedFiles(folder, manifest.files, _EXPORT_AGAIN)
        try:
            # All that the model needs must be read into memory within this block.
            with files.reading_all():
                catalogue = Catalogue(folder, spec.schema.features, files)
                catalogue.open_all()
                models = [_load_model(files.path(name), spec, device) for name in manifest.weights]
                self.changed_items = items.add_to(catalogue, spec.schema) if items else np.zeros(0, np.int64)
                """The sorted indices of the items that `items` brought in, or gave other attributes."""
                new = catalogue.features[ITEM].size - spec.schema.feature(ITEM).size if items else 0
                collator = build_collator(spec, catalogue, folder, in_memory=True, new_items=new)
                self.scorer = Scorer(models, collator, device, cache_items=True)
                self.featurizer = Featurizer(spec.schema, catalogue, spec.max_history, spec.needs_user)
        except LookupError as error:
            raise _mismatch(folder, repr(error)) from error

    @classmethod
    def load(
        cls,
        folder: str | Path,
        device: str | torch.device = "cpu",
        log: str | Path | None = None,
        *,
        items: str | Path | None = None,
        text_model: str | None = None,
        allow_code: bool = False,
    ) -> Self:
        """Load an export, whose folder is not read again.

        With a `log` of events, each request's history is its user's strictly earlier events. An export that names an
        encoder of your own is refused without `allow_code`, since importing that runs its code.

        A file of `items` brings in those that training never saw, and replaces the attributes of the others. New text
        is embedded by the model that `prepare` used, or by a copy of it that `text_model` names.
        """
        if text_model and items is None:
            raise QuorankError("--text-model embeds the text of new items; give those with --items")
        item_file = None if items is None else ItemFile(items, text_model)
        loaded = cls(Path(folder), torch.device(device), allow_code, item_file)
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
