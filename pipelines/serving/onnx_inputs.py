"""The inputs of `model.onnx`, for requests that the featurizer has encoded. Imports no torch."""

from collections.abc import Callable

import numpy as np

from ...data.requests import Requests
from ...data.schema import GAP, USER, Feature
from ...modules.spec import ModelSpec
from .graph_inputs import CANDIDATES, HISTORY, feature_inputs, graph_inputs, numbers_input

ADAPTER = "adapter"


def raw_numbers(spec: ModelSpec) -> list[Feature]:
    """List the context features that `model.onnx` takes as the numbers themselves.

    That is all of them, unless one is the time since the last event, which only the featurizer can find.
    """
    features = [feature for feature in spec.schema.of("request") if feature.numbers]
    return features if all(feature.knots and feature.column != GAP for feature in features) else []


def onnx_inputs(
    spec: ModelSpec, requests: Requests, adapter: bool, numbers: Callable[[str], np.ndarray]
) -> dict[str, np.ndarray]:
    """Lay requests out for `model.onnx`. `numbers` reads a numeric context column."""
    features, raw = feature_inputs(spec), raw_numbers(spec)
    padded = graph_inputs(requests, features, spec.schema.has_history)
    names = [CANDIDATES, *(own.name for own in features)]
    names += [name for name, needed in ((HISTORY, spec.schema.has_history), (USER, spec.needs_user)) if needed]
    inputs = {name: padded[name] if padded[name].dtype.kind == "f" else padded[name].astype(np.int64) for name in names}
    inputs |= {own.name: inputs[own.name][:, None] for own in features if own.scope == "request" and not own.cell}
    if raw:
        del inputs[numbers_input("request")]
    return inputs | {feature.name: numbers(feature.column) for feature in raw} | {ADAPTER: np.array(adapter)}
