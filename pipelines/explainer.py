"""Explain an exported model's scores: the features and the past events that moved each most."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ..data.errors import QuorankError
from ..data.featurizer.ids import as_integers, ids_by_index
from ..data.io.cells import CANDIDATES
from ..data.requests import RequestSet, nested
from ..data.schema import ITEM
from .explanation.effects import MOST_EVENTS, Effects
from .serving.exported_model import Blend, ExportedModel

if TYPE_CHECKING:
    from .runtime.world import World

_ROUNDING = 1e-5
"""An effect below this share of the largest is taken for none."""
_STRONGEST = np.dtype([("which", np.int32), ("effect", np.float32), ("item", np.int32)])


def require_explained(top: int) -> None:
    """Refuse a number of causes to give that is out of bounds."""
    if isinstance(top, bool) or not isinstance(top, Integral) or not 1 <= top <= MOST_EVENTS:
        raise QuorankError(f"--explain-top is {top!r}; it must be a whole number from 1 to {MOST_EVENTS}")


def _table_of(rows: pa.Table | pa.RecordBatch | Sequence[Mapping[str, Any]]) -> pa.Table:
    """A dictionary may leave out its empty cells."""
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return pa.table(rows)
    if not isinstance(rows, Sequence) or not all(isinstance(row, Mapping) for row in rows):
        raise QuorankError("give the requests to explain as a list of dictionaries, or as an Arrow table")
    try:
        return pa.table({name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))})
    except (pa.ArrowException, OverflowError) as error:
        raise QuorankError(f"each column's values must be of one type, and integers of 64 bits: {error}") from error


class Explainer:
    """An explainer tells why a `Ranker` or a `TableRanker` gave its scores. Keep one for many calls."""

    def __init__(self, model: ExportedModel) -> None:
        self._model, self._effects = model, Effects(model)
        self._names = pa.array([cause.name for cause in self._effects.causes])

    def explain(
        self,
        requests: pa.Table | pa.RecordBatch | Sequence[Mapping[str, Any]],
        top: int = 5,
        adapter: bool = True,
        world: World | None = None,
        *,
        blend: Blend | None = None,
    ) -> pa.Table:
        """Return `features`, and for a log `events`, for each row of what `rank` would take as a file.

        A candidate's are lists of at most `top`, strongest first: of `name` and `effect`, and of `item_id`, `back` and
        `effect`. A row that lists `candidates` has such a list for each. The ranks of a `world` share the work, and
        must all be given the same rows.
        """
        require_explained(top)
        table, featurizer = _table_of(requests), self._model.featurizer
        listed = featurizer.schema.has_history and CANDIDATES in table.column_names
        strongest, sizes = np.zeros((2, 0, top), _STRONGEST), np.zeros(0, np.int64)
        if len(table) and listed:
            encoded, places = featurizer.placed_lists(table)
            strongest, sizes = self._strongest(encoded, top, adapter, blend, world)[:, places.values], places.lengths
        elif len(table):
            encoded, rows = featurizer.rows(table)
            strongest = np.zeros((2, len(table), top), _STRONGEST)
            strongest[:, rows] = self._strongest(encoded, top, adapter, blend, world)
            strongest = strongest[:, featurizer.first_rows(table)]
        columns = self._columns(*strongest)
        return pa.table({name: nested(own, sizes) if listed else own for name, own in columns.items()})

    def _strongest(
        self, requests: RequestSet, top: int, adapter: bool, blend: Blend | None, world: World | None
    ) -> np.ndarray:
        """Return [2, candidates, top]: the strongest features, and the strongest events."""
        result, order = np.zeros((2, len(requests.labels), top), _STRONGEST), partial(self._model.blended, blend=blend)
        share = (world.rank, world.ranks) if world else ()
        for chosen in filter(len, requests.batches(self._effects.batch_size, *share)):
            batch, candidates = requests.take(chosen, self._model.manifest.spec.max_history)
            both = self._effects(batch, adapter, order)
            noise = _ROUNDING * np.maximum(*(abs(effects).max(1, keepdims=True, initial=0) for effects in both))
            for own, effects in zip(result, both, strict=True):
                effects = np.where(abs(effects) > noise, effects, 0)
                which = np.argsort(-abs(effects), 1, kind="stable")[:, :top]
                own["which"][candidates, : which.shape[1]] = which
                own["effect"][candidates, : which.shape[1]] = np.take_along_axis(effects, which, 1)
            if len(events := batch.sequences.values):
                latest = batch.sequences.offsets[1:].repeat(requests.candidates.lengths[chosen]) - 1
                result["item"][1, candidates] = events.take(
                    latest[:, None] - result["which"][1, candidates], mode="clip"
                )
        # Each rank leaves zeros where another has the answer.
        return np.bitwise_or.reduce(world.gather(result.view(np.int32))).view(_STRONGEST) if world else result

    def _columns(self, features: np.ndarray, events: np.ndarray) -> dict[str, pa.Array]:
        def lists(strongest: np.ndarray, **fields: pa.Array) -> pa.Array:
            found = strongest["effect"] != 0
            arrays = [*fields.values(), pa.array(strongest["effect"][found])]
            return nested(pa.StructArray.from_arrays(arrays, [*fields, "effect"]), found.sum(1))

        columns = {"features": lists(features, name=self._names.take(features["which"][features["effect"] != 0]))}
        if self._model.featurizer.schema.has_history:
            found = events[events["effect"] != 0]
            items = self._ids.take(np.ascontiguousarray(found["item"]))
            columns["events"] = lists(events, item_id=items, back=pa.array(found["which"] + 1))
        return columns

    @cached_property
    def _ids(self) -> pa.Array:
        ids = ids_by_index(self._model.catalogue.vocabulary(ITEM))
        return ids if self._model.manifest.text_ids else as_integers(ids)
