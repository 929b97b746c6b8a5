"""The baseline: the paper's recipe in plain PyTorch, at Quorank's default sizes. It shares no code with Quorank.

Each target has its own padded history. Items are one `nn.Embedding`, and everything trains by dense Adam.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

DIM, HIDDEN, HEAD, HEADS, LAYERS, SLOTS, DROPOUT = 64, 128, 32, 2, 2, 10, 0.2


def _last(states: Tensor, mask: Tensor) -> Tensor:
    return states[torch.arange(len(states), device=states.device), mask.sum(1) - 1]


def _mlp(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(DIM, DIM), nn.ReLU(), nn.Linear(DIM, outputs))


class Readout(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(width, DIM // 2), nn.Linear(width, DIM // 2)
        self.weigh, self.out = nn.Linear(DIM // 2, 1), nn.Linear(2 * width, DIM)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        last = _last(states, mask)
        weights = self.weigh(torch.sigmoid(self.query(last)[:, None] + self.key(states))) * mask[..., None]
        return self.out(functional.dropout(torch.cat([last, (weights * states).sum(1)], 1), DROPOUT, self.training))


class GRU4Rec(nn.Module):
    def __init__(self, history: int) -> None:
        super().__init__()
        self.gru, self.out = nn.GRU(DIM, HIDDEN, batch_first=True), nn.Linear(HIDDEN, DIM)

    def forward(self, x: Tensor, items: Tensor, user: Tensor) -> Tensor:
        return self.out(_last(self.gru(x)[0], items > 0))


class NARM(nn.Module):
    def __init__(self, history: int) -> None:
        super().__init__()
        self.gru, self.readout = nn.GRU(DIM, HIDDEN, batch_first=True), Readout(HIDDEN)

    def forward(self, x: Tensor, items: Tensor, user: Tensor) -> Tensor:
        return self.readout(self.gru(x)[0], items > 0)


class SASRec(nn.Module):
    def __init__(self, history: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(history, DIM))
        layer = nn.TransformerEncoderLayer(DIM, HEADS, HIDDEN, DROPOUT, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
        self.mask = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(history))

    def forward(self, x: Tensor, items: Tensor, user: Tensor) -> Tensor:
        return _last(self.layers(x + self.positions, self.mask, is_causal=True), items > 0)


class HSTU(nn.Module):
    def __init__(self, history: int) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(nn.Linear(DIM, 4 * DIM) for _ in range(LAYERS))
        self.outputs = nn.ModuleList(nn.Linear(DIM, DIM) for _ in range(LAYERS))
        self.bias = nn.Parameter(torch.zeros(LAYERS, history))
        self.distance = nn.Buffer(torch.arange(history)[:, None] - torch.arange(history))

    def forward(self, x: Tensor, items: Tensor, user: Tensor) -> Tensor:
        for project, out, bias in zip(self.inputs, self.outputs, self.bias, strict=True):
            gate, *parts = functional.silu(project(functional.layer_norm(x, [DIM]))).chunk(4, 2)
            q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
            weights = functional.silu(q @ k.mT + bias[self.distance]) * ((self.distance >= 0) / len(bias))
            read = functional.layer_norm((weights @ v).transpose(1, 2).flatten(2), [DIM])
            x = x + out(functional.dropout(gate * read, DROPOUT, self.training))
        return _last(x, items > 0)


class NextItNet(nn.Module):
    def __init__(self, history: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv1d(DIM, DIM, 3, dilation=2**layer) for layer in range(2 * LAYERS))
        self.norms, self.out = nn.ModuleList(nn.LayerNorm(DIM) for _ in range(2 * LAYERS)), nn.Linear(DIM, DIM)

    def forward(self, x: Tensor, items: Tensor, user: Tensor) -> Tensor:
        inner = x
        for layer, (convolve, norm) in enumerate(zip(self.convolutions, self.norms, strict=True)):
            inner = norm(convolve(functional.pad(inner.mT, (2 ** (layer + 1), 0))).mT).relu()
            if layer % 2:
                x = inner = x + functional.dropout(inner, DROPOUT, self.training)
        return self.out(_last(x, items > 0))


class SRGNN(nn.Module):
    def __init__(self, history: int) -> None:
        super().__init__()
        self.incoming, self.outgoing = nn.Linear(DIM, DIM), nn.Linear(DIM, DIM)
        self.cell, self.readout = nn.GRUCell(2 * DIM, DIM), Readout(DIM)

    def forward(self, x: Tensor, items: Tensor, user: Tensor) -> Tensor:
        node_of = functional.one_hot((items[:, :, None] == items[:, None]).int().argmax(2), items.shape[1]).float()
        node_of = node_of * (items > 0)[..., None]
        edges = (node_of[:, :-1].mT @ node_of[:, 1:]).clamp(max=1)
        pairs = (edges.mT, self.incoming), (edges, self.outgoing)
        messages = torch.cat([functional.normalize(adjacency, 1, 2) @ layer(x) for adjacency, layer in pairs], 2)
        return self.readout(node_of @ self.cell(messages.flatten(0, 1), x.flatten(0, 1)).view_as(x), items > 0)


class SHAN(nn.Module):
    def __init__(self, history: int) -> None:
        super().__init__()
        self.long_term, self.short_term = nn.Linear(DIM, DIM), nn.Linear(DIM, DIM)

    def forward(self, x: Tensor, items: Tensor, user: Tensor) -> Tensor:
        logits = (self.long_term(x).relu() @ user[..., None]).masked_fill((items == 0)[..., None], -1e9)
        latest = ((items > 0).sum(1, keepdim=True) - 1 - torch.arange(3, device=x.device)).clamp(min=0)
        short = torch.cat([logits.softmax(1).mT @ x, x.take_along_dim(latest[..., None], 1)], 1)
        return ((self.short_term(short).relu() @ user[..., None]).softmax(1) * short).sum(1)


ENCODERS = {kind.__name__.lower(): kind for kind in (GRU4Rec, SASRec, HSTU, NARM, NextItNet, SRGNN, SHAN)}


class Adapter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.per_item, self.gamma, self.beta = _mlp(DIM), _mlp(DIM), _mlp(DIM)
        self.hidden, self.mean, self.log_sigma = (nn.Linear(DIM, DIM) for _ in range(3))
        sizes = (HEAD * 2 * DIM, HEAD, HEAD, 1)
        self.keys = nn.ParameterList(torch.randn(DIM, SLOTS) for _ in sizes)
        self.slots = nn.ParameterList(torch.randn(SLOTS, size) for size in sizes)

    def forward(self, candidates: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        hidden = self.hidden(self.per_item(candidates).mean(1)).relu()
        z = self.mean(hidden)
        if self.training:
            z = z + torch.randn_like(z) * self.log_sigma(hidden).exp()
        patches = [(z @ keys).softmax(1) @ slots for keys, slots in zip(self.keys, self.slots, strict=True)]
        return self.gamma(z)[:, None], self.beta(z)[:, None], patches


class Plain(nn.Module):
    def __init__(self, items: int, users: int, encoder: str, history: int, adapted: bool = False) -> None:
        super().__init__()
        self.items = nn.Embedding(items, DIM)
        self.users = nn.Embedding(users, DIM) if encoder in ("mf", "shan") else None
        self.encoder = None if encoder == "mf" else ENCODERS[encoder](history)
        self.first, self.second = nn.Linear(2 * DIM, HEAD), nn.Linear(HEAD, 1)
        self.requires_grad_(not adapted)
        self.adapter = Adapter() if adapted else None

    def forward(self, history: Tensor, candidates: Tensor, users: Tensor | None = None) -> Tensor:
        vectors, user = self.items(candidates), self.users and self.users(users)
        gamma, beta, patches = self.adapter(vectors) if self.adapter else (None, None, [])
        if self.encoder:
            x = functional.dropout(self.items(history), DROPOUT, self.training)
            user = self.encoder(x if gamma is None else gamma * x + beta, history, user)
        pairs = torch.cat([user[:, None].expand_as(vectors), vectors], 2)
        if not patches:
            return self.second(self.first(pairs).relu())[..., 0]
        weight1, bias1, weight2, bias2 = patches
        hidden = pairs @ (self.first.weight * weight1.view(-1, HEAD, 2 * DIM)).mT + (self.first.bias + bias1)[:, None]
        return (hidden.relu() @ (self.second.weight * weight2)[..., None])[..., 0] + self.second.bias + bias2
