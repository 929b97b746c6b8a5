"""An exported model as one ONNX graph, QR tables included, from vocabulary indices to scores.

T is requests, L the most events of one, and C the most candidates.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...data.batch import map_tensors
from ...data.errors import QuorankError
from ...data.requests import PADDING
from ...data.vocabulary import UNKNOWN
from .exported_model import ExportedModel
from .graph_inputs import CANDIDATES, HISTORY, ITEMS, LENGTHS, feature_inputs, numbers_input
from .onnx_inputs import ADAPTER, raw_numbers
from .traceable import Tensors, Traceable
from .tracing import trace

GRAPH = "model.onnx"


def _bucket_and_rank(
    values: Tensor, edges: Sequence[float], knots: tuple[list[float], list[float]]
) -> tuple[Tensor, Tensor]:
    x, y = (
        torch.tensor([*part, part[-1] + step], dtype=torch.float64) for part, step in zip(knots, (1, 0), strict=True)
    )
    buckets = 1 + (values >= torch.tensor([*edges, torch.nan], dtype=torch.float64)).sum(1, keepdim=True)
    ranks = y[0] + (((values - x[:-1]) / (x[1:] - x[:-1])).clamp(0, 1) * (y[1:] - y[:-1])).sum(1, keepdim=True)
    return torch.where(values.isnan(), 0, buckets), torch.where(values.isnan(), 0, ranks.float())


def _context(traceable: Traceable, given: Tensors) -> dict[str, Tensor]:
    """Encode the numbers of the context as the featurizer does."""
    encoded, ranks = {}, []
    for feature in raw_numbers(traceable.spec):
        assert feature.knots is not None
        encoded[feature.name], own = _bucket_and_rank(given[feature.name][:, None], feature.edges, feature.knots)
        ranks.append(own)
    return encoded | {numbers_input("request"): torch.cat(ranks, 1)} if ranks else {}


def _latest(traceable: Traceable, given: Tensors) -> dict[str, Tensor]:
    """Keep each history's latest events, and their features."""
    past, longest = (given[HISTORY] != PADDING).sum(1), traceable.spec.max_history
    # One more column gives an empty history a position to stand on.
    latest, width = {LENGTHS: past.clamp(max=longest)}, given[HISTORY].shape[1] + 1
    starts = width * torch.arange(past.shape[0]) + (past - longest).clamp(min=0)
    positions = starts[:, None] + torch.arange(width)[:longest]
    for name in (HISTORY, *(own.name for own in feature_inputs(traceable.spec) if own.scope == "event")):
        events = torch.cat([given[name], given[name].new_zeros(past.shape[0], 1, *given[name].shape[2:])], 1)
        latest[name] = events.flatten(0, 1).index_select(0, positions.flatten()).unflatten(0, positions.shape)
    return latest


def _first_entries(candidates: Tensor) -> Tensor:
    """Find the [T, C] column at which each candidate first stands in its request. An unknown item repeats none."""
    requests, columns = torch.arange(candidates.shape[0])[:, None], torch.arange(candidates.shape[1])
    items = torch.where(candidates > UNKNOWN, candidates, (1 << 31) + columns)
    pairs = torch.unique((requests * (1 << 32) + items).flatten(), return_inverse=True)[1]
    columns = columns.expand_as(candidates).flatten()
    first = torch.full_like(columns, 1 << 31).scatter_reduce(0, pairs, columns, "amin")
    return first[pairs].view_as(candidates)


def _scores(traceable: Traceable, inputs: Tensors) -> tuple[Tensor, ...]:
    given, candidates = {**inputs, **_context(traceable, inputs)}, inputs[CANDIDATES]
    if traceable.spec.schema.has_history:
        given |= _latest(traceable, given)
        # The unknown item must come first among the distinct ones, whether or not a request names it.
        mentioned = torch.cat([candidates[:, :1] * 0, given[HISTORY], candidates], 1).clamp(min=0)
        given[ITEMS], indices = torch.unique(mentioned.flatten(), return_inverse=True)
        indices, events = indices.view_as(mentioned)[:, 1:], given[HISTORY].shape[1]
        given[HISTORY], given[CANDIDATES] = indices[:, :events], indices[:, events:]
    # As in ranking, an item that a request repeats counts once.
    first, shown, on = _first_entries(candidates), candidates != PADDING, inputs[ADAPTER].float()
    embedded = traceable.embed(given, shown & (first == torch.arange(candidates.shape[1])))
    with ExitStack() as stack:
        # An adapter that gives zeros changes no score.
        for adapter in (model.adapter for model in traceable.models if model.adapter is not None):
            stack.enter_context(adapter.register_forward_hook(lambda _, __, out: map_tensors(out, on.mul)))
        scores = traceable.score(embedded, adapt=True)
    # The input must be used, or it would be left out of a graph that has no adapter.
    scores = scores.gather(1, first[..., None].expand_as(scores)).masked_fill(~shown[..., None], -torch.inf) + 0 * on
    return (scores[..., 0], scores) if traceable.spec.schema.objectives[1:] else (scores[..., 0],)


def write_onnx(folder: Path) -> None:
    """Add the graph to an export's folder."""
    traceable = Traceable(ExportedModel.load(folder, allow_code=True).stored)
    spec, examples = traceable.spec, {}
    raw = [feature.name for feature in raw_numbers(spec)]
    context = [own.name for own in feature_inputs(spec) if own.scope == "request" and not own.cell]
    for name, (tensor, axes) in traceable.examples().items():
        if name in (ITEMS, LENGTHS) or (raw and name == numbers_input("request")):
            continue
        dtype = torch.float64 if name in raw else torch.float32 if tensor.is_floating_point() else torch.int64
        axes = [*axes, f"{name}_width"] if name in context and name not in raw else axes
        examples[name] = traceable.example(dtype, axes), axes
    examples[ADAPTER] = torch.tensor(True), []
    outputs = ["scores", "label_scores"] if spec.schema.objectives[1:] else ["scores"]
    try:
        trace(traceable, partial(_scores, traceable), examples, outputs, str(folder / GRAPH), with_weights=True)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error).splitlines()[0][:200]
        raise QuorankError(f"the model does what ONNX cannot ({cause}); leave --onnx out") from error
