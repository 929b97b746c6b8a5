"""`quorank prepare`: from an interaction log to a prepared data set."""

import hashlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..catalogue import Catalogue
from ..dataset import DataManifest, Report
from ..errors import QuorankError
from ..fields import ITEM, USER, Field, Owner
from ..folders import checksums, publishing, require_unused
from ..jagged import Jagged
from ..pools import Pools
from ..sampler import SOURCES, Sampler
from ..source import Source
from .attributes import AttributeFile, Feature, add_field
from .settings import PrepareSettings
from .splitting import TRAIN, Splitter, block_size, whole_users
from .staging import StagedLog, connect
from .writing import SplitWriter

_DEFAULT_CATEGORY = "categories"


def prepare(log: str | Path, out: str | Path, settings: PrepareSettings | None = None) -> Report:
    """Prepare `log` into the new folder `out`, which appears only when it is complete."""
    out, settings = Path(out), settings or PrepareSettings()
    require_unused(out)
    preparation = Preparation(log, settings)
    with publishing(out) as draft:
        spill = settings.spill or draft.parent
        spill.mkdir(parents=True, exist_ok=True)
        try:
            with (
                tempfile.TemporaryDirectory(prefix=".quorank-spill-", dir=spill) as scratch,
                connect(Path(scratch), settings.memory_limit) as db,
            ):
                return preparation.run(db, Path(scratch) / "events.parquet", draft)
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            cause = str(error).splitlines()[0]
            raise QuorankError(f"{cause}; raise --memory-limit or give --spill a folder with more room") from error


class Preparation:
    """Checks every file and column when it is made, before any work."""

    def __init__(self, log: str | Path, settings: PrepareSettings) -> None:
        self.settings = settings
        self.log = Source(log, [settings.user, settings.item, settings.time], settings)
        for role in ("user", "item", "time"):
            self.log.require(getattr(settings, role), f"--{role}")
        self.context = [Feature.parse("context", spec) for spec in settings.context]
        for feature in self.context:
            self.log.require(feature.column, "--context")

        self.category: Feature | None = None
        self.files: dict[str, AttributeFile] = {}
        if settings.items:
            self._open_attributes("item", settings.items, settings.item, settings.item_features)
        if settings.users:
            self._open_attributes("user", settings.users, settings.user, settings.user_features)
        self.category_in_log = self.category is None and self._find_category(self.log, required=True)

    def _find_category(self, source: Source, required: bool) -> bool:
        name = self.settings.category or _DEFAULT_CATEGORY
        if source.has(name) or (required and self.settings.category):
            self.category = Feature("item", source.require(name, "--category"), "multi")
        return self.category is not None

    def _open_attributes(self, owner: Owner, location: str, id_column: str, specs: tuple[str, ...] | None) -> None:
        source = Source(location, [id_column], self.settings)
        id_column = source.require(id_column, f"--{owner}")
        if specs is None:
            features = [Feature(owner, column, asked_for=False) for column in source.columns if column != id_column]
        else:
            features = [Feature.parse(owner, spec) for spec in specs]
            features = [replace(f, column=source.require(f.column, f"--{owner}-features")) for f in features]
        in_log = self.log.has(self.settings.category or _DEFAULT_CATEGORY)
        if owner == "item" and self._find_category(source, required=not in_log) and self.category:
            features = [self.category, *(f for f in features if f.column != self.category.column)]
        self.files[owner] = AttributeFile(source, id_column, features)

    def run(self, db: duckdb.DuckDBPyConnection, events: Path, folder: Path) -> Report:
        catalogue = Catalogue(folder, [])
        dropped: dict[str, int] = {}
        rows_read, tally = self._split(db, catalogue, events, dropped)
        notes = self._add_attributes(db, catalogue, events)

        counts = catalogue.counts(ITEM)
        categories = Jagged.singles(np.zeros(len(counts), np.int32))
        if self.category is not None:
            categories = catalogue.cells(self.category.name, np.arange(len(counts)))
        pools = Pools.build(counts, categories)
        pools.write(folder / "pools")

        writer = SplitWriter(folder, Sampler(pools, self.settings.negatives), self.settings.seed)
        with pq.ParquetFile(events) as file:
            for group in range(file.num_row_groups):
                block = file.read_row_group(group)
                writer.add(block, {f.name: catalogue.encode(f.name, block[f.name]) for f in self.context})
        report = Report(
            rows_read=rows_read,
            dropped=dropped,
            events=tally.events,
            training_events=int(counts.sum()),
            users=tally.users,
            items=len(counts) - 1,
            requests=writer.close(),
            tied_share=tally.ties / tally.events,
            repeat_share=tally.repeats / tally.events,
            sampler_fallbacks=writer.fallbacks,
            notes=notes,
        )
        files, fields = checksums(folder), list(catalogue.fields.values())
        content = json.dumps([files, [field.model_dump() for field in fields]])
        DataManifest(
            fingerprint=hashlib.sha256(content.encode()).hexdigest()[:16],
            files=files,
            fields=fields,
            user_column=self.settings.user,
            sources=list(SOURCES),
            most_candidates=1 + self.settings.negatives,
            report=report,
        ).write(folder)
        return report

    def _split(
        self, db: duckdb.DuckDBPyConnection, catalogue: Catalogue, events: Path, dropped: dict[str, int]
    ) -> tuple[int, Splitter]:
        """Write the clean, split events to a scratch file, one row group a block, and add the id fields."""
        extras = {feature.name: feature.column for feature in self.context}
        if self.category and self.category_in_log:
            extras["category"] = self.category.column
        staged = StagedLog(db, self.log, self.settings, extras)
        users, items = (staged.number_ids(o, self.files[o].ids if o in self.files else None) for o in (USER, ITEM))

        splitter = Splitter(np.zeros(len(items.ids) + 1, np.int64), np.zeros(len(users.ids) + 1, np.int64))
        blocks = map(splitter, whole_users(staged.sorted_events(dropped), block_size(staged.rows_read)))
        first = next(blocks, None)
        if first is None:
            reasons = ", ".join(f"{count:,} with {reason}" for reason, count in dropped.items())
            raise QuorankError(f"{self.log.location} has no usable rows: {reasons}")
        with pq.ParquetWriter(events, first.schema, use_dictionary=False, write_statistics=False) as writer:
            writer.write_table(first, row_group_size=len(first))
            for block in blocks:
                writer.write_table(block, row_group_size=len(block))
        if splitter.duplicates:
            dropped["same user, item and time as an earlier row"] = splitter.duplicates
        catalogue.add(Field(name=ITEM, owner="item", kind="id", column=self.settings.item), splitter.item_counts, items)
        catalogue.add(Field(name=USER, owner="user", kind="id", column=self.settings.user), splitter.user_counts, users)
        return staged.rows_read, splitter

    def _add_attributes(self, db: duckdb.DuckDBPyConnection, catalogue: Catalogue, events: Path) -> list[str]:
        separator, counts = self.settings.list_separator, catalogue.counts(ITEM)
        notes = [note for owner, file in self.files.items() for note in file.add_fields(catalogue, owner, separator)]
        training = f"FROM read_parquet(?) WHERE split = {TRAIN}"
        if self.category and self.category_in_log:
            query = f"SELECT item, arg_max(category, (time, category)) AS value {training} GROUP BY item"
            latest = db.execute(query, [str(events)]).to_arrow_table()
            row_of = np.full(len(counts), -1)
            row_of[np.asarray(latest["item"])] = np.arange(len(latest))
            values = latest["value"].take(pa.array(row_of, mask=row_of < 0))
            notes.append(add_field(catalogue, self.category, values, counts, separator))
        for feature in self.context:
            query = f'SELECT "{feature.name}" AS value, count(*) AS events {training} GROUP BY value'
            seen = db.execute(query, [str(events)]).to_arrow_table()
            notes.append(add_field(catalogue, feature, seen["value"], np.asarray(seen["events"]), separator))
        return notes
