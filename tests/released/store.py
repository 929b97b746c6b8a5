"""Store one of everything that a user can have, with the Quorank of the Python that runs this.

Usage, with a release installed: python tests/released/store.py tests/released/format-N.zip

It uses only the command line, so it works with any release. All data is synthetic. Stored paths begin with `/stored`,
which the tests replace with the folder that they unpack into.
"""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

QUORANK = [sys.executable, "-m", "quorank.pipelines"]
QUIET = "--wandb.mode disabled --trainer.threads 1 --trainer.accelerator cpu --checkpoint.keep 1"
SHARDED = "--devices 2 --embedding.placement sharded --trainer.poll_steps 1 --trainer.log_steps 1"
ADAPTER = "--adapter.dim 4 --adapter.slots 2 --adapter.learning_rate 0.02 --adapter.max_epochs 4"
LOG = f"{QUIET} {ADAPTER} --model.dim 8 --model.hidden 8 --model.head_hidden 4 --data.max_history 6"
LOG += " --embedding.threshold 20 --embedding.own_events 30 --base.max_epochs 2"
TABLE = f"{QUIET} --table.dim 8 --table.hidden 8 --embedding.threshold 20 --base.max_epochs 2"
JOINT = "--adapter.schedule joint"
"""Makes sure that the exports have an adapter."""
FEATURES = """
features:
- {column: price, buckets: 4}
- {statistic: count, by: shop, window: 3600, buckets: 4}
- {statistic: rate, by: shop, window: 86400, buckets: 4}
- {cross: [shop, {column: price, buckets: 2}]}
"""


def write(name, rows):
    pq.write_table(pa.Table.from_pylist(rows), f"inputs/{name}.parquet")


def write_log(rng):
    def context():
        return {
            "device": str(rng.choice(["phone", "desk"])),
            "load": rng.random(),
            "pages": ["a", "b"][: rng.integers(1, 3)],
        }

    def events(start, count):
        users, items = rng.integers(0, 40, count).tolist(), rng.integers(0, 120, count).tolist()
        return [
            {"user_id": u, "item_id": i, "timestamp": start + 7 * n}
            for n, (u, i) in enumerate(zip(users, items, strict=True))
        ]

    def requests(start, count):
        rows = []
        for number in range(count):
            candidates = rng.choice(125, 5, replace=False)
            labels = (candidates == candidates.min()).astype(int)
            row = {"user_id": int(rng.integers(0, 42)), "timestamp": start + 20 * number, "source": "search"}
            rows.append(row | {"candidates": candidates.tolist(), "labels": labels.tolist()} | context())
        return rows

    write("events", [row | context() for row in events(1000, 900)])
    write("later-events", [row | context() for row in events(9000, 200)])
    write("requests", requests(1000, 320))
    write("later-requests", requests(9000, 100))
    write("items", [{"item_id": n, "categories": [f"c{n % 3}", f"d{n % 2}"], "price": n + 0.5} for n in range(122)])
    write("users", [{"user_id": n, "plan": n % 3, "age": 20.5 + n} for n in range(41)])
    write("lists", [row | {"history": rng.integers(0, 125, n).tolist()} for n, row in enumerate(requests(9000, 12))])


def write_table(rng):
    def rows(first, count):
        for number in range(first, first + count):
            prices = rng.lognormal(3, 1) * rng.lognormal(0, 0.5, 4)
            for price in prices:
                yield {
                    "request": number,
                    "timestamp": 1_700_000_000 + 120 * number,
                    "shop": f"shop {rng.integers(0, 30)}",
                    "tags": f"t{rng.integers(0, 4)}|t{rng.integers(0, 4)}",
                    "price": None if rng.random() < 0.05 else price,
                    "label": int(price < np.median(prices)),
                }

    write("table", list(rows(0, 300)))
    write("later-table", list(rows(300, 60)))
    write("rows", list(rows(298, 12)))
    Path("inputs/features.yaml").write_text(FEATURES)


def quorank(line):
    return subprocess.run([*QUORANK, *line.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


def stop(line, started):
    """Run a command, and interrupt it once a file that matches `started` has content."""
    with subprocess.Popen([*QUORANK, *line.split()]) as process:
        while not any(path.stat().st_size for path in Path().glob(started)):
            time.sleep(0.002)
        process.send_signal(signal.SIGUSR1)
    assert process.returncode == 75


def store():
    Path("inputs").mkdir()
    rng = np.random.default_rng(0)
    write_log(rng)
    write_table(rng)
    sides = "--items inputs/items.parquet --users inputs/users.parquet --context device,load,pages"
    quorank(f"prepare inputs/events.parquet {sides} --negatives 4 --out events-data")
    quorank(f"prepare inputs/events.parquet {sides} --requests inputs/requests.parquet --out log-data")
    quorank(
        "prepare inputs/table.parquet --label label --group request --features inputs/features.yaml --out table-data"
    )
    quorank("prepare inputs/table.parquet --label price --roles request:ignore --out numeric-data")

    runs = {
        "events": (
            f"events-data {LOG} --model.encoder shan --model.head mlp --model.loss bce --adapter.max_epochs 0",
            "lists",
        ),
        "log": (f"log-data {LOG} {SHARDED} {JOINT}", "lists"),
        "table": (f"table-data {TABLE} {ADAPTER} {SHARDED} {JOINT}", "rows"),
        "numeric": (f"numeric-data {TABLE} --table.model linear --table.numbers both", "rows"),
    }
    metrics = {}
    for name, (line, given) in runs.items():
        quorank(f"train {line} --out {name}-run")
        quorank(f"export {name}-run --out {name}-model" + " --onnx" * (name == "log"))
        quorank(f"rank {name}-model inputs/{given}.parquet --out {name}-scores.parquet")
        metrics[name] = json.loads(quorank(f"evaluate {name}-run --json"))["systems"]
    Path("metrics.json").write_text(json.dumps(metrics))

    longer = "--adapter.schedule frozen --base.batch_size 8 --base.max_steps 40"
    for name in ("log", "table"):
        assert "adapted" in metrics[name]
        stop(f"train {runs[name][0]} {longer} --out {name}-stopped", f"{name}-stopped/history.jsonl")
    tune = f"tune table-data {TABLE} --adapter.max_epochs 0 --budget 600 --workers 1"
    quorank(f"{tune} --max-trials 2 --out study")
    quorank("export study --out study-model")
    quorank("rank study-model inputs/rows.parquet --out study-scores.parquet")
    shutil.rmtree("study-model")
    stop(f"{tune} --max-trials 4 --base.batch_size 8 --out study-stopped", "study-stopped/trials/base-0001/*/run.json")


def anonymise(folder):
    """Take out the folder's own path and the host's name."""
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.name in ("run.json", "study.json", "train.log"):
            path.write_text(path.read_text().replace(str(folder), "/stored"))
            if path.suffix == ".json":
                # A manifest whose paths are edited would fail its checksum.
                content = json.loads(path.read_text())
                path.write_text(json.dumps({key: content[key] for key in content if key != "checksum"}))
        elif path.name == ".lock":
            path.write_text("")
        elif path.parent.name == "clock":
            path.rename(path.with_name(path.name.rpartition("-")[2]))
        elif path.name == "report.html":
            path.unlink()


def archive(make):
    """Call `make` in an empty folder, and pack that into the file that the command line names."""
    path = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as name, chdir(name):
        make()
        anonymise(Path(name).resolve())
        shutil.make_archive(str(path.with_suffix("")), "zip")


if __name__ == "__main__":
    archive(store)
