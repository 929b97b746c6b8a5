"""An export's models behind a collator of operations that ONNX has, so that they can be traced into a graph.

T is requests, L the most events of one, C the most candidates, and U items.
"""

import warnings
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ...data.batch import Batch, Bucket, CandidateRows
from ...data.requests import NUMBERS, PADDING, STATISTICS
from ...data.schema import USER, Feature
from ...modules.embeddings.layout import FieldLayout
from ...modules.inputs import Embedded
from ...modules.model import Model
from ...modules.ops.fused import take
from .graph_inputs import CANDIDATES, HISTORY, ITEMS, LENGTHS, feature_inputs, numbers_input
from .stored_model import StoredModel
from .torch_models import load_model, stored_names

Tensors = Mapping[str, Tensor]
COMPOSED_AHEAD = 1 << 18
"""A field whose vectors hold at most so many numbers is composed whole, which a runtime does once as it loads."""
_AXES = {"request": ["requests"], "event": ["requests", "history_width"], "candidate": ["requests", "candidates_width"]}


class Traceable(nn.Module):
    """This module takes the inputs that `graph_inputs` makes, with each item as its position among `items`."""

    def __init__(self, stored: StoredModel, stand_ins: bool = False) -> None:
        """The tracer copies every tensor. For a graph that holds none, `stand_ins` cuts the large ones short."""
        super().__init__()
        self._stand_ins, members = stand_ins, stored.members
        if stand_ins:
            members = [{n: _head(own) if n.startswith("tables.") else own for n, own in m.items()} for m in members]
        self.spec, self._stored, self._features = stored.spec, stored, feature_inputs(stored.spec)
        self.models = [load_model(self.spec, weights, torch.device("cpu")) for weights in members]
        self.members = nn.ModuleList(self.models)
        self.names: dict[str, str] = {}
        """By its name in `state_dict`, each tensor's name for `StoredModel.array`."""
        for number, model in enumerate(self.models):
            self.names |= {f"members.{number}.{own}": f"{number}/{name}" for own, name in stored_names(model).items()}
        self._buffer_of: dict[str, str] = {}
        for layout in self.spec.layouts:
            self._hold(f"rows/{layout.name}")
            feature = self.spec.features_of(layout)[0]
            if feature.scope in ("item", "user") and feature.kind != "id":
                parts = {"values": True, "offsets": feature.multi, "numbers": feature.numbers, "vectors": feature.width}
                for part in (part for part, has in parts.items() if has):
                    self._hold(f"catalogue/{feature.name}.{part}")

    def _hold(self, name: str) -> None:
        self._buffer_of[name] = buffer = f"array{len(self._buffer_of)}"
        self.names[buffer] = name
        array = self._stored.array(name)
        if self._stand_ins:
            # Every table has a row 0.
            array = np.zeros_like(array[: COMPOSED_AHEAD + 1]) if name.startswith("rows/") else _head(array)
        # Nothing writes to it, and a copy might be large.
        with warnings.catch_warnings(action="ignore"):
            self.register_buffer(buffer, torch.from_numpy(array))

    def _array(self, name: str) -> Tensor:
        return self.get_buffer(self._buffer_of[name])

    def examples(self) -> dict[str, tuple[Tensor, list[str | int]]]:
        """Return each input's example and its dimensions, of which those with a name may have any size."""
        shapes: dict[str, tuple[Any, list[str | int]]] = {CANDIDATES: (torch.int32, [*_AXES["candidate"]])}
        if self.spec.schema.has_history:
            shapes |= {ITEMS: (torch.int64, [ITEMS]), HISTORY: (torch.int32, [*_AXES["event"]])}
            shapes[LENGTHS] = torch.int64, ["requests"]
        if self.spec.needs_user:
            shapes[USER] = torch.int32, ["requests"]
        for name, scope, _, dtype, cell in self._features:
            shapes[name] = getattr(torch, dtype.__name__), [*_AXES[scope], *(size or f"{name}_width" for size in cell)]
        return {name: (self.example(dtype, axes), axes) for name, (dtype, axes) in shapes.items()}

    def example(self, dtype: torch.dtype, axes: list[str | int]) -> Tensor:
        """Make an input to trace with, which names only the unknown ids."""
        sizes = {"requests": 2, "history_width": min(self.spec.max_history, 3), "candidates_width": 5}
        return torch.zeros([sizes.get(axis, 3) if isinstance(axis, str) else axis for axis in axes], dtype=dtype)

    def embed(self, given: Tensors, mask: Tensor) -> list[Embedded]:
        """Embed the inputs, once for each member. Only the [T, C] candidates under `mask` count as rivals."""
        batch = self._batch(given, mask)
        indices = {layout.name: self._indices(layout, given) for layout in self.spec.layouts}
        return [
            model.network.inputs(batch, {f.name: self._vectors(model, f, indices[f.name]) for f in self.spec.layouts})
            for model in self.models
        ]

    def score(self, embedded: list[Embedded], adapt: bool) -> Tensor:
        """Return the members' mean [T, C, objectives] scores."""
        scores = [model.score(own, adapt) for model, own in zip(self.models, embedded, strict=True)]
        return torch.stack(scores).mean(0) if len(scores) > 1 else scores[0]

    def users(self, embedded: list[Embedded]) -> Tensor:
        """Return the [T, width] vectors whose dot products with those of the items are retrieval's scores."""
        vectors = [model.network.users(own) for model, own in zip(self.models, embedded, strict=True)]
        return torch.cat(vectors, 1) / len(vectors)

    def _batch(self, given: Tensors, mask: Tensor) -> Batch:
        """Every position of [T, L] is an event and every one of [T, C] a candidate's row, padding included."""
        candidates, requests = given[CANDIDATES].clamp(min=0), torch.arange(mask.shape[0])
        buckets, readout, rows = [], requests, None
        if self.spec.schema.has_history:
            history, lengths = given[HISTORY].clamp(min=0), given[LENGTHS]
            events = _numbered(history) if self.spec.schema.of("event") else None
            buckets = [Bucket(history, lengths.clamp(min=1), requests, events)]
            readout = torch.where(lengths > 0, requests, mask.shape[0])
        if self.spec.has_candidate_rows:
            owners = requests[:, None].expand_as(candidates)
            rows = CandidateRows(_numbered(candidates), owners.reshape(-1), candidates.reshape(-1))
        return Batch(
            lookups={},
            bags={},
            numbers=self._numbers(given),
            items=given.get(ITEMS, requests),
            buckets=buckets,
            shared=False,
            readout=readout,
            candidates=candidates,
            mask=mask,
            labels=mask,
            rows=rows,
        )

    def _numbers(self, given: Tensors) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = {}
        for name, scope, key, _, cell in self._features:
            if given[name].is_floating_point():
                own = scope if name in (numbers_input(scope, NUMBERS), numbers_input(scope, STATISTICS)) else key
                parts.setdefault(own, []).append(given[name].reshape(-1, cast(int, cell[0])))
        for layout in self.spec.layouts:
            feature = self.spec.features_of(layout)[0]
            for part, own in (("numbers", feature.scope), ("vectors", feature.vector_key)):
                if (name := f"catalogue/{feature.name}.{part}") in self._buffer_of:
                    parts.setdefault(own, []).append(take(self._array(name), _owners(feature, given)))
        return {name: torch.cat(own, 1) if len(own) > 1 else own[0] for name, own in parts.items()}

    def _indices(self, layout: FieldLayout, given: Tensors) -> Tensor:
        """Return a field's [n] vocabulary indices, or its [n, k] with -1 for padding."""
        feature = self.spec.features_of(layout)[0]
        if feature.scope not in ("item", "user"):
            indices, leading = given[feature.key], len(_AXES[feature.scope])
            if feature.transform and not feature.multi:
                return indices.index_select(2, torch.tensor(layout.members)).reshape(-1)
            return indices.reshape(-1, *indices.shape[leading:])
        owners = _owners(feature, given)
        if feature.kind == "id":
            return owners
        values = self._array(f"catalogue/{feature.name}.values")
        if not feature.multi:
            return values.index_select(0, owners)
        offsets = self._array(f"catalogue/{feature.name}.offsets")
        starts, ends = offsets.index_select(0, owners)[:, None], offsets.index_select(0, owners + 1)[:, None]
        positions = starts + torch.arange((ends - starts).max())  # pyright: ignore[reportCallIssue, reportArgumentType]
        return torch.where(positions < ends, values[torch.minimum(positions, ends - 1)], PADDING)

    def _vectors(self, model: Model, layout: FieldLayout, indices: Tensor) -> Tensor:
        assignment, row_map = self._array(f"rows/{layout.name}"), self._stored.row_maps[layout.name]

        def composed(assigned: Tensor) -> Tensor:
            number, own = assigned.long().unbind(-1)
            values = model.tables(dict(zip(row_map.tables, [*row_map.partition.split(number), own], strict=False)))
            return model.network.inputs.composers[layout.name]([values[name] for name in row_map.tables])

        known = indices if indices.dim() == 1 else indices.clamp(min=0)
        # More items may come after tracing.
        small = len(assignment) * layout.dim <= COMPOSED_AHEAD and self.spec.features_of(layout)[0].scope != "item"
        vectors = take(composed(assignment), known) if small else composed(take(assignment, known))
        if indices.dim() == 1:
            return vectors
        present = (indices != PADDING).float()[..., None]
        return (vectors * present).sum(1) / present.sum(1).clamp(min=1)


def _head(array: np.ndarray) -> np.ndarray:
    return array[: COMPOSED_AHEAD // array[:1].size + 1]


def _owners(feature: Feature, given: Tensors) -> Tensor:
    return given[ITEMS if feature.scope == "item" else USER]


def _numbered(matrix: Tensor) -> Tensor:
    return torch.arange(matrix.numel()).view_as(matrix)
