"""What the trainer, checkpoints and exports know of a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batch import Batch, Lookup
from .adapter import Adapter
from .embeddings.compose import pool
from .embeddings.layout import FieldLayout
from .embeddings.tables import Tables
from .settings import AdapterShape


class Model(nn.Module):
    """Calling it with a batch, and whether to adapt, gives [T, C] scores."""

    network: Any
    """The dense part of the base model. It holds `composers`, one for each field."""

    def __init__(self, layouts: Sequence[FieldLayout], tables: Tables) -> None:
        super().__init__()
        self.tables = tables
        self.adapter: Adapter | None = None
        self._table_names = {layout.name: [table.name for table in layout.tables] for layout in layouts}

    def summed_loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def adapted_shapes(self) -> tuple[int, dict[str, tuple[int, ...]]]:
        """The width of a candidate's vector, and the shapes of the head that an adapter may patch."""
        raise NotImplementedError

    def _dense_parts(self) -> list[tuple[nn.Module | None, str]]:
        """The modules to compile, each with the name of its method."""
        raise NotImplementedError

    def add_adapter(self, shape: AdapterShape) -> None:
        self.adapter = Adapter(*self.adapted_shapes(), shape).to(next(self.network.parameters()).device)

    def compile_dense(self) -> None:
        """Piece by piece, since what lies between them changes from batch to batch."""
        for module, name in [*self._dense_parts(), (self.adapter, "forward")]:
            if module is not None and name not in vars(module):
                setattr(module, name, torch.compile(getattr(module, name), dynamic=True))

    def named_state(self) -> dict[str, Tensor]:
        """Dense weights, tables and their accumulators, named alike for every placement. They share our memory."""
        dense = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith("tables.")}
        return dense | {f"tables.{name}": tensor for name, tensor in self.tables.state().items()}

    def field_vectors(self, lookups: Mapping[str, Lookup], bags: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Of the fields that have lookups."""
        values = self.tables({name: lookup.rows for name, lookup in lookups.items()})
        vectors = {}
        for field, tables in self._table_names.items():
            if tables[0] not in lookups:
                continue
            parts = [(values[table], lookups[table].inverse) for table in tables]
            if field in bags and len(parts) == 1:
                # With nothing to combine, the bag pools straight from the table.
                vectors[field] = pool(parts[0][0], bags[field], places=parts[0][1])
            else:
                vector = self.network.composers[field].gather(parts)
                vectors[field] = pool(vector, bags[field]) if field in bags else vector
        return vectors


def mean_score(models: Sequence[Model], batch: Batch, adapt: bool = True) -> Tensor:
    return torch.stack([model(batch, adapt) for model in models]).mean(0)
