"""Score a source's requests with one model, and time two models on the same ones."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...data.errors import QuorankError
from ...data.jagged import Jagged
from ...data.requests import FURTHER_LABELS, PADDING, WEIGHT, Requests, Values, take_values
from ...data.schema import PACKED
from ..evaluation.baselines import slices_of
from ..evaluation.catalogue import metrics_of, model_system, offered_by, positives_of
from ..evaluation.sample import Sample
from ..explanation.edits import subset, unpadded
from .contender import Contender
from .results import Cost
from .sources import RequestSource

TOP = 10
_TIMED_REQUESTS, _LEAST_TIMED, _TIMING_SECONDS = 200, 20, 1.0


class Lists(NamedTuple):
    """This holds what a model recommends from the whole catalogue, for each request that has a positive."""

    keys: np.ndarray
    top: np.ndarray
    """[requests, TOP] in the model's indices."""
    metrics: np.ndarray


class Scored(NamedTuple):
    """This holds a model's scores for requests in the order of their keys."""

    keys: np.ndarray
    labels: Jagged
    targets: Values
    scores: np.ndarray
    """[candidates, objectives]."""
    slices: dict[str, np.ndarray]
    lists: Lists | None
    sample: Requests
    left_out: int


def score(model: Contender, source: RequestSource, left_out: np.ndarray, keep_seen: bool | None) -> Scored:
    """Score all requests but those whose keys are `left_out`. Unless `keep_seen` is None, also recommend for them."""
    system = None if keep_seen is None else model_system(model.export.scorer, model.manifest.adapter_reorders)
    keys, labels, targets, scores, slices, lists, seen = [], [], [], [], [], [], 0
    sample = Sample(_TIMED_REQUESTS, model.spec.max_history)
    for requests, own in source.batches(model):
        part, values = unpadded(requests), requests.features.get("candidate", {})
        keys.append(own)
        labels.append(Jagged(part.labels, part.candidates.offsets))
        targets.append({key: values[key] for key in (FURTHER_LABELS, WEIGHT) if key in values})
        scores.append(model.export.ranking_scorer.score_all(part, True))
        slices.append(_slices(model, requests))
        sample.add(part, own)
        if system and seen < source.on_catalogue:
            items, judged = offered_by(system, requests, bool(keep_seen)), (positives_of(requests) > 0) & ~left_out[own]
            lists.append(Lists(own[judged], items[judged, :TOP], metrics_of(items, requests)[judged]))
        seen += len(requests)
    if not seen:
        raise QuorankError(f"there is no labelled request in {source.name}")
    every, joined = np.concatenate(keys), Jagged.concat(labels)
    order = np.argsort(every, kind="stable")
    order = order[~left_out[every[order]]]
    rows = joined.locate(order).values
    return Scored(
        every[order],
        joined.take(order),
        take_values(_joined(targets), rows),
        np.concatenate(scores)[rows],
        take_values(_joined(slices), order),
        _in_order(Lists(*map(np.concatenate, zip(*lists, strict=True)))) if lists else None,
        sample.requests(),
        seen - len(order),
    )


def _slices(model: Contender, requests: Requests) -> dict[str, np.ndarray]:
    """A table's request is new if one of its rows has a category that the model has not met."""
    schema = model.spec.schema
    if schema.has_history:
        return slices_of(schema, model.catalogue, requests)
    columns = [n for n, f in enumerate(schema.features) if f.kind == "categorical" and not f.derived]
    if not columns:
        return {}
    unknown = requests.features["candidate"][PACKED][:, columns] == [schema.features[n].first for n in columns]
    owners = np.nonzero(requests.candidates != PADDING)[0]
    return {"categories": np.where(np.bincount(owners, unknown.any(1)) > 0, "new", "known")}


def _joined(parts: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _in_order(lists: Lists) -> Lists:
    order = np.argsort(lists.keys, kind="stable")
    return Lists(*(column[order] for column in lists))


def costs(models: Sequence[Contender], samples: Sequence[Requests]) -> list[Cost]:
    """Time the models on single requests. They take turns, so that both meet the same load."""
    seconds: list[list[float]] = [[] for _ in models]
    end = time.perf_counter() + _TIMING_SECONDS
    for number in range(_TIMED_REQUESTS):
        # The second to score finds the processor's caches warm.
        for side in sorted(range(len(models)), reverse=number % 2 == 1):
            request = subset(samples[side], np.array([number % len(samples[side])]))
            start = time.perf_counter()
            models[side].export.ranking_scorer.score(request, True)
            seconds[side].append(time.perf_counter() - start)
        if number >= _LEAST_TIMED and time.perf_counter() > end:
            break
    quantiles = (1000 * np.quantile(own, [0.5, 0.95]) for own in seconds)
    return [
        Cost(path=str(model.path), bytes=model.bytes, latency_ms=median, latency_p95_ms=high)
        for model, (median, high) in zip(models, quantiles, strict=True)
    ]
