"""Loops over scattered rows, for CPUs. Each makes one pass where stock operations make several, with copies between."""

import numpy as np
from numba import njit

_kernel = njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract", "nsz", "reassoc"})


@_kernel
def add_rows(out: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    for i in range(len(places)):
        total, row = out[places[i]], rows[i]
        for k in range(len(row)):
            total[k] += row[k]


@_kernel
def multiply(out: np.ndarray, left: np.ndarray, right: np.ndarray, at_left: np.ndarray, at_right: np.ndarray) -> None:
    for i in range(len(out)):
        product, a, b = out[i], left[at_left[i]], right[at_right[i]]
        for k in range(len(a)):
            product[k] = a[k] * b[k]


@_kernel
def multiply_back(
    gradient: np.ndarray,
    for_left: np.ndarray,
    for_right: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    at_left: np.ndarray,
    at_right: np.ndarray,
) -> None:
    for i in range(len(gradient)):
        given, a, b = gradient[i], left[at_left[i]], right[at_right[i]]
        for_a, for_b = for_left[at_left[i]], for_right[at_right[i]]
        for k in range(len(a)):
            for_a[k] += given[k] * b[k]
        for k in range(len(a)):
            for_b[k] += given[k] * a[k]


@_kernel
def dot(out: np.ndarray, rows: np.ndarray, table: np.ndarray, places: np.ndarray) -> None:
    for t in range(len(places)):
        row = rows[t]
        for c in range(places.shape[1]):
            other, total = table[places[t, c]], np.float32(0)
            for k in range(len(row)):
                total += row[k] * other[k]
            out[t, c] = total


@_kernel
def dot_back(
    gradient: np.ndarray,
    for_rows: np.ndarray,
    for_table: np.ndarray,
    rows: np.ndarray,
    table: np.ndarray,
    places: np.ndarray,
) -> None:
    for t in range(len(places)):
        row, for_row = rows[t], for_rows[t]
        for c in range(places.shape[1]):
            other, for_other, given = table[places[t, c]], for_table[places[t, c]], gradient[t, c]
            for k in range(len(row)):
                for_row[k] += given * other[k]
            for k in range(len(row)):
                for_other[k] += given * row[k]


@_kernel
def mlp(out: np.ndarray, rows: np.ndarray, table: np.ndarray, weights: np.ndarray, places: np.ndarray) -> None:
    for t in range(len(places)):
        row, weight = rows[t], weights[t]
        for c in range(places.shape[1]):
            other, total = table[places[t, c]], np.float32(0)
            for k in range(len(row)):
                hidden = row[k] + other[k]
                total += weight[k] * (np.float32(0) if hidden < 0 else hidden)
            out[t, c] = total


@_kernel
def mlp_back(
    gradient: np.ndarray,
    for_rows: np.ndarray,
    for_table: np.ndarray,
    for_weights: np.ndarray,
    rows: np.ndarray,
    table: np.ndarray,
    weights: np.ndarray,
    places: np.ndarray,
) -> None:
    for t in range(len(places)):
        row, weight, for_row, for_weight = rows[t], weights[t], for_rows[t], for_weights[t]
        for c in range(places.shape[1]):
            other, for_other, given = table[places[t, c]], for_table[places[t, c]], gradient[t, c]
            for k in range(len(row)):
                hidden = row[k] + other[k]
                passed = given * np.float32(hidden > 0)
                for_weight[k] += passed * hidden
                for_row[k] += passed * weight[k]
                for_other[k] += passed * weight[k]


@_kernel
def adagrad(
    rate: float, eps: float, weight: np.ndarray, accumulator: np.ndarray, rows: np.ndarray, gradient: np.ndarray
) -> None:
    for i in range(len(rows)):
        row, given, squares = weight[rows[i]], gradient[i], np.float32(0)
        for k in range(len(row)):
            squares += given[k] * given[k]
        accumulator[rows[i]] += squares / np.float32(len(row))
        scale = np.float32(rate) / (np.sqrt(accumulator[rows[i]]) + np.float32(eps))
        for k in range(len(row)):
            row[k] -= scale * given[k]
