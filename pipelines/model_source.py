"""Where a command's ranks load their model from."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .serving.exported_model import ExportedModel
from .serving.manifest import ExportManifest

if TYPE_CHECKING:
    import torch

M = TypeVar("M", bound=ExportedModel)


class ModelSource(NamedTuple):
    """This holds an export's folder, and the arguments of `ExportedModel.load` that all commands take."""

    folder: Path
    items: str | Path | None
    text_model: str | None
    allow_code: bool

    def manifest(self) -> ExportManifest:
        """Read the manifest, and refuse code that is not allowed before any rank starts."""
        manifest = ExportManifest.read(self.folder)
        if not self.allow_code:
            manifest.require_no_code(self.folder)
        return manifest

    def load(self, kind: type[M], device: str | torch.device) -> M:
        """Load the model as a `Ranker` or a `TableRanker`."""
        return kind.load(self.folder, device, items=self.items, text_model=self.text_model, allow_code=self.allow_code)
