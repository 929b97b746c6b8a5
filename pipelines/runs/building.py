"""Build a run's model on this rank, with its tables placed."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from ...data.catalogue import Catalogue
from ...data.collate import Collator
from ...data.errors import QuorankError
from ...data.hashing import key_of
from ...data.table.collate import TableCollator
from ...data.table.schema import CELL, Schema
from ...modules.base_model import Model
from ...modules.embeddings.layout import FieldLayout
from ...modules.embeddings.placement import INSTALL_TORCHREC, has_torchrec, sharded_tables
from ...modules.embeddings.tables import ReplicatedTables, Tables, held_rows
from ...modules.model import RankingModel
from ...modules.table_model import TableModel
from ..evaluation.results import ADAPTED, BASE
from ..runtime.world import World
from .checkpoints import load
from .fields import row_maps
from .run import Run


def table_collator(folder: Path, schema: Schema, catalogue: Catalogue, layouts: Sequence[FieldLayout]) -> TableCollator:
    members = {layout.name: layout.members for layout in layouts}
    return TableCollator(schema, catalogue.counts(CELL), row_maps(folder, layouts), members)


def collator_of(run: Run) -> Collator | TableCollator:
    if schema := run.data.manifest.table:
        return table_collator(run.folder, schema, run.data.catalogue, run.manifest.layouts)
    return Collator(run.data.catalogue, row_maps(run.folder, run.manifest.layouts))


def require_fbgemm(device: torch.device) -> str:
    """Return FBGEMM's version and build."""
    try:
        import fbgemm_gpu
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise QuorankError(f"FBGEMM cannot be loaded ({str(error).splitlines()[0]}); {INSTALL_TORCHREC}") from error
    if device.type == "cuda" and fbgemm_gpu.__variant__ == "cpu":
        raise QuorankError(
            "sharded tables on GPUs need FBGEMM's CUDA build, and this is its CPU build; install fbgemm-gpu in "
            "place of fbgemm-gpu-cpu, or set embedding.placement replicated"
        )
    return f"{fbgemm_gpu.__version__} ({fbgemm_gpu.__variant__} build)"


def build_tables(run: Run, world: World) -> Tables:
    layouts, settings = run.manifest.layouts, run.settings
    sharded = sharded_tables(layouts, settings.embedding, world.ranks, has_torchrec())
    if not sharded and sharded_tables(layouts, settings.embedding, world.ranks, can_shard=True):
        world.say(f"TorchRec is not installed, so every rank holds whole tables. To shard them, {INSTALL_TORCHREC}")
    # A row's gradient under a mean loss shrinks with the batch, so a fixed epsilon would damp large batches.
    eps = settings.embedding.damping / run.batch_size(settings.stages[0])
    others = [table for layout in layouts for table in layout.tables if table not in sharded]
    replicated = ReplicatedTables.create(others, settings.seed, world.device, world.ranks == 1, eps)
    if not sharded:
        return Tables(replicated)
    require_fbgemm(world.device)
    from ...modules.embeddings.sharded import ShardedTables

    return Tables(replicated, ShardedTables(sharded, settings.seed, world.device, world.place.local_ranks, eps))


def build_model(run: Run, world: World) -> Model:
    settings, tables = run.settings, build_tables(run, world)
    torch.manual_seed(key_of(settings.seed, "network"))
    if schema := run.data.manifest.table:
        return TableModel(settings.table, schema, run.manifest.layouts, tables).to(world.device)
    fields = run.data.catalogue.fields
    return RankingModel(settings.model, settings.data.max_history, fields, run.manifest.layouts, tables).to(
        world.device
    )


def load_earlier_weights(model: Model, run: Run, world: World) -> None:
    """Load the base of the run given by --init into tables that may have grown since."""
    if run.manifest.init is None:
        return
    earlier, state = Run.open(run.manifest.init), model.named_state()
    checkpoint = earlier.checkpoints / str(run.manifest.init_checkpoint)
    load(checkpoint, state, world, any_rows=True)
    # An id that has just earned an own row read row 0 until now. Starting from a copy keeps its vector.
    pairs = zip(earlier.manifest.layouts, run.manifest.layouts, strict=True)
    grown = {f"tables.{new.tables[-1].name}.weight": old.own_rows for old, new in pairs if new.own_rows > old.own_rows}
    shared_rows = {name: torch.empty(1, run.settings.model.dim) for name in grown}
    if grown:
        load(checkpoint, shared_rows, world, any_rows=True)
    for name, old_rows in grown.items():
        for first_row, rows in held_rows(state[name]):
            rows.detach()[max(old_rows - first_row, 0) :] = shared_rows[name].to(rows.device)


def add_adapter(model: Model, run: Run, world: World) -> None:
    torch.manual_seed(key_of(run.settings.seed, "adapter"))
    model.add_adapter(run.settings.adapter)


def loaded_model(run: Run, world: World, checkpoint: str) -> Model:
    model = build_model(run, world)
    if checkpoint.startswith("adapter"):
        add_adapter(model, run, world)
    load(run.checkpoints / checkpoint, model.named_state(), world)
    return model


def best_models(run: Run, world: World) -> dict[str, list[Model]]:
    """The base and the adapted model, where the run has them: each one model, or the members of an ensemble."""

    loaded = partial(loaded_model, run, world)
    members = run.progress().members()
    adapted = list(map(loaded, members.get("adapter", [])))
    # Fine-tuning moves the base, and the gain must count from where it stood before.
    unmoved = adapted[:1] if run.settings.adapter.schedule == "frozen" and "base" in members else []
    models = {BASE: unmoved or list(map(loaded, members.get("base", []))), ADAPTED: adapted}
    return {name: ensemble for name, ensemble in models.items() if ensemble}
