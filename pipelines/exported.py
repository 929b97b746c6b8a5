"""The manifest of an exported model. Imports no torch."""

from ..data.fields import Field
from ..data.folders import Manifest
from ..modules.embeddings.layout import FieldLayout
from ..modules.settings import AdapterShape, ModelSettings

WEIGHTS = "model.safetensors"


class ExportManifest(Manifest):
    FILE = "model.json"
    DESCRIBES = "an exported model (make one with `quorank export`)"

    model: ModelSettings
    adapter: AdapterShape | None
    max_history: int
    fields: list[Field]
    layouts: list[FieldLayout]
    files: dict[str, str]
    """Size and checksum of every other file, so that an id map from another model is refused."""
