"""Score a run's held-out requests on all ranks."""

from collections.abc import Iterable, Iterator, Sequence

from ...data.batch import Batch
from ...data.dataset import Split
from ...data.loading.sampler import Sampler
from ...data.loading.stream import held_out_stream, prefetch
from ...data.requests import Requests
from ...modules.model import Model
from ..runs.run import Run
from ..runtime.world import World
from ..serving.scorer import Scorer, build_collator, requests_per_batch
from .evaluator import ALL, Evaluator
from .results import BASE


def scorer_of(run: Run, world: World, models: Sequence[Model]) -> Scorer:
    """Make the scorer of some of a run's models."""
    return Scorer(models, build_collator(run.spec, run.data.catalogue, run.folder), world.device)


def held_out_batch_size(run: Run, world: World) -> int:
    """Say how many held-out requests all ranks together score at once."""
    widest = run.data.manifest.most_candidates
    # Few requests are as wide as the widest, so a batch that holds one may pass the budget up to 16 times.
    return world.ranks * requests_per_batch(run.spec, world.device, min(widest, max(64, widest // 16)))


def held_out(
    run: Run, world: World, split: Split, limit: int | None = None, resampler: Sampler | None = None, size: int = 0
) -> Iterator[Requests]:
    """Yield this rank's batches. All ranks get as many, empty ones if need be, since a sharded lookup is collective."""
    history, size = run.settings.data.max_history, size or held_out_batch_size(run, world)
    stream = held_out_stream(run.data, split, history, size, limit, resampler, world.rank, world.ranks)
    return map(stream.requests, range(stream.steps_per_epoch))


def batched(run: Run, scorer: Scorer, requests: Iterable[Requests]) -> Iterator[tuple[Requests, Batch]]:
    """Collate requests ahead of their use, and move each batch to the scorer's device."""
    for part, batch in prefetch(lambda part: (part, scorer.collator(part)), requests, run.settings.data.workers):
        yield part, batch.map(lambda tensor: tensor.to(scorer.device))


def mean_metrics(scorer: Scorer, batches: Iterable[Batch], world: World) -> dict[str, float]:
    """Measure a scorer on batches. The result is empty if they have nothing to measure."""
    evaluator = Evaluator(scorer.spec.schema)
    for batch in batches:
        evaluator.update({BASE: scorer.score_batch(batch)}, batch)
    scores = evaluator.compute(world).get(ALL)
    return {name: estimate.mean for name, estimate in scores.systems[BASE].items()} if scores else {}


def validate(models: Sequence[Model], run: Run, world: World) -> dict[str, float]:
    """Measure the models' mean score on the validation sample, if there is one. Training stops by the first metric."""
    scorer, requests = (
        scorer_of(run, world, models),
        held_out(run, world, "validation", run.settings.validation.max_requests),
    )
    return mean_metrics(scorer, (batch for _, batch in batched(run, scorer, requests)), world)
