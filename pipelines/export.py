"""`quorank export`: a run's best model, as a folder that ranks without the run, its data or TorchRec."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from ..data import assignment, catalogue
from ..data.fields import ITEM, USER
from ..data.folders import checksums, publishing
from ..modules.settings import AdapterShape
from .checkpoints import load
from .exported import WEIGHTS, ExportManifest
from .onnx_export import require_onnx, write_onnx
from .ranker import build_exported
from .run import Run


def export(run: str | Path, out: str | Path, onnx: bool = False) -> Path:
    """Write the new folder `out`. It needs host memory for one copy of the tables."""
    if onnx:
        require_onnx()
    source, out = Run.open(run), Path(out)
    checkpoint, settings, layouts = source.best_checkpoint(), source.settings, source.manifest.layouts
    names = {ITEM, USER, *(layout.name for layout in layouts)}
    shape = AdapterShape.model_validate(settings.adapter.model_dump(include=set(AdapterShape.model_fields)))
    manifest = ExportManifest(
        model=settings.model,
        adapter=shape if checkpoint.name.startswith("adapter") else None,
        max_history=settings.data.max_history,
        fields=[field for field in source.data.manifest.fields if field.name in names],
        layouts=layouts,
        files={},
    )
    with publishing(out) as draft:
        tables = {t.name: torch.empty(t.rows, t.dim) for layout in layouts for t in layout.tables}
        state = {
            n: t for n, t in build_exported(manifest, tables).named_state().items() if not n.endswith(".accumulator")
        }
        load(checkpoint, state)
        save_file(state, draft / WEIGHTS)
        shutil.copytree(source.folder / assignment.FOLDER, draft / assignment.FOLDER)
        (draft / catalogue.FOLDER).mkdir()
        for path in source.data.catalogue.folder.iterdir():
            if path.name.split(".")[0] in names:
                shutil.copyfile(path, draft / catalogue.FOLDER / path.name)
        # safetensors writes for its owner alone, which would lock a service account out.
        shutil.copymode(draft / catalogue.FOLDER / f"{ITEM}.parquet", draft / WEIGHTS)
        manifest.model_copy(update={"files": checksums(draft)}).write(draft)
        if onnx:
            write_onnx(draft)
    return out
