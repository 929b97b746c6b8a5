"""An exported model, for ranking inside one process."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from ..data.batch import map_tensors
from ..data.catalogue import Catalogue
from ..data.collate import Collator
from ..data.encoding import CANDIDATES, HISTORY, USER_ID, RequestEncoder, chunks
from ..data.errors import QuorankError
from ..data.jagged import Jagged, list_lengths
from ..data.requests import Requests
from ..data.schema import ITEM
from ..modules.model import RankingModel, positions_per_batch
from .runs.fields import row_maps
from .serving.item_cache import ItemCache
from .serving.loading import load_exported
from .serving.manifest import ExportManifest

Id = TypeVar("Id")
_BATCHES_ENCODED_AT_ONCE = 32


class Ranking(NamedTuple, Generic[Id]):
    ranked: list[Id]
    """The candidates, best first. Ties keep their given order."""
    scores: list[float]
    """Logits in the candidates' given order. They compare candidates of one request, not requests."""


class Ranker:
    """Unknown users and items get trained fallback vectors, and are counted in `tally`."""

    def __init__(
        self, folder: Path, manifest: ExportManifest, models: list[RankingModel], device: torch.device
    ) -> None:
        self.manifest, self.model, self._device = manifest, (model := models[0]), device
        self.collator = Collator(Catalogue(folder, manifest.fields), row_maps(folder, manifest.layouts))
        self.collator.catalogue.open_all()
        catalogue, maps = self.collator.catalogue, self.collator.row_maps
        self.encoder = RequestEncoder(catalogue, list(maps), manifest.max_history)
        self._of_items = Collator(catalogue, {name: maps[name] for name in model.item_fields})
        self._of_requests = Collator(catalogue, {name: maps[name] for name in maps if name not in model.item_fields})
        shape = catalogue.fields[ITEM].size, manifest.model.dim
        self._members = [(member, ItemCache(partial(self._compose, member), *shape, device)) for member in models]

    @classmethod
    def load(cls, folder: str | Path, device: str | torch.device = "cpu") -> "Ranker":
        folder, device = Path(folder), torch.device(device)
        manifest = ExportManifest.read(folder)
        if manifest.table:
            raise QuorankError(f"{folder} is of a wide table; load it with quorank.pipelines.table_ranker.TableRanker")
        return cls(folder, manifest, cast(list[RankingModel], load_exported(folder, manifest, device)), device)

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
        user = _plain([user])[0]
        scores, order = self._score(self.encoder.one(history, candidates, user, context), adapter)
        return Ranking([candidates[place] for place in order.tolist()], scores.tolist())

    def rank_table(self, requests: pa.Table | pa.RecordBatch, adapter: bool = True) -> pa.Table:
        """Rank many requests. Returns `user_id` if given, `candidates`, `scores` and `ranked`, in input order."""
        for name in {HISTORY, CANDIDATES, *[USER_ID] * self.encoder.needs_user, *self.encoder.context_columns} - set(
            requests.column_names
        ):
            raise QuorankError(f"the requests have no column {name!r}. Their columns are: {requests.column_names}")
        table = pa.table(requests)
        scored = [self._score(part, adapter) for batch in table.to_batches() for part in self._parts(batch)]
        values = np.concatenate([np.zeros(0, np.float32), *(values for values, _ in scored)])
        scores = Jagged.from_lengths(values, list_lengths(table[CANDIDATES]))
        order = np.concatenate([np.zeros(0, np.int64), *(order for _, order in scored)])
        ids = pc.list_flatten(table[CANDIDATES]).combine_chunks().take(scores.offsets[scores.row_of_value] + order)
        given = table.select([name for name in (USER_ID, CANDIDATES) if name in table.column_names])
        ranked = pa.ListArray.from_arrays(pa.array(scores.offsets, pa.int32()), ids)
        return given.append_column("scores", scores.to_arrow()).append_column("ranked", ranked)

    def _parts(self, table: pa.RecordBatch) -> Iterator[Requests]:
        """Ids are encoded for many batches at once, since they repeat."""
        history, budget = self.manifest.max_history, positions_per_batch(self._device)
        for requests in map(self.encoder, chunks(table, history, _BATCHES_ENCODED_AT_ONCE * budget)):
            size = max(budget // (history + requests.candidates.shape[1]), 1)
            yield from (requests.slice(start, start + size) for start in range(0, len(requests), size))

    def _moved(self, tensors: Any) -> Any:
        return tensors if self._device.type == "cpu" else map_tensors(tensors, lambda tensor: tensor.to(self._device))

    def _compose(self, model: RankingModel, items: np.ndarray) -> Tensor:
        vectors = model.field_vectors(*self._moved(list(self._of_items.lookups({ITEM: items}, {}))))
        return model.sum_fields(vectors, 0).items

    def _score(self, requests: Requests, adapter: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return every candidate's score, and each request's places from best to worst, both flat."""
        batch = self._of_requests(requests)
        items, mask, batch = batch.items.numpy(), batch.mask.numpy(), self._moved(batch)
        scores = np.zeros(mask.shape, np.float32)
        with torch.inference_mode():
            for model, item_vectors in self._members:
                vectors = model.field_vectors(batch.lookups, batch.bags) if batch.lookups else {}
                embedded = model.sum_fields(vectors | {ITEM: item_vectors(items)}, len(requests))
                scores += model.score(embedded, batch, adapter).cpu().numpy() / len(self._members)
        return scores[mask], _best_first(np.where(mask & ~np.isnan(scores), scores, -np.inf))[mask]


def _best_first(scores: np.ndarray) -> np.ndarray:
    """A stable argsort of each row, as a plain sort of keys that hold score and place, which NumPy vectorises."""
    bits = (0 - scores).view(np.int32).astype(np.int64)
    keys = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32 | np.arange(scores.shape[1])
    keys.sort(1)
    return keys & 0xFFFFFFFF


def _plain(ids: Any) -> list[Any]:
    """Python values, from a list, or an array or tensor of any library."""
    if hasattr(ids, "tolist"):
        return ids.tolist()
    if set(map(type, ids := list(ids))) <= {int, str}:
        return ids
    return [value.item() if isinstance(value, Tensor | np.generic) else value for value in ids]
