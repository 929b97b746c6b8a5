"""Counter-based randomness and hash tables. A draw depends on its key alone, never on who drew before."""

import hashlib
from typing import Any

import numpy as np

from .compiled import njit

Integer = Any
"""Inside compiled code, this is a Python or NumPy integer, or an element of an array."""
GOLDEN, MIXING = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
"""SplitMix64's increment, and the shift and factor of each of its rounds."""
_GOLDEN, _FIRST, _SECOND = np.uint64(GOLDEN), np.uint64(MIXING[0][1]), np.uint64(MIXING[1][1])


def key_of(*parts: int | str) -> int:
    """Derive a 63-bit seed from a path such as (seed, stage, epoch)."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


@njit(inline="always", cache=True)
def mix(key: Integer, counter: Integer) -> np.uint64:
    """Return output number `counter` of the SplitMix64 generator seeded with `key`."""
    x = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * _FIRST
    x = (x ^ (x >> np.uint64(27))) * _SECOND
    return x ^ (x >> np.uint64(31))


@njit(inline="always", cache=True)
def below(bits: np.uint64, bound: Integer) -> np.int64:
    """Map the high half of `bits` to [0, bound), for a bound under 2^32."""
    return np.int64(((bits >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32))


@njit(inline="always", cache=True)
def slot_of(value: Integer, slots: Integer) -> np.int64:
    """Map a value to one of a hash table's `slots`, by Fibonacci hashing."""
    return below(np.uint64(value) * _GOLDEN, slots)


@njit(nogil=True, cache=True)
def uniforms(key: int, counters: np.ndarray) -> np.ndarray:
    """Return one uniform number in [0, 1) for each counter."""
    result = np.empty(len(counters))
    for i in range(len(counters)):
        result[i] = (mix(key, counters[i]) >> np.uint64(11)) * 2.0**-53
    return result


@njit(nogil=True, cache=True)
def distinct(values: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values in order of first appearance, and each given value's index among them.

    This is an unsorted `np.unique(values, return_inverse=True)` in linear time, for values in [0, bound).
    """
    direct = bound <= 3 * len(values)
    slots = bound if direct else 3 * len(values)
    table = np.full(slots, -1, np.int32)
    found = np.empty(len(values), np.int64)
    inverse = np.empty(len(values), np.int64)
    count = 0
    for i in range(len(values)):
        value = np.int64(values[i])
        if value < 0 or value >= bound:
            raise IndexError("an id is outside its table")
        slot = value if direct else slot_of(value, slots)
        while table[slot] >= 0 and found[table[slot]] != value:
            slot = slot + 1 if slot + 1 < slots else 0
        if table[slot] < 0:
            table[slot] = count
            found[count] = value
            count += 1
        inverse[i] = table[slot]
    return found[:count], inverse


@njit(nogil=True, cache=True)
def combined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Hash each pair `first[i]`, `second[i]` into one 64-bit key."""
    keys = np.empty(len(first), np.uint64)
    for i in range(len(keys)):
        keys[i] = mix(mix(first[i], 0), second[i])
    return keys


@njit(nogil=True, cache=True)
def numbered(keys: np.ndarray) -> tuple[np.ndarray, int]:
    """Number 64-bit keys in order of first appearance. Also return how many there are."""
    slots, count = 2 * len(keys) + 1, 0
    first_index, numbers = np.full(slots, -1, np.int32), np.empty(len(keys), np.int32)
    for i in range(len(keys)):
        slot = slot_of(keys[i], slots)
        while first_index[slot] >= 0 and keys[first_index[slot]] != keys[i]:
            slot = slot + 1 if slot + 1 < slots else 0
        if first_index[slot] < 0:
            first_index[slot], numbers[i] = i, count
            count += 1
        else:
            numbers[i] = numbers[first_index[slot]]
    return numbers, count
