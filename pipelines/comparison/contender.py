"""One of the two models of a comparison, loaded as it would be served."""

import tempfile
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import torch

from ...data.dataset import Dataset
from ...data.drafts import scratch_folder
from ...data.errors import QuorankError
from ...data.schema import Objective, Schema
from ...modules.spec import ModelSpec
from ..runs.run import STUDY_FILE, Run, RunManifest
from ..serving.exported_model import ExportedModel
from ..serving.manifest import ExportManifest
from ..serving.scorer import requests_per_batch


def is_run(path: Path) -> bool:
    """Tell a run or a study from an export."""
    return (path / RunManifest.FILE).exists() or (path / STUDY_FILE).exists()


def spec_of(path: Path) -> ModelSpec:
    """Read the shape of a run's or an export's model, without loading it."""
    if is_run(path):
        return Run.open(path).spec
    if not (path / ExportManifest.FILE).exists():
        reason = f"it has no {RunManifest.FILE} or {ExportManifest.FILE}" if path.exists() else "it does not exist"
        raise QuorankError(f"{path} is not a run or an exported model: {reason}")
    return ExportManifest.read(path).spec


def shared_schema(schemas: dict[str, Schema]) -> Schema:
    """Say what can be judged of all the named schemas: the leading labels that they share, or else the order alone."""
    first, *_ = every = list(schemas.values())
    if len({schema.has_history for schema in every}) > 1:
        kinds = (f"{name} is of {'a log' if s.has_history else 'a wide table'}" for name, s in schemas.items())
        raise QuorankError(f"{' and '.join(kinds)}; compare models of one kind, on data of that kind")
    columns = zip(*(schema.objectives for schema in every), strict=False)
    shared = [same[0] for same in takewhile(lambda same: len({(o.label, o.loss) for o in same}) == 1, columns)]
    if not shared and all(schema.objective.loss != "listwise" for schema in every):
        labels = (f"{name} has the {s.objective.loss} label {s.objective.label!r}" for name, s in schemas.items())
        raise QuorankError(f"{' and '.join(labels)}; compare models of the same first label")
    group = next(filter(None, (schema.group for schema in every)), None)
    return first.model_copy(
        update={"objectives": shared or [Objective(label=first.objective.label, loss="listwise")], "group": group}
    )


class Contender:
    """A contender is an export, or the export that a run would give."""

    def __init__(self, path: Path, device: str, allow_code: bool) -> None:
        self.path = path
        if is_run(path):
            from ..serving.export import export  # Its imports take a second.

            with scratch_folder(Path(tempfile.gettempdir())) as scratch:
                # As for `evaluate`, a run's own encoder is trusted.
                self._load(export(path, scratch / "model"), device, allow_code=True)
        else:
            self._load(path, device, allow_code)

    def _load(self, folder: Path, device: str, allow_code: bool) -> None:
        self.export = model = ExportedModel.load(folder, device, allow_code=allow_code)
        self.manifest, self.spec, self.catalogue = model.manifest, model.manifest.spec, model.catalogue
        self.bytes = sum((folder / name).stat().st_size for name in self.manifest.files)

    def batch_size(self, candidates: int) -> int:
        """Say how many requests of so many candidates it scores at once."""
        return requests_per_batch(self.spec, torch.device(self.export.device), candidates)

    def came_before(self, data: Dataset) -> bool:
        """Tell whether it is known to have trained on this data, or on data that this was appended to."""
        trained_on, lineage = self.manifest.trained_on, (data.manifest.fingerprint, *data.manifest.ancestors)
        return trained_on is not None and trained_on.fingerprint in lineage

    @cached_property
    def training_data(self) -> Dataset | None:
        """Open the data that it was trained on, if that is still where it was."""
        with suppress(QuorankError, OSError):
            if trained_on := self.manifest.trained_on:
                data = Dataset(trained_on.data)
                return data if data.manifest.fingerprint == trained_on.fingerprint else None
        return None
