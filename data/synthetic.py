"""A synthetic log, traffic and table with structure to learn, for the demo, tests and benchmarks."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .jagged import offsets_of, ranges

_TOPIC_SIZE = 25
_CATEGORIES = 6
_VISITS, _LIST_SIZE = 6, 10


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


def write_synthetic_traffic(
    folder: Path, users: int, items: int, position_bias: float = 0.1, seed: int = 0
) -> tuple[Path, Path]:
    """Write `events.parquet`, of views and clicks, and `shown.parquet`, with a row for each impression.

    On each visit a user views an item and is then shown a list, in the order of a rough estimate of the items'
    appeal. They favour appealing items, those that they clicked before or have just viewed, and those priced near the
    viewed one. Each position down the list takes `position_bias` from an item's logit.
    """
    rng, everyone = np.random.default_rng(seed), np.arange(users)
    appeal, price = rng.normal(0, 0.7, items), rng.lognormal(3, 0.8, items).round(2)
    usual = (rng.integers(0, items, (users, 1)) + np.cumsum(rng.integers(1, items // 30 + 1, (users, 30)), 1)) % items
    clicks, time = np.zeros(usual.shape), 1_700_000_000 + rng.integers(0, 30 * 86_400, users)
    events, shown = [], []
    for visit in range(_VISITS):
        slots = rng.random(usual.shape).argsort(1)[:, :_LIST_SIZE]
        viewed = usual[everyone, slots[:, 0]]
        estimate = np.take_along_axis(appeal[usual], slots, 1) + rng.normal(0, 1, slots.shape)
        slots = np.take_along_axis(slots, (-estimate).argsort(1), 1)
        listed, position = np.take_along_axis(usual, slots, 1), np.arange(_LIST_SIZE)
        logits = appeal[listed] + 1.5 * (np.take_along_axis(clicks, slots, 1) > 0) - position_bias * position
        logits -= 2.5 * abs(np.log(price[listed] / price[viewed][:, None]))
        chosen = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        clicks[everyone, slots[everyone, chosen]] += 1
        for action, item, delay in (("view", viewed, -60), ("click", listed[everyone, chosen], 10)):
            events.append({"user_id": everyone, "item_id": item, "timestamp": time + delay, "action": [action] * users})
        request = {"request_id": visit * users + everyone, "user_id": everyone, "timestamp": time}
        own = {"item_id": listed, "position": np.tile(position + 1, (users, 1)), "price": price[listed]}
        own["clicked"] = (position == chosen[:, None]).astype(np.int8)
        shown.append({n: v.repeat(_LIST_SIZE) for n, v in request.items()} | {n: v.ravel() for n, v in own.items()})
        time = time + 600 + rng.exponential(2 * 86_400, users).astype(np.int64)
    folder.mkdir(parents=True, exist_ok=True)
    for name, parts in (("events", events), ("shown", shown)):
        pq.write_table(pa.concat_tables(map(pa.table, parts)), folder / f"{name}.parquet")
    return folder / "events.parquet", folder / "shown.parquet"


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
