"""The manifest of an exported model. Imports no torch."""

from ...data.folders import Manifest
from ...data.schema import Field
from ...data.table.schema import Schema
from ...modules.embeddings.layout import FieldLayout
from ...modules.settings import AdapterShape, ModelSettings, TableModelSettings

WEIGHTS = "model.safetensors"


class ExportManifest(Manifest):
    FILE = "model.json"
    DESCRIBES = "an exported model (make one with `quorank export`)"
    VERSION = 2

    model: ModelSettings
    adapter: AdapterShape | None
    max_history: int
    fields: list[Field]
    layouts: list[FieldLayout]
    table: Schema | None = None
    table_model: TableModelSettings | None = None
    weights: tuple[str, ...] = (WEIGHTS,)
    """More than one file makes an ensemble."""
    files: dict[str, str]
    """Size and checksum of every file that `Ranker` reads, so that an id map from another model is refused."""
