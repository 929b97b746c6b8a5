"""All that is known about ids: vocabularies, training counts and attributes. An export carries a copy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .io.cells import Cells
from .jagged import Jagged
from .schema import Field
from .vocabulary import Vocabulary

FOLDER = "catalogue"


def mapped(path: Path) -> np.ndarray:
    """Map an array read-only, so that the ranks of a node share one copy."""
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


class Catalogue:
    def __init__(self, parent: Path, fields: Sequence[Field]) -> None:
        self.folder = parent / FOLDER
        self.fields = {field.name: field for field in fields}
        self._arrays: dict[str, np.ndarray] = {}
        self._vocabularies: dict[str, Vocabulary] = {}

    def add(self, field: Field, counts: np.ndarray, vocabulary: Vocabulary | None, cells: Jagged | None = None) -> None:
        self.folder.mkdir(exist_ok=True)
        trained = int(np.count_nonzero(counts[1:]))
        self.fields[field.name] = field.model_copy(update={"size": len(counts), "trained": trained})
        np.save(self.folder / f"{field.name}.counts.npy", counts.astype(np.int64))
        if vocabulary is not None:
            vocabulary.write(self.folder / f"{field.name}.parquet")
        if cells is not None:
            np.save(self.folder / f"{field.name}.values.npy", cells.values.astype(np.int32))
            if field.kind == "multi":
                np.save(self.folder / f"{field.name}.offsets.npy", cells.offsets)

    def _array(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            self._arrays[name] = mapped(self.folder / f"{name}.npy")
        return self._arrays[name]

    def open_all(self) -> None:
        """Hold on to every file now, so that replacing the folder later cannot mix two models."""
        for path in self.folder.iterdir():
            (self._array if path.suffix == ".npy" else self.vocabulary)(path.stem)

    def counts(self, name: str) -> np.ndarray:
        """Training events for each index of a field."""
        return self._array(f"{name}.counts")

    def vocabulary(self, name: str) -> Vocabulary:
        if name not in self._vocabularies:
            self._vocabularies[name] = Vocabulary.read(self.folder / f"{name}.parquet")
        return self._vocabularies[name]

    def encode(self, name: str, column: Cells) -> Jagged:
        field = self.fields[name]
        return field.encode(column, None if field.kind == "numeric" else self.vocabulary(name))

    def cells(self, name: str, owners: np.ndarray) -> Jagged:
        """The values of an item or user field for the given item or user indices."""
        field = self.fields[name]
        if field.kind == "id":
            return Jagged.singles(owners)
        values = self._array(f"{name}.values")
        if field.kind == "multi":
            return Jagged(values, self._array(f"{name}.offsets")).take(owners)
        return Jagged.singles(values[owners])
