"""An export in memory: its featurizer and its scorer. On a CPU it loads and ranks without torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from ...data.catalogue import Catalogue
from ...data.checked_files import CheckedFiles
from ...data.errors import DamagedError, QuorankError
from ...data.features.targets import predicted_labels
from ...data.featurizer.event_log import EventLog
from ...data.featurizer.featurizer import Featurizer
from ...data.featurizer.item_file import ItemFile
from ...data.requests import PADDING, Requests
from ...data.schema import ITEM
from .graph_cache import cached_graphs
from .graph_file import GRAPHS, unpack
from .graph_scorer import GraphScorer, requests_at_once
from .manifest import ExportManifest
from .stored_model import StoredModel, read_row_maps, read_weights

if TYPE_CHECKING:
    import torch

    from .scorer import Scorer

Blend = Mapping[str, float]
"""The weight of each label's prediction in `score`."""
_EXPORT_AGAIN = "export the run again, since the file may be from another model"


@contextmanager
def _fitting(folder: Path) -> Iterator[None]:
    """An older manifest has no checksum of its own, so an edit shows only when the model is built."""
    try:
        yield
    except LookupError as error:
        raise DamagedError(
            f"{folder / ExportManifest.FILE} does not fit the files beside it ({error!r}); export again"
        ) from error


class ExportedModel:
    """This is what `Ranker` and `TableRanker` share. All that training never saw gets a trained fallback."""

    def __init__(
        self, folder: Path, device: str | torch.device, allow_code: bool = False, items: ItemFile | None = None
    ) -> None:
        self.manifest = manifest = ExportManifest.read(folder)
        if not allow_code:
            manifest.require_no_code(folder)
        spec, files = manifest.spec, CheckedFiles(folder, manifest.files, _EXPORT_AGAIN)
        # All that the model needs must be read into memory within this block.
        with _fitting(folder), files.reading_all():
            self.catalogue = catalogue = Catalogue(folder, spec.schema.features, files)
            catalogue.open_all()
            members = [read_weights(files.path(name)) for name in manifest.weights]
            self.changed_items = items.add_to(catalogue, spec.schema) if items else np.zeros(0, np.int64)
            """The sorted indices of the items that `items` brought in, or gave other attributes."""
            new = catalogue.features[ITEM].size - spec.schema.feature(ITEM).size if items else 0
            self.stored = StoredModel(spec, members, catalogue, read_row_maps(spec, folder, True, new))
            self.featurizer = Featurizer(spec.schema, catalogue, spec.max_history, spec.needs_user)
            traced = GRAPHS in manifest.files and manifest.traced == manifest.spec_key
            graphs = unpack(files.path(GRAPHS).read_bytes()) if traced else None
        self.device = str(device)
        with _fitting(folder):
            if not self.device.startswith("cpu") or manifest.names_code:
                graphs = {}
            elif graphs is None:
                graphs = cached_graphs(manifest, self.stored)
            self.ranking_scorer: GraphScorer | Scorer = GraphScorer(graphs, self.stored) if graphs else self.scorer
            """The quickest way to `score` and `score_all`. A GPU and an encoder of your own need torch."""

    @cached_property
    def scorer(self) -> Scorer:
        """Return the model in torch, which also gives the vectors of users and items."""
        from .torch_models import torch_scorer

        return torch_scorer(self.stored, self.device)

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
        loaded = cls(Path(folder), device, allow_code, item_file)
        if log is not None:
            loaded.featurizer.log = EventLog.read(log, loaded.featurizer.schema)
        return loaded

    @property
    def tally(self) -> Counter[str]:
        """Return the counts of what has been scored, and of the fallbacks that it took."""
        return self.featurizer.tally

    @property
    def _no_scores(self) -> np.ndarray:
        return np.zeros((0, len(self.featurizer.schema.objectives)), np.float32)

    def _score_together(self, parts: Sequence[Requests], adapter: bool) -> list[np.ndarray]:
        """Return each part's [candidates, objectives] scores. Parts of similar width share a batch."""
        counts = [int(np.count_nonzero(part.candidates != PADDING)) for part in parts]
        waiting = sorted(filter(counts.__getitem__, range(len(parts))), key=lambda n: parts[n].candidates.shape[1])
        scores = [self._no_scores] * len(parts)
        while waiting:
            chosen = [waiting.pop()]
            room = requests_at_once(self.manifest.spec, parts[chosen[0]].candidates.shape[1]) - len(parts[chosen[0]])
            while waiting and (room := room - len(parts[waiting[-1]])) >= 0:
                chosen.append(waiting.pop())
            joined, start = self.ranking_scorer.score(Requests.concat([parts[n] for n in chosen]), adapter), 0
            for number in chosen:
                scores[number], start = joined[start : start + counts[number]], start + counts[number]
        return scores

    def _predictions(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Turn the scorer's [candidates, objectives] into each calibrated label's probability or number."""
        predictions = {}
        for objective, own in zip(self.featurizer.schema.objectives, scores.astype(np.float64).T, strict=True):
            if objective.loss != "listwise":
                predictions[objective.label] = predicted_labels(own, objective)
        return predictions

    def blended(self, scores: np.ndarray, blend: Blend | None) -> np.ndarray:
        """Turn the scorer's [candidates, objectives] into the one `score` that orders candidates.

        With no blend it follows the first label.
        """
        schema = self.featurizer.schema
        if blend is None and schema.has_history and schema.has_rivals:
            return scores[:, 0]
        if blend is None:
            return predicted_labels(scores[:, 0].astype(np.float64), schema.objective)
        predictions = self._predictions(scores)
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
        return {"score": self.blended(scores, blend)} | predictions
