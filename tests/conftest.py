import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from helpers import prepared, small
from table_helpers import table_of

from quorank.data.synthetic import write_synthetic_log, write_synthetic_table
from quorank.pipelines.serving.export import export
from quorank.pipelines.train import train

torch.set_num_threads(1)
# The tests must not take the job or account that they happen to run in for their own.
for name in list(os.environ):
    if name.startswith(("SLURM_", "SBATCH_", "WANDB_", "QUORANK_PROFILE")):
        del os.environ[name]


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Loading an older export keeps its traced graphs in the user's cache. Downloaded models stay where they are."""
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "huggingface")
    )
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("synthetic")
    log, items = write_synthetic_log(folder, users=400, items=1500, mean_events=14)
    return prepared(folder, log, items=items, sampler="mixer")


@pytest.fixture(scope="session")
def run(data, tmp_path_factory):
    """Both stages, on one rank. The base is cut short, so that the adapter has something to add."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    metrics = train(
        data.folder, folder, small({"base.max_epochs": 1, "adapter.max_epochs": 4, "adapter.learning_rate": 0.01}), 1
    )
    assert metrics["adapter_helped"]
    return folder


@pytest.fixture(scope="session")
def model(run):
    return export(run, run.parent / "model")


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    rows = pq.read_table(write_synthetic_table(folder / "rows.parquet", 6000, noise=4))
    return rows, table_of(folder, rows)
