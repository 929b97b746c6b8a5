"""Time the training step beside earlier releases, on logs whose items follow Zipf's law, and rewrite docs/step.md.

EARLIER is the command of a Python that has commit 1a95357, whose model both sides train. BEFORE is that of a release
with today's default model. It needs two idle cores. Logs and prepared data in WORK are reused.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from on_gpu.logs import write_zipf_log
from pages import rewrite, table

EVENTS = {1_000_000: 3_000_000, 10_000_000: 13_000_000}
STAGE_1 = {"adapter.max_epochs": 0, "wandb.mode": "disabled"}
A_CORE_EACH = {"trainer.threads": 1, "data.workers": 0}


@dataclass(frozen=True)
class Side:
    """A side is one release with one model."""

    name: str
    python: Sequence[str]
    work: Path
    prepare_flags: Sequence[str] = ()
    settings: Mapping[str, Any] | None = None

    def call(self, *words: object) -> str:
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH" or self.is_ours}
        command = [*self.python, "-P", *map(str, words)]
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout

    @property
    def is_ours(self) -> bool:
        return list(self.python) == [sys.executable]

    def data(self, items: int) -> Path:
        if not (log := self.work / f"{items}.parquet").exists():
            write_zipf_log(log, EVENTS[items], items)
        if not (data := self.work / f"{self.name}-{items}").exists():
            self.call("-m", "quorank.pipelines", "prepare", log, "--out", data, *self.prepare_flags)
        return data

    def empty_run(self) -> Path:
        shutil.rmtree(run := self.work / "run", ignore_errors=True)
        run.mkdir()
        return run

    def probe(self, items: int) -> dict[str, float]:
        values = json.dumps({**(self.settings or {}), **A_CORE_EACH, "base.batch_size": 2048})
        return json.loads(
            self.call(Path(__file__).with_name("step_probe.py"), self.data(items), self.empty_run(), values)
        )

    def train(self, values: Mapping[str, Any], devices: int = 1) -> tuple[float, float]:
        """Return the command's seconds, and its median requests a second after the first line."""
        data, run = self.data(1_000_000), self.empty_run()
        flags = [
            w for name, value in {**STAGE_1, **(self.settings or {}), **values}.items() for w in (f"--{name}", value)
        ]
        start = time.perf_counter()
        self.call("-m", "quorank.pipelines", "train", data, "--out", run, "--devices", devices, *flags)
        seconds = time.perf_counter() - start
        lines = map(json.loads, (run / "history.jsonl").read_text().splitlines()[1:])
        return seconds, median(line["requests_per_second"] for line in lines)


def faster(title: str, ours: float, theirs: float) -> list[str]:
    return [title, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}x"]


def sooner(title: str, ours: float, theirs: float, unit: str) -> list[str]:
    return [title, f"{ours:.1f} {unit}", f"{theirs:.1f} {unit}", f"{theirs / ours:.2f}x"]


def steps(count: int, batch: int | str) -> dict[str, Any]:
    """Settings for six lines of `count` steps, and next to no validation."""
    timed = {"base.max_steps": 6 * count, "trainer.log_steps": count, "base.batch_size": batch}
    return timed | {"validation.max_requests": 8}


def loader(ours: Side, theirs: Side) -> Iterator[list[str]]:
    for items in EVENTS:
        new, old = ours.probe(items), theirs.probe(items)
        size = f"{items // 10**6} million items"
        yield faster(f"The host's part, {size}, requests a second", new["host"], old["host"])
        yield faster("With the device's part on the same thread", new["whole"], old["whole"])
        yield ["The busiest of 4 ranks against the mean", f"{new['busiest']:.2f}", f"{old['busiest']:.2f}", ""]


def epoch(ours: Side, theirs: Side) -> Iterator[list[str]]:
    (new_seconds, new), (old_seconds, old) = (side.train({"base.max_epochs": 1}) for side in (ours, theirs))
    yield faster("Requests a second", new, old)
    yield sooner("The whole command", new_seconds, old_seconds, "s")


def ranks(ours: Side, theirs: Side) -> Iterator[list[str]]:
    tiny = steps(50, 8) | A_CORE_EACH | {"embedding.placement": "sharded"}
    for devices, where in ((1, "one rank"), (2, "two ranks")):
        new, old = (8000 / side.train(tiny, devices)[1] for side in (ours, theirs))
        yield sooner(f"A sharded step of 8 requests, {where}", new, old, "ms")
    for batch, count in (("auto", 40), (2048, 40), (16_384, 5)):
        values = steps(count, batch) | A_CORE_EACH
        rates = [[side.train(values, devices)[1] for devices in (1, 2)] for side in (ours, theirs)]
        cells = [f"{two:,.0f} against {one:,.0f}: {two / one:.2f}x" for one, two in rates]
        yield [f"Two ranks against one, requests a second, batch `{batch}`", *cells, ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("earlier", metavar="EARLIER", type=shlex.split)
    parser.add_argument("before", metavar="BEFORE", type=shlex.split)
    parser.add_argument("--only", nargs="+", choices=("loader", "epoch", "default", "ranks"))
    options = parser.parse_args()
    (work := options.work.resolve()).mkdir(parents=True, exist_ok=True)
    lists = Side(
        "lists", [sys.executable], work, ("--sampler", "mixer", "--ties", "file"), {"data.shared_negatives": 0}
    )
    earlier, before = Side("earlier", options.earlier, work), Side("before", options.before, work)
    contests = {
        "loader": loader(lists, earlier),
        "epoch": epoch(lists, earlier),
        "default": epoch(Side("default", [sys.executable], work), before),
        "ranks": ranks(lists, earlier),
    }
    for name in options.only or contests:
        print(text := table(["", "now", "earlier", "gain"], contests[name]), end="\n\n", flush=True)
        rewrite("step.md", {name: text})


if __name__ == "__main__":
    main()
