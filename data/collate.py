"""From requests to a batch on a device: each distinct id once, with its features, split into table rows.

The host waits for the device twice in a batch: for the number of distinct items, and for those of distinct rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import hashing
from .assignment import RowMap
from .batch import Batch, CandidateRows, Lookup, SharedNegatives
from .buckets import bucketed
from .catalogue import Catalogue
from .devices import CPU, read_counts, resident, send
from .hashing import key_of
from .integer_ops import Distinct, distinct, gather, ranges, uniforms
from .jagged import Jagged
from .requests import NUMBERS, PADDING, STATISTICS, TARGETS, Requests, Values
from .schema import ITEM, Feature, Scope
from .vocabulary import UNKNOWN

_HIDDEN_BESIDE_VECTORS = 0.25
"""Where items have vectors, training hides at least this share of their ids, however frequent.

Hiding rare ids alone never shows the model a popular item by its vector, so it could not tell which new items will be.
"""


@dataclass(frozen=True)
class IdDropout:
    """Training replaces some ids and histories by the unknown, so that the fallbacks learn. Ranks all choose alike."""

    key: int
    rare: float
    history: float
    shown: bool = False
    """Whether an id is rare by how often it was shown, and not by its events."""

    def drops(self, indices: Tensor, counts: Tensor, field: str, least: float = 0) -> Tensor:
        """Choose the ids to drop. One with n training events goes with probability rare / (rare + n), or `least`."""
        chance = uniforms(key_of(self.key, field), indices.long())
        dropped = chance * (gather(counts, indices).double() + self.rare) < self.rare
        return dropped | (chance < least) if least else dropped

    def users_and_ends(self, requests: Requests) -> tuple[np.ndarray, np.ndarray]:
        """Return the requests' users and history lengths, with a few of each dropped."""
        key, users = key_of(self.key, "history"), requests.user.astype(np.int64)
        end = np.where(hashing.uniforms(key, (users << 32) + requests.past_events) < self.history, 0, requests.end)
        return np.where(hashing.uniforms(key, users) < self.history, UNKNOWN, requests.user), end


class Field(NamedTuple):
    """A field is one feature, or several packed ones, whose ids are looked up in the same embedding tables."""

    name: str
    features: Sequence[Feature]
    columns: Sequence[int]
    """Where packed features are in their matrix."""
    row_map: RowMap


class Embeddable(NamedTuple):
    """These are the parts of a batch that become vectors. `Batch` describes each."""

    lookups: dict[str, Lookup]
    bags: dict[str, Tensor]
    numbers: dict[str, Tensor]
    rarity: dict[str, Tensor]


class Cells(NamedTuple):
    """These are a feature's indices on the device, with the offset of each cell if it may hold several."""

    ids: Tensor
    offsets: Tensor | None = None


Sent = dict[str, Any]
"""`Values` on the device, with `Cells` in place of jagged arrays."""


class Collator:
    """A collator makes batches for a model that has the given fields."""

    def __init__(
        self,
        catalogue: Catalogue,
        fields: Sequence[Field],
        candidate_rows: bool,
        statistics: bool = False,
        device: torch.device = CPU,
        ranks: int = 1,
    ) -> None:
        """Each lookup's rows are grouped by which of `ranks` ranks would hold them, were the table sharded."""
        self.catalogue, self.fields, self.device = catalogue, fields, device
        self._candidate_rows, self._statistics, self._ranks = candidate_rows, statistics, ranks
        self._features: dict[Scope, dict[str, Feature]] = {}
        for field in fields:
            self._features.setdefault(field.features[0].scope, {}).update({f.name: f for f in field.features})
        has_vectors = any(feature.width for feature in self._features.get("item", {}).values())
        self._least_hidden = {ITEM: _HIDDEN_BESIDE_VECTORS} if has_vectors else {}
        self._resident: dict[int, tuple[np.ndarray, Tensor]] = {}
        self._packed = {
            field.name: resident(np.array([field.columns, [feature.first for feature in field.features]]), device)
            for field in fields
            if field.columns
        }

    def __call__(
        self,
        requests: Requests,
        shared: bool = False,
        dropout: IdDropout | None = None,
        look_up_items: bool = True,
        candidates: Tensor | None = None,
        negatives: SharedNegatives | None = None,
        one_bucket: bool = False,
    ) -> Batch:
        """Collate requests. A caller that has the items' vectors already can leave their lookups out.

        `candidates` that were drawn on the device, each list with its positive first, replace the requests' own.
        The items of `negatives` are vocabulary indices.
        """
        device, listed = self.device, requests.candidates != PADDING
        if candidates is None:
            candidates, labels = send(requests.candidates, device), send(requests.labels, device)
        else:
            listed, labels = np.ones(candidates.shape, bool), torch.zeros_like(candidates, dtype=torch.int8)
            labels[:, 0] = 1
        users, end = requests.user, requests.end
        if dropout is not None and dropout.history and "item" in self._features:
            users, end = dropout.users_and_ends(requests)

        events = send(requests.sequences.values if "item" in self._features else users[:0], device)
        mentioned = [events.new_full((1,), UNKNOWN), events, candidates.clamp(min=UNKNOWN).flatten()]
        mentioned += [negatives.items] if negatives else []
        found = self._distinct_items(torch.cat(mentioned))
        _, events, indices, *drawn = found.inverse.split([len(part) for part in mentioned])
        items, values = self._gathered(found, send(users, device), look_up_items)
        values |= {scope: self._sent(own) for scope, own in requests.features.items()}
        lookups, bags, numbers, rarity = self._embeddable(values, dropout)

        buckets, readout = [], np.zeros(len(requests), np.int64)
        if "item" in self._features:
            buckets, readout = bucketed(requests, end, events, shared, "event" in self._features, one_bucket)
        own, indices = values.get("candidate", {}), indices.view_as(candidates)
        if self._statistics:
            numbers["candidate"] = torch.cat([own[key] for key in (NUMBERS, STATISTICS) if key in own], 1)
        targets = requests.features.get("candidate", {})
        return Batch(
            lookups=lookups,
            bags=bags,
            numbers=numbers,
            items=items,
            buckets=buckets,
            shared=shared,
            readout=send(readout, device),
            candidates=indices,
            mask=candidates != PADDING,
            labels=labels,
            rows=_candidate_rows(listed, indices) if self._candidate_rows else None,
            targets={key: send(_padded(targets[key], listed), device) for key in TARGETS if key in targets},
            rarity=rarity,
            negatives=negatives and negatives._replace(items=drawn[0]),
        )

    def of_items(self, items: np.ndarray, dropout: IdDropout | None = None) -> Embeddable:
        """Collate only what the vectors of these items are made of."""
        given = send(items.astype(np.int64), self.device)
        _, values = self._gathered(Distinct(given, given, given.new_full((1,), len(items))), None, True)
        return self._embeddable(values, dropout)

    def _on_device(self, array: np.ndarray) -> Tensor:
        """Return the device's copy of one of the catalogue's arrays, or of a row assignment."""
        if id(array) not in self._resident:
            self._resident[id(array)] = array, resident(array, self.device)
        return self._resident[id(array)][1]

    def _stored(self, feature: Feature, part: str) -> Tensor:
        return self._on_device(self.catalogue.array(f"{feature.name}.{part}"))

    def _distinct_items(self, mentioned: Tensor) -> Distinct:
        if "item" in self._features:
            return distinct(mentioned, self.catalogue.features[ITEM].size)
        zeros = torch.zeros_like(mentioned, dtype=torch.int64)
        return Distinct(zeros[:1], zeros, zeros[:1] + 1)

    def _gathered(self, items: Distinct, users: Tensor | None, of_items: bool) -> tuple[Tensor, dict[Scope, Sent]]:
        """Return the distinct items, and their and the users' features."""
        owners: dict[Scope, Tensor] = {"item": items.values} if of_items else {}
        owners |= {} if users is None else {"user": users}
        features = [feature for scope in owners for feature in self._features.get(scope, {}).values()]
        spans = {}
        for feature in features:
            if feature.multi:
                offsets, own = self._stored(feature, "offsets"), owners[feature.scope]
                starts = gather(offsets, own)
                lengths = gather(offsets, own + 1) - starts
                if feature.scope == "item":
                    lengths *= torch.arange(len(own), device=self.device) < items.counts
                spans[feature.name] = starts, lengths
        (count,), *totals = read_counts([items.counts, *(lengths.sum(0, True) for _, lengths in spans.values())])
        total_of = {name: total for name, (total,) in zip(spans, totals, strict=True)}

        values: dict[Scope, Sent] = {}
        for feature in features:
            own = owners[feature.scope][: count if feature.scope == "item" else None]
            sent = values.setdefault(feature.scope, {})
            if feature.kind == "id":
                sent[feature.name] = Cells(own)
            elif feature.multi:
                starts, lengths = (part[: len(own)] for part in spans[feature.name])
                ids = gather(self._stored(feature, "values"), ranges(starts, lengths, total_of[feature.name]))
                sent[feature.name] = Cells(ids, lengths.cumsum(0) - lengths)
            else:
                sent[feature.name] = Cells(gather(self._stored(feature, "values"), own))
            if feature.numbers:
                numbers = gather(self._stored(feature, "numbers"), own)
                sent[NUMBERS] = torch.cat([sent[NUMBERS], numbers], 1) if NUMBERS in sent else numbers
            if feature.width:
                sent[feature.vector_key] = gather(self._on_device(self.catalogue.array(feature.vector_key)), own)
        return items.values[:count], values

    def _sent(self, values: Values) -> Sent:
        return {
            key: Cells(send(own.values, self.device), send(own.offsets[:-1], self.device))
            if isinstance(own, Jagged)
            else send(own, self.device)
            for key, own in values.items()
            if key not in TARGETS
        }

    def _embeddable(self, values: Mapping[Scope, Sent], dropout: IdDropout | None) -> Embeddable:
        result, found = Embeddable({}, {}, {}, {}), dict[str, Distinct]()
        for name, (feature, *_), _, row_map in self.fields:
            if feature.scope not in values:
                continue
            cells, unknown = values[feature.scope][feature.key], feature.first
            if isinstance(cells, Cells):
                ids = cells.ids
            else:
                columns, unknown = self._packed[name]
                ids = cells.gather(1, columns.expand(len(cells), -1))
            if feature.width:
                result.numbers[feature.vector_key] = values[feature.scope][feature.vector_key]
            if feature.multi:
                assert isinstance(cells, Cells) and cells.offsets is not None
                result.bags[name] = cells.offsets
            if dropout is not None and dropout.rare:
                counts = self._on_device(self.catalogue.counts(feature.field, dropout.shown))
                dropped = dropout.drops(ids, counts, feature.field, self._least_hidden.get(feature.field, 0))
                ids = torch.where(dropped, unknown, ids)
            ids = ids.flatten()
            if dropout is not None and feature.transform:
                shares = 1 / gather(self._on_device(self.catalogue.counts(feature.field)), ids).clamp(min=1).float()
                result.rarity[name] = _bag_sums(shares, result.bags[name]) if feature.multi else shares
            for table, rows in row_map.split(*gather(self._on_device(row_map.assignment), ids).unbind(1)).items():
                found[table] = distinct(rows.contiguous(), row_map.tables[table], self._ranks)
        for (table, own), counts in zip(
            found.items(), read_counts([own.counts for own in found.values()]), strict=True
        ):
            result.lookups[table] = Lookup(own.values[: sum(counts)], own.inverse, counts)
        for scope, features in values.items():
            if NUMBERS in features:
                result.numbers[scope] = features[NUMBERS]
        return result


def _bag_sums(values: Tensor, offsets: Tensor) -> Tensor:
    every = torch.arange(len(values), device=values.device)
    return torch.nn.functional.embedding_bag(every, values[:, None], offsets, mode="sum")[:, 0]


def _padded(rows: np.ndarray, mask: np.ndarray) -> np.ndarray:
    padded = np.zeros((*mask.shape, rows.shape[1]), rows.dtype)
    padded[mask] = rows
    return padded


def _candidate_rows(listed: np.ndarray, candidates: Tensor) -> CandidateRows:
    indices = send(listed.cumsum().reshape(listed.shape) - 1, candidates.device)
    places = send(np.flatnonzero(listed), candidates.device)
    return CandidateRows(indices, places // listed.shape[1], gather(candidates.flatten(), places))
