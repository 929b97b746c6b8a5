"""Partitions learned from a trained table, by optimised product quantisation (Ge et al., 2013).

A rotation turns each vector, which is then cut into P parts. Each part is a partition of the ids into K classes, and an
id's code is its class in each. D is the table's width. Where P does not divide it, zeros fill the last part.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...data.devices import eager_on_cpu
from ..ops import kernels
from ..ops.fused import arrays
from .layout import CodeShape

_ROTATIONS, _STEPS = 6, 2
"""The rotation is fitted so many times, with so many steps of k-means before each."""
_ROWS_AT_ONCE = 256


class Codebook(nn.Module):
    """A codebook holds the rotation and each class's part of a vector. It is all zeros until it is fitted."""

    def __init__(self, shape: CodeShape, dim: int) -> None:
        super().__init__()
        self.rotation = nn.Buffer(torch.zeros(dim, dim))
        self.centroids = nn.Buffer(torch.zeros(shape.parts, shape.classes, shape.width(dim)))

    @property
    def is_fitted(self) -> bool:
        """Tell whether it has been fitted."""
        return bool(self.rotation.any())

    def encode(self, vectors: Tensor) -> Tensor:
        """Map [n, D] vectors to their [n, P] codes. A vector that `decode` gave gets its code back."""
        return _nearest(vectors @ self.rotation, self.centroids)

    def decode(self, codes: Tensor) -> Tensor:
        """Map [..., P] codes to [..., D] vectors."""
        return _joined(codes, self.centroids, len(self.rotation)) @ self.rotation.T

    def fit(self, vectors: Tensor, weights: Tensor, seed: int) -> None:
        """Fit [n, D] vectors with the least error under their [n] weights."""
        parts, classes, width = self.centroids.shape
        weighted = vectors * weights[:, None]
        # Dealing the principal directions out in turn gives each part about as much to describe.
        turns = (torch.arange(vectors.shape[1]) % width).argsort(stable=True).argsort()
        rotation = torch.linalg.eigh(weighted.T @ vectors).eigenvectors.flip(1)[:, turns]
        generator = torch.Generator().manual_seed(seed)
        starts = torch.multinomial(weights.cpu(), classes, classes > len(weights), generator=generator)
        centroids = _cut(vectors[starts] @ rotation, parts, width).transpose(0, 1).contiguous()
        joined = vectors
        for _ in range(_ROTATIONS):
            rotated = vectors @ rotation
            for _ in range(_STEPS):
                codes = _nearest(rotated, centroids)
                centroids = _means(rotated, weights, codes, centroids)
                joined = _joined(codes, centroids, len(rotation))
            left, _, right = torch.linalg.svd(weighted.T @ joined)
            rotation = left @ right
        # Means are shorter than what they stand for, which would weaken an id against its attributes.
        kept = (weighted @ rotation * joined).sum()
        self.centroids.copy_(centroids * (weighted * vectors).sum() / kept.clamp(min=1e-30))
        self.rotation.copy_(rotation)


def _flat(codes: Tensor, centroids: Tensor) -> Tensor:
    return codes.long() + centroids.shape[1] * torch.arange(len(centroids), device=codes.device)


def _cut(rotated: Tensor, parts: int, width: int) -> Tensor:
    return functional.pad(rotated, (0, parts * width - rotated.shape[1])).unflatten(1, (parts, width))


def _joined(codes: Tensor, centroids: Tensor, dim: int) -> Tensor:
    return functional.embedding(_flat(codes, centroids), centroids.flatten(0, 1)).flatten(-2)[..., :dim]


def _nearest(rotated: Tensor, centroids: Tensor) -> Tensor:
    (parts, _, width), offsets = centroids.shape, -0.5 * centroids.square().sum(2)[:, None]
    codes, transposed = rotated.new_empty(len(rotated), parts, dtype=torch.uint8), centroids.mT.contiguous()
    step = _ROWS_AT_ONCE if rotated.is_cpu else 64 * _ROWS_AT_ONCE
    for rows, own in zip(rotated.split(step), codes.split(step), strict=True):
        if eager_on_cpu(rows):
            kernels.nearest(*arrays(own, _cut(rows, parts, width), transposed, offsets[:, 0]))
        else:
            own.copy_(torch.baddbmm(offsets, _cut(rows, parts, width).transpose(0, 1), transposed).argmax(2).T)
    return codes


def _means(rotated: Tensor, weights: Tensor, codes: Tensor, centroids: Tensor) -> Tensor:
    """A class that has no members keeps its centroid."""
    classes, before = _flat(codes, centroids).flatten(), centroids.flatten(0, 1)
    members = _cut(rotated * weights[:, None], len(centroids), centroids.shape[2]).flatten(0, 1)
    sums = torch.zeros_like(before).index_add_(0, classes, members)
    totals = before.new_zeros(len(before)).index_add_(0, classes, weights.repeat_interleave(len(centroids)))[:, None]
    return torch.where(totals > 0, sums / totals, before).view_as(centroids)


class CodedTable(nn.Module):
    """This is an export's table that is held as codes, and decoded row by row."""

    def __init__(self, name: str, codes: Tensor, codebook: Codebook) -> None:
        super().__init__()
        self.name, self.codes, self.codebook = name, nn.Buffer(codes), codebook

    def forward(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Map the table's rows [n] to their values [n, width], if `rows` has any of them."""
        return {self.name: self.codebook.decode(self.codes[rows[self.name]])} if self.name in rows else {}
