"""Fit a table's features to its training rows, and write all rows as shuffled blocks of indices."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...arrays import reserved_matrix
from ...catalogue import Catalogue
from ...dataset import SINCE, TEST, TRAIN, UNUSED, VALIDATION, Dataset, Report, Split
from ...drafts import spill_folder
from ...errors import QuorankError
from ...features.buckets import fit_knots, normalised
from ...features.packed import KEYS, history_arrays, indices_of
from ...features.store import ColumnStore
from ...features.targets import label_moments, position_shares, require_some_weight, target_values
from ...features.transformer import Transformer
from ...hashing import numbered
from ...jagged import Jagged
from ...requests import MAX_CANDIDATES, NUMBERS, POSITION, WEIGHT, RequestSet, Values
from ...schema import PACKED, Feature, Objective, Role, Schema
from ...transforms import LIST_FILE, Transform
from ..parts import BlockWriter, write_manifest
from .leaks import leak_note

_CODES: dict[Split, int] = {"train": TRAIN, "validation": VALIDATION, "test": TEST}
_BLOCK_CELLS = 1 << 20
_KEEPS_SINGLETONS_UP_TO = 1_000_000


def write_table(
    folder: Path, schema: Schema, report: Report, options: dict[str, Any], earlier: Dataset | None = None
) -> Report:
    """Complete a data set whose store is in `folder`.

    It keeps the buckets, scales and values of any `earlier` data, so that a run can go on from one of that data.
    """
    for transform in schema.listed.features:
        _check(transform, schema)
    with spill_folder(folder, options.get("spill")) as scratch:
        edges = dict(earlier.schema.edges) if earlier else {}
        writer = _Writer(folder, schema.model_copy(update={"features": [], "edges": edges}), scratch, earlier)
        values, warnings = writer.encode()
        requests, widest = writer.write_blocks(values, options["seed"])
    (folder / LIST_FILE).write_text(schema.listed.text(), encoding="utf-8")
    if unused := int(np.count_nonzero(writer.split == UNUSED)):
        warnings.append(f"warning: {unused:,} kept rows are in no split, since their group began in an earlier one")
    notes = [note for note in report.notes if not note.startswith("warning")] + warnings
    counts = {
        "rows_kept": len(writer.split),
        "events": len(writer.split),
        "training_events": int(writer.training.sum()),
    }
    report = report.model_copy(update={"requests": requests, "notes": notes, **counts})
    write_manifest(
        folder, writer.schema, earlier, options=options | {"spill": None}, most_candidates=widest, report=report
    )
    return report


def _check(transform: Transform, schema: Schema) -> None:
    def require(name: str | None, *roles: Role) -> None:
        if name and (role := schema.column(name).role) not in roles:
            raise QuorankError(f"feature {transform.name}: column {name!r} is {role}, not {' or '.join(roles)}")

    for leaf in transform.leaves():
        require(leaf.by, "categorical")
        if leaf.statistic and (schema.time is None or schema.split not in ("time", "none")):
            raise QuorankError(f"feature {transform.name} needs a time column and --split time, or it would leak")
        if leaf.statistic == "rate" and schema.groups_span_time:
            raise QuorankError(f"feature {transform.name} would leak: a group's later rows would show its labels")
        if leaf.part and not schema.column(str(leaf.column)).dates:
            raise QuorankError(f"feature {transform.name}: column {leaf.column!r} does not hold dates")
        if leaf.statistic == "distinct" or not (leaf.buckets or leaf.part):
            require(leaf.column, "categorical")
        else:
            require(leaf.column, "numeric", "time")


def _fitted(objective: Objective, labels: np.ndarray, weights: np.ndarray) -> Objective:
    rows = ~np.isnan(labels) & (weights > 0)
    if len(known := labels[rows]) < 2 or known.min() == known.max():
        raise QuorankError(
            f"the {len(known):,} training rows do not have two different labels in {objective.label!r}; give more rows"
        )
    return objective.model_copy(update=label_moments(known, weights[rows]))


def _with_earlier_keys(keys: np.ndarray, earlier: Dataset, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Add a feature's earlier keys to its sorted `keys`. Also return the generation in which each first came."""
    feature = earlier.schema.feature(name)
    own = slice(feature.first + 1, feature.first + feature.size)
    before = earlier.catalogue.array(KEYS)[own]
    keys = np.union1d(before, keys)
    since = np.full(len(keys), earlier.generation + 1, np.int32)
    since[keys.searchsorted(before)] = earlier.values_since()[own]
    return keys, since


class _Writer:
    def __init__(self, folder: Path, schema: Schema, scratch: Path, earlier: Dataset | None) -> None:
        self.earlier = earlier
        self.folder, self.schema, self.scratch, self.store = folder, schema, scratch, ColumnStore(folder)
        self.split, self.labels = self.store.read("split"), self.store.read("label")
        self.training = self.split == TRAIN
        further = [self.store.read(f"label{number}") for number in range(1, len(schema.objectives))]
        weights, positions = (
            self.store.read(ours) if name else None
            for ours, name in ((WEIGHT, schema.weight), (POSITION, schema.position))
        )
        if weights is not None:
            weights = weights / require_some_weight(weights[self.training].mean())
        counted = np.ones(self.training.sum()) if weights is None else weights[self.training]
        if earlier is None:
            pairs = zip(schema.objectives, [self.labels, *further], strict=True)
            schema.objectives = [_fitted(objective, labels[self.training], counted) for objective, labels in pairs]
        if positions is not None:
            schema.position_shares = position_shares(positions[self.training])
        self.targets = target_values(further, weights, positions)
        self.column = lru_cache(maxsize=4)(partial(self.store.column, schema))
        self.transformer = Transformer(schema, self.column, self.training)

    def _matrix(self, name: str, width: int, dtype: type) -> np.ndarray:
        """[rows, width] on disk, a column after another."""
        return reserved_matrix(self.scratch / name, len(self.split), width, dtype)

    def encode(self) -> tuple[Values, list[str]]:
        schema, multis = self.schema, self.schema.named("multi")
        transforms = {t.name: t for t in [*schema.column_transforms, *schema.listed.features]}
        if not transforms:
            raise QuorankError("the table has no column to learn from; give the roles of some with --roles")
        own, singles = {transform.name for transform in schema.column_transforms}, len(transforms) - len(multis)
        values: Values = {PACKED: self._matrix("ids", singles, np.int32)} if singles else {}
        keys, counts, since, warnings, first = [], [], [], [], 0
        for number, transform in enumerate(sorted(transforms.values(), key=lambda t: t.name in multis)):
            found, multi = self.transformer.keys(transform), transform.name in multis
            seen = found.values[self.training[found.row_of_value]] if multi else found[self.training]
            known, times = np.unique(seen, return_counts=True)
            kept = times > (len(known) > _KEEPS_SINGLETONS_UP_TO)
            # Dropped and unseen values train the unknown one about as often as rare ones occur.
            own_keys, own_counts, rare = known[kept], times[kept], (times == 1).sum()
            if self.earlier:
                own_keys, own_since = _with_earlier_keys(own_keys, self.earlier, transform.name)
                at = indices_of(own_keys, np.insert(known, 0, 0), 0)
                own_counts = np.insert(times, 0, 0)[at]
                since.append(np.insert(own_since, 0, 0))
            feature = Feature(
                name=transform.name,
                scope="candidate",
                kind="multi" if multi else "numeric" if transform.buckets else "categorical",
                transform=transform,
                first=first,
                size=1 + len(own_keys),
                multi=multi,
                derived=transform.name not in own and not transform.statistic,
            )
            if (first := first + feature.size) >= 2**31:
                raise QuorankError("the features have over 2^31 values in all; leave some out")
            schema.features.append(feature)
            keys.append(np.insert(own_keys, 0, 0))
            counts.append(np.insert(own_counts, 0, rare))
            indices = indices_of(found, keys[-1], feature.first)
            if multi:
                values[feature.key] = indices
                whole_bags = numbered(np.add.reduceat(found.values, found.offsets[:-1]))[0]
                warnings += leak_note(transform.source, whole_bags, self.labels, self.training)
                continue
            values[PACKED][:, number] = indices
            if transform.name in own:
                warnings += leak_note(transform.source, indices - feature.first, self.labels, self.training)
        catalogue = Catalogue(self.folder, [])
        catalogue.save(f"{PACKED}.counts", np.concatenate(counts).astype(np.int64))
        catalogue.save(KEYS, np.concatenate(keys))
        if since:
            catalogue.save(f"{SINCE}.{PACKED}", np.concatenate(since))
        if arrays := history_arrays(schema):
            order = np.argsort(self.column(str(schema.time)), kind="stable")
            for column, name in arrays.items():
                catalogue.save(name, self.column(column)[order])
        return values | self._numbers() | self.targets, warnings

    def _numbers(self) -> Values:
        """Each numeric source gives one number, however many ways it is bucketed."""
        features, sources = self.schema.features, {}
        for index, feature in enumerate(features):
            if feature.kind == "numeric" and not feature.derived:
                sources.setdefault(feature.source, (index, feature.transform))
        if not sources:
            return {}
        numbers = self._matrix("numbers", len(sources), np.float32)
        for column, (index, transform) in enumerate(sources.values()):
            values = self.transformer.numbers(transform)
            fitted = self.earlier.schema.feature(transform.name).knots if self.earlier else None
            knots = fitted or fit_knots(values[self.training])
            features[index] = features[index].model_copy(update={"numbers": 1, "knots": knots})
            numbers[:, column] = normalised(values, knots)
        return {NUMBERS: numbers}

    def write_blocks(self, values: Values, seed: int) -> tuple[dict[Split, int], int]:
        request, rng = self.store.read("request"), np.random.default_rng(seed)
        blocks, widest = BlockWriter(self.folder), 1
        since = self.store.read(SINCE) if self.earlier else None
        per_block = max(_BLOCK_CELLS // len(self.schema.features), 1)
        for split, code in _CODES.items():
            chosen = np.flatnonzero(self.split == code)
            number, count = numbered(request[chosen].astype(np.uint64))
            number = rng.permutation(count)[number]
            members = Jagged.from_lengths(chosen[np.argsort(number, kind="stable")], np.bincount(number))
            if (widest := max(widest, int(members.lengths.max(initial=1)))) > MAX_CANDIDATES:
                raise QuorankError(f"a group has {widest:,} rows; the limit is {MAX_CANDIDATES:,}")
            cuts = np.flatnonzero(np.diff(members.offsets[:-1] // per_block)) + 1
            for requests in filter(len, np.split(np.arange(count), cuts)):
                rows = members.take(requests)
                # `take` would first copy a whole matrix into the order of rows.
                own = {
                    key: v.take(rows.values) if isinstance(v, Jagged) else v[rows.values] for key, v in values.items()
                }
                block = RequestSet.without_history(rows.lengths, self.labels[rows.values], own).to_arrow()
                if since is not None and code == TRAIN:
                    block = block.append_column(SINCE, pa.array([since[rows.values[rows.offsets[:-1]]]]))
                blocks.add(split, block, len(rows))
        return blocks.close(), widest
