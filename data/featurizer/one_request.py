"""One request of Python values, featurised as the one row of a table would be, but without Arrow where that can be."""

import datetime as dt
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..features.buckets import NumberReader
from ..features.columns import id_keys
from ..features.kinds import encode_feature
from ..io.cells import CANDIDATES
from ..io.plain_times import microseconds_of
from ..io.source import plain
from ..io.times import few_dates, same_units
from ..jagged import Jagged
from ..requests import NUMBERS, STATISTICS, Requests, Values, nested
from ..schema import GAP, ITEM, USER, Feature, LogFormat, Scope
from ..tally import add_to
from .encoder import matches_of
from .featurizer import Featurizer
from .histories import HISTORY, HISTORY_TIME, USER_ID
from .ids import id_array
from .remembered import Remembered, cells_of, plain_keys, plain_numbers, remembering
from .values import plain_value, plain_values, require_list

_ZERO = np.zeros(1, np.int32)
_EMPTY = -1
"""Stands for the index of an empty cell, which is not counted as an unknown value."""


class Featurized(NamedTuple):
    """This is one request, ready to be scored."""

    requests: Requests
    candidates: list[Any]
    """As they were given."""
    places: np.ndarray | None = None
    """Which of the request's candidates each given one became, since an item that is repeated is scored once."""

    def as_given(self, scores: np.ndarray) -> np.ndarray:
        """Map the scores of the request's candidates to those of the given ones."""
        return scores if self.places is None else scores[self.places]


class OneRequest:
    """This featurises a mapping that has the names of a file's columns. Threads may share it."""

    def __init__(self, featurizer: Featurizer) -> None:
        self._featurizer, self._encoder, self._schema = featurizer, featurizer.encoder, featurizer.schema
        self._item, self._user = self._schema.feature(ITEM), self._schema.feature(USER)
        self._item_keys = Remembered(partial(self._keys, self._item), np.uint64)
        self._user_key = remembering(lambda user: self._keys(self._user, [user])[0])
        self._user_index = remembering(lambda user: int(self._encoder.users.afresh([user], USER_ID)[0]))
        self._says_none = Remembered(self._are_words_for_none, np.bool_)
        features = [*self._encoder.features["request"], *self._encoder.features["candidate"]]
        self._numeric = {f.name: NumberReader(f.edges, f.knots) for f in features if f.kind == "numeric"}
        self._categorical = {
            f.name: Remembered(partial(self._categories, f), np.int32) for f in features if f.kind == "categorical"
        }
        self._lists = [f"candidate_{column}" for column in self._encoder.columns_of["candidate"]]

    def __call__(self, request: Mapping[str, Any]) -> Featurized:
        """Featurise a request for ranking. A context column that is left out is empty."""
        candidates = request.get(CANDIDATES)
        if type(candidates) is list and candidates and (requests := self.quickly(request)):
            return Featurized(requests, candidates)
        every, places = self._featurizer.placed_lists(self.as_table(request))
        requests = every.take(np.zeros(1, np.int64), self._featurizer.max_history)[0]
        return Featurized(requests, plain_values(() if candidates is None else candidates), places.values)

    def as_table(self, request: Mapping[str, Any]) -> pa.Table:
        """Make a table of one row. An empty history needs no lists beside it."""
        featurizer, columns = self._featurizer, {}
        lists = featurizer.list_columns(as_rows=False, timed=request.get(HISTORY_TIME) is not None)
        for name, beside in lists.items():
            if (values := request.get(name)) is not None:
                require_list(values, name, *(["of ids"] if name == beside else []))
                values = plain_values(values)
                cells = id_array(values) if name == beside else cells_of(values, name)
                columns[name] = nested(cells, np.array([len(values)]))
            elif beside in columns and not len(columns[beside].values):
                columns[name] = pa.array([[]])
        for name in (*featurizer.columns_of["request"], str(self._schema.time)):
            columns[name] = cells_of([plain_value(request.get(name))], name)
        if user := next((name for name in (USER_ID, self._user.column) if name in request), None):
            columns[USER_ID] = id_array([plain_value(request[user])])
        return pa.table(columns)

    def quickly(self, request: Mapping[str, Any]) -> Requests | None:
        """Featurise a request that needs none of a table's rules, or else count nothing and return None.

        A request for recommendations has no candidates.
        """
        featurizer, encoder, logged = self._featurizer, self._encoder, self._featurizer.logged
        history, user, candidates = request.get(HISTORY), request.get(USER_ID), request.get(CANDIDATES, [])
        if not self._is_plain(request, len(candidates)):
            return None
        log = featurizer.log
        moment = np.inf if log is None else _moment(request.get(str(self._schema.time)), log.format)
        items = encoder.items(candidates, CANDIDATES)
        keys = self._item_keys(candidates) if self._schema.statistics else None
        if moment is None or self._repeats(items, candidates, keys):
            return None
        users = None if user is None else np.array([self._user_index(user)], np.int32)
        features: dict[Scope, Values] = {"event": {}, "candidate": self._encode("candidate", request, None)}
        if logged is None:
            assert history is not None
            recent = encoder.items(history[-featurizer.max_history :], HISTORY)
            offsets, past_events = np.array([0, len(recent)]), np.array([len(history)])
            features["request"], past = self._encode("request", request, None), None
        else:
            histories = logged.one(self._user_key(user), moment)
            recent, offsets, past_events = (
                histories.sequences.values,
                histories.sequences.offsets,
                histories.past_events,
            )
            add_to(featurizer.tally, f"unknown times in column {self._schema.time!r}", moment == np.inf)
            gaps = histories.gaps
            if gaps is not None and moment == np.inf and len(recent):
                gaps = np.array([featurizer.usual_gap])
            features |= {"event": histories.values, "request": self._encode("request", request, gaps)}
            past = histories.past
        # This refuses too many candidates, so it comes before the work on each.
        featurizer.count(users, recent, offsets[1:], items, len(items))
        if past is not None and keys is not None:
            features["candidate"][STATISTICS] = featurizer.statistics.one(
                past, moment, keys, items, features["request"], featurizer.tally
            )
        user_index, labels = _ZERO if users is None else users, np.zeros((1, len(items)), np.int8)
        return Requests(
            Jagged(recent, offsets), _ZERO, offsets[1:], user_index, items[None], labels, _ZERO, past_events, features
        )

    def seen(self, request: Mapping[str, Any]) -> np.ndarray:
        """Return the items of the whole history of a request that `quickly` has taken."""
        log, logged = self._featurizer.log, self._featurizer.logged
        if log is None or logged is None:
            return self._encoder.items(request[HISTORY], HISTORY)
        moment = _moment(request.get(str(self._schema.time)), log.format)
        assert moment is not None
        return logged.items_before(self._user_key(request[USER_ID]), moment)

    def _is_plain(self, request: Mapping[str, Any], candidates: int) -> bool:
        """Tell whether it has all that it needs, as lists, and carries no times, which have many rules."""
        featurizer = self._featurizer
        if featurizer.log is None:
            if featurizer.reads_time or type(request.get(HISTORY)) is not list or request.get(HISTORY_TIME) is not None:
                return False
            if self._encoder.features["event"]:
                return False
        if USER_ID not in request:
            if featurizer.needs_user or featurizer.log is not None or self._user.column in request:
                return False
        elif self._schema.missing and self._says_none([request[USER_ID]])[0]:
            return False
        return all(type(values := request.get(name)) is list and len(values) == candidates for name in self._lists)

    def _repeats(self, items: np.ndarray, ids: list[Any], keys: np.ndarray | None) -> bool:
        # Unknown items share an index, and only their keys tell them apart.
        return _any_equal(items) and _any_equal(self._item_keys(ids) if keys is None else keys)

    def _keys(self, feature: Feature, ids: list[Any]) -> np.ndarray:
        keys = plain_keys([str(own) if type(own) is int else own for own in ids], exact=True)
        return id_keys(id_array(ids), feature) if keys is None else keys

    def _are_words_for_none(self, ids: list[Any]) -> np.ndarray:
        cells = id_array(ids)
        return np.asarray(plain(cells, self._schema.missing).is_null()) & np.asarray(cells.is_valid())

    def _cells(self, feature: Feature, values: Sequence[Any]) -> pa.Array:
        cells = cells_of(plain_values(values), feature.column)
        return plain(cells, self._schema.missing) if self._schema.missing else cells

    def _categories(self, feature: Feature, values: list[Any]) -> np.ndarray:
        cells = self._cells(feature, values)
        indices = encode_feature(feature, cells, self._featurizer.catalogue).indices
        return np.where(matches_of(feature, cells, indices)[0], indices.values, _EMPTY)

    def _encode(self, scope: Scope, request: Mapping[str, Any], gaps: np.ndarray | None) -> Values:
        """Do as `CellEncoder.encode` does."""
        encoded, numbers = {}, []
        for feature in self._encoder.features[scope]:
            column = feature.column
            values = [request.get(column)] if scope == "request" else request[f"candidate_{column}"]
            if categories := self._categorical.get(feature.name):
                indices = categories(values)
                empty = int(np.count_nonzero(indices == _EMPTY))
                self._encoder.count(scope, column, len(values) - empty, int(np.count_nonzero(indices)) - empty)
                encoded[feature.key] = Jagged.singles(np.maximum(indices, 0) if empty else indices)
                continue
            reader = self._numeric.get(feature.name)
            floats = gaps if column == GAP else plain_numbers(values) if reader and not self._schema.missing else None
            if reader is None or floats is None:
                own = self._encoder.encode_one(feature, self._cells(feature, values))
                numbers += [own.pop(NUMBERS)] if NUMBERS in own else []
                encoded |= own
                continue
            indices = reader.buckets(floats)
            encoded[feature.key] = Jagged.singles(indices)
            if feature.knots:
                numbers.append(np.where(indices, reader.ranks(floats), 0)[:, None])
        return encoded | {NUMBERS: np.concatenate(numbers, 1, dtype=np.float32)} if numbers else encoded


def _any_equal(values: np.ndarray) -> bool:
    ordered = values.copy()
    ordered.sort()
    return bool(np.count_nonzero(ordered[1:] == ordered[:-1]))


def _moment(time: Any, known: LogFormat) -> float | None:
    """Read a request's time, which is infinite if it has none. Return None unless it plainly has the log's units."""
    usual = known.request_reading or known.reading
    if time is None:
        return np.inf
    if type(time) in (int, float):
        plain = known.dates is not True and "%" not in (usual or "") and abs(time) < 1 << 62
        return time if plain and same_units(abs(time), known.latest or abs(time)) else None
    if known.dates is False:
        return None
    if type(time) is str:
        return found[0][0] if (found := few_dates([time], usual)) else None
    return microseconds_of(time) if type(time) is dt.datetime else None
