"""An exported model, for ranking inside one process."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from safetensors.torch import load_file
from torch import Tensor

from ..data.catalogue import Catalogue
from ..data.collate import Collator
from ..data.encoding import CANDIDATES, HISTORY, USER_ID, RequestEncoder, chunks
from ..data.errors import QuorankError
from ..data.folders import first_changed
from ..data.jagged import Jagged, list_lengths
from ..modules.adapter import Adapter
from ..modules.embeddings.tables import ReplicatedTables, Tables
from ..modules.model import RankingModel, places_per_batch
from .exported import WEIGHTS, ExportManifest
from .fields import row_maps

Id = TypeVar("Id")


def build_exported(manifest: ExportManifest, tables: Mapping[str, Tensor]) -> RankingModel:
    """The dense weights are still random."""
    fields, settings = {field.name: field for field in manifest.fields}, manifest.model
    with torch.random.fork_rng([]):
        model = RankingModel(settings, manifest.max_history, fields, manifest.layouts, Tables(ReplicatedTables(tables)))
        if manifest.adapter is not None:
            model.adapter = Adapter(settings.dim, model.network.head.patch_shapes(), manifest.adapter)
    return model.eval().requires_grad_(False)


class Ranking(NamedTuple, Generic[Id]):
    ranked: list[Id]
    """The candidates, best first. Ties keep their given order."""
    scores: list[float]
    """Logits in the candidates' given order. They compare candidates of one request, not requests."""


class Ranker:
    """Unknown users and items get trained fallback vectors, and are counted in `tally`."""

    def __init__(self, folder: Path, manifest: ExportManifest, model: RankingModel, device: torch.device) -> None:
        self.manifest, self.model, self._device = manifest, model, device
        self.collator = Collator(Catalogue(folder, manifest.fields), row_maps(folder, manifest.layouts))
        self.collator.catalogue.open_all()
        self.encoder = RequestEncoder(self.collator.catalogue, list(self.collator.row_maps), manifest.max_history)

    @classmethod
    def load(cls, folder: str | Path, device: str | torch.device = "cpu") -> "Ranker":
        folder, device = Path(folder), torch.device(device)
        manifest = ExportManifest.read(folder)
        if changed := first_changed(folder, manifest.files):
            raise QuorankError(f"{folder / changed} is missing, damaged or from another model; export the run again")
        stored = load_file(folder / WEIGHTS, str(device))
        tables = {t.name: stored.pop(f"tables.{t.name}.weight") for layout in manifest.layouts for t in layout.tables}
        model = build_exported(manifest, tables).to(device)
        model.load_state_dict(stored | model.tables.state_dict(prefix="tables."))
        return cls(folder, manifest, model, device)

    @property
    def tally(self) -> Counter[str]:
        return self.encoder.tally

    def rank(
        self,
        history: Sequence[Any],
        candidates: Sequence[Id],
        user: Any = None,
        context: Mapping[str, Any] | None = None,
        adapter: bool = True,
    ) -> Ranking[Id]:
        """Rank one request. `history` is oldest first, and `context` holds the columns given to `prepare --context`."""
        if isinstance(history, str) or isinstance(candidates, str):
            raise QuorankError("history and candidates must be lists of ids, not text")
        context, history, candidates = context or {}, _plain(history), _plain(candidates)
        for name in context.keys() - set(self.encoder.context_columns):
            raise QuorankError(f"the model has no context column {name!r}; it has {self.encoder.context_columns}")
        columns = {HISTORY: _one_list(history), CANDIDATES: _one_list(candidates)}
        if user is not None:
            columns[USER_ID] = _one_list(_plain([user])).values
        columns |= {name: pa.array([context.get(name)]) for name in self.encoder.context_columns}
        scores, order = self._score(pa.record_batch(columns), adapter)
        return Ranking([candidates[place] for place in order.tolist()], scores.tolist())

    def rank_table(self, requests: pa.Table | pa.RecordBatch, adapter: bool = True) -> pa.Table:
        """Rank many requests. Returns `user_id` if given, `candidates`, `scores` and `ranked`, in input order."""
        for name in {HISTORY, CANDIDATES, *[USER_ID] * self.encoder.needs_user, *self.encoder.context_columns} - set(
            requests.column_names
        ):
            raise QuorankError(f"the requests have no column {name!r}. Their columns are: {requests.column_names}")
        table = pa.table(requests)
        budget = places_per_batch(self._device)
        parts = [part for batch in table.to_batches() for part in chunks(batch, self.manifest.max_history, budget)]
        scored = [self._score(part, adapter) for part in parts]
        values = np.concatenate([np.zeros(0, np.float32), *(values for values, _ in scored)])
        scores = Jagged.from_lengths(values, list_lengths(table[CANDIDATES]))
        order = np.concatenate([np.zeros(0, np.int64), *(order for _, order in scored)])
        ids = pc.list_flatten(table[CANDIDATES]).combine_chunks().take(scores.offsets[scores.row_of_value] + order)
        given = table.select([name for name in (USER_ID, CANDIDATES) if name in table.column_names])
        ranked = pa.ListArray.from_arrays(pa.array(scores.offsets, pa.int32()), ids)
        return given.append_column("scores", scores.to_arrow()).append_column("ranked", ranked)

    def _score(self, table: pa.RecordBatch, adapter: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return every candidate's score, and each request's places from best to worst, both flat."""
        batch = self.collator(self.encoder(table))
        if self._device.type != "cpu":
            batch = batch.map(lambda tensor: tensor.to(self._device))
        with torch.inference_mode():
            scores = self.model(batch, adapter).masked_fill(~batch.mask, -torch.inf)
            order = scores.argsort(dim=1, descending=True, stable=True)
        mask = batch.mask.cpu().numpy()
        return scores.cpu().numpy()[mask], order.cpu().numpy()[mask]


def _plain(ids: Any) -> list[Any]:
    """Python values, from a list, or an array or tensor of any library."""
    if hasattr(ids, "tolist"):
        return ids.tolist()
    return [value.item() if isinstance(value, Tensor | np.generic) else value for value in ids]


def _one_list(ids: Sequence[Any]) -> pa.ListArray:
    try:
        values = pa.array(ids)
    except (pa.ArrowException, OverflowError):  # Mixed types, or integers past 64 bits.
        for value in ids:
            if not isinstance(value, int | str | None):
                raise QuorankError(f"{value!r} is not an id; ids must be integers or text") from None
        values = pa.array([None if value is None else str(value) for value in ids])
    return pa.ListArray.from_arrays([0, len(values)], values)
