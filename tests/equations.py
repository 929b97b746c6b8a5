"""The equations of the two papers, one request and one candidate at a time. It shares no code with the model."""

import math

import torch


def linear(w, name, x):
    return w[f"{name}.weight"] @ x + w.get(f"{name}.bias", 0)


def mlp(w, name, x):
    return linear(w, f"{name}.2", linear(w, f"{name}.0", x).relu())


def norm(x):
    return (x - x.mean()) / torch.sqrt(x.var(unbiased=False) + 1e-5)


def layer_norm(w, name, x):
    return norm(x) * w[f"{name}.weight"] + w[f"{name}.bias"]


def item_vector(w, catalogue, assignments, item):
    number, own = assignments["item"][item].tolist()
    m = len(w["tables.item__remainder.weight"])
    vector = w["tables.item__quotient.weight"][number // m] * w["tables.item__remainder.weight"][number % m]
    vector = vector + w["tables.item__own.weight"][own]
    count = int(catalogue.counts("item")[item])
    bucket = int(1 + 2 * math.log2(count)) if count else 0
    vector = vector + w["tables.popularity.weight"][bucket]
    categories = catalogue.cells("item_categories", torch.tensor([item]).numpy()).values
    return vector + w["tables.item_categories.weight"][assignments["item_categories"][categories, 0]].mean(0)


def gru4rec(w, history):
    name = "network.encoder.gru"
    state = torch.zeros(w[f"{name}.weight_hh_l0"].shape[1], dtype=history[0].dtype)
    for x in history:
        xr, xz, xn = (w[f"{name}.weight_ih_l0"] @ x + w[f"{name}.bias_ih_l0"]).chunk(3)
        hr, hz, hn = (w[f"{name}.weight_hh_l0"] @ state + w[f"{name}.bias_hh_l0"]).chunk(3)
        reset, update = torch.sigmoid(xr + hr), torch.sigmoid(xz + hz)
        state = (1 - update) * torch.tanh(xn + reset * hn) + update * state
    return linear(w, "network.encoder.out", state)


def sasrec(w, history, layers=2, heads=2):
    dim = len(history[0])
    xs = [math.sqrt(dim) * (x + w["network.encoder.positions"][t]) for t, x in enumerate(history)]
    for layer in range(layers):
        name = f"network.encoder.blocks.{layer}"
        normed = [layer_norm(w, f"{name}.attention_norm", x) for x in xs]
        keys, values = torch.stack([linear(w, f"{name}.key_value", x) for x in normed]).chunk(2, 1)
        for t in range(len(xs)):
            query, read = linear(w, f"{name}.query", normed[t]), []
            for q, k, v in zip(
                query.chunk(heads), keys[: t + 1].chunk(heads, 1), values[: t + 1].chunk(heads, 1), strict=True
            ):
                read.append((k @ q / math.sqrt(len(q))).softmax(0) @ v)
            x = xs[t] + linear(w, f"{name}.out", torch.cat(read))
            xs[t] = x + mlp(w, f"{name}.feed", layer_norm(w, f"{name}.feed_norm", x))
    return layer_norm(w, "network.encoder.norm", xs[-1])


def scores(w, encoder, history, candidates, dot, adapted):
    """`history` and `candidates` are lists of item vectors."""
    w1, b1 = w["network.interaction.first.weight"], w["network.interaction.first.bias"]
    w2, b2 = w["network.interaction.second.weight"][0], w.get("network.interaction.second.bias", w1.new_zeros(1))
    w_dot = float(dot)
    if adapted:
        r = torch.stack([mlp(w, "adapter.summary.per_item", norm(q)) for q in candidates]).mean(0)
        z = linear(w, "adapter.summary.mean", linear(w, "adapter.summary.hidden", r).relu())
        gamma, beta = 1 + mlp(w, "adapter.film.0", z), mlp(w, "adapter.film.1", z)
        history = [gamma * q + beta for q in history]

        def patch(name):
            alpha = (w[f"adapter.patches.{name}.keys"] @ z).softmax(0)
            return sum(a * slot for a, slot in zip(alpha, w[f"adapter.patches.{name}.slots"], strict=True))

        w1, b1, w2 = w1 * (1 + patch("weight1").view_as(w1)), b1 + patch("bias1"), w2 * (1 + patch("weight2"))
        b2 = b2 + patch("bias2") if "network.interaction.second.bias" in w else b2
        w_dot = 1 + patch("dot") if dot else 0
    p = encoder(w, history) if history else w["network.no_history"][0]
    return torch.cat([w2 @ (w1 @ torch.cat([p, q]) + b1).relu() + b2 + (p * w_dot * q).sum() for q in candidates])
