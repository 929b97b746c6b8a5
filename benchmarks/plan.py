"""Compare what `quorank plan` predicts with what 1 to 8 gloo ranks hold and send, and rewrite docs/cluster.md."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from on_gpu.logs import prepare_zipf_log
from pages import rewrite, table
from rank_usage import Usage

from quorank.modules.embeddings import sharded  # noqa: F401  # The ranks are forked, and so import nothing again.
from quorank.pipelines.runs.capacity import plan
from quorank.pipelines.runs.planning import plan_run
from quorank.pipelines.runtime.launch import call_as
from quorank.pipelines.settings import Cluster, Stage, TrainerSettings, settings_from
from quorank.slurm.environment import Place

ITEMS, EVENTS = 300_000, 1_500_000
BATCHES = {"base.batch_size": 2048, "adapter.batch_size": 256}
MODELS = {"lists": BATCHES | {"data.shared_negatives": 0}, "catalogue": BATCHES}
CASES: list[tuple[str, Stage]] = [("lists", "base"), ("lists", "adapter"), ("catalogue", "base")]
FORK = multiprocessing.get_context("fork")


def measured(work: Path, ranks: int) -> list[Usage]:
    cases, trainer = [(work / model, stage) for model, stage in CASES], TrainerSettings(accelerator="cpu", threads=1)
    places = [Place(rank, ranks, rank, ranks, f"file://{work}/store-{ranks}") for rank in range(ranks)]
    with ProcessPoolExecutor(ranks, FORK) as pool:
        results = [pool.submit(call_as, place, "rank_usage:measure", (cases,), trainer) for place in places]
        return results[0].result()


def both(predicted: float, found: float) -> str:
    return f"{predicted / 2**20:.3g} / {found / 2**20:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3, 4, 8])
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        with ProcessPoolExecutor(1, FORK) as pool:
            pool.submit(prepare_zipf_log, work / "data", ITEMS, EVENTS, 8).result()
        for model, values in MODELS.items():
            (work / model).mkdir()
            plan_run(work / "data", work / model, settings_from(values)).write()
        usages = {ranks: measured(work, ranks) for ranks in options.ranks}
        for ranks, usage in usages.items():
            plans = {
                m: plan(work / "data", Cluster(devices=ranks), settings_from(v)).configured for m, v in MODELS.items()
            }
            held, sent = [], []
            for (model, stage), found in zip(CASES, usage, strict=True):
                held += [both(plans[model].device_bytes, found.held)] if stage == "base" else []
                sent.append(both(sum(step.sent for step in plans[model].steps if step.stage == stage), found.sent))
            rows.append([str(ranks), *held, *sent])
    header = ["ranks", "held, lists", "held, catalogue", "sent, lists", "sent, their stage 2", "sent, catalogue"]
    print(text := table(header, rows))
    rewrite("cluster.md", {"plan": text})


if __name__ == "__main__":
    main()
