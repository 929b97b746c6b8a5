"""The manifest of an exported model. Imports no torch."""

import hashlib
import os
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from ...data.errors import QuorankError
from ...data.folders import Manifest
from ...modules.registry import ENCODERS
from ...modules.spec import ModelSpec
from ..runs.migrations import migrate_export

WEIGHTS, INDEX, ATTRIBUTES = "model.safetensors", "index.safetensors", "attributes.parquet"
MAX_TOP = 10_000


def require_top(top: int) -> None:
    """Refuse a number of items to recommend that is out of bounds."""
    if isinstance(top, bool) or not isinstance(top, Integral) or not 1 <= top <= MAX_TOP:
        raise QuorankError(f"--top is {top!r}; it must be a whole number from 1 to {MAX_TOP:,}")


class Effort(NamedTuple):
    """An index finds a query's best `depth` items among a `shortlist` from the nearest `probes` of its lists."""

    depth: int
    probes: int
    shortlist: int


class IndexReport(BaseModel):
    """This says how hard an export's index searches, and how well."""

    efforts: list[Effort]
    """The shallowest is first."""
    recall: dict[int, float]
    """By k, the share of exact search's best k items that it found."""
    queries: int
    """The users' requests that this was measured on."""


class TrainedOn(BaseModel):
    """This says which prepared data a model learned from, so that `compare` can tell what it must not be judged on."""

    data: Path
    """Its path from the export. Exports are passed on, so this names no folder above the one that the two share."""
    fingerprint: str

    @classmethod
    def of(cls, data: Path, fingerprint: str, export: Path) -> Self:
        """Describe the data of an export. Where the two share only the root, the data's name must do."""
        data, export = data.resolve(), export.resolve()
        share_a_folder = data.parts[:2] == export.parts[:2]
        return cls(data=Path(os.path.relpath(data, export) if share_a_folder else data.name), fingerprint=fingerprint)


class ExportManifest(Manifest):
    """This manifest describes an exported model and its files."""

    FILE = "model.json"
    DESCRIBES = "an exported model (make one with `quorank export`)"
    VERSION = 3

    spec: ModelSpec
    weights: tuple[str, ...] = (WEIGHTS,)
    """More than one file makes an ensemble."""
    repeats: bool = False
    """Whether users came back to items in the log, so that `recommend` offers those that they have seen."""
    adapter_reorders: bool = True
    """Whether `recommend` uses the adapter, which validation decides for a model that retrieves."""
    text_ids: bool = False
    """Whether the log's item ids were typed as text, so that `recommend` gives text even if all look like integers."""
    index: IndexReport | None = None
    trained_on: TrainedOn | None = None
    traced: str | None = None
    """The `spec_key` of the model that the export's graphs were traced from."""
    files: dict[str, str]
    """Size and checksum of every file that ranking reads, so that an id map from another model is refused."""

    @classmethod
    def migrated(cls, content: dict[str, Any], folder: Path) -> dict[str, Any]:
        return migrate_export(content)

    def require_catalogue(self, folder: Path) -> None:
        """Refuse a model that has no items."""
        if not self.spec.schema.has_history:
            raise QuorankError(f"{folder} is of a wide table, which has no items; score its rows with `quorank rank`")

    def require_recommending(self) -> None:
        """Refuse a model that cannot score an item by its id alone."""
        if features := self.spec.schema.of("candidate"):
            raise QuorankError(
                f"the model needs the candidate features {', '.join(f.column for f in features)}, which only a request "
                "can give; use `quorank rank`, or prepare the data without --candidate-features"
            )

    @property
    def spec_key(self) -> str:
        """Return a hash of the model's shape, which is all that its graphs depend on."""
        return hashlib.sha256(self.model_dump_json(include={"spec"}, exclude_defaults=True).encode()).hexdigest()[:16]

    @property
    def names_code(self) -> bool:
        """Tell whether the model names code to import. All other parts are looked up in a registry."""
        return self.spec.model.encoder not in ENCODERS

    def require_no_code(self, folder: Path) -> None:
        """Refuse a model that names code to import."""
        if self.names_code:
            raise QuorankError(
                f"{folder / self.FILE} names the encoder {self.spec.model.encoder}, and importing it would run its "
                "code; if you trust it, give --allow-code, or allow_code=True in Python"
            )
