"""From a table's requests to a batch. Features that share a table are looked up together."""

from dataclasses import dataclass

import numpy as np
import torch

from ..assignment import RowMap
from ..batch import Batch, Lookup
from ..collate import IdDropout
from ..hashing import distinct
from ..loading.sampler import PADDING
from ..requests import Requests
from .schema import Schema


@dataclass(frozen=True)
class TableCollator:
    schema: Schema
    counts: np.ndarray
    row_maps: dict[str, RowMap]
    members: dict[str, tuple[int, ...]]
    """By field, the places of its features in the schema."""

    def __call__(self, requests: Requests, shared: bool = False, hiding: IdDropout | None = None) -> Batch:
        rows, mask = requests.rows, requests.candidates != PADDING
        assert rows is not None
        singles, lookups, bags, rarity = rows.ids.shape[1], {}, {}, {}
        unknown = np.array([fitted.first for fitted in self.schema.fitted], np.int32)
        ids = self._hide(rows.ids, unknown[:singles], hiding)
        for name, row_map in self.row_maps.items():
            members = self.members[name]
            if members[0] < singles:
                indices = ids.take(members, 1).ravel()
            else:
                bag = rows.bags[members[0] - singles]
                indices = self._hide(bag.values, unknown[members[0]], hiding)
                bags[name] = torch.from_numpy(bag.offsets[:-1])
            if hiding is not None:
                shares = 1 / np.maximum(self.counts.take(indices), 1).astype(np.float32)
                rarity[name] = torch.from_numpy(np.add.reduceat(shares, bags[name]) if name in bags else shares)
            for table, wanted in row_map.rows(indices).items():
                lookups[table] = Lookup(*map(torch.from_numpy, distinct(wanted, row_map.tables[table])))
        return Batch(
            lookups=lookups,
            bags=bags,
            items=torch.arange(len(ids)),
            buckets=[],
            shared=False,
            readout=torch.from_numpy(requests.end),
            candidates=torch.from_numpy(mask.cumsum().reshape(mask.shape) - 1),
            mask=torch.from_numpy(mask),
            labels=torch.from_numpy(requests.labels),
            numbers=torch.from_numpy(rows.numbers),
            rarity=rarity,
        )

    def _hide(self, indices: np.ndarray, unknown: np.ndarray, hiding: IdDropout | None) -> np.ndarray:
        if hiding is None or not hiding.rare:
            return indices
        return np.where(hiding.hides(indices, self.counts), unknown, indices)
