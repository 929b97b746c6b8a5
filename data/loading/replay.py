"""The targets of an update's epoch: all that are new to its model, and a fresh sample of the others."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..dataset import SINCE, BlockSizes, Dataset, Split
from ..hashing import key_of
from ..jagged import Jagged


@dataclass(frozen=True)
class Mix:
    """A mix says how many new and how many replayed targets each block of a split gives to an epoch."""

    learned: int
    """The last generation of the data that the model has learned from."""
    replayed: np.ndarray
    sizes: BlockSizes

    @classmethod
    def of(cls, data: Dataset, split: Split, learned: int, replay: float) -> "Mix":
        """Replay so many old targets for each new one, spread evenly over the blocks."""
        sizes, new = data.sizes(split), data.targets_after(split, learned)
        old = sizes.targets - new
        wanted = min(round(replay * new.sum()), old.sum())
        replayed = np.minimum(np.diff(np.floor(old.cumsum() / max(old.sum(), 1) * wanted), prepend=0), old)
        return cls(learned, replayed.astype(np.int64), BlockSizes(sizes.rows, new + replayed.astype(np.int64)))

    def chosen(self, table: pa.Table, block: int, key: int, in_a_row: bool = False) -> np.ndarray:
        """Return the sorted numbers of an epoch's targets among those of a block.

        With `in_a_row`, the replayed ones follow each other from a random place on, so that they share sequences.
        """
        if SINCE not in table.column_names:
            return np.arange(self.sizes.targets[block])
        taken, rng = Jagged.from_arrow(table[SINCE]).values > self.learned, np.random.default_rng(key_of(key, "replay"))
        old = np.flatnonzero(~taken)
        shuffled = np.roll(old, rng.integers(len(old) + 1)) if in_a_row else rng.permutation(old)
        taken[shuffled[: self.replayed[block]]] = True
        return np.flatnonzero(taken)
