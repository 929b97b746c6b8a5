"""Requests as tensors, in the shape that the model computes on.

T is requests, C the most candidates of one, R all their candidates together, U distinct items and E events.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Lookup(NamedTuple):
    """A lookup says what a batch reads from one embedding table."""

    rows: Tensor
    """The distinct rows to read."""
    inverse: Tensor
    """For each id of the field, its index in `rows`."""
    counts: Sequence[int] = ()
    """The rows come grouped by the table's equal blocks, one for each rank. This says how many each block has."""


class Bucket(NamedTuple):
    """A bucket holds s sequences of similar length, padded on the right to L."""

    items: Tensor
    """[S, L] indices among the U items."""
    lengths: Tensor
    targets: Tensor
    """[S] a request of each sequence, which is its only one unless sequences are shared."""
    events: Tensor | None = None
    """[S, L] indices among the E events, if events have features."""


class CandidateRows(NamedTuple):
    """This lists the R candidates request after request, for inputs that differ between requests."""

    indices: Tensor
    """[T, C] each candidate's index among the R."""
    requests: Tensor
    """[R] indices among the T requests."""
    items: Tensor
    """[R] indices among the U items."""


class SharedNegatives(NamedTuple):
    """These N items are negatives of every request, except where they are avoided."""

    items: Tensor
    """[N] indices among the U items."""
    log_chances: Tensor
    """[N] the log of each one's chance of having been drawn, which is infinite for padding."""
    avoided: Tensor
    """[T, N]."""


class Batch(NamedTuple):
    """A batch holds all that a model needs to score and learn from some requests."""

    lookups: dict[str, Lookup]
    """By table. A field has ids for each of the U items, T requests, E events or R candidates, as its scope says."""
    bags: dict[str, Tensor]
    """By multi-valued field, the offset at which the ids of each of those start."""
    numbers: dict[str, Tensor]
    """By scope, a matrix with the numbers of its features, and by `Feature.vector_key` each feature's vectors."""
    items: Tensor
    """[U] their vocabulary indices."""
    buckets: list[Bucket]
    shared: bool
    """Whether a sequence serves many requests, so that the encoder must give a state for every position."""
    readout: Tensor
    """[T] each request's index among the buckets' states, flattened. One past the last stands for no history."""
    candidates: Tensor
    """[T, C] indices among the U items."""
    mask: Tensor
    labels: Tensor
    rows: CandidateRows | None = None
    targets: dict[str, Tensor] | None = None
    """Those of `requests.TARGETS` that the candidates have, each [T, C, columns]."""
    rarity: dict[str, Tensor] | None = None
    """By packed field, in training: 1 over the number of training rows of each id."""
    negatives: SharedNegatives | None = None
    """With these, each request's first candidate is its positive."""

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        """Apply a function, such as a move to a device, to every tensor."""
        return map_tensors(self, move)


def map_tensors(value: Any, move: Callable[[Tensor], Tensor]) -> Any:
    """Apply a function to every tensor within named tuples, lists and dictionaries."""
    match value:
        case Tensor():
            return move(value)
        case tuple() if hasattr(value, "_fields"):
            return type(value)(*(map_tensors(part, move) for part in value))
        case list():
            return [map_tensors(part, move) for part in value]
        case dict():
            return {name: map_tensors(part, move) for name, part in value.items()}
    return value
