"""The walk of docs/serve.md with real processes, and with a kill and a load of requests on the way."""

import os
import re
import shlex
import signal
import subprocess
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from clients import answer, call, under_load
from helpers import QUORANK, flags, sequences, wait_until

from quorank.data.dataset import Dataset
from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.data.synthetic import write_synthetic_log
from quorank.pipelines.serving.export import export

PAGE = (Path(__file__).parents[2] / "docs/serve.md").read_text()
LATER = 1_800_000_001
# test_slurm.py has the cluster. Here a job runs at once, and one that fails ends the script.
PROGRAMS = {
    "sbatch": 'bash -c "${@: -1}" >&2 && echo 1',
    "srun": 'exec "$@"',
    "quorank": f'exec {shlex.join(QUORANK)} "$@"',
}


def block(language, containing):
    return next(b for b in re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE) if containing in b)


def shell(script):
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr


@contextmanager
def started(line):
    with subprocess.Popen([*shlex.split(line), "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def curl(url, line):
    _, _, address, _, body = shlex.split(line)
    return answer(url, address.removeprefix("127.0.0.1:8000"), body)


def event(number):
    """Some users and all items are new, and each user keeps to one item, which an update can learn."""
    return {"user_id": 100 + number % 30, "item_id": 100 + number % 6, "timestamp": LATER + number}


def assert_scores_are_ranks(url):
    requests = [{"user_id": user, "candidates": [user, 5, 40, 105]} for user in range(130)]
    pq.write_table(pa.Table.from_pylist(requests), "requests.parquet")
    shell("quorank rank current/model requests.parquet --log whole.csv --out ranked.parquet")
    served = [answer(url, "/rank", request)["scores"] for request in requests]
    np.testing.assert_allclose(served, pq.read_table("ranked.parquet")["scores"].to_pylist(), atol=1e-5)


def test_a_model_is_served_killed_updated_and_swapped_with_nothing_lost(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bin").mkdir()
    for name, script in PROGRAMS.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    pyarrow.csv.write_csv(pq.read_table(write_synthetic_log(tmp_path / "source", 120, 100, 10)[0]), "log.csv")
    log = Path("log.csv").read_bytes()
    prepare("log.csv", "data")
    shell(f"quorank train data --out run {shlex.join(flags())}")
    export("run", "model")
    linking, serving = block("sh", "quorank serve").splitlines()
    shell(linking)

    def post(number):
        with suppress(OSError, HTTPException):
            return answer(url, "/events", {"events": [event(number)]})

    with started(serving) as (process, url):
        ranking = block("sh", "/rank").splitlines()[0]
        before = curl(url, ranking)
        assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()
        assert curl(url, block("sh", "/events")) == {"stored": 1} and curl(url, ranking) != before
        with under_load(post, pause=0) as (posts,):
            wait_until(lambda: len(posts) > 200)
            process.kill()
            wait_until(lambda: posts[-1] is None)
    acknowledged = posts.index(None)
    with max(Path("log.csv.posted").glob("*.jsonl")).open("a") as file:
        file.write('{"user_id":"1","item_id":"torn')

    with started(serving) as (process, url):
        # A client does not know whether its last post arrived, and sends it again.
        assert post(acknowledged - 1) and post(acknowledged)
        assert len(curl(url, block("sh", "/rank").splitlines()[1])["ranked"]) == 3
        old = answer(url, "/health")["version"]

        def rank(number):
            return call(url, "/rank", {"user_id": number % 130, "candidates": [1, 2, 3]})

        with under_load(rank, rank, lambda number: post(acknowledged + 1 + number), pause=0.05) as (ranks, more, posts):
            shell(block("bash", "sbatch"))
            wait_until(lambda: ranks[-1].headers["quorank-model"] != old)
        assert {response.status for response in ranks + more} == {200} and all(posts)
        assert len({response.headers["quorank-model"] for response in ranks}) == 2

        # An independent log: the first one, and what the clients were told had been stored.
        events = [
            {"user_id": 1, "item_id": 40, "timestamp": LATER - 1},
            *map(event, range(acknowledged + 1 + len(posts))),
        ]
        Path("whole.csv").write_bytes(
            log + "".join("{user_id},{item_id},{timestamp}\n".format(**e) for e in events).encode()
        )
        assert_scores_are_ranks(url)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0

    prepare("log.csv.posted", "appended", PrepareSettings(append="current/data"))
    prepare("whole.csv", "whole")
    assert sequences(Dataset(Path("appended"))) == sequences(Dataset(Path("whole")))
    assert Path("log.csv").read_bytes() == log
    exec(block("python", "serve("), {})
