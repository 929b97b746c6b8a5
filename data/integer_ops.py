"""The integer operations that the sampler and the collator are written in.

No result's shape depends on the values, so none makes the host wait for a GPU. Where stock operations need a sort, a
CPU has a quicker loop with the same result.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from . import hashing
from .devices import has_loops
from .hashing import slot_of


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Shift right as if unsigned."""
    return (x >> bits) & ((1 << 64 - bits) - 1)


def uniforms(key: int, counters: Tensor) -> Tensor:
    """Return one float64 in [0, 1) for each int64 counter, as `hashing.uniforms` does."""
    if has_loops(counters):
        return torch.from_numpy(hashing.uniforms(key, counters.numpy().ravel()).reshape(counters.shape))
    x = (counters + 1) * _signed(hashing.GOLDEN) + key
    for bits, factor in hashing.MIXING:
        x = (x ^ _shifted(x, bits)) * _signed(factor)
    return _shifted(x ^ _shifted(x, 31), 11).double() * 2.0**-53


def gather(array: Tensor, indices: Tensor) -> Tensor:
    """Return `array[indices]`."""
    return array.index_select(0, indices.flatten()).view(*indices.shape, *array.shape[1:])


def ranges(starts: Tensor, lengths: Tensor, total: int) -> Tensor:
    """Concatenate `arange(start, start + length)` for each pair. The lengths add up to `total`."""
    shifts = (starts + lengths - lengths.cumsum(0)).repeat_interleave(lengths, output_size=total)
    return shifts + torch.arange(total, device=starts.device)


class Distinct(NamedTuple):
    """These are the distinct values of a vector, grouped by the equal blocks of their range."""

    values: Tensor
    """They come first. Any places after them hold other values of the range, which may repeat."""
    inverse: Tensor
    """Each given value's index among them."""
    counts: Tensor
    """How many lie in each block."""


def distinct(values: Tensor, bound: int, blocks: int = 1) -> Distinct:
    """Find the distinct values of a vector of integers in [0, bound). A first value of 0 stays the first."""
    block = -(-bound // blocks)
    if has_loops(values):
        found, inverse = hashing.distinct(values.numpy(), bound)
        counts = _group(found, inverse, block, blocks) if blocks > 1 else np.array([len(found)])
        return Distinct(*map(torch.from_numpy, (found, inverse, counts)))
    ordered, order = values.long().sort()
    # A fused kernel would read a row outside its table as row 0.
    torch._assert_async(((ordered >= 0) & (ordered < bound)).all(), "an id is outside its table")
    places = (ordered != torch.cat([ordered[:1], ordered[:-1]])).cumsum(0)
    inverse = torch.empty_like(order).scatter_(0, order, places)
    every = torch.arange(len(values), device=values.device)
    firsts = torch.searchsorted(places, every)
    found = torch.where(firsts < len(values), gather(ordered, firsts.clamp(max=len(values) - 1)), bound)
    cuts = torch.searchsorted(found, (torch.arange(blocks + 1, device=values.device) * block).clamp(max=bound))
    return Distinct(torch.where(found < bound, found, every % bound)[:bound], inverse, cuts.diff())


@njit(nogil=True, cache=True)
def _group(found: np.ndarray, inverse: np.ndarray, block: int, blocks: int) -> np.ndarray:
    """Sort `found` by block in place, keep `inverse` true, and count each block's values."""
    given, counts = found.copy(), np.zeros(blocks, np.int64)
    places = found // block
    for own in places:
        counts[own] += 1
    free = np.cumsum(counts) - counts
    for i in range(len(given)):
        own = places[i]
        found[free[own]], places[i] = given[i], free[own]
        free[own] += 1
    for i in range(len(inverse)):
        inverse[i] = places[inverse[i]]
    return counts


def occurrences(values: Tensor, items: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    """Count how often each of the [T, K] values occurs in its row's `items[starts[t]:stops[t]]`."""
    if has_loops(values):
        return torch.from_numpy(_occurrences(values.numpy(), items.numpy(), starts.numpy(), stops.numpy()))
    keys = (items.long() * (len(items) + 1) + torch.arange(len(items), device=items.device)).sort().values
    firsts = values.long() * (len(items) + 1)
    low, high = (
        torch.searchsorted(keys, (firsts + ends[:, None]).contiguous(), out_int32=True) for ends in (starts, stops)
    )
    return high - low


@njit(nogil=True, cache=True)
def _occurrences(values: np.ndarray, items: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Neighbouring rows of one range share a hash table."""
    result, slots = np.empty(values.shape, np.int32), 0
    table = np.zeros((0, 2), np.int32)
    for t in range(len(values)):
        if t == 0 or starts[t] != starts[t - 1] or stops[t] != stops[t - 1]:
            slots = 8 * (stops[t] - starts[t]) + 32
            if slots > len(table):
                table = np.empty((2 * slots, 2), np.int32)
            table[:slots] = 0
            for at in range(starts[t], stops[t]):
                slot = _slot(table, slots, items[at])
                table[slot, 0] = items[at]
                table[slot, 1] += 1
        for k in range(values.shape[1]):
            result[t, k] = table[_slot(table, slots, values[t, k]), 1]
    return result


@njit(inline="always", cache=True)
def _slot(table: np.ndarray, slots: int, value: hashing.Integer) -> np.int64:
    """Find a value's slot in a table of (value, count), or the free one where it belongs."""
    slot = slot_of(value, slots)
    while table[slot, 1] and table[slot, 0] != value:
        slot = slot + 1 if slot + 1 < slots else np.int64(0)
    return slot


def first_distinct(values: Tensor, usable: Tensor, count: int) -> Tensor:
    """Return the [T, count] columns of each row's first usable values that differ. K stands for none.

    The values are [T, K], and not negative.
    """
    if has_loops(values):
        return torch.from_numpy(_first_distinct(values.numpy(), usable.numpy(), count))
    ordered, order = torch.where(usable, values, -1).sort(dim=1, stable=True)
    opens = ordered != torch.cat([torch.full_like(ordered[:, :1], -1), ordered[:, :-1]], 1)
    return torch.where(opens, order, values.shape[1]).sort(1).values[:, :count]


@njit(nogil=True, cache=True)
def _first_distinct(values: np.ndarray, usable: np.ndarray, count: int) -> np.ndarray:
    columns, slots = np.full((len(values), count), values.shape[1], np.int64), 16 * count
    # A slot is taken if it bears this row's number, so the table is never cleared.
    taken, rows = np.empty(slots, np.int64), np.full(slots, -1, np.int64)
    for t in range(len(values)):
        filled = 0
        for k in range(values.shape[1]):
            if not usable[t, k]:
                continue
            slot = slot_of(values[t, k], slots)
            while rows[slot] == t and taken[slot] != values[t, k]:
                slot = slot + 1 if slot + 1 < slots else np.int64(0)
            if rows[slot] != t:
                taken[slot], rows[slot], columns[t, filled] = values[t, k], t, k
                filled += 1
                if filled == count:
                    break
    return columns


def marked(columns: Tensor, starts: Tensor, stops: Tensor, width: int) -> Tensor:
    """Return a [T, width] mask, in whose row t `columns[starts[t]:stops[t]]` are set. `width` itself sets none."""
    if has_loops(columns):
        return torch.from_numpy(_marked(columns.numpy(), starts.numpy(), stops.numpy(), width))
    return occurrences(torch.arange(width, device=starts.device).expand(len(starts), -1), columns, starts, stops) > 0


@njit(nogil=True, cache=True)
def _marked(columns: np.ndarray, starts: np.ndarray, stops: np.ndarray, width: int) -> np.ndarray:
    """A row whose range extends that of the row above begins as its copy."""
    marks = np.zeros((len(starts), width), np.bool_)
    for row in range(len(marks)):
        first = starts[row]
        if row and starts[row - 1] == first and stops[row - 1] <= stops[row]:
            for column in range(width):
                marks[row, column] = marks[row - 1, column]
            first = stops[row - 1]
        for at in range(first, stops[row]):
            if columns[at] < width:
                marks[row, columns[at]] = True
    return marks
