"""Altered copies of a batch of requests."""

from dataclasses import replace

import numpy as np

from ...data.jagged import Jagged
from ...data.requests import PADDING, Requests, RequestSet, take_values
from ...data.settings import MAX_HISTORY


def unpadded(requests: Requests) -> RequestSet:
    """Turn a batch back into a set, from which other batches can be taken."""
    mask = requests.candidates != PADDING
    return RequestSet(
        sequences=requests.sequences,
        sequence=requests.sequence,
        end=requests.end,
        user=requests.user,
        candidates=Jagged.from_padded(requests.candidates, mask),
        labels=requests.labels[mask],
        source=requests.source,
        past_events=requests.past_events,
        features=requests.features,
    )


def subset(requests: Requests, chosen: np.ndarray) -> Requests:
    """Make a batch of some of a batch's requests."""
    return unpadded(requests).take(chosen, MAX_HISTORY)[0]


def with_events(requests: Requests, kept: np.ndarray) -> Requests:
    """Keep the marked events of requests that each have a sequence of their own."""
    sequences, features = requests.sequences.keep(kept), dict(requests.features)
    if "event" in features:
        features["event"] = take_values(features["event"], np.flatnonzero(kept))
    return replace(requests, sequences=sequences, end=sequences.lengths[requests.sequence], features=features)
