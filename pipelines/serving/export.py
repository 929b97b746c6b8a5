"""`quorank export`: a run's best model, as a folder that ranks without the run, its data or TorchRec."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from ...data import assignment, catalogue
from ...data.errors import QuorankError
from ...data.folders import checksums, publishing
from ...data.schema import ITEM, USER
from ...data.table.schema import CELL
from ...modules.settings import AdapterShape
from ..runs.checkpoints import load
from ..runs.run import Run
from .loading import build_exported
from .manifest import WEIGHTS, ExportManifest
from .onnx_export import require_onnx, write_onnx


def export(run: str | Path, out: str | Path, onnx: bool = False) -> Path:
    """Write the new folder `out`. It needs host memory for one copy of the tables."""
    if onnx:
        require_onnx()
    source, out = Run.open(run), Path(out)
    schema = source.data.manifest.table
    checkpoint, settings, layouts = source.best_checkpoint(), source.settings, source.manifest.layouts
    members = list(source.progress().members().values())[-1]
    if onnx and (schema or len(members) > 1):
        raise QuorankError("--onnx is for a single model of a log, not for a wide table or an ensemble")
    names = {ITEM, USER, CELL, *(layout.name for layout in layouts)}
    shape = AdapterShape.model_validate(settings.adapter.model_dump(include=set(AdapterShape.model_fields)))
    manifest = ExportManifest(
        model=settings.model,
        adapter=shape if checkpoint.name.startswith("adapter") else None,
        max_history=settings.data.max_history,
        fields=[field for field in source.data.manifest.fields if field.name in names],
        layouts=layouts,
        table=schema,
        table_model=settings.table if schema else None,
        weights=(WEIGHTS, *(f"member{place}.safetensors" for place in range(1, len(members)))),
        files={},
    )
    with publishing(out) as draft:
        tables = {t.name: torch.empty(t.rows, t.dim) for layout in layouts for t in layout.tables}
        state = {
            n: t for n, t in build_exported(manifest, tables).named_state().items() if not n.endswith(".accumulator")
        }
        for member, file in zip(members, manifest.weights, strict=True):
            load(source.checkpoints / member, state)
            save_file(state, draft / file)
            # safetensors writes for its owner alone, which would lock a service account out.
            (draft / file).chmod(draft.stat().st_mode & 0o666)
        if layouts:
            shutil.copytree(source.folder / assignment.FOLDER, draft / assignment.FOLDER)
        (draft / catalogue.FOLDER).mkdir()
        for path in source.data.catalogue.folder.iterdir():
            if path.name.split(".")[0] in names:
                shutil.copyfile(path, draft / catalogue.FOLDER / path.name)
        manifest.model_copy(update={"files": checksums(draft)}).write(draft)
        if onnx:
            write_onnx(draft)
    return out
