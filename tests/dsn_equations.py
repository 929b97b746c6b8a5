"""The linear model and the Deep Sparse Network, one row at a time. It shares no code with the model.

`w` is a dict of weights, and a row is a list of `Cell`s in the order of the model's fields.
"""

import math
from itertools import combinations
from typing import NamedTuple

import torch
from equations import gru4rec, linear, mlp, norm

OWN = "network.interaction"


class Cell(NamedTuple):
    """What one row reads for one feature from one field."""

    feature: str
    field: str
    vector: torch.Tensor
    place: int | None = None
    """Among the features of a packed field."""


class Row(NamedTuple):
    cells: list[Cell]
    numbers: dict[str, float]
    """By feature, those that the model is to read."""
    summed: torch.Tensor | None = None
    """On a log, the item's vector plus those of the candidate's features."""


def embedding(w, field, number, own):
    if f"tables.{field}.weight" in w:
        return w[f"tables.{field}.weight"][number]
    quotient, remainder = divmod(number, len(w[f"tables.{field}__remainder.weight"]))
    vector = w[f"tables.{field}__quotient.weight"][quotient] * w[f"tables.{field}__remainder.weight"][remainder]
    return vector + w[f"tables.{field}__own.weight"][own] if f"tables.{field}__own.weight" in w else vector


def number_vector(w, scope, position, rank):
    """The integral, from 0 to the rank, of a slope that is constant on each eighth of [-sqrt(3), sqrt(3)]."""
    vector = 0
    for piece, slope in enumerate(w[f"network.inputs.numbers.{scope}.slopes"][position]):
        low, high = (math.sqrt(3) * (edge / 4 - 1) for edge in (piece, piece + 1))
        overlap = max(min(high, max(rank, 0)) - max(low, min(rank, 0)), 0)
        vector = vector + math.copysign(overlap, rank) * slope
    return vector


def is_linear(field):
    return field.startswith("linear")


def linear_terms(w, row, unit):
    terms = [w[f"{OWN}.slopes"][n] * value for n, value in enumerate(row.numbers.values())]
    for cell in row.cells:
        if is_linear(cell.field):
            terms.append(unit * cell.vector.sum())
        elif cell.place is None:
            terms.append(w[f"{OWN}.projections.of_{cell.field}"] @ cell.vector)
    return torch.stack(terms)


def fields(w, row, dim):
    """Bring every field to the width `dim`, and move it by its number."""
    xs = {}
    for cell in row.cells:
        if not is_linear(cell.field):
            x = cell.vector
            xs[cell.feature] = x if len(x) == dim else x @ w[f"{OWN}.widen.{cell.field}"][cell.place or 0]
    for n, feature in enumerate(feature for feature in row.numbers if feature in xs):
        xs[feature] = xs[feature] + row.numbers[feature] * w[f"{OWN}.directions"][n]
    return list(xs.values())


def operation(w, kind, xs):
    name = f"{OWN}.block.operations.{kind}"
    if kind == "mlp":
        return linear(w, f"{name}.out", torch.cat(xs))
    if kind == "pairs":
        return linear(w, f"{name}.out", sum(a * b for a, b in combinations(xs, 2)))
    if kind == "cross":
        left, right = linear(w, f"{name}.both", torch.cat(xs)).chunk(2)
        return left * right
    assert kind == "self_attention"
    queries, keys, values = zip(*(linear(w, f"{name}.project", x).chunk(3) for x in xs), strict=True)
    attended = []
    for x, query in zip(xs, queries, strict=True):
        shares = torch.stack([query @ key / math.sqrt(len(x)) for key in keys]).softmax(0)
        attended.append(x * sum(share * value for share, value in zip(shares, values, strict=True)))
    return linear(w, f"{name}.out.out", torch.cat(attended))


def network(w, row, table):
    xs = fields(w, row, table.dim)
    if table.attention:
        gates = 2 * mlp(w, f"{OWN}.block.gates", torch.stack([x.mean() for x in xs])).sigmoid()
        xs = [gate * x for gate, x in zip(gates, xs, strict=True)]
    return sum(operation(w, kind, xs) for kind in table.operations).relu()


def adaptation(w, vectors, shape):
    """Return FiLM and the patches, as functions. With no `shape` the adapter is off."""
    if shape is None:
        return lambda x: x, lambda _, like: torch.zeros_like(like)
    r = sum(mlp(w, "adapter.summary.per_item", norm(q)) for q in vectors) / len(vectors)
    z = linear(w, "adapter.summary.mean", linear(w, "adapter.summary.hidden", r).relu())

    def film(x):
        return (1 + mlp(w, "adapter.film.0", z)) * x + mlp(w, "adapter.film.1", z) if shape.film else x

    def patch(name, like):
        name = f"adapter.patches.{name}"
        if shape.patches == "none":
            return torch.zeros_like(like)
        if shape.patches == "generated":
            return mlp(w, name, z).view_as(like)
        shares = (w[f"{name}.keys"] @ z).softmax(0)
        return sum(share * slot for share, slot in zip(shares, w[f"{name}.slots"], strict=True)).view_as(like)

    return film, patch


def user_vector(w, history, context, film):
    return (gru4rec(w, [film(x) for x in history]) if history else w["network.no_history"][0]) + context


def linear_scores(w, rows, unit, shape=None, history=None, context=0):
    """Score one request. `history` is a list of vectors, or None on a wide table."""
    vectors = [linear_terms(w, row, unit) for row in rows]
    factors = torch.ones_like(vectors[0])
    if history is not None:
        vectors = [torch.cat([terms, row.summed]) for terms, row in zip(vectors, rows, strict=True)]
    film, patch = adaptation(w, vectors, shape)
    if history is None:
        vectors = [film(q) for q in vectors]
    else:
        factors = torch.cat([factors, user_vector(w, history, context, film)])
    return torch.stack([w[f"{OWN}.bias"] + (factors * (1 + patch("weight", q))) @ q for q in vectors])


def dsn_scores(w, rows, unit, table, shape=None, history=None, context=0):
    results = [network(w, row, table) for row in rows]
    film, patch = adaptation(w, results, shape)
    w1, b1, w2 = w[f"{OWN}.first.weight"], w[f"{OWN}.first.bias"], w[f"{OWN}.second.weight"][0]
    w1, b1, w2 = w1 * (1 + patch("weight1", w1)), b1 + patch("bias1", b1), w2 * (1 + patch("weight2", w2))
    bias = w[f"{OWN}.bias"] + patch("bias2", w[f"{OWN}.bias"])
    user = None if history is None else user_vector(w, history, context, film)
    scores = []
    for row, result in zip(rows, results, strict=True):
        score = bias + linear_terms(w, row, unit).sum()
        if user is None:
            result = film(result)
        else:
            score = score + user @ row.summed
            result = result + linear(w, f"{OWN}.history", user * row.summed).relu()
        scores.append(score + w2 @ (w1 @ result + b1).relu())
    return torch.stack(scores)


def log_loss(score, label):
    return -torch.log(score.sigmoid() if label else (-score).sigmoid())


def squared_error(prediction, label, std):
    return ((prediction - label) / std) ** 2 / 8


def penalty(field, vector, unit, l2, deep_l2):
    """What one value costs in an epoch.

    A linear weight is the sum of four entries. Each is penalised as though all four were like it, so that equal
    entries cost l2 / 2 times the weight's square.
    """
    if is_linear(field):
        return l2 / 2 * ((unit * 4 * vector) ** 2).mean()
    return deep_l2 / 2 * vector @ vector
