"""A synthetic log and table with structure to learn, for the demo, tests and benchmarks."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .jagged import offsets_of, ranges

_TOPIC_SIZE = 25
_CATEGORIES = 6


def write_synthetic_log(
    folder: Path, users: int, items: int, mean_events: int = 20, seed: int = 0
) -> tuple[Path, Path]:
    """Write `log.parquet` and `items.parquet`.

    Items form small topics, and topics form categories. A user stays with a topic for a few events, favours the
    popular items in it, and now and then picks from the whole catalogue.
    """
    rng = np.random.default_rng(seed)
    topics = max(items // _TOPIC_SIZE, 1)
    log, item_file = folder / "log.parquet", folder / "items.parquet"
    folder.mkdir(parents=True, exist_ok=True)
    schema = pa.schema([(name, pa.int64()) for name in ("user_id", "item_id", "timestamp")])
    with pq.ParquetWriter(log, schema) as writer:
        for first in range(0, users, 100_000):
            lengths = 3 + rng.geometric(1 / max(mean_events - 3, 1), min(100_000, users - first))
            events = int(lengths.sum())
            switches = rng.random(events) < 0.15
            switches[offsets_of(lengths)[:-1]] = True
            topic = (topics * rng.random(events) ** 2).astype(np.int64)[np.cumsum(switches) - 1]
            topic = np.where(rng.random(events) < 0.2, rng.integers(0, topics, events), topic)
            item = topic + topics * (items // topics * rng.random(events) ** 3).astype(np.int64)
            user = first + np.repeat(np.arange(len(lengths)), lengths)
            time = ranges(rng.integers(0, 1000, len(lengths)), lengths) * 3600 + 1_700_000_000
            writer.write_table(pa.table([user, item, time], schema=schema))
    names = pa.array([f"category-{number}" for number in range(_CATEGORIES)])
    ids = np.arange(items)
    pq.write_table(pa.table({"item_id": ids, "categories": names.take(ids % topics % _CATEGORIES)}), item_file)
    return log, item_file


def write_synthetic_table(path: Path, rows: int, noise: int = 30, seed: int = 0) -> Path:
    """Write a table whose label depends on two things that no column or pair of columns shows.

    One is the parity of `a`, `b` and `c`. The other is how often the row's `card` was seen in the hour before.
    Half of the `noise` columns are numeric.
    """
    rng = np.random.default_rng(seed)
    bits, seconds = rng.integers(0, 2, (3, rows)), np.sort(rng.integers(0, 30 * rows, rows))
    card = rng.integers(0, 60, rows)
    card_time = card * 10**12 + seconds
    recent = np.diff(np.sort(card_time).searchsorted([card_time - 3600, card_time]), axis=0)[0]
    logits = 1.6 * (bits.sum(0) % 2) + 0.6 * (recent - 2) - 1.6
    columns = {"timestamp": 1_700_000_000 + seconds, "card": np.char.add("card-", card.astype(str))}
    columns |= {name: np.array(["off", "on"])[values] for name, values in zip("abc", bits, strict=True)}
    for index in range(noise):
        if index % 2:
            columns[f"noise{index}"] = rng.lognormal(size=rows)
        else:
            columns[f"noise{index}"] = np.char.add("v", rng.integers(0, 3 + index, rows).astype(str))
    pq.write_table(pa.table(columns | {"label": rng.random(rows) < 1 / (1 + np.exp(-logits))}), path)
    return path
