"""An exported model as one ONNX graph, QR tables included, from vocabulary indices to scores."""

import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ...data.batch import Batch, Bucket
from ...data.errors import QuorankError
from ...data.loading.sampler import PADDING
from ...data.schema import ITEM, POPULARITY, USER
from ...modules.adapter import Adaptation
from ...modules.embeddings.layout import FieldLayout
from ...modules.ops.fused import take
from ..ranker import Ranker

GRAPH = "model.onnx"


def require_onnx() -> None:
    if find_spec("onnx") is None:
        raise QuorankError("--onnx needs the onnx package; install it with `pip install onnx`")


def _constant(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array))


class _Field(nn.Module):
    """What the loader and the tables do for one field, in operations that ONNX has."""

    def __init__(self, ranker: Ranker, layout: FieldLayout) -> None:
        super().__init__()
        catalogue, tables = ranker.collator.catalogue, ranker.model.tables.replicated
        self.field = catalogue.fields[ITEM if layout.name == POPULARITY else layout.name]
        self.partition, self.composer = layout.partition, ranker.model.network.composers[layout.name]
        self.weights = nn.ParameterList(tables.weights[tables.names.index(table.name)] for table in layout.tables)
        self.assignment = nn.Buffer(_constant(ranker.collator.row_maps[layout.name].assignment))
        self.is_attribute = self.field.kind != "id" and self.field.owner != "context"
        if self.is_attribute:
            cells = catalogue.cells(layout.name, np.arange(catalogue.fields[self.field.owner].size))
            self.values, self.offsets = nn.Buffer(_constant(cells.values)), nn.Buffer(_constant(cells.offsets))
            self.width = int(cells.lengths.max())

    def forward(self, given: Tensor) -> Tensor:
        """Map [n] owners, or [n, k] context values padded with -1, to [n, D]."""
        if self.is_attribute:
            places = self.offsets[given][:, None] + torch.arange(self.width)
            ids = torch.where(
                places < self.offsets[given + 1][:, None], self.values[places.clamp(max=len(self.values) - 1)], -1
            )
        else:
            ids = given if self.field.owner == "context" else given[:, None]
        number, own = take(self.assignment, ids.long().clamp(min=0)).long().unbind(2)
        rows = zip(self.weights, [*self.partition.split(number), own], strict=False)
        present = (ids != PADDING).float()[..., None]
        return (self.composer([take(*pair) for pair in rows]) * present).sum(1) / present.sum(1).clamp(min=1)


class _Graph(nn.Module):
    def __init__(self, ranker: Ranker) -> None:
        super().__init__()
        self.model, self.max_history = ranker.model, ranker.manifest.max_history
        self.names = [layout.name for layout in ranker.manifest.layouts]
        self.fields = nn.ModuleList(parts := [_Field(ranker, layout) for layout in ranker.manifest.layouts])
        self._keys = [part.field.name if part.field.owner == "context" else part.field.owner for part in parts]
        self.extra_inputs = [key for key in dict.fromkeys(self._keys) if key != ITEM]

    def forward(self, history: Tensor, candidates: Tensor, adapter: Tensor, *extras: Tensor) -> Tensor:
        requests = torch.arange(history.shape[0])
        # Keep each history's latest events. One more column gives an empty one a position to stand on.
        past = (history != PADDING).sum(1)
        history = torch.cat([history, past[:, None] * 0], 1)
        positions = torch.arange(history.shape[1])[: self.max_history]
        history = history.gather(1, (past - self.max_history).clamp(min=0)[:, None] + positions).clamp(min=0)

        mentioned = torch.cat([history, candidates.clamp(min=0)], 1)
        items, places = torch.unique(mentioned.flatten(), return_inverse=True)
        places = places.view_as(mentioned)
        given = {ITEM: items, **dict(zip(self.extra_inputs, extras, strict=True))}
        vectors = {
            name: field(given[key]) for name, field, key in zip(self.names, self.fields, self._keys, strict=True)
        }
        embedded = self.model.sum_fields(vectors, history.shape[0])
        mask = candidates != PADDING
        batch = Batch(
            lookups={},
            bags={},
            items=items,
            buckets=[Bucket(places[:, : history.shape[1]], past.clamp(1, self.max_history), requests)],
            shared=False,
            readout=torch.where(past > 0, requests, history.shape[0]),
            candidates=places[:, history.shape[1] :],
            mask=mask,
            labels=mask,
        )
        adaptation = None
        if self.model.adapter is not None:
            # An adaptation of zeros is the identity.
            (film, patches), on = self.model.adapter(embedded.items, batch.candidates, mask), adapter.float()
            adaptation = Adaptation(None if film is None else film * on, {name: p * on for name, p in patches.items()})
        # The input must be used, or it would be left out of a graph that has no adapter.
        return self.model.network(embedded, batch, adaptation).masked_fill(~mask, -torch.inf) + 0 * adapter.float()


def write_onnx(folder: Path) -> None:
    graph = _Graph(Ranker.load(folder)).eval()
    examples = {
        "history": torch.zeros(2, 3).long(),
        "candidates": torch.zeros(2, 5).long(),
        "adapter": torch.tensor(True),
    }
    examples |= {name: torch.zeros((2,) if name == USER else (2, 1)).long() for name in graph.extra_inputs}
    axes = {name: dict(enumerate(["requests", f"{name}_width"][: example.dim()])) for name, example in examples.items()}
    with warnings.catch_warnings(action="ignore"):
        # The newer exporter unrolls a GRU, which would fix the history's length.
        torch.onnx.export(
            graph,
            tuple(examples.values()),
            str(folder / GRAPH),
            input_names=list(examples),
            output_names=["scores"],
            dynamic_axes=axes | {"scores": axes["candidates"]},
            opset_version=18,
            dynamo=False,
        )
