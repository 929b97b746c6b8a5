"""All that is known about ids: vocabularies, training counts and attributes. An export carries a copy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .jagged import Jagged
from .requests import NUMBERS, Values
from .schema import Feature
from .vocabulary import Vocabulary

FOLDER = "catalogue"


def mapped(path: Path) -> np.ndarray:
    """Map an array read-only, so that the ranks of a node share one copy."""
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


class Catalogue:
    """A catalogue is a folder of arrays and id maps, each opened when it is first needed."""

    def __init__(self, parent: Path, features: Sequence[Feature]) -> None:
        self.folder = parent / FOLDER
        self.features = {feature.name: feature for feature in features}
        self._arrays: dict[str, np.ndarray] = {}
        self._vocabularies: dict[str, Vocabulary] = {}

    def add(
        self, feature: Feature, counts: np.ndarray, vocabulary: Vocabulary | None, shown: np.ndarray | None = None
    ) -> None:
        """Store a feature's training counts and id map."""
        self.features[feature.name] = feature.model_copy(update={"size": len(counts)})
        if shown is not None:
            self.save(f"{feature.name}.shown", shown.astype(np.int64))
        self.save(f"{feature.name}.counts", counts.astype(np.int64))
        if vocabulary is not None:
            vocabulary.write(self.folder / f"{feature.name}.parquet")

    def add_attribute(self, feature: Feature, cells: Jagged, numbers: np.ndarray | None) -> None:
        """Store a feature's indices and numbers for every item, or for every user."""
        self.save(f"{feature.name}.values", cells.values.astype(np.int32))
        if feature.multi:
            self.save(f"{feature.name}.offsets", cells.offsets)
        if numbers is not None:
            self.save(f"{feature.name}.numbers", numbers)

    def save(self, name: str, array: np.ndarray) -> None:
        """Store an array. Its name begins with its field's, by which an export knows what to copy."""
        self.folder.mkdir(exist_ok=True)
        np.save(self.folder / f"{name}.npy", array)

    def array(self, name: str) -> np.ndarray:
        """Return a stored array."""
        if name not in self._arrays:
            self._arrays[name] = mapped(self.folder / f"{name}.npy")
        return self._arrays[name]

    def open_all(self) -> None:
        """Hold on to every file now, so that replacing the folder later cannot mix two models."""
        for path in self.folder.iterdir():
            (self.array if path.suffix == ".npy" else self.vocabulary)(path.stem)

    def counts(self, field: str, shown: bool = False) -> np.ndarray:
        """Return the training events of each index of a field, or how often it was `shown` in training requests.

        A model that learns from logged requests must go by the latter, since a request's positives are events too.
        """
        if shown and (f"{field}.shown" in self._arrays or (self.folder / f"{field}.shown.npy").exists()):
            return self.array(f"{field}.shown")
        return self.array(f"{field}.counts")

    def vocabulary(self, name: str) -> Vocabulary:
        """Return a feature's id map."""
        if name not in self._vocabularies:
            self._vocabularies[name] = Vocabulary.read(self.folder / f"{name}.parquet")
        return self._vocabularies[name]

    def cells(self, name: str, owners: np.ndarray) -> Jagged:
        """Return the indices that an item's or user's feature has for the given items or users."""
        feature = self.features[name]
        if feature.kind == "id":
            return Jagged.singles(owners)
        values = self.array(f"{name}.values")
        if feature.multi:
            return Jagged(values, self.array(f"{name}.offsets")).take(owners)
        return Jagged.singles(values[owners])

    def values(self, features: Sequence[Feature], owners: np.ndarray) -> Values:
        """Return the indices and numbers of several such features."""
        values: Values = {feature.name: self.cells(feature.name, owners) for feature in features}
        if numbers := [self.array(f"{feature.name}.numbers")[owners] for feature in features if feature.numbers]:
            values[NUMBERS] = np.hstack(numbers)
        return values
