"""Run Quorank and LightGBM on real traffic, and regenerate the measured tables of docs/traffic-results.md.

DATA holds impressions/trivago, impressions/kuairand, impressions/retail and tables/census. Finished results in WORK
are reused, and the tables show those of every set.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import window_statistics
from pages import rewrite, table

QUORANK = (sys.executable, "-P", "-m", "quorank.pipelines")
PEER = Path(__file__).resolve().parent / "peers" / "traffic.py"
# A thread that spins while it waits would count as work.
ONE_THREAD = {
    "OMP_WAIT_POLICY": "PASSIVE",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "WANDB_MODE": "disabled",
}
SYSTEMS = ("logged order", "LightGBM", "Quorank, `--no-adapter`", "Quorank")
LOGGED, LIGHTGBM, BASE, FULL = SYSTEMS
LIST_METRICS = ("MRR", "GAUC")
LABEL_METRICS = ("AUC", "log loss", "R2", "mean prediction / mean label")
STEPS = ("prepare", "train", "export", "rank")

Figures = dict[str, dict[str, float]]
"""Each label's metrics, by name."""
Result = dict[str, Any]
"""The `seconds` of each step, and the figures of each of the `systems` that was judged."""


@dataclass(frozen=True)
class Traffic:
    """A data set. Its files, also those in the arguments of `prepare`, are relative to its folder."""

    folder: str
    labels: tuple[str, ...]
    prepare: str
    test: str = "test.parquet"
    lists: bool = False
    log: bool = True


SETS = {
    "trivago": Traffic(
        "impressions/trivago",
        ("clicked",),
        "events/before.parquet --event-features action --requests train.parquet --group request_id --label clicked"
        " --context device,platform --candidate-features position,price",
        lists=True,
    ),
    "kuairand": Traffic(
        "impressions/kuairand",
        ("click", "long_view", "like", "watch_seconds"),
        "events/before.parquet --items items.parquet --users users.parquet"
        " --event-features tab,click,long_view,like,watch_seconds --requests events/before.parquet"
        " --label click,long_view,like,watch_seconds --context tab",
        test="events/after.parquet",
    ),
    "retail": Traffic(
        "impressions/retail",
        ("bought",),
        "events/before.parquet --items items.parquet --requests train.parquet --group request_id --label bought",
        lists=True,
    ),
    "census": Traffic(
        "tables/census", ("income", "never_married"), "train.parquet --label income,never_married", log=False
    ),
}
PARTS = [*SETS, "statistics"]


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return the share of (positive, negative) pairs that are in the right order, with a tie as half."""
    _, level = np.unique(scores, return_inverse=True)
    positives, negatives = np.bincount(level, labels), np.bincount(level, 1 - labels)
    return float(positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum()))


def reciprocal_rank(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return one over the rank of the best positive, as a mean over its places among the negatives tied with it."""
    lead = scores[labels == 0] - scores[labels == 1].max()
    return fmean(1 / (ahead + 1) for ahead in range((lead > 0).sum(), (lead >= 0).sum() + 1))


def list_metrics(requests: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Average MRR and GAUC over the requests that have both a positive and a negative."""
    members: dict[object, list[int]] = {}
    for row, request in enumerate(requests.tolist()):
        members.setdefault(request, []).append(row)
    lists = [(labels[rows], scores[rows]) for rows in members.values() if 0 < labels[rows].sum() < len(rows)]
    return {"MRR": fmean(reciprocal_rank(*one) for one in lists), "GAUC": fmean(auc(*one) for one in lists)}


def label_metrics(labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Judge the predictions of one binary or numeric label over all rows."""
    calibration = {"mean prediction / mean label": float(predictions.sum() / labels.sum())}
    if not set(labels) <= {0, 1}:
        return calibration | {"R2": float(1 - np.square(predictions - labels).mean() / labels.var())}
    likelihoods = np.maximum(1 - np.abs(labels - predictions), 1e-7)
    return calibration | {"AUC": auc(labels, predictions), "log loss": float(-np.log(likelihoods).mean())}


def numbers(rows: pa.Table, column: str) -> np.ndarray:
    """Read a column that must have a finite number in each row."""
    values = rows[column].to_numpy().astype(float)
    if not np.isfinite(values).all():
        raise SystemExit(f"{column} has missing or infinite values")
    return values


def processor_seconds(command: Sequence[object], folder: Path, log: Path) -> float:
    """Run a command in a folder, and return the processor time that it and its children took."""
    with log.open("w") as out:
        words = list(map(str, command))
        process = subprocess.Popen(words, cwd=folder, stdout=out, stderr=out, env=os.environ | ONE_THREAD)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"A command failed; see {log}")
    return usage.ru_utime + usage.ru_stime


@dataclass(frozen=True)
class Contest:
    """The measurements on one set. Each works in a folder of its own, and leaves a JSON file of the same name."""

    name: str
    traffic: Traffic
    data: Path
    work: Path

    @property
    def source(self) -> Path:
        """Locate the folder of the set's files."""
        return self.data / self.traffic.folder

    def record(self, part: str, measure: Callable[[Path], Result]) -> None:
        """Take a measurement in an empty folder, unless its result is already there."""
        folder, file = self.work / part, self.work / f"{part}.json"
        if not file.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            (draft := folder / "result.json").write_text(json.dumps(measure(folder), indent=1))
            draft.replace(file)
            print(f"{self.name}: {part} is done", file=sys.stderr)

    def results(self, *parts: str) -> list[Result]:
        """Read those of the named results that are finished."""
        return [json.loads(file.read_text()) for part in parts if (file := self.work / f"{part}.json").exists()]

    def judge(self, scored: pa.Table) -> Figures:
        """Compute the metrics of a table that has a row for each test row."""
        test, labels = pq.read_table(self.source / self.traffic.test), self.traffic.labels
        if len(scored) != len(test):
            raise SystemExit(f"{self.name} has {len(test)} test rows, but {len(scored)} were scored")
        if self.traffic.lists:
            requests = test["request_id"].to_numpy()
            return {labels[0]: list_metrics(requests, numbers(test, labels[0]), numbers(scored, "score"))}
        return {label: label_metrics(numbers(test, label), numbers(scored, f"score_{label}")) for label in labels}

    def peer(self, python: Path, folder: Path) -> Result:
        """Run and judge LightGBM, and judge the logged order where the test rows have one."""
        out = folder / "scored.parquet"
        seconds = processor_seconds([python, PEER, self.data, self.name, out], folder, folder / "peer.log")
        systems = {LIGHTGBM: self.judge(pq.read_table(out))}
        if "position" in (test := pq.read_table(self.source / self.traffic.test)).column_names:
            systems[LOGGED] = self.judge(pa.table({"score": -numbers(test, "position")}))
        return {"seconds": {"peer": seconds}, "systems": systems}

    def quorank(self, folder: Path, step: str, *arguments: object) -> float:
        """Run a command among the set's files, with its output in a folder, and return its processor seconds."""
        return processor_seconds([*QUORANK, step, *arguments], self.source, folder / f"{step}.log")

    def prepare(self, folder: Path) -> Result:
        """Prepare the data that the seeds share, and write the test rows without their labels."""
        test = pq.read_table(self.source / self.traffic.test)
        pq.write_table(test.drop_columns(list(self.traffic.labels)), folder / "unlabelled.parquet")
        seconds = self.quorank(folder, "prepare", *self.traffic.prepare.split(), "--out", folder / "data")
        return {"seconds": {"prepare": seconds}, "systems": {}}

    def seed(self, seed: int, folder: Path) -> Result:
        """Train, export, rank and judge with one seed."""
        prepared, run, model = self.work / "prepare", folder / "run", folder / "model"
        settings = ["--seed", seed, "--trainer.threads", 1, "--wandb.mode", "disabled"]
        ranking = [model, prepared / "unlabelled.parquet", *(["--log", "events"] if self.traffic.log else [])]
        seconds = {
            "train": self.quorank(folder, "train", prepared / "data", "--out", run, *settings),
            "export": self.quorank(folder, "export", run, "--out", model),
            "rank": self.quorank(folder, "rank", *ranking, "--out", folder / "scored.parquet"),
        }
        systems = {FULL: self.judge(pq.read_table(folder / "scored.parquet"))}
        if self.traffic.lists:
            self.quorank(folder, "rank", *ranking, "--no-adapter", "--out", folder / "base.parquet")
            systems[BASE] = self.judge(pq.read_table(folder / "base.parquet"))
        return {"seconds": seconds, "systems": systems}


def summary(values: Sequence[float], digits: int) -> str:
    """Format the mean of some values, with their range if there are several."""
    if not values:
        return ""
    extremes = f" ({min(values):.{digits}f}-{max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{extremes}"


def accuracy_rows(contest: Contest, results: Sequence[Result], metrics: Sequence[str]) -> Iterator[list[str]]:
    """Yield a row for each label and each system that has been judged."""
    for label in contest.traffic.labels:
        for system in SYSTEMS:
            if runs := [result["systems"][system][label] for result in results if system in result["systems"]]:
                cells = (summary([run[metric] for run in runs if metric in run], 4) for metric in metrics)
                yield [contest.name, f"`{label}`", system, *cells]


def time_row(contest: Contest, results: Sequence[Result]) -> list[str]:
    """Give the peer's seconds, Quorank's for each seed with the preparation included, and those of each step."""
    seconds = [result["seconds"] for result in results]
    steps = {step: [run[step] for run in seconds if step in run] for step in ("peer", *STEPS)}
    totals = [sum(steps["prepare"]) + sum(run.values()) for run in seconds if "train" in run]
    return [contest.name, *(summary(values, 0) for values in (steps["peer"], totals, *map(steps.get, STEPS)))]


def tables(contests: Sequence[Contest], seeds: int) -> dict[str, str]:
    """Lay out every finished result."""
    lists, labels, times = [], [], []
    for contest in contests:
        if results := contest.results("peer", "prepare", *(f"seed-{seed}" for seed in range(seeds))):
            rows, metrics = (lists, LIST_METRICS) if contest.traffic.lists else (labels, LABEL_METRICS)
            rows.extend(accuracy_rows(contest, results, metrics))
            times.append(time_row(contest, results))
    return {
        "lists": table(["set", "label", "system", *LIST_METRICS], lists),
        "labels": table(["set", "label", "system", *LABEL_METRICS], labels),
        "time": table(["processor seconds", LIGHTGBM, FULL, *(f"`{step}`" for step in STEPS)], times),
    }


def main() -> None:
    """Take the measurements that WORK lacks, and rewrite the page."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("--peers", type=Path, metavar="PYTHON", help="Of an environment with peers/requirements.txt.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="With 0, only the peer runs.")
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="How many commands run at once.")
    options = parser.parse_args()
    contests = [Contest(name, SETS[name], options.data.resolve(), options.work.resolve() / name) for name in SETS]
    chosen = [contest for contest in contests if contest.name in options.only]
    first = [(contest, "prepare", contest.prepare) for contest in chosen if options.seeds]
    if options.peers:  # Resolving the link would lead out of its virtual environment.
        first += [(contest, "peer", partial(contest.peer, options.peers.absolute())) for contest in chosen]
    second = [(contest, f"seed-{n}", partial(contest.seed, n)) for contest in chosen for n in range(options.seeds)]
    with ThreadPoolExecutor(options.jobs) as pool:
        for jobs in (first, second):
            list(pool.map(lambda job: Contest.record(*job), jobs))
    measured = tables(contests, options.seeds) if chosen else {}
    if "statistics" in options.only:
        measured["statistics"] = window_statistics.measure()
    print(*measured.values(), sep="\n\n")
    rewrite("traffic-results.md", measured)


if __name__ == "__main__":
    main()
