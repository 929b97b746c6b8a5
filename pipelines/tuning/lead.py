"""How far one trial leads another on the same validation requests."""

from pathlib import Path

import numpy as np

from ...modules.base_model import mean_score
from ...modules.metrics import rankable
from ..evaluation.results import Estimate
from ..runs.building import best_models
from ..runs.run import Run
from ..runtime.world import World
from ..scoring import batched, evaluating, held_out, held_out_batch_size, metrics_of
from ..table_scoring import Measured, mean_of, measure


def lead_of(world: World, challenger: Path, rival: Path) -> Estimate:
    runs = [Run.open(challenger), Run.open(rival)]
    # The order of the requests follows from these two.
    size = min(held_out_batch_size(run, world) for run in runs)
    limit = min(run.settings.validation.max_requests for run in runs)
    ours, theirs = (_validated(run, world, size, limit) for run in runs)
    return ours.minus(theirs).estimate()


def _validated(run: Run, world: World, size: int, limit: int) -> Measured:
    *_, models = best_models(run, world).values()
    batches = batched(run, world, held_out(run, world, "validation", limit, size=size))
    scored = ((batch, mean_score(models, batch)) for _, batch in batches)
    with evaluating(*models):
        if schema := run.data.manifest.table:
            return next(iter(measure(world, schema, scored).values()))
        gauc = [metrics_of(scores, batch)[rankable(batch.labels, batch.mask), 0].cpu() for batch, scores in scored]
    return Measured(*mean_of(np.concatenate(gauc)))
