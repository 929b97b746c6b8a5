"""Time each command on a small and a large synthetic input, beside an earlier release, and rewrite docs/speed.md.

BEFORE is the command of a Python that has that release. Times are processor seconds on one thread.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pages import rewrite, table

from quorank.data.synthetic import write_synthetic_log, write_synthetic_table

SIZES = {"small": (1000, 2000, 3000), "large": (20_000, 50_000, 200_000)}
"""A log's users and items, and a table's rows."""
COMMANDS = {
    "`prepare`": "prepare ../log.parquet --items ../items.parquet --out data",
    "`plan`": "plan data",
    "`train`, 100 steps of stage 1": "train data --out run --stage base --base.max_steps 100 --adapter.max_steps 40",
    "`train`, 40 steps of stage 2": "train data --out run",
    "`status`": "status run",
    "`evaluate`": "evaluate run",
    "`export`": "export run --out model",
    "`rank`": "rank model ../requests.parquet --out ranked.parquet",
    "`recommend`": "recommend model ../requests.parquet --top 10 --out top.parquet",
    "`similar`": "similar model --top 10 --out similar.parquet",
    "`vectors`": "vectors model --out vectors.parquet",
    "`prepare`, a table": "prepare ../table.parquet --label label --out table",
    "`features`, of buckets": "features table --out found --budget 600 --kinds buckets",
    "`train`, 100 steps of a table": "train table --out table-run --base.max_steps 100",
    "`evaluate`, a table": "evaluate table-run",
    "`export`, a table": "export table-run --out table-model",
    "`rank`, a table": "rank table-model ../table.parquet --out scores.parquet",
}


def write_inputs(folder: Path, users: int, items: int, rows: int) -> None:
    write_synthetic_log(folder, users, items, seed=7)
    write_synthetic_table(folder / "table.parquet", rows, seed=7)
    ids = (items * np.random.default_rng(7).random((2, users // 2, 20)) ** 3).astype(int).tolist()
    pq.write_table(pa.table({"history": ids[0], "candidates": ids[1]}), folder / "requests.parquet")


def as_command(python: Sequence[str], folder: Path, words: Sequence[str]) -> float:
    command = [*python, "-P", "-m", "quorank.pipelines", *words]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime


def as_function(folder: Path, words: Sequence[str]) -> float:
    """Each command is a thin call of its public function, so this times that in a process that has started."""
    from quorank.pipelines.cli.main import run

    start = time.process_time()
    with chdir(folder), redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        assert run(words) == 0, words
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("before", metavar="BEFORE", type=shlex.split)
    options, rows = parser.parse_args(), {title: [title] for title in COMMANDS}
    os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled"}
    for size, shape in SIZES.items():
        shutil.rmtree(folder := options.work.resolve() / size, ignore_errors=True)
        write_inputs(folder, *shape)
        for side in ("warm-up", "function", "command", "before"):
            (folder / side).mkdir()
        for title, line in COMMANDS.items():
            words = shlex.split(line)
            if size == "small":
                as_function(folder / "warm-up", words)
            seconds = [
                as_function(folder / "function", words),
                as_command([sys.executable], folder / "command", words),
                as_command(options.before, folder / "before", words),
            ]
            rows[title] += [f"{own:.2f}" if own < 10 else f"{own:.1f}" for own in seconds]
            print(size, rows[title], flush=True)
    header = ["", *(name for size in SIZES for name in (f"{size}: Python", "command", "earlier"))]
    rewrite("speed.md", {"commands": table(header, rows.values())})


if __name__ == "__main__":
    main()
