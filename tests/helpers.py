"""Shared by the tests: a small model's settings, and ways to run and inspect it."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from quorank.data.dataset import Dataset
from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.data.sampling.lists import ListSampler
from quorank.pipelines.runs.checkpoints import read_state
from quorank.pipelines.runs.history import read_history
from quorank.pipelines.runs.progress import list_checkpoints
from quorank.pipelines.settings import settings_from

QUORANK = [sys.executable, "-m", "quorank.pipelines"]
SMALL = {
    "data.max_history": 8,
    "data.negatives": 7,
    "data.shared_negatives": 0,
    "model.dim": 16,
    "model.hidden": 16,
    "model.head_hidden": 8,
    "adapter.dim": 8,
    "embedding.threshold": 100,
    "embedding.own_events": 8,
    "base.batch_size": 128,
    "base.learning_rate": 0.003,
    "base.table_learning_rate": 0.05,
    "base.max_epochs": 2,
    "adapter.batch_size": 128,
    "adapter.max_epochs": 2,
    "trainer.accelerator": "cpu",
    "trainer.threads": 1,
    "wandb.mode": "disabled",
}
NO_NOISE = {"model.dropout": 0, "adapter.summary": "mean"}


def small(overrides=None):
    return settings_from(SMALL | (overrides or {}))


def flags(overrides=None):
    return [word for name, value in (SMALL | (overrides or {})).items() for word in (f"--{name}", str(value))]


def cli(*arguments, env=None, timeout=240):
    command = [*QUORANK, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=timeout)


def start(*arguments):
    return subprocess.Popen([*QUORANK, *map(str, arguments)], stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return result


def steps_done(run):
    return max((row["step"] for row in read_history(Path(run))), default=0)


def ranks_of(launcher):
    """The process ids of a launcher's ranks, in rank order."""
    return [int(pid) for pid in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()]


def last_state(run):
    folder = Path(run) / "checkpoints"
    return read_state(folder / list_checkpoints(folder)[-1])


def assert_same_state(one, other, tolerance=0.0):
    assert one.keys() == other.keys()
    for name in one:
        torch.testing.assert_close(
            one[name], other[name], atol=tolerance, rtol=0, msg=lambda text, n=name: f"{n}: {text}"
        )


def curve(run):
    """What a run logged, less its timings."""
    keys = ("step", "stage", "learning_rate", "validation/gauc")
    return [{key: row.get(key) for key in keys} for row in read_history(Path(run))]


def prepared(folder, log, **options):
    """Prepare a log given as columns, as text, or as a path."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(log, dict):
        pq.write_table(pa.table(log), folder / "log.parquet")
        log = folder / "log.parquet"
    elif isinstance(log, str):
        (folder / "log.csv").write_text(log)
        log = folder / "log.csv"
    prepare(
        log, folder / "data", PrepareSettings(**{k: str(v) if isinstance(v, Path) else v for k, v in options.items()})
    )
    return Dataset(folder / "data")


def ids_of(data, owner):
    vocabulary = data.catalogue.vocabulary(owner)
    return dict(zip(vocabulary.indices.tolist(), vocabulary.ids.to_pylist(), strict=True))


def sequences(data):
    """Every user's events, in their own ids."""
    users, items, result = ids_of(data, "user"), ids_of(data, "item"), {}
    for row in pq.ParquetFile(data.folder / "log.parquet").read().to_pylist():
        if row.get("request") is None:
            result.setdefault(users[row["user"]], []).append(items[row["item"]])
    return result


def held_out_requests(data, split="test"):
    """A split's requests, as a user's own file would have them."""
    users, items = ids_of(data, "user"), ids_of(data, "item")
    return [
        {
            "user_id": users[row["user"]],
            "history": [items[index] for index in row["items"][:end]],
            "candidates": [items[index] for index in candidates],
            "labels": labels,
        }
        for row in pq.read_table(data.folder / split).to_pylist()
        for end, candidates, labels in zip(row["ends"], row["candidates"], row["labels"], strict=True)
    ]


def with_negatives(data, negatives):
    """A function that gives training requests the lists which a key draws for them."""
    sampler = ListSampler(data, negatives, torch.device("cpu"))

    def drawn(requests, key=0):
        candidates = sampler.draw(requests, key).candidates.numpy()
        return replace(
            requests, candidates=candidates, labels=np.eye(1, negatives + 1, dtype=np.int8).repeat(len(requests), 0)
        )

    return drawn


def with_users_events(order):
    return replace(order, user_events=True, later_events=True)
