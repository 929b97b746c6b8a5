"""An exported model, for ranking candidates and recommending items inside one process."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.checked_files import CheckedFiles
from ..data.errors import QuorankError
from ..data.featurizer.histories import HISTORY, HISTORY_TIME, USER_ID
from ..data.featurizer.ids import as_integers, id_array, ids_by_index
from ..data.featurizer.item_file import ItemFile
from ..data.featurizer.item_filter import ITEM_ID, ItemFilter, ItemSelection, ItemSelector
from ..data.featurizer.one_request import Featurized, OneRequest
from ..data.featurizer.open_requests import ALLOW, EXCLUDE, own_list_columns
from ..data.featurizer.values import id_cells, plain_value, plain_values
from ..data.io.cells import CANDIDATES, Cells, numbers_of
from ..data.jagged import Jagged, list_lengths
from ..data.requests import PADDING, Requests, nested
from ..data.schema import ITEM
from ..data.settings import TextFormat
from ..data.tally import add_to
from ..data.vocabulary import UNKNOWN
from .serving.exported_model import Blend, ExportedModel
from .serving.graph_scorer import GraphScorer
from .serving.manifest import ATTRIBUTES, INDEX
from .serving.onnx_inputs import onnx_inputs

if TYPE_CHECKING:
    import torch

    from .serving.recommender import Recommender, Wanted
    from .serving.search import Top

Id = TypeVar("Id")
_CANDIDATES_AT_ONCE = 1 << 20
_FEW = 300
"""A plain sort of fewer scores is quicker than `_best_first`."""


class Ranking(NamedTuple, Generic[Id]):
    """A ranking is the answer to one request."""

    ranked: list[Id]
    """The candidates, best first. Ties keep their given order."""
    scores: list[float]
    """In the candidates' given order. Without a blend they are logits, which compare candidates of one request."""


class Recommendation(NamedTuple):
    """A recommendation holds the best items of the catalogue."""

    ranked: list[Any]
    """The items, best first."""
    scores: list[float]
    """In the same order."""


class Ranker(ExportedModel):
    """A ranker ranks the candidates of requests and recommends items, in the user's own ids. Threads may share one."""

    def __init__(
        self, folder: Path, device: str | torch.device, allow_code: bool = False, items: ItemFile | None = None
    ) -> None:
        super().__init__(folder, device, allow_code, items)
        if not self.featurizer.schema.has_history:
            raise QuorankError(f"{folder} is of a wide table; load it with quorank.pipelines.table_ranker.TableRanker")
        recorded = {name: own for name, own in self.manifest.files.items() if name in (ATTRIBUTES, INDEX)}
        with CheckedFiles(folder, recorded, "export the run again").reading_all():
            stored = {name: (folder / name).read_bytes() for name in recorded}
        self._index = None if self.manifest.index is None else (stored[INDEX], self.manifest.index)
        self._attributes, self._item_file = stored.get(ATTRIBUTES), items

    def rank(
        self,
        history: Sequence[Any] | None,
        candidates: Sequence[Id],
        user: Any = None,
        context: Mapping[str, Any] | None = None,
        adapter: bool = True,
        *,
        time: Any = None,
        history_time: Sequence[Any] | None = None,
        event_features: Mapping[str, Sequence[Any]] | None = None,
        candidate_features: Mapping[str, Sequence[Any]] | None = None,
        blend: Blend | None = None,
    ) -> Ranking[Id]:
        """Rank one request. `history` is oldest first, or None if the ranker was loaded with a log.

        `context`, `event_features` and `candidate_features` hold the columns given to `prepare` under those names.
        The last two have a list for each column, aligned with `history` and `candidates`. A `blend` orders by the
        weighted sum of the labels' predictions.
        """
        if isinstance(candidates, str):
            raise QuorankError("history and candidates must be lists of ids, not text")
        request = self._request(history, user, context, time, history_time, event_features, candidate_features)
        request[CANDIDATES] = _listed(candidates)
        featurized = self._one_request(request)
        scores = self.ranking_scorer.score(featurized.requests, adapter) if featurized.candidates else self._no_scores
        return self._ranking(featurized, scores, blend)

    def rank_many(
        self, requests: Sequence[Mapping[str, Any]], adapter: bool = True, *, blend: Blend | None = None
    ) -> list[Ranking[Any]]:
        """Rank requests that have the names of a file's columns. Each is read apart, and all are scored together."""
        return self.rank_featurized([self.featurize(request) for request in requests], adapter, blend=blend)

    def featurize(self, request: Mapping[str, Any]) -> Featurized:
        """Check and encode one request of `rank_many`. A context column that is left out is empty."""
        return self._one_request(request)

    def rank_featurized(
        self, requests: Sequence[Featurized], adapter: bool = True, *, blend: Blend | None = None
    ) -> list[Ranking[Any]]:
        """Rank what `featurize` gave."""
        scores = self._score_together([own.requests for own in requests], adapter)
        return [self._ranking(own, its, blend) for own, its in zip(requests, scores, strict=True)]

    def predict_featurized(
        self, requests: Sequence[Featurized], adapter: bool = True, *, blend: Blend | None = None
    ) -> list[dict[str, np.ndarray]]:
        """Return each request's `score` and every calibrated `score_LABEL`, in its candidates' given order."""
        scores = self._score_together([own.requests for own in requests], adapter)
        return [self._columns(own.as_given(its), blend) for own, its in zip(requests, scores, strict=True)]

    def onnx_inputs(self, requests: pa.Table | pa.RecordBatch, adapter: bool = True) -> dict[str, np.ndarray]:
        """Encode a table that `rank_table` takes as the inputs of `model.onnx`, in the order of rows and candidates."""
        table = self.featurizer.checked(requests, as_rows=False)
        every, places = self.featurizer.placed_lists(table)
        # The graph finds repeated items itself, but cannot tell one unknown item from another.
        if len(places.values) > len(every.labels):
            raise QuorankError("a request repeats a candidate; for model.onnx, list each once")
        batch = every.take(np.arange(len(every)), self.manifest.spec.max_history)[0]
        return onnx_inputs(self.manifest.spec, batch, adapter, lambda name: numbers_of(table[name], name))

    def rank_table(
        self, requests: pa.Table | pa.RecordBatch, adapter: bool = True, *, blend: Blend | None = None
    ) -> pa.Table:
        """Rank many requests, and return a row for each in input order.

        The columns are `user_id` if given, `candidates`, `scores`, `ranked`, and each calibrated `score_LABEL`.
        """
        table = self.featurizer.checked(requests, as_rows=False)
        sizes = list_lengths(table[CANDIDATES])
        # Ids are looked up for many batches at once, since they repeat.
        step = max(_CANDIDATES_AT_ONCE // (int(sizes.max(initial=0)) + self.manifest.spec.max_history), 1)
        outputs, order = [np.zeros((0, len(self.featurizer.schema.objectives)))], [np.zeros(0, np.int64)]
        for start in range(0, len(table), step):
            part, places = self.featurizer.placed_lists(table[start : start + step])
            outputs.append(self.ranking_scorer.score_all(part, adapter)[places.values])
            scores = Jagged(self.blended(outputs[-1], blend).astype(np.float32), places.offsets)
            best = _best_first(scores.padded(-np.inf))
            order.append(best[np.arange(best.shape[1]) < scores.lengths[:, None]])
        columns = self._columns(np.concatenate(outputs), blend)
        scores = Jagged.from_lengths(columns.pop("score").astype(np.float32), sizes)
        ids = pc.list_flatten(table[CANDIDATES]).combine_chunks()
        ranked = nested(ids.take(scores.offsets[scores.row_of_value] + np.concatenate(order)), sizes)
        given = {name: table[name] for name in (USER_ID, CANDIDATES) if name in table.column_names}
        predictions = {name: nested(pa.array(own), sizes) for name, own in columns.items()}
        return pa.table(given | {"scores": scores.to_arrow(), "ranked": ranked} | predictions)

    def recommend(
        self,
        history: Sequence[Any] | None,
        top: int = 10,
        user: Any = None,
        context: Mapping[str, Any] | None = None,
        *,
        time: Any = None,
        history_time: Sequence[Any] | None = None,
        event_features: Mapping[str, Sequence[Any]] | None = None,
        allow: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
        among: ItemSelection | None = None,
        keep_seen: bool | None = None,
        adapter: bool | None = None,
        exact: bool = False,
    ) -> Recommendation:
        """Return the `top` best items of the catalogue for one request, which is given as to `rank`.

        `allow` and `exclude` list ids. The arguments after them are those of `recommend_table`.
        """
        request = self._request(history, user, context, time, history_time, event_features, None)
        own = {name: ids for name, ids in ((ALLOW, allow), (EXCLUDE, exclude)) if ids is not None}
        if name := next((name for name in own if name in self.featurizer.columns_of["request"]), None):
            raise QuorankError(f"the model has a context column {name!r}; give its items to select_items instead")
        return self.recommend_many(
            [request | own], top, among=among, keep_seen=keep_seen, adapter=adapter, exact=exact
        )[0]

    def recommend_many(
        self,
        requests: Sequence[Mapping[str, Any]],
        top: int = 10,
        *,
        among: ItemSelection | None = None,
        keep_seen: bool | None = None,
        adapter: bool | None = None,
        exact: bool = False,
    ) -> list[Recommendation]:
        """Recommend for requests that have the names of a file's columns. Each is read apart, as in `rank_many`.

        A model that retrieves searches at once for all those that have no lists of their own.
        """
        wanted, reader = self._wanted(top, among, keep_seen, adapter, exact), self._one_request
        found, together, seen = {}, {}, []
        for number, request in enumerate(requests):
            names = [name for name in own_list_columns(self.featurizer.encoder) if request.get(name) is not None]
            if self.manifest.spec.retrieves and not names and (simple := reader.quickly({**request, CANDIDATES: []})):
                together[number] = simple
                seen.append(np.zeros(0, np.int32) if wanted.keep_seen else reader.seen(request))
                continue
            row = reader.as_table(request)
            for name in names:
                ids = pa.chunked_array(id_cells(request[name], name)).combine_chunks()
                row = row.append_column(name, nested(ids, np.array([len(ids)])))
            found[number] = self._recommender.top(self.featurizer.open_lists(row), wanted)
        if together:
            excluded = Jagged.from_lengths(np.concatenate(seen), np.array(list(map(len, seen))))
            best = self._recommender.retrieved(Requests.concat(list(together.values())), wanted, excluded)
            found |= {number: type(best)(*(own[row, None] for own in best)) for row, number in enumerate(together)}
        return [self._first(found[number], top) for number in range(len(requests))]

    def recommend_table(
        self,
        requests: pa.Table | pa.RecordBatch,
        top: int = 10,
        *,
        among: ItemSelection | None = None,
        keep_seen: bool | None = None,
        adapter: bool | None = None,
        exact: bool = False,
    ) -> pa.Table:
        """Recommend for many requests, and return `user_id` if given, `ranked` and `scores` for each in input order.

        Only items `among` a selection are offered, and within a request's own lists in the columns `allow` and
        `exclude`. By default, seen items are kept if the log had repeats, and the adapter reorders if that helped in
        validation. With `exact`, the model's index is not used.
        """
        wanted = self._wanted(top, among, keep_seen, adapter, exact)
        opened = self.featurizer.open_lists(requests)
        return pa.table(_users_of(opened.table) | self._lists(self._recommender.top(opened, wanted), top))

    def select_items(self, item_filter: ItemFilter) -> ItemSelection:
        """Apply a filter to the catalogue once, for any number of calls that take it as `among`."""
        return self._selector(item_filter)

    def similar(self, item: Any, top: int = 10, *, among: ItemSelection | None = None) -> Recommendation:
        """Return the `top` other items that are most like one, by their vectors' cosine. An unknown item has none."""
        wanted = self._alike(top, among)
        return self._first(self._recommender.similar(self._indices(id_array([plain_value(item)])), wanted), top)

    def similar_table(
        self, items: Iterable[Any] | None = None, top: int = 10, *, among: ItemSelection | None = None
    ) -> pa.Table:
        """Return `item_id`, `ranked` and `scores` for each of the given items, or for every item."""
        wanted, ids = self._alike(top, among), self._given_or_all(items)
        return pa.table({ITEM_ID: ids} | self._lists(self._recommender.similar(self._indices(ids), wanted), top))

    def item_vectors(self, items: Iterable[Any] | None = None) -> pa.Table:
        """Return `item_id` and `vector` for each of the given items, or for every item.

        An unknown item gets the vector that stands in for it in a history.
        """
        ids = self._given_or_all(items)
        return pa.table({ITEM_ID: ids, "vector": self._vectors(self._recommender.item_vectors(self._indices(ids)))})

    def user_vectors(self, requests: pa.Table | pa.RecordBatch) -> pa.Table:
        """Return `user_id` if given and `vector` for each request. Its dot product with an item's is their score."""
        if not self.manifest.spec.retrieves:
            raise QuorankError(
                "the model does not score by a user vector's dot product with an item's; "
                "train one on a log alone, with data.shared_negatives"
            )
        opened = self.featurizer.open_lists(requests)
        return pa.table(_users_of(opened.table) | {"vector": self._vectors(self._recommender.user_vectors(opened))})

    @property
    def item_ids(self) -> pa.Array:
        """Return the ids of all items, in the type in which they are recommended."""
        return self._ids[1:]

    @property
    def vector_width(self) -> int:
        """Return the length of a user's or an item's vector."""
        return self.manifest.spec.model.dim * len(self.manifest.weights)

    def read_item_ids(self, file: str | Path, text: TextFormat | None = None) -> Cells:
        """Read a file of item ids as a filter does, and refuse one that matches nothing."""
        ids = self._selector.ids(file, text)
        self._selector.known(ids, "items", file)
        return ids

    @cached_property
    def _one_request(self) -> OneRequest:
        return OneRequest(self.featurizer)

    @cached_property
    def _recommender(self) -> Recommender:
        from .serving.assisted_scorer import AssistedScorer
        from .serving.recommender import Recommender

        graphs = self.ranking_scorer
        scorer = AssistedScorer(self.scorer, graphs) if isinstance(graphs, GraphScorer) else self.scorer
        return Recommender(scorer, partial(self.blended, blend=None), self._index, self.changed_items)

    def _ranking(self, request: Featurized, scores: np.ndarray, blend: Blend | None) -> Ranking[Any]:
        scores, candidates = self.blended(request.as_given(scores), blend).astype(np.float32), request.candidates
        best = (-scores).argsort(kind="stable") if len(scores) < _FEW else _best_first(scores[None])[0]
        return Ranking(np.fromiter(candidates, object, len(best)).take(best).tolist(), scores.tolist())

    @cached_property
    def _ids(self) -> pa.Array:
        ids = ids_by_index(self.catalogue.vocabulary(ITEM))
        return ids if self.manifest.text_ids else as_integers(ids)

    @cached_property
    def _selector(self) -> ItemSelector:
        return ItemSelector(self.featurizer.encoder, len(self._ids), self._attributes, self._item_file)

    def _mask(self, among: ItemSelection | None) -> np.ndarray | None:
        if among is not None and getattr(among, "selector", None) is not self._selector:
            raise QuorankError("among must be what this ranker's select_items returned")
        return None if among is None else among.mask

    def _wanted(
        self, top: int, among: ItemSelection | None, keep_seen: bool | None, adapter: bool | None, exact: bool
    ) -> Wanted:
        from .serving.recommender import Wanted

        manifest = self.manifest
        manifest.require_recommending()
        adapt = manifest.adapter_reorders if adapter is None else adapter
        return Wanted(top, adapt, manifest.repeats if keep_seen is None else keep_seen, self._mask(among), exact)

    def _alike(self, top: int, among: ItemSelection | None) -> Wanted:
        from .serving.recommender import Wanted

        return Wanted(top, allowed=self._mask(among))

    def _given_or_all(self, items: Iterable[Any] | None) -> Cells:
        return self.item_ids if items is None else id_cells(items, "items")

    def _indices(self, ids: Cells) -> np.ndarray:
        indices = self.featurizer.encoder.items(ids, ITEM_ID)
        add_to(self.tally, "items", len(indices))
        add_to(self.tally, "unknown items", int(np.count_nonzero(indices == UNKNOWN)))
        return indices

    def _filled(self, found: Top, top: int) -> np.ndarray:
        filled = found.items != PADDING
        add_to(self.tally, "short lists", int(np.count_nonzero(filled.sum(1) < top)))
        return filled

    def _first(self, found: Top, top: int) -> Recommendation:
        filled = self._filled(found, top)
        return Recommendation(self._ids.take(found.items[filled]).to_pylist(), found.scores[filled].tolist())

    def _lists(self, found: Top, top: int) -> dict[str, pa.Array]:
        filled = self._filled(found, top)
        scores = Jagged.from_padded(found.scores, filled)
        return {"ranked": nested(self._ids.take(found.items[filled]), scores.lengths), "scores": scores.to_arrow()}

    def _vectors(self, parts: Iterable[torch.Tensor]) -> pa.ChunkedArray:
        lists = [pa.FixedSizeListArray.from_arrays(part.cpu().numpy().ravel(), self.vector_width) for part in parts]
        return pa.chunked_array(lists, pa.list_(pa.float32(), self.vector_width))

    def _request(
        self,
        history: Sequence[Any] | None,
        user: Any,
        context: Mapping[str, Any] | None,
        time: Any,
        history_time: Sequence[Any] | None,
        event_features: Mapping[str, Sequence[Any]] | None,
        candidate_features: Mapping[str, Sequence[Any]] | None,
    ) -> dict[str, Any]:
        """Check one request's arguments, and return them under the names of a file's columns."""
        columns = self.featurizer.columns_of
        if isinstance(history, str):
            raise QuorankError("history and candidates must be lists of ids, not text")
        if (history is None) == (self.featurizer.log is None):
            raise QuorankError("give a history, or else load the ranker with a log and give None")
        if history is None and (event_features or history_time is not None):
            raise QuorankError(
                "the ranker's log gives the events' times and features; leave out history_time and event_features"
            )
        request = {str(self.featurizer.schema.time): plain_value(time), HISTORY_TIME: history_time}
        given = (
            ("request", "", context),
            ("event", "history_", event_features),
            ("candidate", "candidate_", candidate_features),
        )
        for scope, prefix, values in given:
            for name, own in values.items() if values else ():
                if name not in columns[scope]:
                    kind = "context" if scope == "request" else scope
                    raise QuorankError(f"the model has no {kind} column {name!r}; it has {columns[scope]}")
                request[prefix + name] = own
        request[HISTORY], request[USER_ID] = None if history is None else _listed(history), plain_value(user)
        return request


def _listed(ids: Any) -> list[Any]:
    """A list that begins with a plain id is most likely all plain, and looking it up finds out."""
    return ids if type(ids) is list and ids and type(ids[0]) in (int, str) else plain_values(ids)


def _users_of(requests: pa.Table) -> dict[str, Cells]:
    return {USER_ID: requests[USER_ID]} if USER_ID in requests.column_names else {}


def _best_first(scores: np.ndarray) -> np.ndarray:
    """Argsort each row stably, as a plain sort of keys that hold score and index, which NumPy vectorises."""
    bits = (0 - np.fmax(scores, -np.inf)).view(np.int32)
    # The bits of negative floats are in reverse order.
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(scores.shape[1])
    keys.sort(1)
    return keys & 0xFFFFFFFF
