"""Time the history statistics beside DuckDB's window queries, each on one thread, and check that they agree."""

import time
from itertools import pairwise
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from pages import table

from quorank.data.catalogue import Catalogue
from quorank.data.features.statistics import HistoryStatistics, Subjects
from quorank.data.schema import ITEM, USER, Signal, Statistics

EVENTS = (1_000_000, 10_000_000)
SPAN, HALF_LIVES = 30 * 86_400, (3600.0, 36_000.0, 360_000.0)
FAMILIES = [(USER,), (ITEM,), (USER, ITEM)]
BLOCK = 65_536


def random_events(count: int) -> pa.Table:
    """Make a month of events in order of time, with 50 a user, 100 an item, and some items far more popular."""
    rng = np.random.default_rng(count)
    columns = {USER: rng.integers(0, count // 50, count), ITEM: (count // 100 * rng.random(count) ** 3).astype(int)}
    return pa.table(columns | {"time": np.sort(rng.integers(0, SPAN, count)), "label": rng.random(count) < 0.2})


def ours(events: pa.Table) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Describe every event by its past as `prepare` does: the items' timelines first, and then blocks of users.

    Return the statistics' names, the events in the order of the result, and the result.
    """
    signals = [Signal(name="label", feature="label", mean=0.2)]
    spec = Statistics(families=FAMILIES, signals=signals, half_lives=HALF_LIVES, never=SPAN)
    statistics = HistoryStatistics(spec, Catalogue(Path(), []))
    user, item, moment, label = (np.asarray(column) for column in events.columns)
    subjects = Subjects(user.astype(np.uint64), item.astype(np.uint64), item, moment.astype(float), {})
    amounts = np.stack([np.ones(len(label), np.float32), label], 1)
    of_items, names = statistics.timelines(subjects, amounts, of_users=False), statistics.names()
    block = (user % (1 + len(user) // BLOCK)).astype(np.uint16)
    order, result = np.argsort(block, kind="stable"), np.empty((len(user), len(names)), np.float32)
    for start, stop in pairwise([0, *np.bincount(block).cumsum()]):
        own, added = subjects.take(order[start:stop]), amounts[order[start:stop]]
        result[start:stop] = statistics.raw({**of_items, **statistics.timelines(own, added, of_users=True)}, own)
    return names, order, result


def windows(events: pa.Table) -> pa.Table:
    """Compute each family's counts, mean label and time since. Quorank's further statistics are left out."""
    columns, frames = [], []
    for number, family in enumerate(FAMILIES):
        keys, name, w = ", ".join(f'"{key}"' for key in family), " and ".join(family), f"w{number}"
        frames.append(f"{w} AS (PARTITION BY {keys} ORDER BY time RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)")
        since = f"coalesce(time - max(time) OVER {w}, {SPAN})"
        own = {
            "count": f"ln(1 + count(*) OVER {w})",
            "mean label": f"(coalesce(sum(label::INT) OVER {w}, 0) + 0.8) / (count(*) OVER {w} + 4)",
            "time since": f"ln(1 + 16 * ln(2) / {HALF_LIVES[0]} * {since})",
        }
        for half_life in HALF_LIVES:
            growth = f"exp(time * ln(2) / {half_life})"
            own[f"count with a half-life of {half_life:.3g}"] = (
                f"ln(1 + coalesce(sum({growth}) OVER {w}, 0) / {growth})"
            )
        columns += [f'({value})::FLOAT AS "{name}: {statistic}"' for statistic, value in own.items()]
    with duckdb.connect(config={"threads": 1}) as db:
        db.execute("SET enable_progress_bar = false")
        db.register("events", events.append_column("row", pa.array(np.arange(len(events)))))
        return db.sql(f'SELECT "row", {", ".join(columns)} FROM events WINDOW {", ".join(frames)}').to_arrow_table()


def measure() -> str:
    """Return the table of processor seconds."""
    ours(random_events(1000))  # Loads the compiled loops.
    rows = []
    for count in EVENTS:
        events, start = random_events(count), time.process_time()
        names, described, values = ours(events)
        middle, theirs, end = time.process_time(), windows(events), time.process_time()
        order = np.argsort(described)[np.asarray(theirs["row"])[::97]]
        for name in theirs.column_names[1:]:
            np.testing.assert_allclose(values[order, names.index(name)], np.asarray(theirs[name])[::97], atol=1e-3)
        rows.append([f"{count:,}", f"{middle - start:.2f}", f"{end - middle:.2f}"])
    return table(["events", f"Quorank, {len(names)} statistics", f"DuckDB, {theirs.num_columns - 1} of them"], rows)
