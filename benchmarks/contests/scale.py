"""How time and memory grow with the log, the catalogue and the table. Inputs are synthetic."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from quorank.data.assignment import RowMap
from quorank.data.batch import Batch
from quorank.data.catalogue import Catalogue
from quorank.data.collate import Collator, Field
from quorank.data.jagged import Jagged
from quorank.data.requests import Requests
from quorank.data.schema import ITEM, Feature, LogFormat, Objective, Schema
from quorank.data.synthetic import write_synthetic_log
from quorank.modules.embeddings.exchange import Exchange
from quorank.modules.embeddings.layout import Demand, plan_layouts
from quorank.modules.embeddings.replicated import ReplicatedTables
from quorank.modules.embeddings.tables import Tables
from quorank.modules.model import Model
from quorank.modules.spec import ModelSpec
from quorank.pipelines.runtime.launch import launch
from quorank.pipelines.runtime.world import World
from quorank.pipelines.settings import Settings

from .bench import AS_IN_THE_PAPER, REPEATS, Bench, Row, command_line, judged, spread

_LOADER = """
import re, sys
from pathlib import Path
from quorank.pipelines.runs.building import build_model
from quorank.pipelines.runs.run import Run
from quorank.pipelines.training.feed import Feed
from quorank.pipelines.runtime.world import joined
from quorank.slurm.environment import Place

run = Run.open(sys.argv[1])
with joined(Place(), run.settings.trainer) as world:
    feed = Feed(run, world, "base", build_model(run, world))
    for step in range(min(feed.steps_per_epoch, 2000)):
        feed.make(step)
print(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def _measured(command: list[str]) -> tuple[float, float]:
    """Seconds, and peak GiB."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def _growth(label: str, small: float, large: float, limit: float, unit: str) -> Row:
    verdict = judged(f"at most {limit:g}x", large <= limit * small)
    return Row(label, spread([large], unit), spread([small], unit), f"{large / small:.2f}x", verdict)


def logs(bench: Bench) -> Iterator[Row]:
    results = []
    for events in (5_000_000, 50_000_000):
        folder = bench.scratch()
        log, items = write_synthetic_log(folder, events // 20, events // 50)
        results.append(
            _measured(command_line("prepare", log, "--items", items, "--out", folder / "data", options=AS_IN_THE_PAPER))
        )
        shutil.rmtree(folder)
    (small, _), (large, memory) = results
    yield _growth("`prepare`, 50 against 5 million events", small, large, 12, " s")
    yield Row("its peak memory", f"{memory:.2f} GiB", "", "", judged("under 4 GiB", memory < 4))


def _catalogue(bench: Bench, items: int) -> tuple[float, float]:
    folder, events = bench.scratch(), np.arange(items + items // 20)
    columns = {"user_id": events // 40, "item_id": events * 7919 % items, "timestamp": events}
    pq.write_table(pa.table(columns), folder / "log.parquet")
    _measured(command_line("prepare", folder / "log.parquet", "--out", folder / "data", options=AS_IN_THE_PAPER))
    options = {"base.max_epochs": 1, "base.batch_size": 4096, "adapter.max_epochs": 0, "validation.max_requests": 5000}
    seconds, _ = _measured(
        command_line("train", folder / "data", "--out", folder / "run", options=bench.options(options))
    )
    kibibytes = int(subprocess.check_output([sys.executable, "-c", _LOADER, folder / "run"]))
    shutil.rmtree(folder)
    return seconds, kibibytes / 1024


def catalogues(bench: Bench) -> Iterator[Row]:
    small, large = (_catalogue(bench, items) for items in (1_000_000, 10_000_000))
    yield _growth("`train`, an epoch, 10 against 1 million items and events", small[0], large[0], 12, " s")
    yield _growth("the private memory of a process that only loads those", small[1], large[1], 1.1, " MiB")


def step_seconds(world: World, ids: int) -> list[float]:
    """Whole training steps but for the loader, on 2,048 targets a rank. Ids are Zipfian, and scattered."""
    settings, rng, sequences, length = Settings(), np.random.default_rng(world.rank), 41, 50
    (layout,) = plan_layouts([Demand(ITEM, ids, frequent=ids // 100)], settings.model.dim, settings.embedding)
    features = [Feature(name=ITEM, scope="item", kind="id", size=ids)]
    schema = Schema(features=features, objectives=[Objective(label="label", loss="listwise")], log=LogFormat())
    spec = ModelSpec(schema, [layout], settings.model, settings.table, max_history=length)
    assignment = np.zeros((ids, 2), np.int32)
    row_map = RowMap(assignment, layout.partition, {table.name: table.rows for table in layout.tables})
    fields = [Field(ITEM, features, (), row_map)]
    collator = Collator(Catalogue(Path(), features), fields, spec.has_candidate_rows, ranks=world.ranks)
    targets = np.arange(sequences * length)

    def batch() -> Batch:
        popularity = np.power(ids, rng.random((len(targets), 21))).astype(np.int64) - 1
        drawn = popularity * 1_000_003 % ids
        assignment[drawn] = np.stack([drawn, np.where(popularity < ids // 100, popularity + 1, 0)], 2)
        histories, zeros = Jagged.from_lengths(drawn[:, 0], np.full(sequences, length)), np.zeros_like(targets)
        labels = np.eye(1, 20).repeat(len(targets), 0)
        requests = Requests(
            histories, targets // length, targets % length + 1, zeros, drawn[:, 1:], labels, zeros, zeros
        )
        return collator(requests, shared=True, one_bucket=True).map(lambda tensor: tensor.to(world.device))

    if world.ranks == 1:
        tables = Tables(ReplicatedTables.create(layout.tables, 0, world.device))
    else:
        from quorank.modules.embeddings.sharded import ShardedTables

        none, shards = ReplicatedTables({}), ShardedTables(layout.tables, 0, world.device, world.ranks, 1e-6)
        tables = Tables(none, Exchange(none, shards, world.device, world.control))
    tables.set_learning_rate(0.05)
    model = Model(spec, tables).to(world.device)
    optimizer, times = torch.optim.AdamW(model.network.parameters(), fused=True), []
    for _ in range(REPEATS + 1):
        batches, start = [batch() for _ in range(10)], time.perf_counter()
        for one in batches:
            optimizer.zero_grad()
            model.summed_loss(one).backward()
            optimizer.step()
            tables.step()
        if world.device.type == "cuda":
            torch.cuda.synchronize(world.device)
        times.append((time.perf_counter() - start) / len(batches))
    return times[1:]


def tables(bench: Bench) -> Iterator[Row]:
    trainer = bench.settings({}).trainer
    for ranks, where in ((1, "one rank"), (2, "sharded on two"))[: torch.cuda.device_count() or None]:
        small, large = (
            1000 * np.median(launch(f"{__name__}:step_seconds", (ids,), ranks, trainer)) for ids in (10**5, 10**8)
        )
        yield _growth(f"a step, 100 million against 100,000 ids, {where}", small, large, 1.5, " ms")
