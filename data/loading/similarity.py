"""Which items are alike, from training events only. Both measures stream the log a block at a time."""

from collections.abc import Iterator

import numpy as np
from numba import njit

from ..dataset import Dataset
from ..hashing import below, mix
from ..jagged import Jagged
from ..schema import ITEM

MAX_ORDERED = 20_000_000
"""Only this many of the most frequent items are ordered by similarity. The rest follow them."""
_RANK = 32
_PASSES = 8
_DAMPING = 10
"""This is added to every degree. Without it, small cliques of rare items take the leading directions."""
_NEIGHBOURS = 32
_NEIGHBOUR_SPAN = 3


def _sequences(data: Dataset) -> Iterator[Jagged]:
    for block in range(len(data.sizes("train").rows)):
        yield Jagged.from_arrow(data.read_block("train", block)["items"])


def similarity_order(data: Dataset, group: int) -> np.ndarray:
    """Order the trained items so that alike ones are near, with the cuts between groups where quotients change."""
    counts = data.catalogue.counts(ITEM)
    items = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    ordered = items[:MAX_ORDERED]
    return np.concatenate([ordered[_split_order(_item_vectors(data, ordered), group)], items[MAX_ORDERED:]])


def _item_vectors(data: Dataset, items: np.ndarray) -> np.ndarray:
    """Return unit vectors from a truncated SVD of the degree-normalised user-item matrix, by subspace iteration."""
    counts = data.catalogue.counts(ITEM)
    row_of_item = np.full(len(counts), -1, np.int32)
    row_of_item[items] = np.arange(len(items))
    scale = ((counts[items] + _DAMPING) ** -0.5).astype(np.float32)[:, None]
    vectors = np.random.default_rng(0).standard_normal((len(items), min(_RANK, len(items))), np.float32)
    for _ in range(_PASSES):
        vectors *= scale
        spread = np.zeros_like(vectors)
        for events in _sequences(data):
            _spread(row_of_item[events.values], events.offsets, vectors, spread)
        vectors = spread
        vectors *= scale
        _whiten(vectors)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-12
    return vectors


def _whiten(vectors: np.ndarray) -> None:
    """Make the columns orthonormal in place, dropping directions that have collapsed.

    The products avoid BLAS, whose rounding depends on its number of threads and would change the order.
    """
    values, basis = np.linalg.eigh(_gram(vectors))
    weights = np.where(values > 1e-5 * values[-1], np.maximum(values, 1e-30) ** -0.5, 0)
    _multiply(vectors, (basis * weights).astype(np.float32))


@njit(cache=True, fastmath=True)
def _gram(vectors: np.ndarray) -> np.ndarray:
    rank = vectors.shape[1]
    gram = np.zeros((rank, rank))
    for row in range(len(vectors)):
        for j in range(rank):
            for k in range(rank):
                gram[j, k] += vectors[row, j] * vectors[row, k]
    return gram


@njit(cache=True, fastmath=True)
def _multiply(vectors: np.ndarray, matrix: np.ndarray) -> None:
    rank = vectors.shape[1]
    product = np.empty(rank, np.float32)
    for row in range(len(vectors)):
        product[:] = 0
        for j in range(rank):
            for k in range(rank):
                product[k] += vectors[row, j] * matrix[j, k]
        vectors[row] = product


@njit(cache=True, fastmath=True)
def _spread(items: np.ndarray, offsets: np.ndarray, vectors: np.ndarray, out: np.ndarray) -> None:
    """Add each user's mean vector to each of their items."""
    rank = vectors.shape[1]
    mean = np.empty(rank, np.float32)
    for user in range(len(offsets) - 1):
        mean[:] = 0
        weight = np.float32(1 / max(offsets[user + 1] - offsets[user], 1))
        for item in items[offsets[user] : offsets[user + 1]]:
            if item >= 0:
                for k in range(rank):
                    mean[k] += weight * vectors[item, k]
        for item in items[offsets[user] : offsets[user + 1]]:
            if item >= 0:
                for k in range(rank):
                    out[item, k] += mean[k]


@njit(cache=True, fastmath=True)
def _principal_projection(vectors: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Project `members` on their first principal direction, estimated on a bounded sample."""
    rank = vectors.shape[1]
    sample = vectors[members[:: 1 + len(members) // 512]]
    direction = sample[0] - sample[-1] + np.float32(1e-3)
    mean = sample.sum(0) / np.float32(len(sample))
    for _ in range(8):
        update = np.zeros(rank, np.float32)
        for row in range(len(sample)):
            along = np.float32(0)
            for k in range(rank):
                along += (sample[row, k] - mean[k]) * direction[k]
            for k in range(rank):
                update[k] += along * (sample[row, k] - mean[k])
        direction = update / np.float32(np.abs(update).max() + 1e-20)
    projection = np.zeros(len(members), np.float32)
    for row in range(len(members)):
        for k in range(rank):
            projection[row] += vectors[members[row], k] * direction[k]
    return projection


@njit(cache=True)
def _split_order(vectors: np.ndarray, group: int) -> np.ndarray:
    """Halve recursively along the principal direction. Position `i` gets number `i + 1`, after the unknown id."""
    order = np.arange(len(vectors))
    pending = [(0, len(order) // group + 1)]
    while pending:
        first, last = pending.pop()
        if last - first > 1:
            members = order[max(first * group - 1, 0) : last * group - 1]
            members[:] = members[np.argsort(_principal_projection(vectors, members), kind="mergesort")]
            pending.append((first, (first + last) // 2))
            pending.append(((first + last) // 2, last))
    return order


def neighbours(data: Dataset) -> np.ndarray:
    """Return a uniform sample of the items that users had within a few events of each item.

    The shape is [items, k], and 0 stands for none.
    """
    size = data.catalogue.features[ITEM].size
    table, offered = np.zeros((size, _NEIGHBOURS), np.int32), np.zeros(size, np.int64)
    for events in _sequences(data):
        _offer_neighbours(np.array(events.values), events.offsets, table, offered)
    return table


@njit(cache=True)
def _offer_neighbours(items: np.ndarray, offsets: np.ndarray, table: np.ndarray, offered: np.ndarray) -> None:
    """Offer each event's neighbours to its item's reservoir sample."""
    for user in range(len(offsets) - 1):
        for event in range(offsets[user], offsets[user + 1]):
            item = items[event]
            start = max(event - _NEIGHBOUR_SPAN, offsets[user])
            stop = min(event + _NEIGHBOUR_SPAN + 1, offsets[user + 1])
            for neighbour in range(start, stop):
                if neighbour != event:
                    count = offered[item]
                    slot = count if count < table.shape[1] else below(mix(item, count), count + 1)
                    if slot < table.shape[1]:
                        table[item, slot] = items[neighbour]
                    offered[item] += 1
