"""Auto-DSN: judge parts of one trained super-network, which share its weights, and keep the best."""

import time
from pathlib import Path
from typing import Any, cast

import torch

from ...modules.interactions.dsn import DeepSparseNetwork, Structure
from ...modules.settings import Operation
from ..evaluation.held_out import batched, held_out, mean_metrics, scorer_of
from ..runs.building import loaded_model
from ..runs.progress import headline
from ..runs.run import Run
from ..runtime.world import World

_ROWS = 20_000
_PRICE = 1e-5
"""Of validation score, for each operation and each four dimensions. It settles ties for the smaller network."""


def choose_structure(world: World, folder: Path, seconds: float) -> dict[str, Any]:
    """Drop operations, then narrow each field, while that does not cost score. Returns the settings of the result."""
    run, deadline = Run.open(folder), time.monotonic() + seconds
    model = loaded_model(run, world, run.best_checkpoint().name)
    network, scorer = cast(DeepSparseNetwork, model.network.interaction), scorer_of(run, world, [model])
    batches = [batch for _, batch in batched(run, scorer, held_out(run, world, "validation", _ROWS))]

    def worth(structure: Structure) -> float:
        network.structure = structure
        size = len(structure.operations) + int(structure.widths.sum()) / 4
        return headline(mean_metrics(scorer, batches, world)) - _PRICE * size

    features, table = network.deep_features, run.settings.table
    best = Structure(table.operations, torch.full((len(features),), table.dim))
    while len(best.operations) > 1 and time.monotonic() < deadline:
        fewer: list[list[Operation]] = [[kept for kept in best.operations if kept != name] for name in best.operations]
        if (chosen := max([best, *(best._replace(operations=names) for names in fewer)], key=worth)) is best:
            break
        best = chosen
    for field in range(len(features)):
        if time.monotonic() < deadline:
            options = (best.widths.index_fill(0, torch.tensor(field), width) for width in table.widths)
            best = max((best._replace(widths=widths) for widths in options), key=worth)
    dims = [f"{feature.name}:{width}" for feature, width in zip(features, best.widths.tolist(), strict=True)]
    return {"table.operations": list(best.operations), "table.dims": dims}
