"""Requests as tensors, in the shape that the model computes on. T is targets, C candidates and U distinct items."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Lookup(NamedTuple):
    rows: Tensor
    """The distinct rows to read from one table."""
    inverse: Tensor
    """For each id of the field, its place in `rows`."""


class Bucket(NamedTuple):
    """S sequences of similar length, padded on the right to L."""

    items: Tensor
    """[S, L] places among the distinct items."""
    lengths: Tensor
    targets: Tensor
    """[S] a target of each sequence: its only one unless sequences are shared."""


class Batch(NamedTuple):
    lookups: dict[str, Lookup]
    """By table. An item field has ids for each of the U items, and other fields for each of the T targets."""
    bags: dict[str, Tensor]
    """By multi-valued field, the offset at which each item's or target's ids start."""
    items: Tensor
    """[U] their vocabulary indices."""
    buckets: list[Bucket]
    shared: bool
    """Whether a sequence serves many targets, so that the encoder must give a state for every position."""
    readout: Tensor
    """[T] each target's place among the buckets' states, flattened. One past the last stands for no history."""
    candidates: Tensor
    """[T, C] places among the distinct items."""
    mask: Tensor
    labels: Tensor
    numbers: Tensor | None = None
    """[U, N] of a wide table, whose rows are the items."""
    rarity: dict[str, Tensor] | None = None
    """By field of a wide table, in training: 1 over the number of training rows of each id."""

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        return map_tensors(self, move)


def map_tensors(value: Any, move: Callable[[Tensor], Tensor]) -> Any:
    match value:
        case Tensor():
            return move(value)
        case tuple():
            return type(value)(*(map_tensors(part, move) for part in value))
        case list():
            return [map_tensors(part, move) for part in value]
        case dict():
            return {name: map_tensors(part, move) for name, part in value.items()}
    return value
