"""Permutation importance: how far a model's scores move, and its first metric falls, when one input is shuffled."""

from collections.abc import Iterator

import numpy as np
import torch

from ...data.requests import Requests
from ...modules.spec import ModelSpec
from ..explanation.causes import causes_of
from ..explanation.edits import unpadded, with_events
from ..explanation.scorers import with_donors, without_ids
from ..explanation.typical import at_quantiles, even_levels
from ..serving.scorer import Scorer, positions_per_batch, requests_per_batch
from .evaluator import ALL, Evaluator, Labels, padded
from .results import Importance, Reliance

HISTORY = "history"
_WHOLE = ""
_CPU = torch.device("cpu")
_LEAST, _MOST = 200, 2000
_SCORED_POSITIONS = 1 << 18
_MOST_CAUSES = 256


def affordable_sample(spec: ModelSpec, candidates: int) -> int:
    """Say on how many requests importance is measured by default. Each cause costs a pass over them."""
    causes = len(causes_of(spec))
    if causes > _MOST_CAUSES:
        return 0
    in_all = _SCORED_POSITIONS * requests_per_batch(spec, _CPU, candidates) // positions_per_batch(_CPU)
    return int(np.clip(in_all // (causes + 2), _LEAST, _MOST))


def _variants(scorer: Scorer, requests: Requests) -> Iterator[tuple[str, Scorer, Requests]]:
    """Yield, for each input, a scorer and requests that together no longer tell of it."""
    catalogue, rng = scorer.collator.catalogue, np.random.default_rng(0)
    if scorer.spec.schema.has_history:
        yield HISTORY, scorer, with_events(requests, np.zeros(len(requests.sequences.values), bool))
    for cause in causes_of(scorer.spec):
        if cause.is_id:
            yield cause.name, without_ids(scorer, cause.features[0]), requests
        elif not cause.in_requests:
            counts = catalogue.counts(cause.scope, shown=True)
            donors = rng.permutation(at_quantiles(counts, even_levels(len(counts))))
            yield cause.name, with_donors(scorer, cause.features[0], donors), requests
        else:
            rows = rng.permutation(cause.rows_in(requests))
            yield cause.name, scorer, cause.replaced(requests, requests.features[cause.scope], rows)


def importance_of(scorer: Scorer, requests: Requests) -> Importance | None:
    """Measure every input on a sample. With sharded tables all ranks must call it, with the same sample."""
    labels, schema = Labels.of(requests), scorer.spec.schema
    variants = _variants(scorer, requests)
    scores = {name: padded(own.score_all(unpadded(altered), True), labels.mask) for name, own, altered in variants}
    whole = padded(scorer.score_all(unpadded(requests), True), labels.mask)
    # One objective is enough to measure, and far quicker.
    pairs = {f"without {name}": (_WHOLE, name) for name in scores}
    evaluator = Evaluator(schema.model_copy(update={"objectives": schema.objectives[:1]}), pairs)
    evaluator.update(scores | {_WHOLE: whole}, labels)
    if (measured := evaluator.compute().get(ALL)) is None:
        return None
    metric, features = measured.metrics[0], {}
    for pair, (_, name) in pairs.items():
        change = (whole - scores[name])[..., 0]
        if schema.objective.loss == "listwise":  # Such scores compare only within a request.
            change -= change.sum(1, keepdim=True) / labels.mask.sum(1, keepdim=True)
        features[name] = Reliance(shift=float(change[labels.mask].abs().mean()), loss=measured.systems[pair][metric])
    ordered = dict(sorted(features.items(), key=lambda entry: -entry[1].shift))
    return Importance(requests=len(requests), metric=metric, features=ordered)
