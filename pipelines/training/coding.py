"""End a stage by learning the item table's partitions, and rounding each row to what its code stands for.

The table keeps its shape and its shards, so a later stage or run goes on from it as from any other. Only an export
holds the codes in its place.
"""

import numpy as np
import torch
from torch import Tensor

from ...data.assignment import read_assignment
from ...data.hashing import key_of, uniforms
from ...data.schema import ITEM
from ...modules.embeddings.tables import held_rows
from ...modules.model import Model
from ..evaluation.held_out import validate
from ..runs.checkpoints import load
from ..runs.fields import training_counts
from ..runs.progress import CATALOGUE_NDCG, StageProgress, checkpoint_name, headline
from ..runs.run import Run
from ..runtime.world import World
from ..settings import Stage

_SAMPLE = 1 << 15
_ROWS_AT_ONCE = 1 << 16
_MOST_LOST = 0.02
"""Under compression auto, codes that lose more of the validation score than this are given up."""


def _sample(run: Run, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose sorted rows to fit, and their weights, by priority sampling. A row counts as the root of its events."""
    numbers = read_assignment(run.rows, ITEM)[:, 0]
    weights = np.sqrt(1 + np.bincount(numbers, training_counts(run.data, run.settings, ITEM), rows))
    if rows <= _SAMPLE:
        return np.arange(rows), weights
    priorities = weights / (1 - uniforms(key_of(run.settings.seed, "codes"), np.arange(rows)))
    threshold = np.partition(priorities, rows - _SAMPLE - 1)[rows - _SAMPLE - 1]
    chosen = np.flatnonzero(priorities > threshold)
    return chosen, np.maximum(weights[chosen], threshold)


def _gathered(table: Tensor, rows: np.ndarray, world: World) -> Tensor:
    """Return the given sorted rows of a whole or sharded table, on every rank."""
    held = {}
    for first, part in held_rows(table):
        held[first] = part[rows[(first <= rows) & (rows < first + len(part))] - first].cpu()
    parts = {first: part for of_rank in world.gather(held) for first, part in of_rank.items()}
    return torch.cat([parts[first] for first in sorted(parts)])


@torch.no_grad()
def _round_to_codes(model: Model, run: Run, world: World) -> None:
    codebook, table = model.codebook, model.named_state()[f"tables.{ITEM}.weight"]
    assert codebook is not None
    rows, weights = _sample(run, table.size(0))
    vectors = _gathered(table, rows, world)
    if world.rank == 0:
        codebook.cpu().fit(vectors, torch.from_numpy(weights).float(), key_of(run.settings.seed, "codes"))
    codebook.load_state_dict(world.gather(codebook.state_dict() if world.rank == 0 else {})[0])
    codebook.to(world.device)
    for _, part in held_rows(table):
        for some in part.split(_ROWS_AT_ONCE):
            some.copy_(codebook.decode(codebook.encode(some)))


def code_items(model: Model, stage: Stage, progress: StageProgress, run: Run, world: World) -> None:
    """Code the item table of a stage's best model. That counts as one more step."""
    progress.step, progress.to_code = progress.step + 1, False
    start = run.manifest.start
    # A starting model that has won stays as it is.
    if progress.best_step is None or (progress.best_step == 0 and start):
        return
    load(run.checkpoints / checkpoint_name(stage, progress.best_step), model.named_state(), world)
    layout = next(layout for layout in run.manifest.layouts if layout.codes)
    _round_to_codes(model, run, world)
    metrics, before = validate([model], run, world, progress.base), progress.best
    scores = [own.get(CATALOGUE_NDCG, headline(own)) for own in (metrics, before) if own]
    asked_for = run.settings.embedding.of(ITEM).compression != "auto" or bool(start and start.update)
    kept = asked_for or not scores or scores[0] >= scores[1] - _MOST_LOST * abs(scores[1])
    verdict = f" validates at {scores[0]:.4f} against {scores[1]:.4f}, and" if scores else ""
    world.say(f"The item table as codes, {layout.compression:.1f}x smaller,{verdict} is {'' if kept else 'not '}kept")
    if kept:
        progress.before_codes, progress.step_before_codes = before, progress.best_step
        progress.also_kept.append(progress.best_step)
        progress.best, progress.best_step = metrics, progress.step
