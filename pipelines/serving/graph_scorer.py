"""Score by the graphs that were traced from an export's model, in onnxruntime. Imports no torch."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
import onnxruntime

from ...data.requests import PADDING, Requests, RequestSet
from ...data.schema import ITEM
from ...data.threads import torch_threads
from ...data.vocabulary import UNKNOWN
from ...modules.spec import ModelSpec
from .graph_file import ADAPTED, BASE, OF_ITEMS, USERS, Graph
from .graph_inputs import CANDIDATES, HISTORY, ITEMS, feature_inputs, graph_inputs, shown_candidates
from .stored_model import StoredModel

_CACHE_BYTES = 256 << 20
_ITEMS_AT_ONCE = 1024
_POSITIONS_AT_ONCE = 1 << 11
"""A batch has about so many events and candidates, which then stay in a processor's cache."""
_ABSENT = -2


def requests_at_once(spec: ModelSpec, candidates: int) -> int:
    """Say how many requests of so many candidates a graph scores at once."""
    return max(_POSITIONS_AT_ONCE // (candidates + (spec.max_history if spec.schema.has_history else 0)), 1)


class _Session:
    """A session runs one graph on the calling thread. It reads the export's tables where they are."""

    def __init__(self, graph: Graph, stored: StoredModel) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._constants = [onnxruntime.OrtValue.ortvalue_from_numpy(stored.array(name)) for name in graph.constants]
        options.add_external_initializers(graph.constants, self._constants)
        self._session = onnxruntime.InferenceSession(graph.onnx, options, ["CPUExecutionProvider"])
        inputs = [value.name for value in self._session.get_inputs()]
        self._arrays = {name: stored.array(name) for name in inputs if stored.has_array(name)}
        self._inputs = [name for name in inputs if name not in self._arrays]
        self.outputs = [value.name for value in self._session.get_outputs()]
        # The public `run` checks every input in Python first, which the runtime then does again.
        self._run = cast(Any, self._session)._sess.run

    def __call__(self, given: Mapping[str, np.ndarray]) -> Any:
        return self._run(self.outputs, {name: given[name] for name in self._inputs} | self._arrays, None)


class _Held(NamedTuple):
    slots: np.ndarray
    """Each item's row. One more entry at the end maps padding to padding."""
    rows: dict[str, np.ndarray]


class _ItemRows:
    """This cache holds all that depends on an item alone. It takes memory as it fills, and starts over when full.

    Threads may share it, since a row never changes once an item has it.
    """

    def __init__(self, compute: Callable[[np.ndarray], dict[str, np.ndarray]], items: int) -> None:
        self._compute, self._items, self._lock = compute, items, threading.Lock()
        self._unknown = compute(np.array([UNKNOWN]))
        self._start(0)

    def _start(self, least: int) -> None:
        """The unknown item takes row 0, by which a model tells it from the others."""
        size = min(self._items, max(_CACHE_BYTES // sum(own.nbytes for own in self._unknown.values()), least + 1))
        rows = {name: np.empty((size, own.shape[1]), own.dtype) for name, own in self._unknown.items()}
        for name, own in self._unknown.items():
            rows[name][:1] = own
        slots = np.full(self._items + 1, _ABSENT, np.int32)
        slots[UNKNOWN], slots[PADDING] = 0, PADDING
        self._held, self._used, self._size = _Held(slots, rows), 1, size

    def __call__(self, history: np.ndarray, candidates: np.ndarray) -> dict[str, np.ndarray]:
        """Return the rows by name, and where the items of the histories and the candidates are among them."""
        items, held = np.concatenate([history, candidates], None), self._held
        slots = held.slots.take(items)
        if slots[slots.argmin()] == _ABSENT:
            held = self._with(items)
            slots = held.slots.take(items)
        past, offered = slots[: history.size].reshape(history.shape), slots[history.size :].reshape(candidates.shape)
        return held.rows | {HISTORY: past, CANDIDATES: offered}

    def _with(self, items: np.ndarray) -> _Held:
        with self._lock:
            new = np.unique(items[self._held.slots[items] == _ABSENT]).astype(np.int64)
            if self._used + len(new) > self._size:
                new = np.unique(items[items > UNKNOWN]).astype(np.int64)
                self._start(len(new))
            for start in range(0, len(new), _ITEMS_AT_ONCE):
                part = new[start : start + _ITEMS_AT_ONCE]
                for name, own in self._compute(part).items():
                    self._held.rows[name][self._used : self._used + len(part)] = own
                self._held.slots[part] = np.arange(self._used, self._used + len(part))
                self._used += len(part)
            return self._held


class GraphScorer:
    """A graph scorer gives the scores of a `Scorer`, with far less work for each call. Threads may share one."""

    def __init__(self, graphs: Mapping[str, Graph], stored: StoredModel) -> None:
        self.spec, self._graphs, self._stored = stored.spec, graphs, stored
        self._features, self._has_history = feature_inputs(stored.spec), stored.spec.schema.has_history
        self._item_rows: _ItemRows | None = None
        self._adapted = _Session(graphs.get(ADAPTED) or graphs[BASE], stored)
        if OF_ITEMS in graphs:
            session = _Session(graphs[OF_ITEMS], stored)

            def compute(items: np.ndarray) -> dict[str, np.ndarray]:
                return dict(zip(session.outputs, session({ITEMS: items}), strict=True))

            self._item_rows = _ItemRows(compute, stored.catalogue.features[ITEM].size)

    @cached_property
    def _base(self) -> _Session:
        return _Session(self._graphs[BASE], self._stored) if ADAPTED in self._graphs else self._adapted

    @cached_property
    def _users(self) -> _Session:
        return _Session(self._graphs[USERS], self._stored)

    def _inputs(self, requests: Requests) -> dict[str, np.ndarray]:
        inputs = graph_inputs(requests, self._features, self._has_history)
        if self._item_rows is not None:
            inputs |= self._item_rows(inputs[HISTORY], inputs[CANDIDATES])
        return inputs

    def user_vectors(self, requests: Requests) -> np.ndarray:
        """Return the [requests, width] vectors of a model that retrieves."""
        return self._users(self._inputs(requests))[0]

    def score(self, requests: Requests, adapt: bool) -> np.ndarray:
        """Return the [candidates, objectives] scores of every candidate, request after request."""
        (scores,) = (self._adapted if adapt else self._base)(self._inputs(requests))
        shown = shown_candidates(requests)
        return scores.reshape(-1, scores.shape[2]) if shown is None else scores[shown]

    def score_all(self, requests: RequestSet, adapt: bool, rank: int = 0, ranks: int = 1) -> np.ndarray:
        """Score any number of requests in batches, on as many threads as are allowed. Other ranks' shares get 0."""
        scores = np.zeros((len(requests.labels), len(self.spec.schema.objectives)))

        def score(chosen: np.ndarray) -> None:
            batch, candidates = requests.take(chosen, self.spec.max_history)
            scores[candidates] = self.score(batch, adapt)

        batches = list(filter(len, requests.batches(partial(requests_at_once, self.spec), rank, ranks)))
        if len(batches) < 2 or (threads := torch_threads()) == 1:
            list(map(score, batches))
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(score, batches))
        return scores
