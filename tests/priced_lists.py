"""A small log with impressions, whose clicks depend on a candidate's price and on the type of the last event."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from helpers import prepared

OPTIONS = {
    "group": "request",
    "label": "clicked",
    "context": ("device",),
    "event_features": ("action", "dwell"),
    "candidate_features": ("price", "badge"),
    "ties": "file",
}


def traffic(users=300, seed=0):
    """After a `luxury` event the dearest candidate is clicked, and otherwise the cheapest. Events tie and repeat."""
    rng, events, shown = np.random.default_rng(seed), [], []
    for user in range(users):
        time = int(rng.integers(1000, 9000))
        for _ in range(rng.integers(1, 14)):
            action = str(rng.choice(["luxury", "budget"]))
            event = {"user_id": f"u{user}", "item_id": int(rng.integers(0, 80)), "timestamp": time}
            events += [event | {"action": action, "dwell": float(rng.integers(1, 99))}] * int(1 + (rng.random() < 0.1))
            time += int(rng.integers(0, 3) * rng.integers(1, 300))
            if time > event["timestamp"]:
                size = int(rng.integers(2, 7))
                prices, request = rng.lognormal(3, 1, size), {"request": len(shown), "user_id": f"u{user}"}
                request |= {"timestamp": time, "device": str(rng.choice(["phone", "desk"]))}
                clicked = prices == (prices.max() if action == "luxury" else prices.min())
                shown += [
                    request | {"item_id": int(item), "price": price, "badge": "ab"[item % 2], "clicked": int(label)}
                    for item, price, label in zip(rng.choice(90, size, replace=False), prices, clicked, strict=True)
                ]
    return pa.Table.from_pylist(events), pa.Table.from_pylist(shown)


def prepared_traffic(folder, events, shown, **options):
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(events, folder / "events.parquet")
    pq.write_table(shown, folder / "shown.parquet")
    return prepared(folder, folder / "events.parquet", requests=folder / "shown.parquet", **OPTIONS | options)


def as_lists(events, shown):
    """Each request with its history, found by a plain scan."""
    unique = sorted({tuple(row.values()): row for row in events.to_pylist()}.values(), key=lambda row: row["timestamp"])
    requests = {}
    for row in shown.to_pylist():
        requests.setdefault(row["request"], []).append(row)
    lists = []
    for rows in requests.values():
        first = rows[0]
        past = [e for e in unique if e["user_id"] == first["user_id"] and e["timestamp"] < first["timestamp"]]
        columns = {
            "history": "item_id",
            "history_time": "timestamp",
            "history_action": "action",
            "history_dwell": "dwell",
        }
        request = {name: first[name] for name in ("user_id", "timestamp", "device")}
        request |= {name: [event[column] for event in past] for name, column in columns.items()}
        columns = {"candidates": "item_id", "candidate_price": "price", "candidate_badge": "badge", "labels": "clicked"}
        lists.append(request | {name: [row[column] for row in rows] for name, column in columns.items()})
    return lists
