"""Store runs that later days go on from, with the Quorank of the Python that runs this.

Usage, with a release installed: python tests/released/store_chain.py tests/released/format-N.zip

It makes the data of store.py, and less of everything else.
"""

from pathlib import Path

import numpy as np
from store import JOINT, LOG, TABLE, archive, quorank, stop, write_log, write_table


def store():
    Path("inputs").mkdir()
    rng = np.random.default_rng(0)
    write_log(rng)
    write_table(rng)
    quorank("prepare inputs/events.parquet --negatives 4 --out events-data")
    quorank("prepare inputs/events.parquet --requests inputs/requests.parquet --out log-data")
    quorank("prepare inputs/table.parquet --label label --group request --out table-data")
    alone = "--adapter.max_epochs 0"
    runs = {
        "events": (f"{LOG} {alone}", "lists"),
        "log": (f"{LOG} {JOINT}", "lists"),
        "table": (f"{TABLE} {alone}", "rows"),
    }
    for name, (settings, given) in runs.items():
        quorank(f"train {name}-data {settings} --out {name}-run")
        quorank(f"export {name}-run --out {name}-model")
        quorank(f"rank {name}-model inputs/{given}.parquet --out {name}-scores.parquet")

    quorank("prepare inputs/later-events.parquet --append events-data --out appended-data")
    longer = "--base.batch_size 8 --base.max_steps 40 --trainer.poll_steps 1 --trainer.log_steps 1"
    stop(f"train appended-data --init events-run {LOG} {alone} {longer} --out stopped", "stopped/history.jsonl")
    tune = f"tune table-data {TABLE} {alone} --budget 600 --workers 1 --max-trials 3 --base.batch_size 32"
    stop(f"{tune} --out study-stopped", "study-stopped/trials/base-0001/*/run.json")


if __name__ == "__main__":
    archive(store)
