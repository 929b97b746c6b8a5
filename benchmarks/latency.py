"""The time to one request's scores, and from a process's start to its first, beside an earlier release.

DATA holds the `logs`, `impressions` and `tables` of the other benchmarks, and EARLIER is a Python that has the release
installed. The models are trained for a few steps, since only their shapes matter, and are kept in WORK. Each side has a
process of its own with one thread, and the two take turns.
"""

import argparse
import datetime as dt
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pages import rewrite, table

ONE_THREAD = {"WANDB_MODE": "disabled", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
BRIEF = "--base.max_steps 30 --validation.max_requests 500"
ADAPTED = "--adapter.max_steps 30"
LOG = "{data}/logs/movielens-1m/log.parquet --items {data}/logs/movielens-1m/items.parquet"
EARLIER_MODELS = {
    "log": (LOG, f"{BRIEF} {ADAPTED}"),
    "table": ("{data}/tables/bank/train.parquet --label label", BRIEF),
    "dated": ("dated-train.parquet --label label", BRIEF),
}
DEFAULT_MODELS = {
    "movielens-1m": (LOG, f"{BRIEF} {ADAPTED}"),
    "trivago": (
        "{own}/events/before.parquet --event-features action --requests {own}/train.parquet --group request_id"
        " --label clicked --context device,platform --candidate-features position,price",
        f"{BRIEF} {ADAPTED}",
    ),
    "kuairand": (
        "{own}/events/before.parquet --items {own}/items.parquet --users {own}/users.parquet --context tab"
        " --event-features tab,click,long_view,like,watch_seconds --requests {own}/events/before.parquet"
        " --label click,long_view,like,watch_seconds",
        BRIEF,
    ),
}
ROUNDS, STARTS = 10, 5
FIRST_RANKING = "from quorank.pipelines.ranker import Ranker; Ranker.load('log').rank([1, 2], [3, 4])"
FIRST_ROW = (
    "import json; from quorank.pipelines.table_ranker import TableRanker;"
    "TableRanker.load('table').score(json.load(open('row.json')))"
)


def quorank(python: str, arguments: str) -> None:
    subprocess.run([python, "-P", "-m", "quorank.pipelines", *arguments.split()], check=True, capture_output=True)


def make(python: str, name: str, prepare: str, train: str, data: Path) -> None:
    if not Path(name).exists():
        for part in ("data", "run"):
            shutil.rmtree(f"{name}-{part}", ignore_errors=True)
        quorank(python, f"prepare {prepare.format(data=data, own=data / 'impressions' / name)} --out {name}-data")
        quorank(python, f"train {name}-data --out {name}-run {train}")
        quorank(python, f"export {name}-run --out {name}")


def write_inputs(data: Path) -> None:
    """Give the bank's rows a column of dates as text, and write the single requests of the first scores."""
    for split in ("train", "test"):
        rows = pq.read_table(data / "tables" / "bank" / f"{split}.parquet")
        dates = [str(dt.datetime(2024, 1, 1) + dt.timedelta(minutes=17 * n)) for n in range(len(rows))]
        pq.write_table(rows.append_column("called_at", pa.array(dates)), f"dated-{split}.parquet")
    Path("row.json").write_text(json.dumps(rows[:1].to_pylist()))
    pq.write_table(pa.table({"history": [[1, 2]], "candidates": [[3, 4]]}), "request.parquet")


def calls_of(data: Path, name: str, size: int, count: int) -> tuple[Callable[..., Any], list[dict[str, Any]]]:
    """Load a model, and make the arguments of so many different calls."""
    from quorank.pipelines.ranker import Ranker
    from quorank.pipelines.table_ranker import TableRanker

    rng, folder = np.random.default_rng(0), data / "logs" / "movielens-1m"
    if name in ("table", "dated"):
        rows = pq.read_table("dated-test.parquet").drop_columns(["label", *["called_at"] * (name == "table")])
        starts = rng.integers(0, len(rows) - size, count)
        return TableRanker.load(name).score, [{"rows": rows[start : start + size].to_pylist()} for start in starts]
    if name in ("log", "movielens-1m"):
        log, requests = folder / "log.parquet", folder / "requests.parquet"
    else:
        log = data / "impressions" / name / "events"
        requests = log / "after.parquet" if name == "kuairand" else log.parent / "test.parquet"
    items = pq.read_table(log, columns=["item_id"])["item_id"].unique().to_numpy(zero_copy_only=False)
    requests, calls = pq.read_table(requests), []
    for row in requests.take(rng.choice(len(requests), count, replace=False)).to_pylist():
        call = {"history": row["history"] if name == "log" else None}
        call["candidates"] = rng.choice(items, size, replace=False).tolist()
        if name != "log":
            context = {column: row[column] for column in ("tab", "device", "platform") if column in row}
            call |= {"user": row["user_id"], "time": row["timestamp"], "context": context}
        if name == "trivago":
            prices = rng.integers(20, 300, size).tolist()
            call["candidate_features"] = {"position": list(range(1, size + 1)), "price": prices}
        calls.append(call)
    ranker = Ranker.load(name) if name == "log" else Ranker.load(name, log=log)
    # A service that has run for a while has met its catalogue.
    for start in range(0, len(items), 1000):
        some = items[start : start + 1000].tolist()
        features = {"position": [1] * len(some), "price": [1] * len(some)}
        ranker.rank(**calls[0] | {"candidates": some} | ({"candidate_features": features} if name == "trivago" else {}))
    return ranker.rank, calls


def work(data: Path) -> None:
    """Answer the driver's lines: load a case, or time its next round of calls, none of which is made twice."""
    call, rounds = print, iter([])
    for line in sys.stdin:
        if case := json.loads(line):
            name, size, count = case
            call, calls = calls_of(data, name, size, count * (ROUNDS + 1))
            rounds = (calls[start : start + count] for start in range(0, len(calls), count))
        seconds, result = [], None
        for arguments in next(rounds):
            started = time.perf_counter()
            result = call(**arguments)
            seconds.append(time.perf_counter() - started)
        print(json.dumps([seconds, list(map(float, getattr(result, "scores", result)))]), flush=True)


def medians(*sides: tuple[subprocess.Popen, str, int], count: int) -> list[float]:
    """Time each worker's model and size in turns. Sides that have the same export must give the same scores."""

    def ask(worker: subprocess.Popen, line: Any) -> Any:
        print(json.dumps(line), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    scores = [ask(worker, [name, size, count])[1] for worker, name, size in sides]
    if len({side[1:] for side in sides}) == 1:
        np.testing.assert_allclose(scores[0], scores[-1], atol=1e-4)
    rounds = [[ask(worker, None)[0] for worker, _, _ in sides] for _ in range(ROUNDS)]
    return [float(np.median(own)) for own in zip(*rounds, strict=True)]


def seconds_to_score(python: str, code: str | None) -> float:
    """Time a new process, until a program has its first score, or with no program until `rank` has written its file."""
    started = time.perf_counter()
    if code is None:
        quorank(python, f"rank log request.parquet --out ranked-{os.getpid()}.parquet")
        seconds = time.perf_counter() - started
        Path(f"ranked-{os.getpid()}.parquet").unlink()
        return seconds
    with subprocess.Popen([python, "-P", "-c", f"{code}; print(flush=True)"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return time.perf_counter() - started


def compared(label: str, now: float, earlier: float, unit: str = "ms") -> list[str]:
    scale = 1000 if unit == "ms" else 1
    return [label, *(f"{scale * own:.3g} {unit}" for own in (now, earlier)), f"{earlier / now:.2f}x"]


def latencies(data: Path, pythons: list[str]) -> dict[str, str]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    commands = [[python, __file__, str(data), ".", "", "--worker"] for python in pythons]
    same, default = [], []
    with subprocess.Popen(commands[0], **pipes) as now, subprocess.Popen(commands[1], **pipes) as earlier:
        for label, name, size, count in (
            ("20 candidates", "log", 20, 50),
            ("1,000 candidates", "log", 1000, 30),
            ("50 table rows", "table", 50, 20),
            ("50 table rows, with a date as text", "dated", 50, 5),
        ):
            same.append(compared(label, *medians((now, name, size), (earlier, name, size), count=count)))
        for name in DEFAULT_MODELS:
            for size, count in ((20, 40), (1000, 5)):
                both = medians((now, name, size), (earlier, "log", size), count=count)
                default.append(compared(f"{name}, {size:,} candidates", *both))
    return {
        "same-export": table(["median of a call", "now", "earlier", "quicker"], same),
        "default-models": table(["median of a call", "with `--log`", "earlier, simpler model", "quicker"], default),
    }


def starts(pythons: list[str]) -> str:
    rows = []
    for label, code in (("`Ranker`", FIRST_RANKING), ("`TableRanker`", FIRST_ROW), ("`quorank rank`", None)):
        runs = [[seconds_to_score(python, code) for python in pythons] for _ in range(STARTS)]
        rows.append(compared(label, *map(median, zip(*runs, strict=True)), unit="s"))
    shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)
    both = (seconds_to_score(python, FIRST_RANKING) for python in pythons)
    rows.append(compared("`Ranker`, the one load that traces an older export", *both, unit="s"))
    return table(["to the first score", "now", "earlier", "quicker"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("earlier", metavar="EARLIER")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    data = options.data.resolve()
    if options.worker:
        return work(data)
    options.work.mkdir(parents=True, exist_ok=True)
    os.chdir(options.work)
    os.environ.update(ONE_THREAD, XDG_CACHE_HOME=str(Path("cache").resolve()))
    # A PYTHONPATH that leads to this checkout must not reach the earlier release.
    earlier = Path("earlier-python").resolve()
    earlier.write_text(f'#!/bin/sh\nunset PYTHONPATH\nexec {shlex.quote(options.earlier)} "$@"\n')
    earlier.chmod(0o755)
    pythons = [sys.executable, str(earlier)]
    write_inputs(data)
    for python, models in zip(pythons, (DEFAULT_MODELS, EARLIER_MODELS), strict=True):
        for name, (prepare, train) in models.items():
            make(python, name, prepare, train, data)
    tables = latencies(data, pythons) | {"start": starts(pythons)}
    rewrite("serving-results.md", tables)
    print(*tables.values(), sep="\n\n")


if __name__ == "__main__":
    main()
