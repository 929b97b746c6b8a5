"""Events and candidates as the history statistics see them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..catalogue import Catalogue
from ..requests import NUMBERS, Values
from ..schema import Schema, Scope, Statistics


class Subjects(NamedTuple):
    """Events, or the candidates to describe."""

    user: np.ndarray
    item: np.ndarray
    """64-bit keys of the real ids, so that an id which training never saw is still itself."""
    item_index: np.ndarray
    time: np.ndarray
    context: Mapping[str, np.ndarray]
    """By event feature that requests have too, an index in that feature's vocabulary."""

    def take(self, rows: np.ndarray) -> "Subjects":
        """Take the given rows."""
        context = {name: indices[rows] for name, indices in self.context.items()}
        return Subjects(self.user[rows], self.item[rows], self.item_index[rows], self.time[rows], context)


def context_translations(schema: Schema, catalogue: Catalogue) -> dict[str, tuple[str, np.ndarray]]:
    """For each event feature that requests have too, name theirs, and map its indices to those of the events."""
    translations = {}
    for name, of_request in schema.shared_context.items():
        theirs, translated = catalogue.vocabulary(of_request), np.zeros(catalogue.features[of_request].size, np.int32)
        translated[theirs.indices] = catalogue.vocabulary(name).encode(theirs.ids)
        translations[name] = of_request, translated
    return translations


def context_indices(schema: Schema, catalogue: Catalogue, scope: Scope, values: Values) -> dict[str, np.ndarray]:
    """Make `Subjects.context` from the features of events or of requests."""
    if scope == "event":
        return {name: values[name].values for name in schema.shared_context}
    translations = context_translations(schema, catalogue)
    return {name: translated[values[theirs].values] for name, (theirs, translated) in translations.items()}


def amounts_of(spec: Statistics, events: Values, count: int) -> np.ndarray:
    """Return what each event adds to the totals: a 1, and then each of its signals."""
    amounts = np.ones((count, 1 + len(spec.signals)), np.float32)
    for column, signal in enumerate(spec.signals, 1):
        if signal.number is None:
            amounts[:, column] = (events[signal.feature].values[:, None] == signal.indices).any(1)
        else:
            amounts[:, column] = events[NUMBERS][:, signal.number]
    return amounts
