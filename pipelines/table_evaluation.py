"""What every rank runs during `quorank evaluate` on a wide table."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..data.batch import Batch
from ..data.dataset import Split
from ..data.errors import QuorankError
from ..data.features.columns import read_labels
from ..data.io.listing import shown
from ..data.requests import Requests
from ..data.settings import TextFormat
from ..data.table.blocks import in_batches
from ..data.table.encoder import TableEncoder, require_known_values
from ..data.table.schema import Schema
from ..modules.base_model import mean_score
from ..modules.model import positions_per_batch
from .evaluation.results import ADAPTED, BASE, CONSTANT, GAIN, Evaluation
from .runs.building import best_models
from .runs.run import Run
from .runtime.world import World
from .scoring import batched, evaluating, held_out
from .table_scoring import Measured, measure


def evaluate_on_ranks(
    world: World, folder: Path, split: Split, file: str | Path | None, text: TextFormat | None
) -> Evaluation:
    run = Run.open(folder)
    schema, on = run.data.manifest.table, shown(file or split)
    assert schema is not None
    requests, skipped = (
        _from_file(run, world, schema, file, text) if file else (partial(held_out, run, world, split), 0)
    )

    def judged(score: Callable[[Batch], torch.Tensor]) -> dict[str, Measured]:
        return measure(world, schema, ((batch, score(batch)) for _, batch in batched(run, world, requests())))

    systems = {CONSTANT: judged(lambda batch: torch.full_like(batch.labels, schema.target.prior))}
    if not systems[CONSTANT]:
        raise QuorankError(f"there is no labelled row in {on}")
    for name, members in best_models(run, world).items():
        with evaluating(*members):
            systems[name] = judged(lambda batch, m=members, n=name: mean_score(m, batch, n == ADAPTED))
    if ADAPTED in systems and BASE in systems:
        systems[GAIN] = {metric: value.minus(systems[BASE][metric]) for metric, value in systems[ADAPTED].items()}
    return Evaluation(
        requests=len(systems[CONSTANT]["mse"].errors),
        systems={name: {metric: value.estimate() for metric, value in s.items()} for name, s in systems.items()},
        on=on,
        skipped=skipped,
        slices={},
        samplers={},
    )


def _from_file(
    run: Run, world: World, schema: Schema, file: str | Path, text: TextFormat | None
) -> tuple[Callable[[], Iterable[Requests]], int]:
    """Every rank encodes the whole file, since a row's features may depend on the others."""
    encoder = TableEncoder(run.data.folder, schema)
    source, names = encoder.open(file, text, labelled=True)
    table = source.read(names)
    (rows, request), labels = encoder(table), read_labels(table[schema.target.column], schema.target)
    require_known_values(encoder.tally, schema, source.location)
    known = np.flatnonzero(~np.isnan(labels))
    parts = partial(in_batches, rows.take(known), request[known], labels[known], positions_per_batch(world.device))
    return lambda: (requests for _, requests in parts(world.rank, world.ranks)), len(labels) - len(known)
