"""Requests as the inputs of a graph. T is requests, L the most events of one, and C the most candidates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...data.jagged import Jagged, ranges
from ...data.requests import NUMBERS, PADDING, STATISTICS, Requests
from ...data.schema import PREFIXES, USER, Scope
from ...modules.spec import ModelSpec

ITEMS, HISTORY, LENGTHS, CANDIDATES = "items", "history", "lengths", "candidates"
_CARRIED: tuple[Scope, ...] = ("request", "event", "candidate")
"""Requests carry the features of these scopes. A graph looks those of items and users up itself."""


class FeatureInput(NamedTuple):
    """This is an input that is [T], [T, L] or [T, C] by its scope, and then has the `cell`'s dimensions."""

    name: str
    scope: Scope
    key: str
    """Where requests hold it."""
    dtype: type
    cell: tuple[int | None, ...]
    """None stands for any number of indices, padded with -1."""


def numbers_input(scope: Scope, key: str = NUMBERS) -> str:
    """Name the input that holds a scope's numbers, or its statistics."""
    return f"{PREFIXES[scope]}.{key}"


def feature_inputs(spec: ModelSpec) -> list[FeatureInput]:
    """List the inputs for the features that requests carry."""
    inputs, schema = {}, spec.schema
    packed = sum(feature.transform is not None and not feature.multi for feature in schema.features)
    for scope in _CARRIED:
        for feature in schema.of(scope):
            cell = (None,) if feature.multi else (packed,) if feature.transform else ()
            inputs[feature.key] = scope, feature.key, np.int32, cell
            if feature.width:
                inputs[feature.vector_key] = scope, feature.vector_key, np.float32, (feature.width,)
        if numbers := sum(feature.numbers for feature in schema.of(scope)):
            inputs[numbers_input(scope)] = scope, NUMBERS, np.float32, (numbers,)
    if schema.statistics:
        cell = (len(schema.statistics.knots),)
        inputs[numbers_input("candidate", STATISTICS)] = "candidate", STATISTICS, np.float32, cell
    return [FeatureInput(name, *rest) for name, rest in inputs.items()]


def shown_candidates(requests: Requests) -> np.ndarray | None:
    """Return the [T, C] mask of the candidates, or None if there is no padding."""
    candidates = requests.candidates
    return candidates != PADDING if PADDING in candidates[:, -1].tolist() else None


def graph_inputs(requests: Requests, features: Sequence[FeatureInput], has_history: bool) -> dict[str, np.ndarray]:
    """Pad requests. Their histories and candidates are vocabulary indices, followed by -1."""
    inputs: dict[str, np.ndarray] = {CANDIDATES: requests.candidates.astype(np.int32, copy=False)}
    masks: dict[Scope, np.ndarray | None] = {"candidate": shown_candidates(requests)}
    count, events = len(requests), slice(None)
    if has_history:
        sequences, end = requests.sequences, requests.end.astype(np.int64, copy=False)
        # A lone request needs no padding, unless its history is empty.
        if count > 1 or not 0 < end[0] == len(sequences.values):
            events = ranges(sequences.offsets[requests.sequence], end)
            masks["event"] = np.arange(end.max(initial=1)) < end[:, None]
        inputs[HISTORY] = _padded(sequences.values[events], count, masks.get("event"), PADDING)
        inputs[LENGTHS], inputs[USER] = end, requests.user.astype(np.int32, copy=False)
    for name, scope, key, dtype, cell in features:
        values = requests.features[scope][key]
        if isinstance(values, Jagged):
            values = values.padded(PADDING) if cell else values.values
        values = (values[events] if scope == "event" else values).astype(dtype, copy=False)
        inputs[name] = values if scope == "request" else _padded(values, count, masks.get(scope), 0)
    return inputs


def _padded(rows: np.ndarray, requests: int, mask: np.ndarray | None, fill: int) -> np.ndarray:
    if mask is None:
        return rows.reshape(requests, -1, *rows.shape[1:])
    padded = np.full((*mask.shape, *rows.shape[1:]), fill, rows.dtype)
    padded[mask] = rows
    return padded
