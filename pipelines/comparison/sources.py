"""The requests of a comparison, as each of its models reads them: from a prepared log or table, or from a file."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...data.dataset import TEST, TRAIN, VALIDATION, Dataset
from ...data.errors import QuorankError
from ...data.features.columns import read_labels, read_values
from ...data.features.packed import PackedEncoder
from ...data.features.targets import target_values
from ...data.featurizer.event_log import read_request_times
from ...data.featurizer.featurizer import Featurizer
from ...data.featurizer.histories import USER_ID
from ...data.featurizer.request_file import RequestFile
from ...data.loading.stream import held_out_stream
from ...data.requests import MAX_SOURCES, WEIGHT, Requests, RequestSet, take_values
from ...data.schema import USER, Schema
from ...data.settings import MAX_HISTORY, RequestFormat
from ..evaluation.catalogue import EVALUATED_PAIRS, affordable_requests
from ..evaluation.files import labelled_parts, slice_labels
from .contender import Contender
from .leaks import UserRows, begin_alike, column_store, copies_of_training_rows, read_columns
from .translation import Translation, index_map

HeldOutSplit = Literal["validation", "test"]
_CODES = {"validation": VALIDATION, "test": TEST}
Batches = Iterator[tuple[Requests, np.ndarray]]
"""Batches with each request's key. Sorted stably by their keys, the requests are the same for every model."""


class RequestSource:
    """A source gives every model the same requests, each in its own indices."""

    name: str
    keys: np.ndarray
    """Those of the rows that are judged."""
    slices: Mapping[str, np.ndarray] = {}
    """By kind of slice, the label of each key."""
    on_catalogue: float = np.inf
    """About so many of the first requests are judged among all items too."""

    def batches(self, model: Contender) -> Batches:
        """Yield all requests, with their `user_events` if the model retrieves."""
        raise NotImplementedError

    def trained_on(self, model: Contender) -> np.ndarray | str:
        """Mark the keys of the requests that a model has trained on, or say why that cannot be told."""
        raise NotImplementedError


def _batches(requests: RequestSet, keys: np.ndarray, model: Contender) -> Batches:
    for chosen in requests.batches(model.batch_size):
        yield requests.take(chosen, model.spec.max_history, model.spec.retrieves)[0], keys[chosen]


def _no_data(model: Contender) -> str:
    if model.manifest.trained_on is None:
        return "it does not record its training data; export its run again"
    return f"its training data, {model.manifest.trained_on.data.name}, was not found; give its run in its place"


class LogSplit(RequestSource):
    """This is a held-out split of a prepared log. A request's key is its user."""

    def __init__(self, data: Dataset, split: HeldOutSplit, models: Sequence[Contender]) -> None:
        self.name, self._data = f"{split} split of {data.folder}", data
        self._split: HeldOutSplit = split
        self.on_catalogue = affordable_requests(data, EVALUATED_PAIRS)
        self._translations = {model: Translation(data, model) for model in models}
        self._size = min(model.batch_size(data.manifest.most_candidates) for model in models)
        self._rows = UserRows.read(data, _CODES[split])
        self.keys = np.repeat(np.arange(len(self._rows.sizes)), self._rows.sizes)

    def batches(self, model: Contender) -> Batches:
        spec, sources = model.spec, np.array(self._data.manifest.sources or ["all"])
        stream = held_out_stream(self._data, self._split, spec.max_history, self._size, user_events=spec.retrieves)
        for requests in map(stream.requests, range(stream.steps_per_epoch)):
            yield replace(self._translations[model](requests), source=sources[requests.source]), requests.user

    def trained_on(self, model: Contender) -> np.ndarray | str:
        data, first = self._data, self._rows.first
        # Appending never holds out what the earlier data trained on.
        if model.came_before(data):
            return np.zeros(len(first), bool)
        if (trained := model.training_data) is None:
            return _no_data(model)
        users, rows = index_map(data.catalogue, trained.catalogue, USER), UserRows.read(trained, TRAIN)
        at_once = rows.last[users] == first
        if data.schema.log and not data.schema.log.simultaneous:
            # Events of one time follow each other, so only their number tells how far training went.
            at_once &= rows.sizes[users] > sum(UserRows.read(data, code).sizes for code in range(_CODES[self._split]))
        return (rows.last[users] > first) | at_once


class TableSplit(RequestSource):
    """This is a held-out split of a prepared table. A request's key is its first row.

    Each preparation fits its own buckets, so each model encodes the cleaned columns afresh.
    """

    def __init__(self, data: Dataset, split: HeldOutSplit, models: Sequence[Contender]) -> None:
        self.name, self._data, self._store = f"{split} split of {data.folder}", data, column_store(data)
        self._column = partial(self._store.column, data.schema)
        self._request, rows = self._store.read("request"), np.flatnonzero(self._store.read("split") == _CODES[split])
        self.keys = rows[np.argsort(self._request[rows], kind="stable")]
        own = {(c.name, c.role, c.dates, c.codes, c.booleans) for c in data.schema.columns}
        for model in models:
            for c in map(model.spec.schema.column, read_columns(model.spec.schema)):
                if (c.name, c.role, c.dates, c.codes, c.booleans) not in own:
                    raise QuorankError(
                        f"{data.folder} does not hold column {c.name!r} as {model.path} was trained to read it; "
                        "give data that was appended to that model's, or a file with --requests"
                    )

    def batches(self, model: Contender) -> Batches:
        schema, store, rows = model.spec.schema, self._store, self.keys
        read = np.sort(rows)
        if schema.temporal:
            # A row's statistics count earlier rows that are not held out, and that the model may not carry.
            times, window = self._column(str(schema.time)), max(own.window or 0 for own in schema.temporal)
            read = np.flatnonzero(times >= times[rows].min() - window)
        encoder = PackedEncoder(schema, model.catalogue, Counter())
        values = take_values(encoder.encode(cache(lambda name: self._column(name).take(read))), read.searchsorted(rows))
        further = [store.read(f"label{number}")[rows] for number in range(1, len(self._data.schema.objectives))]
        values |= target_values(further, store.read(WEIGHT)[rows] if self._data.schema.weight else None, None)
        _, firsts, sizes = np.unique(self._request[rows], return_index=True, return_counts=True)
        return _batches(RequestSet.without_history(sizes, store.read("label")[rows], values), rows[firsts], model)

    def trained_on(self, model: Contender) -> np.ndarray | str:
        marked = np.zeros(len(self._request), bool)
        if model.came_before(self._data):
            return marked
        if (trained := model.training_data) is None:
            return _no_data(model)
        if begin_alike(trained, self._column):
            training = column_store(trained).read("split")[: len(marked)] == TRAIN
            marked[: len(training)] = training
        else:
            rows = np.sort(self.keys)
            marked[rows] = copies_of_training_rows(trained, lambda name: self._column(name).take(rows))
        return marked


class LabelledFile(RequestSource):
    """This is a user's file of labelled requests. A request's key is its first row."""

    def __init__(
        self, location: str | Path, options: RequestFormat, by: str | None, judged: Schema, models: Sequence[Contender]
    ) -> None:
        # A model of a plain log knows no name for the labels, groups or weights of logged requests.
        logged = next((m.spec.schema for m in models if m.spec.schema.objective.loss != "listwise"), judged)
        weight = next(filter(None, (model.spec.schema.weight for model in models)), None)
        self._readers: dict[Contender, tuple[RequestFile, Featurizer]] = {}
        for model in models:
            spec, own = model.spec, model.spec.schema
            objectives = (logged if own.objective.loss == "listwise" else own).objectives[: len(judged.objectives)]
            schema = own.model_copy(update={"objectives": objectives, "group": judged.group, "weight": weight})
            # What a user has seen is left out of the catalogue however far back it is.
            history = MAX_HISTORY if spec.retrieves else spec.max_history
            featurizer = Featurizer(schema, model.catalogue, history, spec.needs_user)
            file = RequestFile(location, schema, options)
            file.open_for(featurizer, labelled=True)
            self._readers[model] = file, featurizer
        source = self._readers[models[0]][0].source
        self.name, column = source.location, source.require(by, "--by") if by else source.columns[0]
        self.keys = np.arange(sum(map(len, source.batches([column]))))
        if by:
            self.slices = {by: slice_labels(source.read([column])[column], by)}
            if len(np.unique(self.slices[by])) > MAX_SOURCES:
                raise QuorankError(f"--by {by}: the column has over {MAX_SOURCES} values; slice by a coarser one")

    def batches(self, model: Contender) -> Batches:
        for requests, rows in labelled_parts(*self._readers[model]):
            yield from _batches(requests, rows, model)

    def trained_on(self, model: Contender) -> np.ndarray | str:
        if (trained := model.training_data) is None:
            return _no_data(model)
        file, featurizer = self._readers[model]
        schema, source = featurizer.schema, file.source
        if schema.log is None:
            table = source.read([*read_columns(trained.schema), schema.objective.label])

            def column(name: str) -> Any:
                if name == schema.objective.label:
                    return read_labels(table[name], schema.objective)
                return read_values(table[name], schema.column(name), schema.separator)

            return copies_of_training_rows(trained, column)
        user, time = USER_ID if source.has(USER_ID) else schema.feature(USER).column, str(schema.time)
        if not (source.has(user) and source.has(time)):
            return f"that takes the columns {user!r} and {time!r}"
        table = source.read([user, time])
        try:
            times = np.asarray(read_request_times(table[time], time, schema.log, of_requests=True), np.float64)
        except QuorankError as error:  # A model that does not read times can still be judged.
            return str(error)
        return times <= UserRows.read(trained, TRAIN).last[featurizer.encoder.users(table[user], user)]
