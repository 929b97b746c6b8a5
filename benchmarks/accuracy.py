"""Regenerate the tables and the plot of docs/accuracy.md.

LOGS holds the folders movielens-1m, amazon-beauty and movietweetings, each with log.parquet, items.parquet and the
labelled requests.parquet. Finished runs in WORK are reused, so the command can be stopped and started again.
"""

import argparse
import json
import re
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from pages import DOCS, rewrite, table

from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.modules.registry import ENCODERS
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.evaluation.results import Evaluation, Scores
from quorank.pipelines.runs.run import Run
from quorank.pipelines.settings import settings_from
from quorank.pipelines.train import train

LOGS = SMALLEST, SPARSE, DENSE = "movietweetings", "amazon-beauty", "movielens-1m"
BASE_ONLY = {"adapter.max_epochs": 0}
TABLES = {
    "hashing": {"embedding.kind": "hash"},
    "plain QR": {"embedding.own_rows": False},
    "ordered QR": {"embedding.order": "similarity"},
    "QR with own rows": {},
}
COMPRESSIONS = (4, 16, 40)
AT_16 = {
    "full": {"embedding.kind": "full"},
    **{name: settings | {"embedding.compression": 16} for name, settings in TABLES.items()},
}
ADAPTER_ABLATIONS = {
    "mean pooling for the stochastic encoder": {"adapter.summary": "mean"},
    "no FiLM": {"adapter.film": False},
    "no parameter pools": {"adapter.patches": "none"},
    "generated patches": {"adapter.patches": "generated"},
    "30 slots": {"adapter.slots": 30},
    "schedule finetune": {"adapter.schedule": "finetune"},
}
MODEL_ABLATIONS = {
    "schedule joint": {"adapter.schedule": "joint"},
    "the paper's head and loss": {"model.head": "mlp", "model.loss": "bce"},
    "items in similarity order": {"embedding.order": "similarity"},
    "no side features": {"model.features": False},
    "trained with no history": {"data.hide_history": 1, "data.max_history": 1},
}


@dataclass(frozen=True)
class Experiment:
    log: str
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    from_defaults: bool = False
    """Start from the base model of the log's default run."""

    def folder(self, work: Path) -> Path:
        return work / self.log / re.sub(r"\W+", "-", self.name)


@dataclass(frozen=True)
class Result:
    metrics: dict[str, Any]
    seconds: float
    parameters: int
    requests: Evaluation
    test_split: Evaluation | None


def experiments() -> list[Experiment]:
    ids_alone = BASE_ONLY | {"model.features": False}
    further = BASE_ONLY | {"base.learning_rate": 5e-4, "base.table_learning_rate": 0.01}
    return [
        *(Experiment(log, "defaults") for log in reversed(LOGS)),
        *(Experiment(SMALLEST, name, {"model.encoder": name}) for name in ENCODERS if name != "gru4rec"),
        *(Experiment(SMALLEST, name, settings) for name, settings in MODEL_ABLATIONS.items()),
        *(Experiment(SPARSE, name, BASE_ONLY | settings) for name, settings in AT_16.items()),
        *(Experiment(SPARSE, f"ids {name}", ids_alone | settings) for name, settings in AT_16.items()),
        Experiment(SMALLEST, "ids full", ids_alone | AT_16["full"]),
        *(
            Experiment(SMALLEST, f"ids {name} {n}", ids_alone | settings | {"embedding.compression": n})
            for name, settings in TABLES.items()
            for n in COMPRESSIONS
        ),
        *(Experiment(log, "trained on", further, True) for log in reversed(LOGS)),
        *(Experiment(SMALLEST, name, s | {"base.max_epochs": 0}, True) for name, s in ADAPTER_ABLATIONS.items()),
    ]


def measure(logs: Path, work: Path, experiment: Experiment) -> Result:
    run, record = experiment.folder(work), experiment.folder(work).with_suffix(".json")
    if not record.exists():
        settings = settings_from(experiment.settings | {"wandb.mode": "disabled", "trainer.threads": 1})
        init = Experiment(experiment.log, "defaults").folder(work) if experiment.from_defaults else None
        start = time.process_time()
        result: dict[str, Any] = {"metrics": train(run.parent / "data", run, settings, devices=1, init=init)}
        result["seconds"] = time.process_time() - start
        result["requests"] = evaluate(run, logs / experiment.log / "requests.parquet", devices=1).model_dump()
        result["test_split"] = evaluate(run, devices=1).model_dump() if experiment.name == "defaults" else None
        record.write_text(json.dumps(result))
    stored = json.loads(record.read_text())
    on_requests, on_split = (stored[key] and Evaluation(**stored[key]) for key in ("requests", "test_split"))
    return Result(
        stored["metrics"], stored["seconds"], Run.open(run).manifest.layouts[0].parameters, on_requests, on_split
    )


def gauc(scores: Scores, system: str) -> str:
    return f"{scores.systems[system]['gauc'].mean:.4f}" if system in scores.systems else "-"


def gain(scores: Scores) -> str:
    if "gain" not in scores.systems:
        return "-" if "adapted" in scores.systems else "none"
    return f"{scores.systems['gain']['gauc'].mean:+.4f} ±{scores.systems['gain']['gauc'].margin:.4f}"


def validation(result: Result, stage: str | None = None) -> str:
    stage = stage or ("adapter" if "adapter" in result.metrics else "base")
    return f"{result.metrics[stage]['validation']['gauc']:.4f}"


def tables(results: dict[tuple[str, str], Result]) -> dict[str, str]:
    defaults = {log: results[log, "defaults"] for log in reversed(LOGS)}
    final = {log: r.requests.systems.get("adapted", r.requests.systems["base"]) for log, r in defaults.items()}
    splits = {log: result.test_split for log, result in defaults.items() if result.test_split}

    def by_log(rows: dict[str, Any]) -> str:
        return table(["", *defaults], [[name, *map(cell, defaults)] for name, cell in rows.items()])

    def variants(title: str, names: dict[str, str]) -> str:
        rows = [(label, results[SMALLEST, name]) for label, name in names.items()]
        return table(
            [title, "validation", "base", "adapted", "gain"],
            [
                [n, validation(r), gauc(r.requests, "base"), gauc(r.requests, "adapted"), gain(r.requests)]
                for n, r in rows
            ],
        )

    headline = {
        **{s: lambda log, s=s: gauc(defaults[log].requests, s) for s in ("popularity", "base")},
        "adapted": lambda log: str(final[log]["gauc"]),
        "gain": lambda log: gain(defaults[log].requests),
        "NDCG, adapted": lambda log: f"{final[log]['ndcg'].mean:.4f}",
        "item table's compression": lambda log: f"{defaults[log].metrics['compression']['item']:.1f}x",
        "CPU minutes of training": lambda log: f"{defaults[log].seconds / 60:.1f}",
    }
    convergence = {
        "base": lambda log: validation(defaults[log], "base"),
        "base, trained on": lambda log: validation(results[log, "trained on"]),
        "adapted": lambda log: validation(defaults[log]),
    }
    samplers = {"distribution mixer, as in training": lambda log: f"{gauc(splits[log], 'base')}, {gain(splits[log])}"}
    for name in splits[SMALLEST].samplers:
        samplers[name] = lambda log, n=name: f"{gauc(splits[log].samplers[n], 'base')}, {gain(splits[log].samplers[n])}"
    controls = {
        f"{s} without history": lambda log, s=s: gauc(defaults[log].requests, f"{s} without history")
        for s in ("base", "adapted")
    }
    sizes = [
        [
            name,
            f"{results[SPARSE, name].parameters:,}",
            *(gauc(results[SPARSE, run].requests, "base") for run in (name, ids)),
        ]
        for name, ids in ((name, f"ids {name}") for name in AT_16)
    ]
    return {
        "headline": by_log(headline),
        "convergence": by_log(convergence),
        "samplers": by_log(samplers),
        "controls": by_log(controls),
        "compression": table(["item table", "parameters", "with side features", "ids alone"], sizes),
        "encoders": variants("encoder", {name: "defaults" if name == "gru4rec" else name for name in ENCODERS}),
        "ablations": variants(
            "change", {"none": "defaults"} | {name: name for name in ADAPTER_ABLATIONS | MODEL_ABLATIONS}
        ),
    }


def plot_sizes(results: dict[tuple[str, str], Result]) -> None:
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    lines = {"full": ["ids full"]} | {name: [f"ids {name} {n}" for n in COMPRESSIONS] for name in reversed(TABLES)}
    for label, names in lines.items():
        runs = [results[SMALLEST, name] for name in names]
        scores = [run.requests.systems["base"]["gauc"] for run in runs]
        x, y, margins = [run.parameters for run in runs], [s.mean for s in scores], [s.margin or 0 for s in scores]
        axes.errorbar(x, y, margins, marker="o", capsize=3, label=label)
    axes.set(xscale="log", xlabel="parameters of the item table", ylabel="GAUC", title=f"{SMALLEST}, ids alone")
    axes.tick_params(which="minor", labelbottom=False)
    axes.set_xticks([20_000, 100_000, 500_000], ["20,000", "100,000", "500,000"])
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(DOCS / "table-size.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", metavar="LOGS", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("--jobs", type=int, default=2, help="Runs at once, of one core each.")
    options = parser.parse_args()
    for log in LOGS:
        if not (data := options.work / log / "data").exists():
            prepare(
                options.logs / log / "log.parquet",
                data,
                PrepareSettings(items=str(options.logs / log / "items.parquet"), sampler="mixer", ties="file"),
            )
    results = {}
    with ProcessPoolExecutor(options.jobs) as pool:
        for second_wave in (False, True):
            wave = [experiment for experiment in experiments() if experiment.from_defaults == second_wave]
            measured = pool.map(partial(measure, options.logs, options.work), wave)
            results |= {
                (experiment.log, experiment.name): result for experiment, result in zip(wave, measured, strict=True)
            }
    rewrite("accuracy.md", tables(results))
    plot_sizes(results)


if __name__ == "__main__":
    main()
