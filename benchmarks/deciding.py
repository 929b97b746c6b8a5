"""Time `evaluate`, `compare` and `rank --explain` on real data, and rewrite the table in docs/compare.md.

DATA holds logs/movietweetings, impressions/kuairand and tables/census. EARLIER is a command that starts the Python of
an earlier release. That prepares the data and trains briefly, so that both sides can open the runs, which WORK keeps.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq
from pages import rewrite, table

EXPLAINED = 200
TWICE = """
import contextlib, io, sys, time
from quorank.pipelines.cli.main import run
for _ in range(2):
    with contextlib.redirect_stdout(io.StringIO()):
        assert run(sys.argv[1:]) == 0
    print(time.process_time())
"""
"""The first call costs what the command does, start-up included, and the second what a running program pays."""


class Case(NamedTuple):
    """A data set, whose files are relative to its folder."""

    title: str
    folder: str
    prepare: str
    train: str
    judged: str
    """A file of labelled requests, or nothing for the test split."""
    ranked: str
    ranking: str = ""


CASES = {
    "m": Case(
        "movietweetings, 4,692 requests",
        "logs/movietweetings",
        "log.parquet --items items.parquet",
        "--base.max_steps 200 --adapter.max_steps 40",
        "",
        "requests.parquet",
    ),
    "k": Case(
        "kuairand, 16,706 impressions",
        "impressions/kuairand",
        "events/before.parquet --items items.parquet --users users.parquet --context tab"
        " --event-features tab,click,long_view,like,watch_seconds --requests events/before.parquet"
        " --label click,long_view,like,watch_seconds",
        "--base.max_steps 100",
        "",
        "events/after.parquet",
        "--log events",
    ),
    "c": Case(
        "census, 99,762 rows",
        "tables/census",
        "train.parquet --label income,never_married",
        "--base.max_steps 100",
        "test.parquet",
        "test.parquet",
    ),
}


def output(command: list[str], folder: Path) -> str:
    one_core = os.environ | {"WANDB_MODE": "disabled", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=folder, env=one_core, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(name: str, case: Case, source: Path, work: Path, earlier: list[str]) -> list[list[str]]:
    def quorank(python: list[str], line: str) -> None:
        output([*python, "-P", "-m", "quorank.pipelines", *line.split()], source)

    def seconds(python: list[str], line: str) -> tuple[float, float]:
        first, second = map(float, output([*python, "-P", "-c", TWICE, *line.split()], source).split())
        return first, second - first

    data, run, model, rows = (work / f"{name}-{part}" for part in ("data", "run", "model", "rows.parquet"))
    if not run.exists():
        quorank(earlier, f"prepare {case.prepare} --out {data}")
        quorank(earlier, f"train {data} --out {run} {case.train}")
    shutil.rmtree(model, ignore_errors=True)
    now, given = [sys.executable], f"--requests {case.judged}" if case.judged else ""
    quorank(now, f"export {run} --out {model}")
    pq.write_table(pq.read_table(source / case.ranked)[:EXPLAINED], rows)
    before, rank = (
        seconds(earlier, f"evaluate {run} {given}"),
        f"rank {model} {rows} --out {work}/out.parquet {case.ranking}",
    )
    compared = seconds(now, f"compare {model} {model} {given or f'--data {data}'}")
    pairs = {
        "`evaluate`": (seconds(now, f"evaluate {run} {given}"), before),
        "`compare`": (compared, (2 * before[0], 2 * before[1])),
        f"`rank --explain`, {EXPLAINED} rows": (seconds(now, f"{rank} --explain"), seconds(now, rank)),
    }
    return [
        [case.title, command, *(f"{own:.2f}" for pair in zip(*sides, strict=True) for own in pair)]
        for command, sides in pairs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("earlier", metavar="EARLIER", type=shlex.split)
    options, rows = parser.parse_args(), []
    options.work.mkdir(parents=True, exist_ok=True)
    for name, case in CASES.items():
        rows += measure(name, case, options.data.resolve() / case.folder, options.work.resolve(), options.earlier)
    print(text := table(["data", "", "command", "baseline", "in Python", "baseline"], rows))
    rewrite("compare.md", {"deciding": text})


if __name__ == "__main__":
    main()
