"""Score held-out requests on all ranks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from ..data.batch import Batch
from ..data.dataset import Split
from ..data.loading.sampler import Sampler
from ..data.loading.stream import held_out_stream, prefetch
from ..data.requests import Requests
from ..modules.base_model import Model, mean_score
from ..modules.metrics import METRICS, rankable, request_metrics
from ..modules.model import positions_per_batch
from .runs.building import collator_of
from .runs.run import Run
from .runtime.world import World
from .table_scoring import measure, require_finite


def held_out_batch_size(run: Run, world: World) -> int:
    places, widest = positions_per_batch(world.device), run.data.manifest.most_candidates
    if schema := run.data.manifest.table:
        return world.ranks * max(4 * places // (widest * len(schema.fitted)), 1)
    # Few requests are as wide as the widest, so a batch that holds one may pass the budget up to 16 times.
    return world.ranks * max(places // (run.settings.data.max_history + min(widest, max(64, widest // 16))), 1)


def held_out(
    run: Run, world: World, split: Split, limit: int | None = None, resampler: Sampler | None = None, size: int = 0
) -> Iterator[Requests]:
    """Every rank gets the same number of batches, empty ones if need be, since a sharded lookup is collective."""
    history, size = run.settings.data.max_history, size or held_out_batch_size(run, world)
    stream = held_out_stream(run.data, split, history, size, limit, resampler, world.rank, world.ranks)
    return map(stream.requests, range(stream.steps_per_epoch))


def batched(run: Run, world: World, requests: Iterable[Requests]) -> Iterator[tuple[Requests, Batch]]:
    collator = collator_of(run)
    for part, batch in prefetch(lambda part: (part, collator(part)), requests, run.settings.data.workers):
        yield part, batch.map(lambda tensor: tensor.to(world.device))


@contextmanager
def evaluating(*models: Model) -> Iterator[None]:
    """No dropout, no sampled z, no gradients. A CPU fused lookup fails under `inference_mode`, so that is not used."""
    modes = [(module, module.training) for model in models for module in model.modules()]
    for model in models:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def metrics_of(scores: torch.Tensor, batch: Batch) -> torch.Tensor:
    """[T, metrics], zero for a request that cannot be ranked, and NaN for one with a score that is not finite."""
    finite = (scores.isfinite() | ~batch.mask).all(1, keepdim=True)
    metrics = request_metrics(scores.double().nan_to_num(), batch.labels, batch.mask)
    return torch.where(rankable(batch.labels, batch.mask)[:, None], torch.where(finite, metrics, torch.nan), 0)


def validate(models: Sequence[Model], run: Run, world: World) -> dict[str, float]:
    """Metrics of the models' mean score on the validation sample, if there is one. Training stops by the first."""
    totals = torch.zeros(len(METRICS) + 1, dtype=torch.float64, device=world.device)
    batches = batched(run, world, held_out(run, world, "validation", run.settings.validation.max_requests))
    scored = ((batch, mean_score(models, batch)) for _, batch in batches)
    with evaluating(*models):
        if schema := run.data.manifest.table:
            return {name: measured.value for name, measured in measure(world, schema, scored).items()}
        for batch, scores in scored:
            totals[0] += rankable(batch.labels, batch.mask).sum()
            totals[1:] += metrics_of(scores, batch).sum(0)
    totals = world.total(totals)
    require_finite(totals)
    return dict(zip(METRICS, (totals[1:] / totals[0]).tolist(), strict=True)) if totals[0] else {}
