"""What every rank runs during `quorank evaluate`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...data.batch import Batch
from ...data.dataset import Split
from ...data.errors import QuorankError
from ...data.featurizer.featurizer import Featurizer
from ...data.featurizer.request_file import RequestFile
from ...data.io.listing import shown
from ...data.loading.pools import Pools
from ...data.loading.sampler import Sampler, Strategy
from ...data.loading.similarity import neighbours
from ...data.loading.stream import held_out_stream
from ...data.requests import Requests
from ...data.schema import ITEM
from ...data.settings import MAX_HISTORY, RequestFormat
from ..runs.building import best_models
from ..runs.progress import CATALOGUE_NDCG
from ..runs.run import Run
from ..runtime.world import World
from ..serving.scorer import Scorer, requests_per_batch
from .baselines import baseline_scores, by_kind, slices_of
from .catalogue import EVALUATED_PAIRS, CatalogueMeans, affordable_requests, model_system, popularity_system
from .drift import Histograms
from .evaluator import ALL, Evaluator, Slice
from .files import labelled_parts
from .held_out import batched, held_out, scorer_of
from .importance import affordable_sample, importance_of
from .results import ADAPTED, BASE, NO_HISTORY, POPULARITY, Evaluation, Scores, TableSize
from .sample import Sample

_UNSEEN = {"popularity": Strategy.POPULARITY, "uniform": Strategy.UNIFORM, "item-to-item": Strategy.ITEM_TO_ITEM}


def evaluate_on_ranks(
    world: World,
    folder: Path,
    split: Split,
    file: str | Path | None,
    options: RequestFormat,
    importance: int | None = None,
) -> Evaluation:
    """Evaluate a run's best models and the baselines on a held-out split, or on a file of labelled requests."""
    run, on = Run.open(folder), shown(file or split)
    spec, names = run.spec, {"base": BASE, "adapter": ADAPTED}
    scorers = {names[stage]: scorer_of(run, world, models) for stage, models in best_models(run, world).items()}
    size = affordable_sample(spec, run.data.manifest.most_candidates) if importance is None else importance
    sample, histograms = Sample(size, spec.max_history), Histograms(spec, run.data.catalogue)
    catalogue = _catalogue_means(run, scorers) if spec.retrieves else None
    # What a user has seen is left out of the catalogue however far back it is.
    history = MAX_HISTORY if spec.retrieves else spec.max_history
    featurizer = Featurizer(spec.schema, run.data.catalogue, history, spec.needs_user)
    requests = _from_file(run, world, featurizer, file, options, sample) if file else _from_split(run, world, split)
    # A file is read once. Of a split only a part may be judged among all items, which gets a pass of its own.
    observers = [histograms.add, catalogue.update] if catalogue and file else [histograms.add]
    as_logged = spec.schema.objective.loss != "listwise" or run.data.manifest.logged
    results, seen = _measure(run, world, scorers, requests, as_logged, observers)
    if ALL not in results:
        wanted = "request with both a positive and a negative" if spec.schema.has_history else "labelled row"
        raise QuorankError(f"there is no {wanted}{' and a weight above 0' if spec.schema.weight else ''} in {on}")

    if catalogue and not file:
        for requests in held_out(run, world, split, affordable_requests(run.data, EVALUATED_PAIRS)):
            catalogue.update(requests)
    chosen = (sample.requests() if file else _first_of_split(run, split, size)) if size else None
    return Evaluation(
        **dict(results[ALL]),
        on=on,
        skipped=seen - results[ALL].requests + featurizer.tally["left out"],
        slices=by_kind(results),
        # A sampled negative has none of the features that only a logged candidate has.
        samplers={} if file or spec.schema.needs_logged_requests else _under_samplers(run, world, scorers, split),
        catalogue=catalogue.compute(world) if catalogue else None,
        importance=importance_of([*scorers.values()][-1], chosen) if chosen else None,
        drift=histograms.compute(world.total(torch.from_numpy(histograms.found)).numpy()),
        table_sizes=_table_sizes(run),
        later_training_share=run.data.manifest.report.later_training_share if split == "test" and not file else None,
    )


def _under_samplers(run: Run, world: World, scorers: Mapping[str, Scorer], split: Split) -> dict[str, Scores]:
    samplers, pools = {}, Pools.read(run.data.files.path("pools"))
    for name, strategy in _UNSEEN.items():
        table = neighbours(run.data) if strategy == Strategy.ITEM_TO_ITEM else None
        sampler = Sampler(pools, run.settings.data.negatives, strategy, table)
        stream = held_out(run, world, split, run.settings.validation.max_requests, sampler)
        if ALL in (results := _measure(run, world, scorers, stream, sliced=False)[0]):
            samplers[name] = results[ALL]
    return samplers


def _first_of_split(run: Run, split: Split, size: int) -> Requests:
    """Give every rank the same sample. Users are stored in random order, so the first requests are a fair one."""
    return held_out_stream(run.data, split, run.spec.max_history, size, size).requests(0)


def _table_sizes(run: Run) -> list[TableSize]:
    base = run.progress().stages.get("base")
    if base is None or CATALOGUE_NDCG not in base.best or not run.settings.trains_tables("base"):
        return []
    layout = next(layout for layout in run.manifest.layouts if layout.name == ITEM)
    form = "full" if layout.parameters >= layout.ids * layout.dim else "shared rows"
    sizes = [TableSize(form=form, bytes=4 * layout.parameters, ndcg=(base.before_codes or base.best)[CATALOGUE_NDCG])]
    if base.before_codes:
        sizes.append(TableSize(form="codes", bytes=layout.exported_bytes, ndcg=base.best[CATALOGUE_NDCG]))
    return sizes


def _catalogue_means(run: Run, scorers: Mapping[str, Scorer]) -> CatalogueMeans:
    one_base = len(scorers) == 2 and scorers[BASE].models == scorers[ADAPTED].models[:1]
    searching = {BASE: scorers[BASE]} if one_base else scorers
    systems = {name: model_system(scorer, name == ADAPTED) for name, scorer in searching.items()}
    systems = {POPULARITY: popularity_system(run.data)} | systems
    return CatalogueMeans(systems, run.data.manifest.repeats, scorers[ADAPTED] if one_base else None)


def _from_split(run: Run, world: World, split: Split) -> Iterator[Requests]:
    names = np.array(run.data.manifest.sources or ["all"])
    return (replace(part, source=names[part.source]) for part in held_out(run, world, split))


def _from_file(
    run: Run, world: World, featurizer: Featurizer, location: str | Path, options: RequestFormat, sample: Sample
) -> Iterator[Requests]:
    """Every rank featurises the whole file and takes its share of each batch, so that all take as many steps."""
    file = RequestFile(location, featurizer.schema, options)
    file.open_for(featurizer, labelled=True)
    for requests, rows in labelled_parts(file, featurizer):
        sample.add(requests, rows)
        for chosen in requests.batches(partial(requests_per_batch, run.spec, world.device), world.rank, world.ranks):
            yield requests.take(chosen, run.spec.max_history, run.spec.retrieves)[0]


def _measure(
    run: Run,
    world: World,
    scorers: Mapping[str, Scorer],
    stream: Iterable[Requests],
    as_logged: bool = False,
    observers: Sequence[Callable[[Requests], None]] = (),
    sliced: bool = True,
) -> tuple[dict[Slice, Scores], int]:
    """Return the metrics by slice, and the number of requests that all ranks have seen.

    Each batch is also shown to the `observers`.
    """
    evaluator = Evaluator(run.spec.schema)
    for requests, batch in batched(run, next(iter(scorers.values())), stream):
        baselines = baseline_scores(run.data, requests, as_logged)
        scores = {name: torch.from_numpy(own).to(world.device) for name, own in baselines.items()}
        slices = slices_of(run.data.schema, run.data.catalogue, requests) if sliced else {}
        evaluator.update(scores | _with_controls(scorers, batch), batch, slices)
        for observe in observers:
            observe(requests)
    return evaluator.compute(world), evaluator.counts["requests"]


def _with_controls(scorers: Mapping[str, Scorer], batch: Batch) -> dict[str, Tensor]:
    """Score a batch with each model, and again with no history, unless statistics would still tell of it."""
    forgotten, scores, controls = batch._replace(buckets=[], readout=torch.zeros_like(batch.readout)), {}, {}
    for name, scorer in scorers.items():
        embedded, adapt = scorer.embed(batch), name == ADAPTED
        scores[name] = scorer.score_embedded(embedded, adapt)
        if scorer.spec.schema.has_history and not scorer.spec.schema.statistics:
            controls[name + NO_HISTORY] = scorer.score_embedded(
                [own._replace(batch=forgotten) for own in embedded], adapt
            )
    return scores | controls
