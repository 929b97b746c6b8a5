"""Forward, backward and update of 26 one-hot QR features, against DLRM's two sparse bags a feature. Steps a second."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from quorank.modules.embeddings.qr import QRFeatures

from .bench import Bench, Row, ratio

_IDS = np.geomspace(2000, 10_000_000, 26).astype(int).tolist()
_BATCH, _STEPS, _COMPRESSION = 2048, 10, 4


def _race(bench: Bench, dim: int, skewed: bool) -> Row:
    rng, device = np.random.default_rng(0), bench.device
    shape = _STEPS, _BATCH, len(_IDS)
    ranks = np.power(_IDS, rng.random(shape)) - 1 if skewed else rng.random(shape) * _IDS
    batches = torch.tensor(ranks.astype(np.int64) * 1_000_003 % _IDS, device=device)
    gradient, offsets = torch.randn(_BATCH, len(_IDS), dim, device=device), torch.arange(_BATCH, device=device)
    ours = QRFeatures(_IDS, dim, _COMPRESSION).to(device)
    radices = ours.radices.tolist()
    bags = [
        [nn.EmbeddingBag(rows, dim, mode="sum", sparse=True, device=device) for rows in (ids // radix + 1, radix)]
        for ids, radix in zip(_IDS, radices, strict=True)
    ]
    optimizer = torch.optim.Adagrad([bag.weight for pair in bags for bag in pair], 0.05)
    by_feature, gradients = batches.mT.contiguous(), list(gradient.transpose(0, 1).contiguous())

    def quorank() -> None:
        for ids in batches:
            ours(ids).backward(gradient)
            ours.step()

    def dlrm() -> None:
        for features in by_feature:
            optimizer.zero_grad()
            vectors: list[Tensor] = [
                quotients(ids // radix, offsets) * remainders(ids % radix, offsets)
                for ids, radix, (quotients, remainders) in zip(features, radices, bags, strict=True)
            ]
            torch.autograd.backward(vectors, gradients)
            optimizer.step()

    label = f"`QRFeatures`, dimension {dim}, {'skewed' if skewed else 'uniform'} ids"
    return ratio(label, *bench.rates((quorank, _STEPS), (dlrm, _STEPS)), goal=3)


def contest(bench: Bench) -> Iterator[Row]:
    return (_race(bench, dim, skewed) for dim, skewed in product((16, 64), (True, False)))
