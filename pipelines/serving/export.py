"""`quorank export`: a run's best model, as a folder that ranks without the run, its data or TorchRec."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from ...data import catalogue
from ...data.folders import checksum, checksums, publishing
from ...data.requests import STATISTICS
from ...data.schema import ITEM
from ...modules.embeddings.codes import Codebook
from ...modules.settings import AdapterShape
from ..runs.checkpoints import State, load
from ..runs.run import Run
from .attributes import write_attributes
from .graph_file import GRAPHS
from .graph_tracing import trace_graphs
from .index_export import require_indexable, write_index
from .manifest import WEIGHTS, ExportManifest, TrainedOn
from .onnx_export import write_onnx
from .stored_model import StoredModel, read_row_maps
from .torch_models import build_exported


def _as_stored(state: State, codebook: Codebook | None) -> State:
    """Put the item table's codes in its place, if they have been learned."""
    if codebook is None or not codebook.is_fitted:
        return {name: tensor for name, tensor in state.items() if not name.startswith("codebook.")}
    stored = dict(state)
    table = stored.pop(f"tables.{ITEM}.weight")
    return stored | {f"tables.{ITEM}.codes": torch.cat([codebook.encode(rows) for rows in table.split(1 << 16)])}


def _write_graphs(folder: Path, state: State) -> None:
    """Add the graphs to an export's folder and manifest. They hold no weights, so one member's stand for all."""
    manifest = ExportManifest.read(folder)
    # A trace follows one path through the code, which only for our own encoders is known to be the only one.
    if manifest.names_code:
        return
    spec, members = manifest.spec, [{name: own.numpy() for name, own in state.items()}] * len(manifest.weights)
    stored = StoredModel(spec, members, catalogue.Catalogue(folder, spec.schema.features), read_row_maps(spec, folder))
    (folder / GRAPHS).write_bytes(trace_graphs(stored))
    files = manifest.files | {GRAPHS: checksum(folder / GRAPHS)}
    manifest.model_copy(update={"traced": manifest.spec_key, "files": files}).write(folder)


def export(run: str | Path, out: str | Path, onnx: bool = False, index: bool = False) -> Path:
    """Write the new folder `out`. It needs host memory for one copy of the tables.

    With `index`, it gets an approximate search, whose measured recall is in its manifest.
    """
    source, out = Run.open(run), Path(out)
    checkpoint, members = source.best_checkpoint(), list(source.progress().members().values())[-1]
    shape = AdapterShape.model_validate(source.settings.adapter.model_dump(include=set(AdapterShape.model_fields)))
    spec = replace(source.spec, adapter=shape if checkpoint.name.startswith("adapter") else None)
    if index:
        require_indexable(spec)
    weights = WEIGHTS, *(f"member{number}.safetensors" for number in range(1, len(members)))
    names = {feature.field for feature in spec.schema.features} | ({STATISTICS} if spec.schema.statistics else set())
    source.files.check()
    with publishing(out) as draft:
        tables = {t.name: torch.empty(t.rows, t.dim) for layout in spec.layouts for t in layout.tables}
        model = build_exported(spec, tables)
        state = {name: tensor for name, tensor in model.named_state().items() if not name.endswith(".accumulator")}
        stored = {}
        for member, file in zip(members, weights, strict=True):
            load(source.checkpoints / member, state)
            stored = _as_stored(state, model.codebook)
            save_file(stored, draft / file)
            # safetensors writes for its owner alone, which would lock a service account out.
            (draft / file).chmod(draft.stat().st_mode & 0o666)
        if model.codebook is None or not model.codebook.is_fitted:
            spec = replace(spec, layouts=[layout.model_copy(update={"codes": None}) for layout in spec.layouts])
        source.copy_rows(draft)
        for path in source.data.catalogue.paths():
            if path.name.split(".")[0] in names:
                source.data.files.copy(f"{catalogue.FOLDER}/{path.name}", draft)
        if spec.schema.has_history:
            write_attributes(source.data, draft)
        ExportManifest(
            spec=spec,
            weights=weights,
            repeats=source.data.manifest.repeats,
            adapter_reorders=source.adapter_reorders,
            text_ids=source.data.manifest.text_ids,
            trained_on=TrainedOn.of(source.data.folder, source.data.manifest.fingerprint, Path(out)),
            files=checksums(draft),
        ).write(draft)
        _write_graphs(draft, stored)
        # The index and `model.onnx` load the tables again.
        del tables, model, state, stored
        if index:
            write_index(draft, source.data)
        if onnx:
            write_onnx(draft)
    return out
