"""Build an exported model's networks, and load their weights."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ...data.errors import QuorankError
from ...data.folders import first_changed
from ...modules.base_model import Model
from ...modules.embeddings.tables import ReplicatedTables, Tables
from ...modules.model import RankingModel
from ...modules.table_model import TableModel
from .manifest import ExportManifest


def build_exported(manifest: ExportManifest, weights: Mapping[str, Tensor]) -> Model:
    """The dense weights are still random."""
    tables = Tables(ReplicatedTables(weights))
    with torch.random.fork_rng([]):
        if manifest.table and manifest.table_model:
            model = TableModel(manifest.table_model, manifest.table, manifest.layouts, tables)
        else:
            fields = {field.name: field for field in manifest.fields}
            model = RankingModel(manifest.model, manifest.max_history, fields, manifest.layouts, tables)
        if manifest.adapter is not None:
            model.add_adapter(manifest.adapter)
    return model.eval().requires_grad_(False)


def load_exported(folder: Path, manifest: ExportManifest, device: torch.device) -> list[Model]:
    """One model, or each of an ensemble."""
    if changed := first_changed(folder, manifest.files):
        raise QuorankError(f"{folder / changed} is missing, damaged or from another model; export the run again")
    models = []
    for file in manifest.weights:
        stored = load_file(folder / file, str(device))
        tables = {t.name: stored.pop(f"tables.{t.name}.weight") for layout in manifest.layouts for t in layout.tables}
        models.append(model := build_exported(manifest, tables).to(device))
        model.load_state_dict(stored | model.tables.state_dict(prefix="tables."))
    return models
