"""Fit a table's features to its training rows, and write all rows as shuffled blocks of indices."""

import tempfile
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from ...catalogue import Catalogue
from ...dataset import DataManifest, Report, Split, fingerprint_of
from ...errors import QuorankError
from ...features.buckets import fit_knots, normalised
from ...features.store import ColumnStore
from ...features.transformer import Transformer
from ...folders import checksums
from ...hashing import numbered
from ...jagged import Jagged, offsets_of
from ...requests import MAX_CANDIDATES
from ...schema import Field
from ...table.encoder import KEYS, history_files, indices_of, numeric_sources
from ...table.rows import Rows
from ...table.schema import CELL, Fitted, Schema
from ...transforms import LIST_FILE
from ..log.splitting import TEST, TRAIN, VALIDATION
from ..log.writing import Parts, write_sizes
from .leaks import leak_note

_CODES: dict[Split, int] = {"train": TRAIN, "validation": VALIDATION, "test": TEST}
_BLOCK_CELLS = 1 << 20
_KEEPS_SINGLETONS_UP_TO = 1_000_000


def write_table(folder: Path, schema: Schema, report: Report, options: dict[str, Any]) -> Report:
    """Complete a data set whose store is in `folder`."""
    for feature in schema.listed.features:
        schema.check(feature)
    with tempfile.TemporaryDirectory(prefix=".quorank-spill-", dir=options.get("spill") or folder.parent) as scratch:
        writer = _Writer(folder, schema.model_copy(update={"fitted": [], "edges": {}, "knots": {}}), Path(scratch))
        rows, warnings = writer.encode()
        requests, widest = writer.write_blocks(rows, options["seed"])
    (folder / LIST_FILE).write_text(schema.listed.text(), encoding="utf-8")
    notes = [note for note in report.notes if not note.startswith("warning")] + warnings
    counts = {"events": len(writer.split), "training_events": int(writer.training.sum())}
    report = report.model_copy(update={"requests": requests, "notes": notes, **counts})
    # The list is a copy for people, who may edit it.
    files = {name: checksum for name, checksum in checksums(folder).items() if name != LIST_FILE}
    DataManifest(
        fingerprint=fingerprint_of(files, writer.schema.model_dump(mode="json")),
        files=files,
        fields=list(writer.catalogue.fields.values()),
        category=None,
        logged=False,
        dates=False,
        ancestors=[],
        options=dict[str, object](options, spill=None),
        sources=[],
        most_candidates=widest,
        report=report,
        table=writer.schema,
    ).write(folder)
    return report


class _Writer:
    def __init__(self, folder: Path, schema: Schema, scratch: Path) -> None:
        self.folder, self.schema, self.scratch, self.store = folder, schema, scratch, ColumnStore(folder)
        self.catalogue = Catalogue(folder, [])
        self.split, self.labels = self.store.read("split"), self.store.read("label")
        self.training = self.split == TRAIN
        known = self.labels[self.training]
        if len(known) < 2 or known.min() == known.max():
            raise QuorankError(f"the {len(known):,} training rows do not have two different labels; give more rows")
        schema.target = schema.target.model_copy(update={"mean": float(known.mean()), "std": float(known.std())})
        self.column = lru_cache(maxsize=4)(partial(self.store.column, schema))
        self.transformer = Transformer(schema, self.column, self.training)

    def _matrix(self, name: str, width: int, dtype: type) -> np.ndarray:
        """[rows, width] on disk, a column after another."""
        shape = len(self.split), width
        return np.memmap(self.scratch / name, dtype, "w+", shape=shape, order="F") if width else np.zeros(shape, dtype)

    def encode(self) -> tuple[Rows, list[str]]:
        schema, multis = self.schema, self.schema.named("multi")
        features = {f.name: f for f in [*schema.column_features, *schema.listed.features]}
        if not features:
            raise QuorankError("the table has no column to learn from; give the roles of some with --roles")
        own = {feature.name for feature in schema.column_features}
        ids = self._matrix("ids", len(features) - len(multis), np.int32)
        bags, keys, counts, warnings = [], [], [], []
        for place, feature in enumerate(sorted(features.values(), key=lambda f: f.name in multis)):
            found, multi = self.transformer.keys(feature), feature.name in multis
            seen = found.values[self.training[found.row_of_value]] if multi else found[self.training]
            known, times = np.unique(seen, return_counts=True)
            kept = times > (len(known) > _KEEPS_SINGLETONS_UP_TO)
            fitted = Fitted(
                feature=feature,
                first=sum(map(len, keys)),
                size=1 + int(kept.sum()),
                multi=multi,
                derived=feature.name not in own and not feature.statistic,
            )
            if fitted.first + fitted.size >= 2**31:
                raise QuorankError("the features have over 2^31 values in all; leave some out")
            schema.fitted.append(fitted)
            keys.append(np.insert(known[kept], 0, 0))
            # Hidden and unseen values train the unknown one about as often as rare ones occur.
            counts.append(np.insert(times[kept], 0, (times == 1).sum()))
            indices = indices_of(found, keys[-1], fitted)
            if multi:
                bags.append(indices)
                whole_bags = numbered(np.add.reduceat(found.values, found.offsets[:-1]))[0]
                warnings += leak_note(feature.source, whole_bags, self.labels, self.training)
                continue
            ids[:, place] = indices
            if feature.name in own:
                warnings += leak_note(feature.source, indices - fitted.first, self.labels, self.training)
        self.catalogue.add(Field(name=CELL, owner="item", kind="id"), np.concatenate(counts), None)
        np.save(self.catalogue.folder / KEYS, np.concatenate(keys))
        self._write_history()
        return Rows(ids, self._numbers(), bags), warnings

    def _numbers(self) -> np.ndarray:
        sources = numeric_sources(self.schema)
        numbers = self._matrix("numbers", len(sources), np.float32)
        for place, (name, feature) in enumerate(sources.items()):
            values = self.transformer.numbers(feature)
            self.schema.knots[name] = fit_knots(values[self.training])
            numbers[:, place] = normalised(values, self.schema.knots[name])
        return numbers

    def _write_history(self) -> None:
        if files := history_files(self.schema):
            order = np.argsort(self.column(str(self.schema.time)), kind="stable")
            for name, file in files.items():
                np.save(self.catalogue.folder / file, self.column(name)[order])

    def write_blocks(self, rows: Rows, seed: int) -> tuple[dict[Split, int], int]:
        request, rng = self.store.read("request"), np.random.default_rng(seed)
        parts: dict[Split, Parts] = {split: Parts(self.folder, split) for split in get_args(Split)}
        widest = 1
        per_block = max(_BLOCK_CELLS // len(self.schema.fitted), 1)
        for split, code in _CODES.items():
            chosen = np.flatnonzero(self.split == code)
            number, count = numbered(request[chosen].astype(np.uint64))
            number = rng.permutation(count)[number]
            members = Jagged.from_lengths(chosen[np.argsort(number, kind="stable")], np.bincount(number))
            if (widest := max(widest, int(members.lengths.max(initial=1)))) > MAX_CANDIDATES:
                raise QuorankError(f"a group has {widest:,} rows; the limit is {MAX_CANDIDATES:,}")
            cuts = np.flatnonzero(np.diff(members.offsets[:-1] // per_block)) + 1
            for requests in filter(len, np.split(np.arange(count), cuts)):
                block = members.take(requests)
                first = np.zeros(len(block.values), bool)
                first[offsets_of(block.lengths)[:-1]] = True
                chosen_rows = Rows(
                    rows.ids[block.values], rows.numbers[block.values], [b.take(block.values) for b in rows.bags]
                )
                columns = chosen_rows.to_arrow() | {"label": self.labels[block.values], "first": first}
                parts[split].add(pa.table(columns), len(requests))
        return write_sizes(self.folder, parts), widest
