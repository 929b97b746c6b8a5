"""Loops over scattered rows, for CPUs. Each makes one pass where stock operations make several, with copies between."""

import numpy as np
from numba import njit

kernel = njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract", "nsz", "reassoc"})


@kernel
def add_rows(out: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> None:
    """Add [n, D] rows to the rows of `out` at [n] indices, which may repeat."""
    for i in range(len(indices)):
        total, row = out[indices[i]], rows[i]
        for k in range(len(row)):
            total[k] += row[k]


@kernel
def add_taken(out: np.ndarray, vectors: np.ndarray, table: np.ndarray, indices: np.ndarray) -> None:
    """Write `vectors + table[indices]` to the [n, D] `out`."""
    for i in range(len(out)):
        total, a, b = out[i], vectors[i], table[indices[i]]
        for k in range(len(a)):
            total[k] = a[k] + b[k]


@kernel
def multiply(out: np.ndarray, left: np.ndarray, right: np.ndarray, left_ids: np.ndarray, right_ids: np.ndarray) -> None:
    """Write `left[left_ids] * right[right_ids]` to the [n, D] `out`."""
    for i in range(len(out)):
        product, a, b = out[i], left[left_ids[i]], right[right_ids[i]]
        for k in range(len(a)):
            product[k] = a[k] * b[k]


@kernel
def multiply_back(
    gradient: np.ndarray,
    grad_left: np.ndarray,
    grad_right: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    left_ids: np.ndarray,
    right_ids: np.ndarray,
) -> None:
    """Add the gradients of `multiply` to `grad_left` and `grad_right`."""
    for i in range(len(gradient)):
        grad, a, b = gradient[i], left[left_ids[i]], right[right_ids[i]]
        grad_a, grad_b = grad_left[left_ids[i]], grad_right[right_ids[i]]
        for k in range(len(a)):
            grad_a[k] += grad[k] * b[k]
        for k in range(len(a)):
            grad_b[k] += grad[k] * a[k]


@kernel
def dot(out: np.ndarray, rows: np.ndarray, table: np.ndarray, indices: np.ndarray) -> None:
    """Write `rows[t] . table[indices[t, c]]` to the [T, C] `out`."""
    for t in range(len(indices)):
        row = rows[t]
        for c in range(indices.shape[1]):
            other, total = table[indices[t, c]], np.float32(0)
            for k in range(len(row)):
                total += row[k] * other[k]
            out[t, c] = total


@kernel
def dot_back(
    gradient: np.ndarray,
    grad_rows: np.ndarray,
    grad_table: np.ndarray,
    rows: np.ndarray,
    table: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Add the gradients of `dot` to `grad_rows` and `grad_table`."""
    for t in range(len(indices)):
        row, grad_row = rows[t], grad_rows[t]
        for c in range(indices.shape[1]):
            other, grad_other, grad = table[indices[t, c]], grad_table[indices[t, c]], gradient[t, c]
            for k in range(len(row)):
                grad_row[k] += grad * other[k]
            for k in range(len(row)):
                grad_other[k] += grad * row[k]


@kernel
def mlp(out: np.ndarray, rows: np.ndarray, table: np.ndarray, weights: np.ndarray, indices: np.ndarray) -> None:
    """Write `relu(rows[t] + table[indices[t, c]]) . weights[t]` to the [T, C] `out`."""
    for t in range(len(indices)):
        row, weight = rows[t], weights[t]
        for c in range(indices.shape[1]):
            other, total = table[indices[t, c]], np.float32(0)
            for k in range(len(row)):
                hidden = row[k] + other[k]
                total += weight[k] * (np.float32(0) if hidden < 0 else hidden)
            out[t, c] = total


@kernel
def mlp_back(
    gradient: np.ndarray,
    grad_rows: np.ndarray,
    grad_table: np.ndarray,
    grad_weights: np.ndarray,
    rows: np.ndarray,
    table: np.ndarray,
    weights: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Add the gradients of `mlp` to `grad_rows`, `grad_table` and `grad_weights`."""
    for t in range(len(indices)):
        row, weight, grad_row, grad_weight = rows[t], weights[t], grad_rows[t], grad_weights[t]
        for c in range(indices.shape[1]):
            other, grad_other, grad = table[indices[t, c]], grad_table[indices[t, c]], gradient[t, c]
            for k in range(len(row)):
                hidden = row[k] + other[k]
                grad_hidden = grad * np.float32(hidden > 0)
                grad_weight[k] += grad_hidden * hidden
                grad_row[k] += grad_hidden * weight[k]
                grad_other[k] += grad_hidden * weight[k]


@kernel
def adagrad(
    rate: float, eps: float, weight: np.ndarray, accumulator: np.ndarray, rows: np.ndarray, gradient: np.ndarray
) -> None:
    """Apply row-wise Adagrad in place to [n] distinct `rows`, whose gradient is [n, D]."""
    for i in range(len(rows)):
        _adagrad_row(rate, eps, weight, accumulator, rows[i], gradient[i])


@njit(inline="always", cache=True)
def _adagrad_row(
    rate: float, eps: float, weight: np.ndarray, accumulator: np.ndarray, at: int, grad: np.ndarray
) -> None:
    row, squares = weight[at], np.float32(0)
    for k in range(len(row)):
        squares += grad[k] * grad[k]
    accumulator[at] += squares / np.float32(len(row))
    scale = np.float32(rate) / (np.sqrt(accumulator[at]) + np.float32(eps))
    for k in range(len(row)):
        row[k] -= scale * grad[k]


@kernel
def adagrad_of_parts(
    rate: float,
    eps: float,
    weight: np.ndarray,
    accumulator: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    parts: np.ndarray,
) -> None:
    """Do as `adagrad`, given [n, D] parts of the gradient and each one's place in `rows`. They are added in place."""
    first = np.full(len(rows), -1)
    for i in range(len(places)):
        if first[places[i]] < 0:
            first[places[i]] = i
        else:
            total, part = parts[first[places[i]]], parts[i]
            for k in range(len(part)):
                total[k] += part[k]
    for i in range(len(rows)):
        _adagrad_row(rate, eps, weight, accumulator, rows[i], parts[first[i]])


@kernel
def below_highest(
    fill: float, highest: np.ndarray, logits: np.ndarray, offsets: np.ndarray, masked: np.ndarray
) -> None:
    """Add [N] offsets to each row of the [T, N] logits, put `fill` where they are masked, and subtract the highest.

    No result is below -50, where `exp` would take its slow path.
    """
    value, floor = np.float32(fill), np.float32(-50)
    for t in range(len(logits)):
        row, mask = logits[t], masked[t]
        for n in range(len(row)):
            shifted = row[n] + offsets[n]
            row[n] = value if mask[n] else shifted
        highest[t] = top = _highest(row)
        for n in range(len(row)):
            shifted = row[n] - top
            row[n] = floor if shifted < floor else shifted


@njit(inline="always", cache=True)
def _highest(values: np.ndarray) -> np.float32:
    """Compare the floats as integers of the same order, since only those are compared in vectors."""
    bits, top = values.view(np.int32), np.int32(-(2**31))
    for n in range(len(bits)):
        top = max(top, np.int32(bits[n] ^ ((bits[n] >> 31) & 0x7FFFFFFF)))
    return np.int32(top ^ ((top >> 31) & 0x7FFFFFFF)).view(np.float32)


@kernel
def nearest(codes: np.ndarray, parts: np.ndarray, centroids: np.ndarray, offsets: np.ndarray) -> None:
    """Write to the [n, P] codes the class of the highest `part . centroid + offset`, the first if there are several.

    The parts are [n, P, W], the centroids [P, W, K] and the offsets [P, K].
    """
    scores = np.empty(offsets.shape[1], np.float32)
    for p in range(len(offsets)):
        for i in range(len(codes)):
            offset, centroid, value = offsets[p], centroids[p, 0], parts[i, p, 0]
            for k in range(len(scores)):
                scores[k] = offset[k] + value * centroid[k]
            for w in range(1, parts.shape[2]):
                centroid, value = centroids[p, w], parts[i, p, w]
                for k in range(len(scores)):
                    scores[k] += value * centroid[k]
            top, first = _highest(scores), np.int32(len(scores) - 1)
            for k in range(len(scores)):
                first = min(first, np.int32(k if scores[k] == top else len(scores)))
            codes[i, p] = first
