"""The model that a run starts from: validate it, go on from it, and go back to it if nothing was better.

It is the run's checkpoint of step 0, with its adapter, so the earlier run is not needed once a later one is written.
"""

from pathlib import Path

import numpy as np
import torch

from ...data.assignment import read_assignment
from ...modules.embeddings.tables import held_rows
from ...modules.model import Model
from ..evaluation.held_out import validate
from ..runs.building import add_adapter
from ..runs.checkpoints import Checkpoints, State, load, stored_names
from ..runs.progress import CATALOGUE_NDCG, NDCG_AND_GAIN, Progress, StartScores, checkpoint_name, headline
from ..runs.run import Run
from ..runs.warm_start import START_FOLDER
from ..runtime.world import World
from ..settings import Stage


def _of_adapter(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if name.startswith("adapter.")}


def _own_checkpoint(run: Run) -> Path:
    return run.checkpoints / checkpoint_name(run.settings.stages[0], 0)


def judge_start(model: Model, progress: Progress, run: Run, world: World, checkpoints: Checkpoints) -> None:
    """Load and validate the starting model, and save it as the best so far of the first stage, which has just begun."""
    start, first, served = run.manifest.start, run.settings.stages[0], run.reading(start=True)
    assert start is not None
    source = run.origin("init").checkpoints / str(run.manifest.init_checkpoint)
    load(source, model.named_state(), world, any_rows=True)
    base = whole = validate([model], served, world, {})
    if start.adapter or first == "adapter":
        add_adapter(model, run)
    if start.adapter:
        load(source, _of_adapter(model.named_state()), world)
        whole = validate([model], served, world, base if first == "base" else {})
    progress.start = StartScores(base=base if first == "base" else whole, whole=whole)
    progress.stages[first].take_start(progress.start.base, 0, start.coded)
    if run.is_idle(first):
        progress.stages[first].ended = progress.stages[first].finished = True
    if whole:
        world.say(f"The starting model validates at {headline(whole):.4f}")
    checkpoints.save(_own_checkpoint(run).name, model.named_state(), progress)
    checkpoints.wait()
    model.adapter = None


def go_on(model: Model, stage: Stage, run: Run, world: World) -> None:
    """Load the weights that a stage takes its first step from."""
    start, state = run.manifest.start, model.named_state()
    assert start is not None
    if stage != run.settings.stages[0]:
        if start.adapter:
            load(_own_checkpoint(run), _of_adapter(state), world)
        return
    load(_own_checkpoint(run), state, world)
    trained = run.origin("init").checkpoints / start.trained_checkpoint
    if model.codebook is not None:
        model.codebook.rotation.zero_()
        # Small steps from rows that were rounded to their codes would be rounded away again, day after day.
        load(trained, {name: t for name, t in state.items() if name.startswith("tables.")}, world, any_rows=True)
    _begin_new_rows(state, run, world)


def go_on_with_moments(state: State, stage: Stage, run: Run, world: World) -> None:
    """Load Adam's moments into an update's first stage. Without them its first steps would shake every weight."""
    start = run.manifest.start
    if start and start.update and stage == run.settings.stages[0]:
        trained = run.origin("init").checkpoints / start.trained_checkpoint
        stored = stored_names(trained, world)
        moments = {n: t for n, t in state.items() if n.startswith("adam.network.") and not n.endswith(".iterate")}
        load(trained, {name: tensor for name, tensor in moments.items() if name in stored}, world)


@torch.no_grad()
def _begin_new_rows(state: State, run: Run, world: World) -> None:
    """An id that has just earned an own row read row 0 until now. Starting from a copy keeps its vector."""
    for layout in run.manifest.layouts:
        used = int(np.max(read_assignment(run.folder / START_FOLDER, layout.name)[:, 1])) + 1
        if layout.own_rows <= used:
            continue
        name, shared = f"tables.{layout.tables[-1].name}.weight", torch.empty(1, layout.dim)
        load(_own_checkpoint(run), {name: shared}, world, any_rows=True)
        for first_row, rows in held_rows(state[name]):
            rows.detach()[max(used - first_row, 0) :] = shared.to(rows.device)


def _overall(metrics: dict[str, float], base: dict[str, float]) -> float:
    """Stage 2's score of a model of the whole catalogue counts from its own base, so two models' do not compare."""
    if NDCG_AND_GAIN in metrics:
        return metrics[NDCG_AND_GAIN] + base["gauc"]
    return headline(metrics) + (metrics["gauc"] if CATALOGUE_NDCG in metrics and base else 0)


def weigh_against_start(model: Model, stage: Stage, progress: Progress, run: Run, world: World) -> None:
    """End a stage by going back to the starting model, unless the stage's finished one validates better."""
    start, scores, own, first = run.manifest.start, progress.start, progress.stages[stage], run.settings.stages[0]
    assert start is not None and scores is not None
    own.to_weigh = False
    theirs = _overall(scores.base, {}) if stage == first else _overall(scores.whole, scores.base)
    if theirs < _overall(own.best, own.base) or (stage == first and own.best_step == 0):
        return
    world.say(f"The starting model validates at least as well as the {stage} stage's, and is kept")
    progress.stages[first].take_start(scores.base, 0, start.coded)
    if stage != first:
        own.base, scores.restored = scores.base, True
        own.take_start(scores.whole, own.step if start.adapter else None, start.coded)
    if stage != first and start.adapter:
        load(_own_checkpoint(run), model.named_state(), world)
