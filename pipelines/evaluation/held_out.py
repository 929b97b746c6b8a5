"""Score a run's held-out requests on all ranks."""

import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ...data.batch import Batch
from ...data.dataset import Split
from ...data.loading.sampler import Sampler
from ...data.loading.stream import held_out_stream, prefetch
from ...data.requests import WEIGHT, Requests
from ...data.schema import Schema
from ...modules.model import Model
from ...modules.objectives import labels_of
from ...modules.registry import LOSSES
from ..runs.progress import CATALOGUE_NDCG, NDCG_AND_GAIN
from ..runs.run import Run
from ..runtime.world import World
from ..serving.scorer import Scorer, build_collator, requests_per_batch
from .catalogue import affordable_requests, measure_catalogue, model_system
from .evaluator import ALL, Evaluator
from .results import BASE, FIT

_VALIDATED_PAIRS = 1 << 32


def scorer_of(run: Run, world: World, models: Sequence[Model]) -> Scorer:
    """Make the scorer of some of a run's models."""
    return Scorer(models, build_collator(run.spec, run.data.catalogue, run.rows, ranks=world.ranks), world.device)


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
    stream = held_out_stream(
        run.data, split, history, size, limit, resampler, world.rank, world.ranks, run.spec.retrieves
    )
    return map(stream.requests, range(stream.steps_per_epoch))


def batched(run: Run, scorer: Scorer, requests: Iterable[Requests]) -> Iterator[tuple[Requests, Batch]]:
    """Collate requests ahead of their use, and move each batch to the scorer's device."""
    for part, batch in prefetch(lambda part: (part, scorer.collator(part)), requests, run.settings.data.workers):
        yield part, batch.map(lambda tensor: tensor.to(scorer.device))


def mean_metrics(scorer: Scorer, batches: Iterable[Batch], world: World) -> dict[str, float]:
    """Measure a scorer on batches. The result is empty if they have nothing to measure.

    The effect of display positions is included, or a model that mistook it for relevance would validate best.
    """
    schema = scorer.spec.schema
    evaluator, losses = Evaluator(schema), torch.zeros(len(schema.objectives), 2, dtype=torch.float64)
    # Order is learned before calibration, so a metric of order would keep a model whose probabilities are still wrong.
    by_fit = schema.has_history and schema.objective.loss != "listwise"
    for batch in batches:
        evaluator.update({BASE: (scores := scorer.score_batch(batch, positioned=True))}, batch)
        if by_fit:
            losses += _losses(scores, batch, schema).cpu()
    if (measured := evaluator.compute(world).get(ALL)) is None:
        return {}
    metrics = {name: estimate.mean for name, estimate in measured.systems[BASE].items()}
    if not by_fit:
        return metrics
    ours, constant = world.total(losses).T
    return {FIT: float(((constant - ours) / constant.clamp(min=1e-12)).mean())} | metrics


def _losses(scores: Tensor, batch: Batch, schema: Schema) -> Tensor:
    """Return [objectives, 2]: the weighted loss of the scores, and that of the best constant in training."""
    weights, losses = (batch.targets or {}).get(WEIGHT), []
    for number, objective in enumerate(schema.objectives):
        labels, own = labels_of(batch, number).double(), scores[..., number].double()
        both, known = torch.stack([own, torch.full_like(own, objective.prior)]), batch.mask & ~labels.isnan()
        each = pkgutil.resolve_name(LOSSES[objective.loss])(both, labels.nan_to_num(), known)
        losses.append((each if weights is None else each * weights[..., 0]).sum((1, 2)))
    return torch.stack(losses)


def validated_on_catalogue(run: Run) -> int:
    """Say how many validation requests are judged among all items, which is none for logged requests."""
    if not run.spec.retrieves or run.data.manifest.logged:
        return 0
    return min(run.settings.validation.max_requests, affordable_requests(run.data, _VALIDATED_PAIRS))


def validate(models: Sequence[Model], run: Run, world: World, base: Mapping[str, float]) -> dict[str, float]:
    """Measure the models' mean score on the validation sample, if there is one. Training stops by the first metric.

    `base` has the base model's metrics in stage 2, and is otherwise empty.
    """
    scorer, limit = scorer_of(run, world, models), run.settings.validation.max_requests
    batches = batched(run, scorer, held_out(run, world, "validation", limit))
    metrics = mean_metrics(scorer, (batch for _, batch in batches), world)
    if not (metrics and validated_on_catalogue(run)):
        return metrics
    requests = held_out(run, world, "validation", validated_on_catalogue(run))
    scores = measure_catalogue({BASE: model_system(scorer, True)}, requests, run.data.manifest.repeats, world)
    assert scores is not None
    catalogue = {f"catalogue {name}": estimate.mean for name, estimate in scores.systems[BASE].items()}
    metrics = catalogue | metrics
    if not base:
        return metrics
    ndcg = metrics[CATALOGUE_NDCG]
    if run.settings.adapter.schedule == "frozen":
        # An adapter that reorders worse than its unmoved base is used for given lists alone, so that costs nothing.
        ndcg = max(ndcg, base[CATALOGUE_NDCG])
    return {NDCG_AND_GAIN: ndcg + (metrics["gauc"] - base["gauc"])} | metrics
