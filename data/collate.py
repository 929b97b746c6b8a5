"""From requests to a batch: each distinct id once, split into table rows, and sequences bucketed by length."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from .assignment import RowMap
from .batch import Batch, Bucket, Lookup
from .catalogue import Catalogue
from .hashing import distinct, key_of, uniforms
from .jagged import Jagged
from .loading.sampler import PADDING
from .requests import Requests
from .schema import ITEM, POPULARITY, USER
from .vocabulary import UNKNOWN

_MAX_BUCKETS = 4
_PASS_COST, _STEP_COST = 1024, 16
"""What one more bucket costs, in padded positions: a pass of the encoder, and each step of a recurrence."""


@dataclass(frozen=True)
class IdDropout:
    """Training hides some of what it knows, so that the fallbacks learn. No choice depends on the rank."""

    key: int
    rare: float
    history: float

    def hides(self, indices: np.ndarray, counts: np.ndarray, *field: str) -> np.ndarray:
        """An id with n training events is hidden with probability rare / (rare + n)."""
        chance = uniforms(key_of(self.key, *field), indices.astype(np.int64).ravel()).reshape(indices.shape)
        return chance * (self.rare + counts.take(indices)) < self.rare


@dataclass(frozen=True)
class Collator:
    catalogue: Catalogue
    row_maps: dict[str, RowMap]
    """By field. Other fields of the catalogue are not used."""

    def __call__(self, requests: Requests, shared: bool = False, hiding: IdDropout | None = None) -> Batch:
        mask = requests.candidates != PADDING
        events = requests.sequences.values
        mentioned = np.concatenate([[UNKNOWN], events, np.maximum(requests.candidates, UNKNOWN).ravel()])
        items, places = distinct(mentioned, self.catalogue.fields[ITEM].size)
        sequences = Jagged(places[1 : 1 + len(events)], requests.sequences.offsets)

        users, end = requests.user, requests.end
        if hiding is not None and hiding.history:
            key, identity = key_of(hiding.key, "history"), users.astype(np.int64)
            end = np.where(uniforms(key, (identity << 32) + requests.past_events) < hiding.history, 0, end)
            users = np.where(uniforms(key, identity) < hiding.history, UNKNOWN, users)

        lookups, bags = self.lookups({ITEM: items, USER: users}, requests.context, hiding)
        buckets, readout = _bucket(sequences, requests.sequence, end, shared)
        return Batch(
            lookups=lookups,
            bags=bags,
            items=torch.from_numpy(items),
            buckets=buckets,
            shared=shared,
            readout=torch.from_numpy(readout),
            candidates=torch.from_numpy(places[1 + len(events) :].reshape(mask.shape)),
            mask=torch.from_numpy(mask),
            labels=torch.from_numpy(requests.labels.astype(np.float32)),
        )

    def _hide(self, name: str, indices: np.ndarray, hiding: IdDropout | None) -> np.ndarray:
        if hiding is None or not hiding.rare:
            return indices
        return np.where(hiding.hides(indices, self.catalogue.counts(name), name), UNKNOWN, indices)

    def lookups(
        self, owners: dict[str, np.ndarray], context: dict[str, Jagged], hiding: IdDropout | None = None
    ) -> tuple[dict[str, Lookup], dict[str, torch.Tensor]]:
        lookups, bags = {}, {}
        for name, row_map in self.row_maps.items():
            field = self.catalogue.fields[ITEM if name == POPULARITY else name]
            if field.owner != "context":
                cells = self.catalogue.cells(field.name, owners[field.owner])
            else:  # The events beside logged requests have no context.
                cells = context[name] if name in context else Jagged.singles(np.full(len(owners[USER]), UNKNOWN))
            if field.kind == "multi":
                bags[name] = torch.from_numpy(cells.offsets[:-1])
            for table, rows in row_map.rows(self._hide(field.name, cells.values, hiding)).items():
                # `distinct` also refuses a row outside its table, which a fused kernel would read as row 0.
                lookups[table] = Lookup(*map(torch.from_numpy, distinct(rows, row_map.tables[table])))
        return lookups, bags


def _cuts(lengths: np.ndarray) -> list[int]:
    """Greedily split descending lengths where that saves the most padding."""
    cuts = [0, len(lengths)]
    while len(cuts) <= _MAX_BUCKETS and len(lengths):
        savings = np.concatenate([(lengths[a] - lengths[a:b]) * np.arange(b - a, 0, -1) for a, b in pairwise(cuts)])
        savings -= _PASS_COST + _STEP_COST * lengths
        if savings.max() < 0:
            break
        cuts = sorted([*cuts, int(savings.argmax())])
    return cuts


def _bucket(sequences: Jagged, sequence: np.ndarray, end: np.ndarray, shared: bool) -> tuple[list[Bucket], np.ndarray]:
    lengths = sequences.lengths
    if len(lengths) == len(end) == 1 and lengths[0] and not shared:  # A server's lone request has nothing to sort.
        return [Bucket(*map(torch.from_numpy, (sequences.values[None], lengths, sequence)))], (end == 0).astype(
            np.int64
        )
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    target_of = np.zeros(len(sequences), np.int64)
    target_of[sequence] = np.arange(len(sequence))
    first_state = np.zeros(len(sequences), np.int64)
    buckets, states = [], 0
    for start, stop in pairwise(_cuts(lengths[order])):
        members = order[start:stop]
        if len(members):
            padded = sequences.take(members).padded(0)
            buckets.append(Bucket(*map(torch.from_numpy, (padded, lengths[members], target_of[members]))))
            stride = padded.shape[1] if shared else 1
            first_state[members] = states + stride * np.arange(len(members))
            states += stride * len(members)
    return buckets, np.where(end > 0, first_state[sequence] + (end - 1 if shared else 0), states)
