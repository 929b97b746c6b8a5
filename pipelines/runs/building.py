"""Build a run's model on this rank, with its tables placed."""

from functools import partial

import torch

from ...data.errors import QuorankError
from ...data.hashing import key_of
from ...modules.embeddings.exchange import Exchange
from ...modules.embeddings.placement import INSTALL_TORCHREC, has_torchrec, sharded_tables
from ...modules.embeddings.replicated import ReplicatedTables
from ...modules.embeddings.tables import Tables
from ...modules.model import Model
from ..runtime.gpus import require_fbgemm_kernels
from ..runtime.world import World
from ..settings import Stage
from .checkpoints import load
from .run import Run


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
    if device.type == "cuda":
        require_fbgemm_kernels(device)
    return f"{fbgemm_gpu.__version__} ({fbgemm_gpu.__variant__} build)"


def build_tables(run: Run, world: World) -> Tables:
    """Create a run's tables on this rank, each sharded or replicated as the settings say."""
    layouts, settings = run.manifest.layouts, run.settings
    sharded = sharded_tables(layouts, settings.embedding, world.ranks, has_torchrec())
    if not sharded and sharded_tables(layouts, settings.embedding, world.ranks, can_shard=True):
        world.say(f"TorchRec is not installed, so every rank holds whole tables. To shard them, {INSTALL_TORCHREC}")
    # A row's gradient under a mean loss shrinks with the batch, so a fixed epsilon would damp large batches.
    eps = settings.embedding.damping / run.batch_size(settings.stages[0])
    others = [table for layout in layouts for table in layout.tables if table not in sharded]
    replicated = ReplicatedTables.create(others, settings.seed, world.device, eps)
    shards = None
    if sharded:
        require_fbgemm(world.device)
        from ...modules.embeddings.sharded import ShardedTables

        shards = ShardedTables(sharded, settings.seed, world.device, world.place.local_ranks, eps)
    alone = world.ranks == 1 and shards is None
    return Tables(replicated, None if alone else Exchange(replicated, shards, world.device, world.control))


def build_model(run: Run, world: World) -> Model:
    """Build a run's base model with its initial weights, which are the same on every rank."""
    run.files.check()
    tables = build_tables(run, world)
    torch.manual_seed(key_of(run.settings.seed, "network"))
    return Model(run.spec, tables).to(world.device)


def add_adapter(model: Model, run: Run) -> None:
    """Add the run's adapter with its initial weights."""
    torch.manual_seed(key_of(run.settings.seed, "adapter"))
    model.add_adapter(run.settings.adapter)


def loaded_model(run: Run, world: World, checkpoint: str) -> Model:
    """Build the model of one of a run's checkpoints, for scoring."""
    model = build_model(run, world)
    if checkpoint.startswith("adapter"):
        add_adapter(model, run)
    load(run.checkpoints / checkpoint, model.named_state(), world)
    return model.eval()


def best_models(run: Run, world: World) -> dict[Stage, list[Model]]:
    """Load each stage's best model, where the run has one. It is one model, or the members of an ensemble."""
    loaded = partial(loaded_model, run, world)
    members = run.progress().members()
    adapted = list(map(loaded, members.get("adapter", [])))
    # Fine-tuning moves the base, and the gain must count from where it stood before.
    unmoved = adapted[:1] if run.settings.adapter.schedule == "frozen" and "base" in members else []
    models: dict[Stage, list[Model]] = {
        "base": unmoved or list(map(loaded, members.get("base", []))),
        "adapter": adapted,
    }
    return {stage: ensemble for stage, ensemble in models.items() if ensemble}
