"""Batches padded to a few fixed shapes, so that one compiled graph serves nearly every step.

Padding is outside the mask, and so changes neither the loss nor a gradient.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .batch import Batch, Bucket, CandidateRows, Lookup, SharedNegatives
from .collate import Field

Sizes = dict[str, int]
"""The lengths of a batch's axes: one for each scope, for the ids of each multi-valued field, and for the `AXES`."""
AXES = WIDTH, SEQUENCES, LENGTH, NEGATIVES = "width", "sequences", "length", "negatives"
_HEADROOM, _MULTIPLE = 1.1, 8


def _padded(tensor: Tensor, *sizes: int, value: float = 0) -> Tensor:
    """Pad the leading axes. Even a tensor that is not lengthened comes back with a layout of its own."""
    after = [size - own for size, own in zip(sizes, tensor.shape, strict=False)] + [0] * (tensor.dim() - len(sizes))
    return functional.pad(tensor, [amount for own in reversed(after) for amount in (0, own)], value=value).contiguous()


class FixedShapes:
    """This pads each batch to the usual sizes, or to the least of twice, four times and so on that holds it.

    A shape depends on its own batch alone, so a resumed run rounds as a straight one does.
    """

    def __init__(self, fields: Sequence[Field], limits: Sizes, usual: Sequence[Batch]) -> None:
        """`limits` has the lengths that an axis never passes, and `usual` some batches of one bucket each."""
        self._fields, self._limits = fields, limits
        self._scopes = {field.features[0].vector_key: field.features[0].scope for field in fields}
        measured = [self._measured(batch) for batch in usual]
        self._usual = {axis: _HEADROOM * max(1, *(own[axis] for own in measured)) for axis in measured[0]}

    def _measured(self, batch: Batch) -> Sizes:
        requests, width = batch.mask.shape
        sequences, length = batch.buckets[0].items.shape if batch.buckets else (0, 0)
        sizes = {"item": len(batch.items), "request": requests, "event": 0, "candidate": 0, WIDTH: width}
        sizes |= {SEQUENCES: sequences, LENGTH: length, NEGATIVES: len(batch.negatives.items) if batch.negatives else 0}
        sizes |= {"candidate": len(batch.rows.items)} if batch.rows else {}
        for field in self._fields:
            ids = len(batch.lookups[next(iter(field.row_map.tables))].inverse)
            if field.name in batch.bags:
                sizes[f"{field.name} ids"], ids = ids, len(batch.bags[field.name])
            if field.features[0].scope == "event":
                sizes["event"] = ids
        return sizes

    def _sizes(self, batch: Batch) -> Sizes:
        needed = self._measured(batch)
        growth = {axis: max(size / self._usual[axis], 1) for axis, size in needed.items()}
        # One long list or history says nothing of the other axes, which grow together.
        scales = {axis: 4 ** math.ceil(math.log(growth.pop(axis), 4)) for axis in (WIDTH, LENGTH)}
        scales |= dict.fromkeys(growth, 2 ** math.ceil(math.log2(max(growth.values()))))
        sizes = {}
        for axis, usual in self._usual.items():
            size = max(min(math.ceil(scales[axis] * usual), self._limits.get(axis, math.inf)), needed[axis])
            # A spare row takes the spare ids of a multi-valued field into its bag.
            sizes[axis] = int(size if axis in (WIDTH, LENGTH) else (size // _MULTIPLE + 1) * _MULTIPLE)
        return sizes | {"user": sizes["request"]}

    def __call__(self, batch: Batch) -> Batch:
        """Pad a batch of at most one bucket. Its lookups' rows stay as they are."""
        sizes = self._sizes(batch)
        requests, width = sizes["request"], sizes[WIDTH]
        lookups, bags, rarity = self._padded_fields(batch, sizes)
        buckets, readout = self._padded_sequences(batch, sizes)
        rows, negatives = batch.rows, batch.negatives
        if rows is not None:
            each = (_padded(part, sizes["candidate"]) for part in (rows.requests, rows.items))
            rows = CandidateRows(_padded(rows.indices, requests, width), *each)
        if negatives is not None:
            negatives = SharedNegatives(
                _padded(negatives.items, sizes[NEGATIVES]),
                _padded(negatives.log_chances, sizes[NEGATIVES], value=math.inf),
                _padded(negatives.avoided, requests, sizes[NEGATIVES], value=True),
            )
        return Batch(
            lookups=lookups,
            bags=bags,
            numbers={key: _padded(own, sizes[self._scopes.get(key, key)]) for key, own in batch.numbers.items()},
            items=_padded(batch.items, sizes["item"]),
            buckets=buckets,
            shared=batch.shared,
            readout=_padded(readout, requests),
            candidates=_padded(batch.candidates, requests, width),
            mask=_padded(batch.mask, requests, width),
            labels=_padded(batch.labels, requests, width),
            rows=rows,
            targets={key: _padded(own, requests, width) for key, own in (batch.targets or {}).items()},
            rarity=rarity,
            negatives=negatives,
        )

    def _padded_fields(
        self, batch: Batch, sizes: Sizes
    ) -> tuple[dict[str, Lookup], dict[str, Tensor], dict[str, Tensor]]:
        lookups, bags, rarity = {}, {}, {}
        for name, features, _, row_map in self._fields:
            cells = sizes[features[0].scope] * len(features)
            for table in row_map.tables:
                lookup = batch.lookups[table]
                lookups[table] = lookup._replace(inverse=_padded(lookup.inverse, sizes.get(f"{name} ids", cells)))
                if name in batch.bags:
                    bags[name] = _padded(batch.bags[name], cells, value=len(lookup.inverse))
            if batch.rarity and name in batch.rarity:
                rarity[name] = _padded(batch.rarity[name], cells)
        return lookups, bags, rarity

    def _padded_sequences(self, batch: Batch, sizes: Sizes) -> tuple[list[Bucket], Tensor]:
        """A model with histories always gets one bucket, even if no request has any."""
        scopes = {field.features[0].scope for field in self._fields}
        if "item" not in scopes:
            return [], batch.readout
        nothing = batch.readout.new_zeros(0, 1)
        empty = Bucket(nothing, nothing[:, 0], nothing[:, 0], nothing if "event" in scopes else None)
        (bucket,), shape = batch.buckets or [empty], (sizes[SEQUENCES], sizes[LENGTH])
        before, after = (bucket.items.shape[1], shape[1]) if batch.shared else (1, 1)
        sequence, position = batch.readout // before, batch.readout % before
        readout = torch.where(sequence < len(bucket.items), sequence, shape[0]) * after + position
        padded = Bucket(
            _padded(bucket.items, *shape),
            _padded(bucket.lengths, shape[0], value=1),
            _padded(bucket.targets, shape[0]),
            None if bucket.events is None else _padded(bucket.events, *shape),
        )
        return [padded], readout


def padded_values(values: Mapping[str, Tensor], batch: Batch, table_rows: Mapping[str, int]) -> dict[str, Tensor]:
    """Pad what the tables gave for a padded batch to the most rows that it could have read."""
    return {name: _padded(own, min(table_rows[name], len(batch.lookups[name].inverse))) for name, own in values.items()}
