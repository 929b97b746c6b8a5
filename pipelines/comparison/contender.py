"""One of the two models of a comparison, loaded as it would be served."""

import tempfile
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import torch

from ...data.dataset import DataManifest, Dataset
from ...data.drafts import scratch_folder
from ...data.errors import QuorankError
from ...data.io.cells import YES
from ...data.schema import Objective, Schema
from ...modules.spec import ModelSpec
from ..runs.run import STUDY_FILE, Run, RunManifest
from ..serving.exported_model import ExportedModel
from ..serving.graph_file import GRAPHS
from ..serving.manifest import INDEX, ExportManifest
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


def _meaning(objective: Objective) -> str:
    """Say what a score predicts. A model of the other class would seem to be far worse."""
    positive = next((word for word in objective.classes[1:] if word not in YES), None)
    return f"the {objective.loss} label {objective.label!r}" + (f" with the positive {positive!r}" if positive else "")


def shared_schema(schemas: dict[str, Schema]) -> Schema:
    """Say what can be judged of all the named schemas: the leading labels that they share, or else the order alone."""
    first, *_ = every = list(schemas.values())
    if len({schema.has_history for schema in every}) > 1:
        kinds = (f"{name} is of {'a log' if s.has_history else 'a wide table'}" for name, s in schemas.items())
        raise QuorankError(f"{' and '.join(kinds)}; compare models of one kind, on data of that kind")
    columns = zip(*(schema.objectives for schema in every), strict=False)
    shared = [same[0] for same in takewhile(lambda same: len(set(map(_meaning, same))) == 1, columns)]
    if not shared and all(schema.objective.loss != "listwise" for schema in every):
        labels = (f"{name} has {_meaning(schema.objective)}" for name, schema in schemas.items())
        raise QuorankError(f"{' and '.join(labels)}; compare models of the same first label")
    group = next(filter(None, (schema.group for schema in every)), None)
    return first.model_copy(
        update={"objectives": shared or [Objective(label=first.objective.label, loss="listwise")], "group": group}
    )


def _places(data: Path, export: Path) -> list[Path]:
    """List where an export's data may be: at its path from the export, or nearby if either has moved."""
    export, parts = export.resolve(), [part for part in data.parts if part != ".."]
    tails = [Path(*parts[start:]) for start in range(len(parts))]
    return [export / data, *(folder / tail for folder in (Path(), *export.parents) for tail in tails)]


class Contender:
    """A contender is an export, or the export that a run would give."""

    def __init__(self, path: Path, device: str, allow_code: bool) -> None:
        self.path = path
        if is_run(path):
            from ..serving.export import export  # Its imports take a second.

            with scratch_folder(Path(tempfile.gettempdir())) as scratch:
                # As for `evaluate`, a run's own encoder is trusted.
                self._load(export(path, scratch / "model"), device, allow_code=True)
            self._data_places = [Run.open(path).manifest.data]
        else:
            self._load(path, device, allow_code)
            self._data_places = _places(self.manifest.trained_on.data, path) if self.manifest.trained_on else []

    def _load(self, folder: Path, device: str, allow_code: bool) -> None:
        self.export = model = ExportedModel.load(folder, device, allow_code=allow_code)
        self.manifest, self.spec, self.catalogue = model.manifest, model.manifest.spec, model.catalogue
        # Whether an export has these depends on its options and its release, and not on the model.
        self.bytes = sum((folder / name).stat().st_size for name in self.manifest.files.keys() - {GRAPHS, INDEX})

    def batch_size(self, candidates: int) -> int:
        """Say how many requests of so many candidates it scores at once."""
        return requests_per_batch(self.spec, torch.device(self.export.device), candidates)

    def came_before(self, data: Dataset) -> bool:
        """Tell whether it is known to have trained on this data, or on data that this was appended to."""
        trained_on = self.manifest.trained_on
        return trained_on is not None and data.generation_of(trained_on.fingerprint) is not None

    @cached_property
    def training_data(self) -> Dataset | None:
        """Open the data that it was trained on, if that can be found."""
        trained_on = self.manifest.trained_on
        for place in self._data_places:
            with suppress(QuorankError, OSError):
                if trained_on and DataManifest.read(place).fingerprint == trained_on.fingerprint:
                    return Dataset(place)
        return None
