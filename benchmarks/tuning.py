"""Regenerate the measured tables of docs/tuning-results.md.

DATA holds the folders `tables` and `logs` of tables.py and accuracy.py. Finished studies in WORK are reused.
"""

import argparse
import json
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import optuna
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pages import rewrite, table

from quorank.data.prepare.log import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.pipelines.evaluate import evaluate
from quorank.pipelines.features import find_features
from quorank.pipelines.results import Evaluation, headline
from quorank.pipelines.settings import settings_from
from quorank.pipelines.train import train
from quorank.pipelines.tuning import ledger
from quorank.pipelines.tuning.settings import SearchSettings
from quorank.pipelines.tuning.study import StudyManifest
from quorank.pipelines.tuning.tune import tune

TABLES, LOG = ("bank", "employee"), "movietweetings"
BUDGETS = {"bank": 40, "employee": 40, LOG: 100}
"""Seconds for the baselines. Every other search gets half."""
SEEDS = (0, 1, 2)
DEFAULT, RANDOM, STOCK = "the default search", "random search", "stock Optuna"
BASELINES = {
    RANDOM: {"strategy": "random", "pruner": "none", "cold_start": True},
    STOCK: {"pruner": "median", "cold_start": True},
}
METHODS = {
    DEFAULT: {},
    "`--strategy random`": {"strategy": "random"},
    "`--strategy grid`": {"strategy": "grid"},
    "`--strategy evolutionary`": {"strategy": "evolutionary"},
    "`--strategy population`": {"strategy": "population"},
    "`--pruner none`": {"pruner": "none"},
    "`--pruner hyperband`": {"pruner": "hyperband"},
    "`--pruner sample`": {"pruner": "sample"},
    "`--folds 3`": {"folds": 3},
    "`--auto-dsn`": {"auto_dsn": True},
    "`--cold-start`": {"cold_start": True},
    "`--warm-start` from the other table": {"warm_start": True},
}
AVERAGES = {f"`train`, `base.average {name}`": name for name in ("none", "weights", "snapshots")}
COMMON = {"wandb.mode": "disabled", "trainer.threads": 1, "data.workers": 0, "adapter.max_epochs": 0}


class Job(NamedTuple):
    data: str
    method: str
    seed: int

    def folder(self, work: Path) -> Path:
        return work / self.data / f"{''.join(filter(str.isalnum, self.method))}-{self.seed}"


def prepare_data(source: Path, work: Path, name: str) -> None:
    if (out := work / name / "data").exists():
        return
    if name in TABLES:
        shutil.rmtree(plain := out.with_name("plain"), ignore_errors=True)
        prepare(source / "tables" / name / "train.parquet", plain, PrepareSettings(label="label"))
        find_features(plain, out, 60)
        return
    log = pq.read_table(source / "logs" / name / "log.parquet")
    out.parent.mkdir(parents=True, exist_ok=True)
    quarter = pc.is_in(log["user_id"], pc.unique(log["user_id"])[::4])
    pq.write_table(log.filter(quarter), out.with_name("log.parquet"))
    prepare(out.with_name("log.parquet"), out, PrepareSettings(items=str(source / "logs" / name / "items.parquet")))


def _score(result: Evaluation | None) -> float:
    assert result
    return headline({name: estimate.mean for name, estimate in result.systems["base"].items()})


def _searched(work: Path, job: Job) -> dict[str, Any]:
    folder, options = job.folder(work), dict((BASELINES | METHODS)[job.method])
    if options.get("warm_start"):
        options["warm_start"] = [Job(other, DEFAULT, job.seed).folder(work) for other in TABLES if other != job.data]
    budget, settings = (
        BUDGETS[job.data] / (1 if job.method in BASELINES else 2),
        settings_from(COMMON | {"seed": job.seed}),
    )
    stock = patch.object(ledger, "_sampler", lambda _strategy, _space, seed: optuna.samplers.TPESampler(seed=seed))
    with stock if job.method == STOCK else nullcontext():
        outcome = tune(work / job.data / "data", folder, budget, SearchSettings(**options), settings, workers=0)
    finished = ledger.Ledger(folder, StudyManifest.read(folder), "base").trials(optuna.trial.TrialState.COMPLETE)
    return {
        "best": outcome.best,
        "test": _score(outcome.test),
        "trials": sum(outcome.trials.values()),
        "used": outcome.seconds / budget,
        "curve": [(trial.user_attrs["seconds"], trial.value) for trial in finished],
    }


def measure(source: Path, work: Path, job: Job) -> dict[str, Any]:
    folder = job.folder(work)
    if not (record := folder.with_suffix(".json")).exists():
        shutil.rmtree(folder, ignore_errors=True)
        if job.method in AVERAGES:
            settings = settings_from(COMMON | {"seed": job.seed, "base.average": AVERAGES[job.method]})
            result = {
                "best": headline(train(work / job.data / "data", folder, settings, 1)["base"]["validation"]),
                "trials": 1,
            }
        else:
            result = _searched(work, job)
        if job.data in TABLES or "test" not in result:
            file = source / "tables" / job.data / "test.parquet" if job.data in TABLES else None
            result["test"] = _score(evaluate(folder, file, devices=1))
        record.write_text(json.dumps(result))
    return json.loads(record.read_text())


def _race(results: dict[Job, dict[str, Any]], data: str) -> Iterator[Sequence[str]]:
    def average(method: str, key: str) -> str:
        return f"{mean(results[Job(data, method, seed)][key] for seed in SEEDS):.4f}"

    for method, goal in ((RANDOM, 0.25), (STOCK, 0.5)):
        shares = []
        for seed in SEEDS:
            theirs, curve = results[Job(data, method, seed)]["best"], results[Job(data, DEFAULT, seed)]["curve"]
            shares.append(min((seconds for seconds, score in curve if score >= theirs), default=np.inf) / BUDGETS[data])
        shown = ", ".join("never" if share == np.inf else f"{share:.0%}" for share in shares)
        verdict = f"{goal:.0%}" + ", **missed**" * bool(median(shares) > goal)
        yield data, method, average(method, "best"), average(method, "test"), shown, verdict
    for method in (DEFAULT, next(iter(AVERAGES))):
        yield data, method, average(method, "best"), average(method, "test"), "", ""


def _methods(results: dict[Job, dict[str, Any]]) -> Iterator[Sequence[str]]:
    for method in METHODS | AVERAGES:
        runs = [[results[job] for job in results if job[:2] == (data, method) and job.seed < 2] for data in TABLES]
        cells = [f"{mean(run[key] for run in some):.4f}" for some in runs for key in ("best", "test")]
        yield method, f"{mean(run['trials'] for some in runs for run in some):.0f}", *cells


def _warm_up() -> None:
    """A worker's imports would otherwise count against its first study alone."""
    import quorank.pipelines.training.stages
    import quorank.pipelines.tuning.worker  # noqa: F401


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("--jobs", type=int, default=2, help="Studies at once, of one core each.")
    options = parser.parse_args()
    untuned = next(iter(AVERAGES))
    waves = [
        [Job(data, method, seed) for data in BUDGETS for method in (DEFAULT, *BASELINES, untuned) for seed in SEEDS],
        [
            Job(d, m, seed)
            for d in TABLES
            for m in METHODS | AVERAGES
            if m not in (DEFAULT, untuned)
            for seed in SEEDS[:2]
        ],
    ]
    results = {}
    with ProcessPoolExecutor(options.jobs, initializer=_warm_up) as pool:
        list(pool.map(partial(prepare_data, options.data, options.work), BUDGETS))
        for wave in waves:
            results |= dict(zip(wave, pool.map(partial(measure, options.data, options.work), wave), strict=True))
    used = [result["used"] for result in results.values() if "used" in result]
    header = ["data", "search", "validation", "test", "share of its time that the default needs, by seed", "goal"]
    tables = {
        "race": table(header, [row for data in BUDGETS for row in _race(results, data)]),
        "methods": table(
            ["", "trials", *(f"{d}, {s}" for d in TABLES for s in ("validation", "test"))], _methods(results)
        ),
        "budgets": f"The {len(used)} studies took from {min(used):.0%} to {max(used):.0%} of their budgets.",
    }
    print(*tables.values(), sep="\n\n")
    rewrite("tuning-results.md", tables)


if __name__ == "__main__":
    main()
