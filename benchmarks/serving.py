"""Measure `quorank serve` over loopback, beside a plain FastAPI wrapper of `Ranker.rank`.

DATA holds logs/movielens-1m and impressions/trivago. The models in WORK are reused. They train for only a few steps,
which changes no timing.
"""

import argparse
import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import uvloop
from pages import rewrite, table

QUORANK = [sys.executable, "-P", "-m", "quorank.pipelines"]
ONE_THREAD = {"WANDB_MODE": "disabled", "OMP_NUM_THREADS": "1"}
BRIEFLY = "--base.max_steps 150 --adapter.max_steps 30 --validation.max_requests 2000"
TRIVAGO = (
    "{0}/events/before.parquet --event-features action --requests {0}/train.parquet --group request_id --label clicked"
    " --context device,platform --candidate-features position,price"
)
ROUNDS, SECONDS, MANY, REPEATS = 3, 2.0, 32, 10
WRAPPER = """
import socket, sys, uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from quorank.pipelines.ranker import Ranker

class Request(BaseModel):
    history: list[int]
    candidates: list[int]

app, ranker = FastAPI(), Ranker.load(sys.argv[1])

@app.post("/rank")
{} rank(request: Request):
    return ranker.rank(request.history, request.candidates)._asdict()

listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{{listener.getsockname()[1]}}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
"""


def exported(work: Path, name: str, source: str) -> Path:
    """Prepare, train and export, unless that has been done."""
    data, run, model = (work / f"{name}-{part}" for part in ("data", "run", "model"))
    for out, command in ((data, f"prepare {source}"), (run, f"train {data} {BRIEFLY}"), (model, f"export {run}")):
        if not model.exists() and (out == run or not out.exists()):
            words = [*QUORANK, *command.split(), "--out", out]
            subprocess.run(words, check=True, stdout=subprocess.DEVNULL, env=os.environ | ONE_THREAD)
    return model


@contextmanager
def running(command: Sequence[str | Path], env: dict[str, str] | None = None) -> Iterator[int]:
    """Start a server, and yield its port."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})) as server:
        try:
            yield int(server.stdout.readline().rpartition(":")[2])
        finally:
            server.terminate()


def load(port: int, path: str, bodies: Iterator[Any], connections: int, seconds: float) -> tuple[float, np.ndarray]:
    """Keep every connection busy for some seconds. Return the requests a second, and each one's milliseconds."""
    times: list[float] = []

    async def client(until: float) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, family=socket.AF_INET)
        while time.perf_counter() < until and (body := next(bodies, None)):
            head = (
                f"POST {path} HTTP/1.1\r\nhost: here\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
            )
            sent = time.perf_counter()
            writer.write(f"{head}\r\n\r\n{body}".encode())
            answer = await reader.readuntil(b"\r\n\r\n")
            content = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", answer)[0]))
            times.append(time.perf_counter() - sent)
            assert answer.startswith(b"HTTP/1.1 200"), content
        writer.close()

    async def clients() -> float:
        started = time.perf_counter()
        await asyncio.wait_for(asyncio.gather(*(client(started + seconds) for _ in range(connections))), seconds + 120)
        return time.perf_counter() - started

    taken = uvloop.run(clients())
    return len(times) / taken, 1000 * np.array(times)


def figures(rounds: Sequence[tuple[float, np.ndarray]]) -> list[str]:
    """Give the median round's rate, and the percentiles of all."""
    times = np.concatenate([times for _, times in rounds])
    return [f"{np.median([rate for rate, _ in rounds]):,.0f}", *(f"{p:.1f}" for p in np.percentile(times, [50, 99]))]


def against_wrappers(source: Path, model: Path, earlier: str | None) -> str:
    """The servers take turns, so that all meet the same noise."""
    rows = pq.read_table(source / "requests.parquet", columns=["history", "candidates"]).to_pylist()
    bodies = cycle([json.dumps(row | {"history": row["history"][-50:]}) for row in rows])
    plain = {kind: [sys.executable, "-P", "-c", WRAPPER.format(kind), model] for kind in ("def", "async def")}
    servers = {"`quorank serve`": running([*QUORANK, "serve", model, "--port", "0"])}
    servers |= {f"plain wrapper, `{kind}`": running(command) for kind, command in plain.items()}
    if earlier:
        servers["plain wrapper, `def`, of the `Ranker` that ran on torch"] = running(
            plain["def"], ONE_THREAD | {"PYTHONPATH": earlier}
        )
    with ExitStack() as stack:
        ports = {name: stack.enter_context(server) for name, server in servers.items()}
        rounds = {(name, connections): [] for connections in (MANY, 1) for name in ports}
        for port in ports.values():
            load(port, "/rank", islice(bodies, len(rows)), MANY, 10)
        for _ in range(ROUNDS):
            for (name, connections), own in rounds.items():
                own.append(load(ports[name], "/rank", bodies, connections, SECONDS if connections > 1 else SECONDS / 2))
    header = ["server", "connections", "requests a second", "median, ms", "99th percentile, ms"]
    return table(header, ([name, str(connections), *figures(own)] for (name, connections), own in rounds.items()))


def with_a_log(source: Path, model: Path, work: Path) -> str:
    """Rank and post with the log as it is, and with one that is several times as long."""
    lists = pq.read_table(source / "test.parquet").group_by("request_id", use_threads=False)
    lists = lists.aggregate(
        [(name, "first") for name in ("user_id", "timestamp", "device", "platform")]
        + [(name, "list") for name in ("item_id", "position", "price")]
    )
    names = "request_id user_id timestamp device platform candidates candidate_position candidate_price"
    requests = cycle(list(map(json.dumps, lists.rename_columns(names.split()).to_pylist())))
    log, rows = pq.read_table(source / "events"), []
    users, end = log["user_id"].cast(pa.string()), pc.max(log["timestamp"]).as_py()
    for repeats in (1, REPEATS):
        copies = [pc.binary_join_element_wise(users, "~" * copy, "") for copy in range(repeats)]
        longer = pa.concat_tables(log.set_column(log.column_names.index("user_id"), "user_id", own) for own in copies)
        pq.write_table(longer, work / "log.parquet")
        shutil.rmtree(work / "log.parquet.posted", ignore_errors=True)
        later = (event | {"timestamp": end + number} for number, event in enumerate(cycle(log[:20_000].to_pylist())))
        posts = (json.dumps({"events": [event]}) for event in later)
        with running([*QUORANK, "serve", model, "--port", "0", "--log", work / "log.parquet"]) as port:
            load(port, "/rank", requests, MANY, SECONDS)
            for path, bodies in (("/events", posts), ("/rank", requests)):
                for connections in (MANY, 1):
                    rounds = [load(port, path, bodies, connections, SECONDS / 2) for _ in range(ROUNDS)]
                    rows.append([f"`{path}`", f"{len(longer):,}", str(connections), *figures(rounds)])
    header = ["path", "events in the log", "connections", "requests a second", "median, ms", "99th percentile, ms"]
    return table(header, sorted(rows, key=lambda row: (row[0], row[2]), reverse=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--earlier", metavar="DIR", help="Also wrap the Ranker of an earlier checkout, DIR/quorank.")
    parser.add_argument("--only", choices=("http", "logged"))
    arguments = parser.parse_args()
    work, movies, hotels = arguments.work, arguments.data / "logs/movielens-1m", arguments.data / "impressions/trivago"
    work.mkdir(parents=True, exist_ok=True)
    tables = {}
    if arguments.only != "logged":
        source = f"{movies}/log.parquet --items {movies}/items.parquet --ties file"
        tables["http"] = against_wrappers(movies, exported(work, "movielens", source), arguments.earlier)
    if arguments.only != "http":
        tables["logged"] = with_a_log(hotels, exported(work, "trivago", TRIVAGO.format(hotels)), work)
    print(*tables.values(), sep="\n\n")
    rewrite("serve.md", tables)


if __name__ == "__main__":
    main()
