"""From an interaction log to a prepared data set."""

from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...catalogue import Catalogue
from ...dataset import CLEAN_LOG, FINAL, TEST, TRAIN, Dataset, Report
from ...drafts import spill_folder
from ...errors import QuorankError
from ...features.columns import keys_of
from ...features.kinds import encode_features
from ...folders import publishing
from ...io.cells import LABELS
from ...io.times import read_cutoffs
from ...jagged import Jagged
from ...loading.pools import Pools
from ...loading.sampler import FairSampler, Sampler
from ...requests import Values
from ...schema import GAP, ITEM, TEXT_OPTIONS, USER, Feature, LogFormat, Objective, Schema, Scope, Statistics
from ...vocabulary import Vocabulary
from ..appending import HELD_OUT
from ..parts import write_manifest
from ..settings import PrepareSettings
from .attributes import Attribute, FeatureFitter, by_index, infer_kind
from .context import check_context
from .holding import UNTRAINED, Untrained
from .inputs import Inputs
from .labels import LoggedTargets
from .listed import add_listed
from .splitting import GAP_COLUMN, Splitter, block_size, row_groups, whole_users
from .staging import Staging, connect, parquet_view
from .statistics import Block, LoggedStatistics
from .writing import SplitWriter

_HELD_OUT_FROM = (0.8, 0.9)
_RARE_REPEATS = 0.001
"""With at most this share of repeats among the training events, users are taken not to come back to an item."""
_TEST_TIMES = 10_000
_ROW_SCOPES: tuple[Scope, ...] = ("request", "event", "candidate")


def prepare_log(log: str | Path | None, out: Path, given: PrepareSettings, fold: int = 0) -> Report:
    """Sort, number and split a log into the new folder `out`."""
    inputs = Inputs(log, given)
    settings = inputs.settings
    with publishing(out) as draft:
        try:
            with spill_folder(draft, settings.spill) as scratch, connect(scratch, settings.memory_limit) as db:
                return _Preparation(inputs, db, draft, fold).run()
        except duckdb.ConversionException as error:
            cause = str(error).splitlines()[0]
            raise QuorankError(f"a column's type differs between the files; save it alike in all: {cause}") from error
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            cause = str(error).splitlines()[0]
            raise QuorankError(f"{cause}; raise --memory-limit or give --spill a folder with more room") from error


class _Preparation:
    def __init__(self, inputs: Inputs, db: duckdb.DuckDBPyConnection, folder: Path, fold: int) -> None:
        self.fold = fold
        self.inputs, self.settings, self.db, self.folder = inputs, inputs.settings, db, folder
        self.catalogue = Catalogue(folder, [])
        self.earlier = inputs.earlier.catalogue if inputs.earlier else None
        self.staging = Staging(db, inputs.earlier)
        self.edges = dict(inputs.earlier.schema.edges) if inputs.earlier else {}
        self.simultaneous = self.settings.ties == "together"
        self.context = (
            [] if inputs.logged else [f for f in inputs.row_features if f.scope == "request" and f.column != GAP]
        )
        """The context columns that are in the log itself."""

        self.block_of_user = np.zeros(0, np.int32)
        self.targets: LoggedTargets | None = None
        self.statistics: Statistics | None = None

    def run(self) -> Report:
        for table, rows in {"events": self.inputs.events, "impressions": self.inputs.impressions}.items():
            if rows is not None:
                self.staging.load(table, rows, self.settings.time_format)
        if self.inputs.impressions and self.settings.group:
            for feature in self.inputs.row_features:
                if feature.scope == "request" and feature.column != GAP:
                    self.staging.share_within_requests(feature.name, feature.column)
        tally = self._write_clean_log()
        notes = self._add_attributes() + self._check_requests() + self._check_context()
        if self.inputs.logged:
            self.targets = self._fit_targets()
            if not self.fold:
                self.targets.check_held_out(by_time=tally.cutoffs is not None)
            notes += [
                f"label {o.label!r}: {o.loss}, with a training mean of {o.mean:.4g}" for o in self.targets.objectives
            ]
            if not self._schema().has_rivals:
                notes.append("with no --group, each impression is a request of its own")
        if tally.kept_training:
            notes.append(
                f"{tally.kept_training:,} rows are not held out, because the earlier data trained on or after them"
            )
        repeats = bool(tally.training_repeats > _RARE_REPEATS * tally.item_counts.sum())
        writer = self._write_splits(tally, repeats)
        if writer.unmatched:
            notes.append(f"{writer.unmatched:,} held-out events make no request, since no item can be their negative")
        report = Report(
            rows_read=self.staging.rows_read,
            dropped=dict(sorted((+self.staging.dropped).items())),
            earlier_rows=self.staging.earlier_rows,
            rows_kept=tally.rows,
            events=tally.events,
            training_events=int(tally.item_counts.sum()),
            users=tally.users,
            items=len(tally.item_counts) - 1,
            requests=writer.blocks.close(),
            tied_share=tally.ties / tally.events,
            repeat_share=tally.repeats / tally.events,
            sampler_fallbacks=writer.fallbacks,
            later_training_share=self._later_training_share() if tally.cutoffs is None else None,
            notes=notes,
        )
        if self.simultaneous and tally.ties and not self.inputs.logged and not report.requests["train"]:
            report.notes.append("no training event has an earlier one; if the file's order is true, give --ties file")
        write_manifest(
            self.folder,
            self._schema(),
            self.inputs.earlier,
            category=self.inputs.category.name if self.inputs.category else None,
            logged=self.inputs.logged,
            repeats=repeats,
            text_ids=self.inputs.text_ids,
            options=self.inputs.options,
            sources=writer.sources,
            most_candidates=writer.most_candidates,
            report=report,
        )
        return report

    def _schema(self) -> Schema:
        settings, staging = self.settings, self.staging
        return Schema(
            features=list(self.catalogue.features.values()),
            objectives=self.targets.objectives if self.targets else [Objective(label="label", loss="listwise")],
            statistics=self.statistics,
            weight=settings.weight,
            position=settings.position,
            position_shares=self.targets.position_shares if self.targets else [],
            group=settings.group,
            time=settings.time,
            log=LogFormat(
                dates=staging.dates,
                latest=staging.latest,
                reading=staging.readings["events"],
                request_reading=staging.readings["impressions"],
                where=settings.where,
                **settings.model_dump(include=TEXT_OPTIONS),
                simultaneous=self.simultaneous,
                item_key=settings.item_key,
                item_columns=settings.item_columns,
                context=tuple(feature.column for feature in self.context),
                action=self.inputs.action,
            ),
            missing=settings.missing,
            listed=self.inputs.listed,
            edges=self.edges,
        )

    def _number(self, owner: Scope) -> Vocabulary:
        file = self.inputs.files.get(owner)
        known = self.earlier.vocabulary(owner) if self.earlier else Vocabulary.empty()
        return self.staging.number_ids(owner, known, file.table["id"] if file else None, bool(self.settings.missing))

    def _cutoffs(self) -> list[float] | None:
        settings = self.settings
        if cutoffs := read_cutoffs(
            settings.validation_from, settings.test_from, bool(self.staging.dates), settings.no_test
        ):
            if settings.split not in ("auto", "time") and "split" in settings.model_fields_set:
                raise QuorankError("--validation-from and --test-from go only with --split time")
            return cutoffs
        if _split_kind(settings, self.inputs.logged) == "time":
            if self.fold > 0:
                return self._fold_cutoffs()
            cutoffs = self.staging.time_cutoffs(_HELD_OUT_FROM)
            return cutoffs[1:] if settings.no_test else cutoffs
        return [] if settings.split == "none" else None

    def _hold_out_of_appended(self, splitter: Splitter, earlier: Dataset) -> None:
        """Hold out only what no earlier data trained on, and of a small addition so little that most of it trains."""
        settings, logged = self.settings, self.inputs.logged
        splitter.generation, kind = earlier.generation + 1, _split_kind(settings, logged)
        if kind == "none" or settings.validation_from:
            return
        before = PrepareSettings.model_validate(earlier.manifest.options)
        same = (kind, settings.no_test) == (_split_kind(before, earlier.manifest.logged), before.no_test)
        untrained = Untrained(self.db, earlier, logged, settings.no_test)
        if same and kind == "time":
            untrained.drop_backfill()
        increment = same and untrained.is_increment
        if same and not untrained.new:
            splitter.as_before = True
        elif kind == "last" and increment:
            splitter.last_splits = untrained.last_splits(len(splitter.user_counts), settings.seed)
        elif kind == "time" and untrained.count:
            levels = untrained.levels(untrained.size if increment else HELD_OUT * untrained.total)
            splitter.cutoffs = self.staging.time_cutoffs(levels, UNTRAINED)[settings.no_test :]

    def _fold_cutoffs(self) -> list[float]:
        """An eighth of the earlier data's training targets, counted from their end."""
        assert self.inputs.earlier
        parquet_view(self.db, "unfolded", self.inputs.earlier.folder / CLEAN_LOG)
        targets = f"FROM unfolded WHERE split = {TRAIN}" + (" AND request IS NOT NULL" if self.inputs.logged else "")
        levels = [1 - self.fold / 8, 1 - (self.fold - 1) / 8]
        return self.db.sql(f"SELECT quantile_disc(time, {levels}) {targets}").fetchall()[0][0]

    def _unfitted(self, attribute: Attribute) -> Feature:
        """Describe a feature of the log well enough to compare its cells. Only text can spell one value in two ways."""
        name, column, separator = attribute.name, attribute.column, self.settings.list_separator
        if self.earlier and name in self.earlier.features:
            return self.earlier.features[name]
        kind = attribute.kind
        if kind is None and (texts := self.staging.distinct_texts(name)) is not None:
            kind = infer_kind(column, texts, separator)
        return Feature(name=name, scope=attribute.scope, kind=kind or "categorical", column=column, separator=separator)

    def _write_clean_log(self) -> Splitter:
        """Write the sorted, split rows, in row groups of whole blocks, and add the id fields."""
        staging, users, items = self.staging, self._number("user"), self._number("item")
        staging.join()
        item_counts, user_counts = (np.zeros(len(vocabulary.ids) + 1, np.int64) for vocabulary in (items, users))
        of_events = [self._unfitted(f) for f in self.inputs.row_features if f.scope == "event" and f.column != GAP]
        splitter = Splitter(item_counts, user_counts, staging.dropped, self._cutoffs(), self.fold, of_events)
        shown = (np.zeros_like(item_counts), np.zeros_like(user_counts)) if self.inputs.logged else None
        splitter.no_test = self.settings.no_test
        if self.inputs.earlier and not self.fold:
            self._hold_out_of_appended(splitter, self.inputs.earlier)
        splitter.shown, splitter.context = shown, [self._unfitted(feature) for feature in self.context]
        splitter.context += filter(None, [self.inputs.action])
        if self.simultaneous:
            splitter.item_keys = np.zeros(len(item_counts), np.uint64)
            splitter.item_keys[items.indices] = keys_of(items.ids, self.settings.item, True, staging.codes[ITEM])
        writer, self.block_of_user = None, np.zeros(len(user_counts), np.int32)
        blocks = whole_users(staging.sorted_rows(self.simultaneous), block_size(staging.rows))
        for block in filter(len, map(splitter, row_groups(blocks, self.block_of_user))):
            writer = writer or pq.ParquetWriter(
                self.folder / CLEAN_LOG, block.schema, compression="zstd", use_dictionary=False, write_statistics=False
            )
            writer.write_table(block, row_group_size=len(block))
        if writer is None or not splitter.events:
            reasons = ", ".join(f"{count:,} with {reason}" for reason, count in (+staging.dropped).items())
            raise QuorankError(f"the log has no usable rows: {reasons}")
        writer.close()
        if not item_counts.any():
            raise QuorankError("every event is held out; split at a later time, or with --split last")
        self.catalogue.add(
            Feature(name=ITEM, scope="item", kind="id", column=self.settings.item, codes=staging.codes[ITEM]),
            item_counts,
            items,
            shown and shown[0],
        )
        self.catalogue.add(
            Feature(name=USER, scope="user", kind="id", column=self.settings.user, codes=staging.codes[USER]),
            user_counts,
            users,
            shown and shown[1],
        )
        return splitter

    def _add_attributes(self) -> list[str]:
        inputs, counts = self.inputs, self.catalogue.counts(ITEM)
        fitter = FeatureFitter(
            self.catalogue, self.settings.list_separator, self.earlier, inputs.logged, self.settings.text_model
        )
        notes = [note for owner, file in inputs.files.items() for note in file.add_features(fitter, owner, self.folder)]
        notes += add_listed(inputs.listed, inputs.files, fitter, self.edges)
        parquet_view(self.db, "clean", self.folder / CLEAN_LOG)
        training = f"FROM clean WHERE split = {TRAIN}"
        if inputs.category and inputs.category_in_log:
            query = f"SELECT item, arg_max(category, (time, file_row_number)) AS value {training} GROUP BY item"
            latest = self.db.sql(query).to_arrow_table()
            notes.append(
                fitter.add(inputs.category, by_index(latest["value"], np.asarray(latest["item"]), len(counts)), counts)
            )
        of_scope = {
            "request": "request = file_row_number",
            "event": "request IS NULL",
            "candidate": "request IS NOT NULL",
        }
        for feature in inputs.row_features:
            rows = f"{training} AND {of_scope[feature.scope]}" if inputs.logged else training
            query = f'SELECT "{_stored_column(feature)}" AS value, count(*) AS n {rows} GROUP BY value'
            seen = self.db.sql(query).to_arrow_table()
            notes.append(fitter.add(feature, seen["value"], np.asarray(seen["n"])))
        return notes

    def _check_requests(self) -> list[str]:
        """Requests whose ids are spelled unlike the log's would train on empty histories and unknown items."""
        if not self.inputs.logged:
            return []
        notes = []
        for owner in (USER, ITEM):
            ids = f'SELECT bool_or(request IS NULL) AS in_log FROM clean GROUP BY "{owner}" HAVING count(request) > 0'
            shown, known = self.db.sql(f"SELECT count(*), count_if(in_log) FROM ({ids})").fetchall()[0]
            if shown and not known:
                raise QuorankError(f"no {owner} of the logged requests is in the log; are their ids spelled the same?")
            notes.append(f"{known or 0:,} of the {shown:,} {owner}s in logged requests have events")
        if span := self.staging.longest_request:
            apart = f"{span / 1e6:,.0f} seconds" if self.staging.dates else f"{span:,} units of time"
            notes.append(f"the rows of one request lie up to {apart} apart, and it counts as made at its first")
        return notes

    def _check_context(self) -> list[str]:
        """Refuse a context column that gives the target away. Data that is appended to has had its columns accepted."""
        notes = []
        for attribute in [] if self.inputs.earlier else self.context:
            if attribute.column not in self.settings.trust_context:
                notes += check_context(self.db, self.catalogue.features[attribute.name], self.simultaneous)
        return notes

    def _later_training_share(self) -> float | None:
        """Measure the share of training events that are later than a test request, as a mean over those requests."""
        of_requests = "AND request = file_row_number" if self.inputs.logged else ""
        query = f"SELECT time FROM clean WHERE split = {TEST} {of_requests} ORDER BY time"
        tests = np.asarray(self.db.sql(query).to_arrow_table()["time"])
        if not len(tests):
            return None
        tests = tests[:: len(tests) // _TEST_TIMES + 1].copy()
        of_events = "AND request IS NULL" if self.inputs.logged else ""
        batches = self.db.sql(f"SELECT time FROM clean WHERE split = {TRAIN} {of_events}").to_arrow_reader()
        pairs = sum(int(tests.searchsorted(np.asarray(batch["time"])).sum()) for batch in batches)
        return pairs / (len(tests) * int(self.catalogue.counts(ITEM).sum()))

    def _write_splits(self, tally: Splitter, repeats: bool) -> SplitWriter:
        settings, earlier = self.settings, self.inputs.earlier
        counts, category = self.catalogue.counts(ITEM), self.inputs.category
        none = Jagged.singles(np.zeros(len(counts), np.int32))
        pools = Pools.build(counts, self.catalogue.cells(category.name, np.arange(len(counts))) if category else none)
        pools.write(self.folder / "pools")
        if self.fold == FINAL and earlier:  # The test requests must keep their negatives.
            pools, repeats = Pools.read(earlier.folder / "pools"), earlier.manifest.repeats
        fair = {
            split: FairSampler(Pools.build(events, none), events, settings.negatives, repeats)
            for split, events in tally.held_out_counts.items()
            if settings.sampler == "fair" and not self.inputs.logged and events.any()
        }
        mixer = Sampler(pools, settings.negatives)
        writer = SplitWriter(
            self.folder, mixer, fair, settings.seed, self.inputs.logged, self.simultaneous, self.block_of_user
        )
        statistics = self._fit_statistics()
        for block, features in self._blocks():
            labels, targets = self.targets(block) if self.targets else (None, {})
            features["candidate"] |= targets | (statistics((block, features)) if statistics else {})
            writer.add(block, features, labels)
        return writer

    def _fit_statistics(self) -> LoggedStatistics | None:
        if not self.inputs.logged or self.settings.no_statistics:
            return None
        earlier = self.inputs.earlier and self.inputs.earlier.schema.statistics
        statistics = LoggedStatistics(self._schema(), self.catalogue, self._blocks, earlier or None)
        self.statistics = statistics.spec
        return statistics

    def _blocks(self) -> Iterator[Block]:
        schema = self._schema()
        with pq.ParquetFile(self.folder / CLEAN_LOG) as file:
            for group in range(file.num_row_groups):
                block = file.read_row_group(group)
                yield block, {scope: _encode(block, schema.of(scope), self.catalogue) for scope in _ROW_SCOPES}

    def _fit_targets(self) -> LoggedTargets:
        impressions, earlier = self.inputs.impressions, self.inputs.earlier
        before = earlier.schema if earlier and earlier.manifest.logged else None
        if impressions is None:
            assert before is not None
            return LoggedTargets(self.db, [o.label for o in before.objectives], before.has_rivals, before.objectives)
        listwise = impressions.as_lists or self.settings.group is not None
        if before and (len(before.objectives), before.has_rivals) != (len(impressions.labels), listwise):
            raise QuorankError(
                "appended requests need as many labels as the earlier ones, and a --group if those were lists"
            )
        if before and before.objectives[1:] and impressions.labels != (names := [o.label for o in before.objectives]):
            raise QuorankError(f"--label must stay {','.join(names)} with --append; or prepare all the files afresh")
        # As a column of single rows, `labels` is `label`.
        labels = ["label" if label == LABELS and impressions.as_lists else label for label in impressions.labels]
        return LoggedTargets(self.db, labels, listwise, before.objectives if before else ())


def _split_kind(settings: PrepareSettings, logged: bool) -> str:
    return settings.split if settings.split != "auto" else "time" if logged else "last"


def _stored_column(feature: Attribute | Feature) -> str:
    return GAP_COLUMN if feature.column == GAP else feature.name


def _encode(block: pa.Table, features: list[Feature], catalogue: Catalogue) -> Values:
    return encode_features(features, catalogue, lambda feature: block[_stored_column(feature)])
