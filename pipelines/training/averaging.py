"""End a stage by combining its best snapshots: one model of their mean weights, or an ensemble of them."""

from collections.abc import Sequence
from pathlib import Path

from ...modules.embeddings.tables import held_rows
from ...modules.model import Model
from ..evaluation.held_out import validate
from ..runs.building import loaded_model
from ..runs.checkpoints import load
from ..runs.progress import StageProgress, checkpoint_name, headline
from ..runs.run import Run
from ..runtime.world import World
from ..settings import Stage


def load_mean(model: Model, checkpoints: Sequence[Path], world: World) -> None:
    """Load the mean of several checkpoints' weights into the model.

    Each rank averages what it holds, in host memory. A weight that never moved stays the same bit for bit.
    """
    state = model.named_state()
    held = [part.detach() for tensor in state.values() for _, part in held_rows(tensor)]
    means = []
    for count, checkpoint in enumerate(checkpoints, 1):
        load(checkpoint, state, world)
        means = means or [part.to("cpu", copy=True) for part in held]
        for mean, part in zip(means, held, strict=True):
            if mean.is_floating_point():
                mean += (part.cpu() - mean) / count
    for mean, part in zip(means, held, strict=True):
        part.copy_(mean)


def combine_snapshots(model: Model, stage: Stage, progress: StageProgress, run: Run, world: World) -> None:
    """End a stage by combining its snapshots into a mean of weights or an ensemble.

    The combination counts as one more step, and is kept only if it validates better than any single snapshot.
    """
    steps, weights = sorted(progress.snapshots), run.settings.of(stage).average == "weights"
    names = [checkpoint_name(stage, step) for step in steps]
    progress.step += 1
    if len(steps) > 1:
        if weights:
            load_mean(model, [run.checkpoints / name for name in names], world)
        models = [model] if weights else [loaded_model(run, world, name) for name in names]
        metrics = validate(models, run, world, progress.base)
        kept = not metrics or headline(metrics) > headline(progress.best)
        if kept:
            progress.best, progress.ensemble = metrics, [] if weights else steps
            progress.step_before_codes = None
            progress.best_step = progress.step if weights else progress.best_step or steps[-1]
        score = f" validates at {headline(metrics):.4f}, and" if metrics else ""
        verdict = "kept" if kept else "not kept"
        world.say(f"The {'mean' if weights else 'ensemble'} of {len(steps)} snapshots{score} is {verdict}")
        progress.combined = kept
    progress.snapshots = {}
