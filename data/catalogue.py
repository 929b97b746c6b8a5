"""All that is known about ids: vocabularies, training counts and attributes. An export carries a copy."""

from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path

import numpy as np

from .arrays import load_array, save_array
from .checked_files import CheckedFiles
from .io.cells import Cells
from .jagged import Jagged
from .requests import NUMBERS, Values
from .schema import ITEM, Feature
from .vocabulary import UNKNOWN, Vocabulary

FOLDER = "catalogue"


class Catalogue:
    """A catalogue is a folder of arrays and id maps, each opened when it is first needed."""

    def __init__(self, parent: Path, features: Sequence[Feature], files: CheckedFiles | None = None) -> None:
        """`files` are those of `parent`. Only a catalogue that is still being written has none to be checked by."""
        self.folder, self._files = parent / FOLDER, files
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

    def add_attribute(self, feature: Feature, cells: Jagged, arrays: Mapping[str, np.ndarray]) -> None:
        """Store a feature's indices for every item, or for every user, and any `arrays` with a row for each."""
        for part, array in (_parts(feature, cells) | dict(arrays)).items():
            self.save(f"{feature.name}.{part}", array)

    def add_items(self, ids: Cells) -> None:
        """In memory, give the next indices to those of these ids that are new. They have no training events."""
        self._vocabularies[ITEM] = vocabulary = self.vocabulary(ITEM).extended(ids)
        before, size = self.features[ITEM].size, len(vocabulary.ids) + 1
        self.features[ITEM] = self.features[ITEM].model_copy(update={"size": size})
        for name in filter(self.has, (f"{ITEM}.counts", f"{ITEM}.shown")):
            self._arrays[name] = _read_only(np.pad(self.array(name), (0, size - before)))

    def describe(
        self, feature: Feature, items: np.ndarray, cells: Jagged, arrays: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        """In memory, set an attribute of distinct items, among them all new ones. Mark those that it changes."""
        stored = self.array(f"{feature.name}.values")
        earlier = Jagged(stored, self.array(f"{feature.name}.offsets")) if feature.multi else Jagged.singles(stored)
        before = np.where(items < len(earlier), items, UNKNOWN)
        changed = ~cells.equals(earlier.take(before))
        rows = np.arange(self.features[ITEM].size)
        rows[items] = len(earlier) + np.arange(len(items))
        parts = _parts(feature, Jagged.concat([earlier, cells]).take(rows))
        for part, array in arrays.items():
            stored = self.array(f"{feature.name}.{part}")
            changed |= (stored[before] != array).any(1)
            parts[part] = np.pad(stored, ((0, len(rows) - len(stored)), (0, 0)))
            parts[part][items] = array
        self._arrays |= {f"{feature.name}.{part}": _read_only(array) for part, array in parts.items()}
        return changed

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> "Catalogue":
        """Return a catalogue that has other content in some arrays, and shares all the rest with this one."""
        other = copy(self)
        other._arrays = self._arrays | {name: _read_only(array) for name, array in arrays.items()}
        return other

    def save(self, name: str, array: np.ndarray) -> None:
        """Store an array. Its name begins with its field's, by which an export knows what to copy."""
        self.folder.mkdir(exist_ok=True)
        save_array(self.folder / f"{name}.npy", array)

    def _path(self, name: str) -> Path:
        return self._files.path(f"{FOLDER}/{name}") if self._files else self.folder / name

    def paths(self) -> list[Path]:
        """List its files, without checking them."""
        if self._files:
            return [self._files.folder / name for name in self._files.names(FOLDER)]
        return sorted(self.folder.iterdir())

    def has(self, name: str) -> bool:
        """Tell whether an array was stored, even if its file has since been lost."""
        if self._files:
            return f"{FOLDER}/{name}.npy" in self._files.recorded
        return (self.folder / f"{name}.npy").exists()

    def array(self, name: str) -> np.ndarray:
        """Return a stored array."""
        if name not in self._arrays:
            self._arrays[name] = load_array(self._path(f"{name}.npy"))
        return self._arrays[name]

    def open_all(self) -> None:
        """Read every file into memory now, so that nothing that later happens to the folder has any effect."""
        for path in self.paths():
            if path.suffix == ".npy":
                self._arrays[path.stem] = load_array(self._path(path.name), in_memory=True)
            else:
                self.vocabulary(path.stem)

    def counts(self, field: str, shown: bool = False) -> np.ndarray:
        """Return the training events of each index of a field, or how often it was `shown` in training requests.

        A model that learns from logged requests must go by the latter, since a request's positives are events too.
        """
        if shown and self.has(f"{field}.shown"):
            return self.array(f"{field}.shown")
        return self.array(f"{field}.counts")

    def vocabulary(self, name: str) -> Vocabulary:
        """Return a feature's id map."""
        if name not in self._vocabularies:
            self._vocabularies[name] = Vocabulary.read(self._path(f"{name}.parquet"))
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
        """Return the indices, numbers and vectors of several such features."""
        values: Values = {feature.name: self.cells(feature.name, owners) for feature in features}
        if numbers := [self.array(f"{feature.name}.numbers")[owners] for feature in features if feature.numbers]:
            values[NUMBERS] = np.hstack(numbers)
        return values | {f.vector_key: self.array(f.vector_key).take(owners, 0) for f in features if f.width}


def _parts(feature: Feature, cells: Jagged) -> dict[str, np.ndarray]:
    return {"values": cells.values.astype(np.int32)} | ({"offsets": cells.offsets} if feature.multi else {})


def _read_only(array: np.ndarray) -> np.ndarray:
    """Stored arrays are read-only, and Numba would compile its loops again for one that is not."""
    array.flags.writeable = False
    return array
