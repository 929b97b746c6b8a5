"""Give a prepared log's requests the indices of a model that was trained on other data."""

from dataclasses import replace

import numpy as np

from ...data.catalogue import Catalogue
from ...data.dataset import Dataset
from ...data.errors import QuorankError
from ...data.features.kinds import kind_of
from ...data.featurizer.ids import ids_by_index
from ...data.jagged import Jagged
from ...data.requests import NUMBERS, PADDING, STATISTICS, TARGETS, Requests, Values
from ...data.schema import ITEM, USER, Feature, Scope
from ...data.vocabulary import UNKNOWN
from .contender import Contender

_SCOPES: tuple[Scope, ...] = ("request", "event", "candidate")
_FITTED_STATISTICS = {"families", "signals", "half_lives", "never", "knots"}


def index_map(source: Catalogue, target: Catalogue, feature: str) -> np.ndarray:
    """Map each index of a feature in one catalogue to that of the same id in another, or to the unknown one."""
    return target.vocabulary(feature).encode(ids_by_index(source.vocabulary(feature)))


class Translation:
    """A translation makes unknown to a model whatever its vocabularies lack, as ranking would."""

    def __init__(self, data: Dataset, model: Contender) -> None:
        """Refuse data whose numbers were encoded in another way, since its requests no longer hold them."""
        self._data, self._model, self._schema = data, model, model.spec.schema
        features = [feature for scope in _SCOPES for feature in self._schema.of(scope)]
        for feature in features:
            if not self._is_alike(feature):
                raise self._unlike(f"its feature {feature.column!r}")
        if ours := self._schema.statistics:
            theirs = data.schema.statistics
            if not theirs or ours.model_dump(include=_FITTED_STATISTICS) != theirs.model_dump(
                include=_FITTED_STATISTICS
            ):
                raise self._unlike("its history statistics")
        names = [ITEM, USER, *(feature.name for feature in features if kind_of(feature.kind).has_vocabulary)]
        self._maps = {name: self._map(name) for name in names}

    def _map(self, name: str) -> np.ndarray:
        data, model = self._data, self._model
        if not model.came_before(data):
            return index_map(data.catalogue, model.catalogue, name)
        indices = np.arange(data.schema.feature(name).size, dtype=np.int32)
        indices[self._schema.feature(name).size :] = UNKNOWN
        return indices

    def _is_alike(self, feature: Feature) -> bool:
        theirs, basis = self._data.catalogue.features.get(feature.name), f"{feature.name}.basis"
        if theirs is None or theirs.model_copy(update={"size": feature.size}) != feature:
            return False
        return not feature.width or np.array_equal(
            self._data.catalogue.array(basis), self._model.catalogue.array(basis)
        )

    def _unlike(self, what: str) -> QuorankError:
        return QuorankError(
            f"{self._data.folder} does not encode {what} as {self._model.path} was trained to read; "
            "give data that was appended to that model's, or a file with --requests"
        )

    def __call__(self, requests: Requests) -> Requests:
        items, events = self._maps[ITEM], requests.user_events
        return replace(
            requests,
            sequences=replace(requests.sequences, values=items[requests.sequences.values]),
            user=self._maps[USER][requests.user],
            candidates=np.where(requests.candidates == PADDING, np.int32(PADDING), items[requests.candidates]),
            features={scope: self._values(scope, values) for scope, values in requests.features.items()},
            user_events=events and events._replace(items=items[events.items]),
        )

    def _values(self, scope: Scope, stored: Values) -> Values:
        features = self._schema.of(scope)
        kept = [STATISTICS, *TARGETS, *(feature.vector_key for feature in features)]
        values = {key: stored[key] for key in kept if key in stored}
        for feature in features:
            cells: Jagged = stored[feature.key]
            if feature.name in self._maps:
                cells = replace(cells, values=self._maps[feature.name][cells.values])
            values[feature.key] = cells.keep(cells.values != UNKNOWN).fill_empty(UNKNOWN) if feature.multi else cells
        owners = [feature.name for feature in self._data.schema.of(scope) for _ in range(feature.numbers)]
        if columns := [owners.index(feature.name) + n for feature in features for n in range(feature.numbers)]:
            values[NUMBERS] = stored[NUMBERS].take(columns, 1)
        return values
