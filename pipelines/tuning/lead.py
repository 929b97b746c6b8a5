"""How far one trial leads another on the same validation requests."""

from pathlib import Path

from ..evaluation.evaluator import ALL, Evaluator
from ..evaluation.held_out import batched, held_out, held_out_batch_size, scorer_of
from ..evaluation.results import ADAPTED, BASE, GAIN, Estimate
from ..runs.building import best_models
from ..runs.run import Run
from ..runtime.world import World


def lead_of(world: World, challenger: Path, incumbent: Path) -> Estimate:
    """Measure the challenger's paired lead in the metric that training stops by."""
    runs = [Run.open(challenger), Run.open(incumbent)]
    # The order of the requests follows from these two.
    size = min(held_out_batch_size(run, world) for run in runs)
    limit = min(run.settings.validation.max_requests for run in runs)
    ours, theirs = scorers = [scorer_of(run, world, [*best_models(run, world).values()][-1]) for run in runs]
    streams = [
        batched(r, s, held_out(r, world, "validation", limit, size=size)) for r, s in zip(runs, scorers, strict=True)
    ]
    evaluator = Evaluator(runs[0].spec.schema)
    for (_, batch), (_, other) in zip(*streams, strict=True):
        evaluator.update(
            {BASE: theirs.score_batch(other, positioned=True), ADAPTED: ours.score_batch(batch, positioned=True)}, batch
        )
    return next(iter(evaluator.compute(world)[ALL].systems[GAIN].values()))
