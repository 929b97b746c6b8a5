"""Plan a run that starts from an earlier one: its settings, and what is new to its model. Imports no torch.

The earlier run's data may be gone by then, so nothing here opens it unless it must.
"""

from typing import Any

from ...data.dataset import Dataset, shape_of
from ...data.errors import QuorankError
from ...modules.settings import AdapterShape
from ..settings import Settings, Stage, values_of
from .progress import checkpoint_name
from .run import Run
from .warm_start import Start

SHAPE = ("model.", "table.", "embedding.", "data.max_history")
REGULARISERS = ("model.dropout", "model.item_l2", "table.dropout", "table.l2", "table.deep_l2", "embedding.damping")
_ADAPTER_SHAPE = tuple(f"adapter.{name}" for name in AdapterShape.model_fields)
_SCHEDULE = (".max_epochs", ".max_steps", ".validate_every_steps", ".patience", ".min_gain", ".average", ".snapshots")
_UPDATE_SCHEDULE = {"max_epochs": 8, "patience": 1, "min_gain": 1e-3}


def require_descendant(earlier: Run, data: Dataset) -> None:
    """Refuse data that the earlier run's model could not read."""
    fingerprint, schema = earlier.manifest.fingerprint, data.schema
    if data.generation_of(fingerprint) is None:
        raise QuorankError(
            f"{data.folder} does not number its ids as {earlier.folder} does; "
            f"prepare it with --append {earlier.manifest.data}" + ("" if schema.has_history else ", and no --features")
        )
    if fingerprint == data.manifest.fingerprint:
        return
    if schema.has_history and earlier.settings.model.statistics and not schema.statistics:
        raise QuorankError(f"{data.folder} has other labels or statistics than {earlier.folder}; train without --init")
    if (data.manifest.ancestor_shapes.get(fingerprint) or shape_of(earlier.data.schema)) != shape_of(schema):
        raise QuorankError(f"{data.folder} has another kind of label than {earlier.folder}; train without --init")


def _learned(earlier: Run, data: Dataset, stage: Stage) -> int:
    """A model that stayed as it was has learned nothing, so what it missed is still new."""
    if earlier.manifest.start and earlier.progress().keeps_start(stage):
        return earlier.manifest.start.learned[stage]
    generation = data.generation_of(earlier.manifest.fingerprint)
    assert generation is not None
    return generation


def is_update(earlier: Run, data: Dataset, given: Settings) -> bool:
    """Tell whether a run trains on what was appended since the earlier one, and not on everything.

    It is no update if all is new, as a log's first requests are, or if nothing is and a stage is given a length.
    """
    if earlier.manifest.fingerprint == data.manifest.fingerprint:
        return False
    split = "logged" if data.manifest.logged else "train"
    new = data.targets_after(split, _learned(earlier, data, "base")).sum()
    has_length = any(name.endswith((".max_epochs", ".max_steps")) and n for name, n in values_of(given, True).items())
    return bool(new < data.manifest.report.requests[split] and (new or not has_length))


def inherited_values(earlier: Run, data: Dataset, given: Settings, update: bool) -> dict[str, Any]:
    """Return the settings that the earlier run lends, by dotted name. An update takes how it trained, too."""
    before, asked, adapts = values_of(earlier.settings), values_of(given, True), "adapter" in earlier.settings.stages
    kept = {name: value for name, value in before.items() if name.startswith((*SHAPE, "data."))}
    del kept["data.sample"]
    same_kind = update or earlier.manifest.fingerprint == data.manifest.fingerprint
    if adapts and same_kind and all(asked.get(name, before[name]) == before[name] for name in _ADAPTER_SHAPE):
        kept |= {name: before[name] for name in _ADAPTER_SHAPE}
    if not update:
        return kept
    lent = ("base.", "update.", "validation.", *(["adapter."] if adapts else []))
    kept |= {n: v for n, v in before.items() if n.startswith(lent) and not n.endswith((*_SCHEDULE, *_ADAPTER_SHAPE))}
    schedule = _UPDATE_SCHEDULE if data.manifest.report.requests["validation"] else {"max_epochs": 1}
    kept |= {f"{stage}.{name}": value for stage in ("base", "adapter") for name, value in schedule.items()}
    return kept if adapts else kept | {"adapter.max_epochs": 0}


def plan_start(earlier: Run, data: Dataset, settings: Settings, update: bool) -> Start:
    """Describe the earlier run's model, for a run with these settings."""
    progress, before, now = earlier.progress(), values_of(earlier.settings), values_of(settings)
    bests, trained = progress.best_checkpoints(), earlier.best_checkpoint().name
    for stage in filter(earlier.settings.trains_tables, bests):
        own = progress.stages[stage]
        name = checkpoint_name(stage, own.step_before_codes or own.best_step or 0)
        # An older run did not keep its table as it was before the codes.
        trained = name if (earlier.checkpoints / name).exists() else bests[stage]
    same_adapter = "adapter" in settings.stages and all(before[name] == now[name] for name in _ADAPTER_SHAPE)
    return Start(
        fingerprint=earlier.manifest.fingerprint,
        adapter="adapter" in bests and same_adapter,
        coded=any(layout.codes for layout in earlier.best_layouts(progress)),
        trained_checkpoint=trained,
        learned={stage: _learned(earlier, data, stage) for stage in ("base", "adapter")},
        update=update,
    )
