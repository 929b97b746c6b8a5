"""Logs whose items follow Zipf's law."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings

EVENTS_A_USER = 50


def zipf(items: int, shape: int | tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw ids from 1 to `items`. The chance of the n-th most popular falls as 1/n."""
    by_popularity = 1 + np.random.default_rng(0).permutation(items)
    return by_popularity[((items + 1) ** rng.random(shape)).astype(np.int64) - 1]


def write_zipf_log(log: Path, events: int, items: int) -> None:
    """Write a log in which every item occurs, and users have events of many lengths."""
    rng = np.random.default_rng(1)
    ids = rng.permutation(np.concatenate([1 + np.arange(items), zipf(items, events - items, rng)]))
    users = np.cumsum(rng.random(events) < 1 / EVENTS_A_USER)
    pq.write_table(pa.table({"user_id": users, "item_id": ids, "timestamp": 1_700_000_000 + np.arange(events)}), log)


def prepare_zipf_log(out: Path, items: int, events: int, categories: int = 0) -> None:
    """Write such a log and prepare it. Items may have categories."""
    rng, described = np.random.default_rng(2), None
    write_zipf_log(log := out.with_suffix(".parquet"), events, items)
    if categories:
        cells = [rng.choice(categories, 1 + item % 3, replace=False).astype(str).tolist() for item in range(items)]
        described = str(out.with_suffix(".items.parquet"))
        pq.write_table(pa.table({"item_id": 1 + np.arange(items), "categories": cells}), described)
    prepare(log, out, PrepareSettings(items=described))
