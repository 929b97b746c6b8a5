"""Regenerate the measured tables of docs/table-results.md.

TABLES holds the folders bank, credit, employee and frappe, each with train.parquet and test.parquet.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from contests.bench import Bench, Row, judged, quorank, ratio
from pages import rewrite, table

from quorank.data.dataset import Dataset
from quorank.data.features.search.linear import FoldModel
from quorank.data.features.search.sample import Sample
from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.data.synthetic import write_synthetic_table
from quorank.data.transforms import Transform
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.features import find_features
from quorank.pipelines.runs.history import read_history
from quorank.pipelines.train import train

SETS, BUDGET = ("bank", "credit", "employee", "frappe"), 60
LINEAR = {"table.model": "linear"}


def _prepared(bench: Bench, file: Path) -> Path:
    prepare(file, folder := bench.scratch(), PrepareSettings(label="label"))
    return folder


def _trained(bench: Bench, data: Path, settings: dict[str, Any], refit: Path | None = None) -> Path:
    train(data, run := bench.scratch(), bench.settings(settings | {"data.workers": 0}), devices=1, refit=refit)
    return run


def _auc(run: Path, file: Path | None = None) -> float:
    return evaluate(run, file, devices=1).systems["base"]["auc"].mean


def _peer(bench: Bench, *arguments: object) -> Any:
    command = [bench.peers, Path(__file__).parent / "peers" / "tabular.py", *arguments]
    return json.loads(subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout)


def _accuracy_on(bench: Bench, name: str) -> dict[str, str]:
    plain, bucketed, full, whole = (
        _prepared(bench, bench.logs / name / "train.parquet"),
        *(bench.scratch() for _ in "abc"),
    )
    find_features(plain, bucketed, BUDGET, ["buckets"])
    start, found = time.perf_counter(), find_features(plain, full, BUDGET)
    facts = {"features found, seconds": f"{len(found.features)}, {time.perf_counter() - start:.0f}"}
    prepare(None, whole, PrepareSettings(append=full, split="none"))
    runs = {
        "linear, normalised numbers": _trained(bench, plain, LINEAR | {"table.numbers": "normalised"}),
        "linear, buckets": _trained(bench, bucketed, LINEAR),
        "linear, buckets and crosses": _trained(bench, full, LINEAR),
        "DSN, no search": _trained(bench, plain, {}),
        "DSN, buckets and crosses (the default)": (default := _trained(bench, full, {})),
        "the default, refitted on all rows": _trained(bench, whole, {}, refit=default),
    }
    scores = _peer(bench, "accuracy", bench.logs / name) if bench.peers else {}
    scores |= {label: _auc(run, bench.logs / name / "test.parquet") for label, run in runs.items()}
    return {label: f"{score:.4f}" for label, score in scores.items()} | facts


def accuracy(bench: Bench) -> Iterator[Sequence[str]]:
    columns = [_accuracy_on(bench, name) for name in SETS]
    return ([label, *(column[label] for column in columns)] for label in columns[0])


def planted(bench: Bench) -> Iterator[Sequence[str]]:
    file, shuffled = write_synthetic_table(bench.scratch() / "rows.parquet", 40_000), bench.scratch() / "rows.parquet"
    rows = pq.read_table(file)
    labels = rows["label"].take(np.random.default_rng(0).permutation(len(rows)))
    pq.write_table(rows.drop_columns("label").append_column("label", labels), shuffled)
    for label, source in (("as planted", file), ("shuffled", shuffled)):
        found = find_features(plain := _prepared(bench, source), full := bench.scratch(), BUDGET).features
        names = "; ".join(f"`{feature.name}`" for feature in sorted(found, key=lambda f: -(f.gain or 0))[:2])
        scores = (evaluate(_trained(bench, data, LINEAR), devices=1).systems["base"]["auc"] for data in (plain, full))
        yield label, str(len(found)), names, *map(str, scores)


def _clicks(bench: Bench, rows: int) -> Path:
    """26 columns of Zipfian ids, from 10 to 100,000 of them."""
    rng, file = np.random.default_rng(0), bench.scratch() / "clicks.parquet"
    ids = np.power(np.geomspace(10, 100_000, 26), rng.random((rows, 26))).astype(np.int64)
    labels = rng.random(rows) < 0.2 + 0.1 * (ids[:, :4] % 2).sum(1)
    pq.write_table(pa.table({f"c{n}_id": ids[:, n] for n in range(26)} | {"label": labels}), file)
    return file


def _against_refitting(bench: Bench, name: str) -> Row:
    sample = Sample(Dataset(_prepared(bench, bench.logs / name / "train.parquet")), 10**6, 0)
    own, rows = sample.schema.column_transforms, len(sample.labels)
    model = FoldModel(sample.labels, sample.folds, True, list(map(sample.keep, own)), 3.0).refitted(30)
    crosses = [Transform(cross=(own[0], other)) for other in own[1:]]
    rates = bench.rates(
        (lambda: [model.promise(sample.coded(cross, rows)) for cross in crosses], len(crosses)),
        (lambda: [model.refitted(10, sample.coded(cross, rows)) for cross in crosses], len(crosses)),
    )
    return ratio(f"crosses scored, against a warm refit with each; {name}", *rates, goal=20)


def speed(bench: Bench) -> Iterator[Row]:
    yield from (_against_refitting(bench, name) for name in ("employee", "credit"))
    sources = {"frappe": bench.logs / "frappe" / "train.parquet", "200,000 synthetic rows": _clicks(bench, 200_000)}
    for name, file in sources.items() if bench.peers else ():
        data = _prepared(bench, file)
        same = {"table.operations": "mlp", "table.attention": False, "base.batch_size": 1024}
        same |= {"table.dims": [f"{column}:16" for column in pq.read_schema(file).names[:-1]]}
        run = _trained(bench, data, same | {"base.max_epochs": 4, "base.patience": 4, "trainer.log_steps": 10**6})
        ours = [row["requests_per_second"] for row in read_history(run)[1:]]
        yield ratio(f"rows trained, against DeepCTR-Torch; {name}", ours, _peer(bench, "deepctr", file, 1024), goal=2)

    def both_commands(file: Path) -> float:
        data, run, options = bench.scratch(), bench.scratch(), bench.options({"base.max_epochs": 2})
        preparing = bench.seconds(lambda: quorank("prepare", file, "--label", "label", "--out", data))
        return preparing + bench.seconds(lambda: quorank("train", data, "--out", run, options=options))

    small, large = both_commands(sources["200,000 synthetic rows"]), both_commands(_clicks(bench, 2_000_000))
    label = "seconds for `prepare` and two epochs, 2 million rows against 200,000"
    yield Row(
        label, f"{large:.0f}", f"{small:.0f}", f"{large / small:.1f}x", judged("at most 12x", large <= 12 * small)
    )


PARTS = {
    "accuracy": (accuracy, ["AUC", *SETS]),
    "planted": (planted, ["labels", "features", "the two of most gain", "AUC before", "AUC after"]),
    "speed": (speed, ["a second", "Quorank", "against", "ratio", "goal"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", metavar="TABLES", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("--peers", type=Path, metavar="PYTHON", help="Of an environment with peers/requirements.txt.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.tables, options.work.resolve(), torch.device("cpu"), options.peers)
    for name in options.only:
        measure, header = PARTS[name]
        print(text := table(header, measure(bench)), end="\n\n", flush=True)
        rewrite("table-results.md", {name: text})


if __name__ == "__main__":
    main()
