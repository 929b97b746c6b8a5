"""The dense part of a step as one compiled graph for each of a few shapes, replayed as a CUDA graph on a GPU."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...data.batch import Batch, Lookup
from ...data.shapes import padded_values
from ...modules.model import Model

_MOST_GRAPHS = 64
"""torch's own limit is 8 for a whole process, which may train many runs."""


class CompiledLoss:
    """This is `Model.dense_loss`, for batches of `FixedShapes`."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._rows = {table.name: table.rows for layout in model.spec.layouts for table in layout.tables}
        mode = "reduce-overhead" if device.type == "cuda" else None
        compiled = torch.compile(model.dense_loss, dynamic=False, mode=mode)
        self._loss = torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS)(compiled)

    def __call__(self, values: Mapping[str, Tensor], batch: Batch) -> Tensor:
        """Return the summed loss. The results of the step before, its gradients too, are overwritten."""
        torch.compiler.cudagraph_mark_step_begin()
        # The graph does not read the rows, but would be compiled anew for each number of them.
        lookups = {name: Lookup(lookup.rows.new_empty(0), lookup.inverse) for name, lookup in batch.lookups.items()}
        return self._loss(padded_values(values, batch, self._rows), batch._replace(lookups=lookups))
