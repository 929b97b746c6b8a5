"""Build a run's model on this rank, with its tables placed."""

import torch

from ..data.collate import Collator
from ..data.errors import QuorankError
from ..data.hashing import key_of
from ..modules.adapter import Adapter
from ..modules.embeddings.placement import INSTALL_TORCHREC, has_torchrec, sharded_tables
from ..modules.embeddings.tables import ReplicatedTables, Tables, adagrad_eps, held_rows
from ..modules.model import RankingModel
from .checkpoints import load
from .fields import row_maps
from .run import Run
from .world import World


def collator_of(run: Run) -> Collator:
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
    eps = adagrad_eps(run.batch_size(settings.stages[0]))
    others = [table for layout in layouts for table in layout.tables if table not in sharded]
    replicated = ReplicatedTables.create(others, settings.seed, world.device, world.ranks == 1, eps)
    if not sharded:
        return Tables(replicated)
    require_fbgemm(world.device)
    from ..modules.embeddings.sharded import ShardedTables

    return Tables(replicated, ShardedTables(sharded, settings.seed, world.device, world.place.local_ranks, eps))


def build_model(run: Run, world: World) -> RankingModel:
    settings, tables = run.settings, build_tables(run, world)
    torch.manual_seed(key_of(settings.seed, "network"))
    fields = run.data.catalogue.fields
    return RankingModel(settings.model, settings.data.max_history, fields, run.manifest.layouts, tables).to(
        world.device
    )


def load_earlier_weights(model: RankingModel, run: Run, world: World) -> None:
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


def add_adapter(model: RankingModel, run: Run, world: World) -> None:
    torch.manual_seed(key_of(run.settings.seed, "adapter"))
    shapes = model.network.head.patch_shapes()
    model.adapter = Adapter(run.settings.model.dim, shapes, run.settings.adapter).to(world.device)
