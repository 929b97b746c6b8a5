"""Train with the usual batch and with eight times it, each with its default rates, and rewrite docs/training.md.

DATA holds the `logs` and `tables` of the other benchmarks. Finished runs in WORK are reused.
"""

import argparse
from pathlib import Path
from typing import Any

from pages import rewrite, table

from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.runs.planning import plan_run
from quorank.pipelines.settings import settings_from
from quorank.pipelines.train import train

QUIET = {"wandb.mode": "disabled", "trainer.threads": 1, "data.workers": 0}
CASES = {
    "short lists": ("movietweetings", {"data.shared_negatives": 0}),
    "stage 1 of the catalogue": ("movietweetings", {"embedding.order": "arbitrary", "adapter.max_epochs": 0}),
    "a wide table": ("bank", {}),
}


def prepared(source: Path, work: Path, name: str) -> Path:
    if not (data := work / name).exists():
        if (log := source / "logs" / name).exists():
            prepare(
                log / "log.parquet",
                data,
                PrepareSettings(items=str(log / "items.parquet"), sampler="mixer", ties="file"),
            )
        else:
            prepare(source / "tables" / name / "train.parquet", data, PrepareSettings(label="label"))
    return data


def trained(data: Path, run: Path, values: dict[str, Any], times: int) -> list[str]:
    """Return the first stage's batch and epochs, the test's first metric, and any NDCG@10 over the catalogue."""
    usual = plan_run(data, run.with_name("unplanned"), settings_from(values))
    sizes = {f"{stage}.batch_size": times * usual.batch_size(stage) for stage in usual.settings.stages}
    metrics = train(data, run, settings_from(QUIET | values | (sizes if times > 1 else {})), devices=1)
    systems = (result := evaluate(run, devices=1)).systems
    first = next(iter(systems.get("adapted", systems["base"]).values())).mean
    ndcg = (
        f"{result.catalogue.systems['base']['ndcg@10'].mean:.4f}" if usual.spec.retrieves and result.catalogue else ""
    )
    return [f"{sizes['base.batch_size']:,}", f"{metrics['base']['epochs']:.0f}", f"{first:.4f}", ndcg]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    options, rows = parser.parse_args(), []
    for number, (title, (name, values)) in enumerate(CASES.items()):
        data = prepared(options.data, options.work, name)
        for times in (1, 8):
            rows.append([f"{title}, {name}", *trained(data, options.work / f"run-{number}-{times}", values, times)])
    print(text := table(["", "batch", "epochs", "GAUC, or a table's AUC", "NDCG@10 of all items"], rows))
    rewrite("training.md", {"batches": text})


if __name__ == "__main__":
    main()
