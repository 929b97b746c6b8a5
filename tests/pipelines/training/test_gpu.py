"""The CUDA path, against the CPU's. Skipped where there is no GPU."""

import pyarrow as pa
import pytest
import torch
from helpers import assert_same_state, held_out_requests, last_state, small

from quorank.modules.embeddings.placement import has_torchrec
from quorank.modules.registry import ENCODERS
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.selftest import selftest
from quorank.pipelines.train import train
from quorank.pipelines.training.module import StageModule

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BRIEF = {"model.dropout": 0, "adapter.summary": "mean", "base.max_steps": 8, "adapter.max_steps": 4}
CUDA = BRIEF | {"trainer.accelerator": "cuda"}


@pytest.mark.parametrize(
    "options", [*({"model.encoder": name} for name in ENCODERS), {"model.encoder": "sasrec", "trainer.compile": True}]
)
def test_training_equals_the_cpus(data, tmp_path, options):
    train(data.folder, tmp_path / "cpu", small(BRIEF | {"model.encoder": options["model.encoder"]}), 1)
    train(data.folder, tmp_path / "cuda", small(CUDA | options), 1)
    assert_same_state(last_state(tmp_path / "cpu"), last_state(tmp_path / "cuda"), 2e-3)


def test_bf16_validates_about_as_well(data, tmp_path):
    full, half = (
        train(data.folder, tmp_path / precision, small(CUDA | {"trainer.precision": precision}), 1)
        for precision in ("32", "bf16")
    )
    assert half["base"]["validation"]["gauc"] == pytest.approx(full["base"]["validation"]["gauc"], abs=0.01)


def test_a_step_never_waits_for_the_device(data, tmp_path, monkeypatch):
    step = StageModule.optimizer_step

    def watched(self, *args, **kwargs):
        torch.cuda.set_sync_debug_mode("error" if self.progress.step else "default")
        try:
            step(self, *args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(StageModule, "optimizer_step", watched)
    # The mode holds for all threads, so the loader, which does wait, must run between the steps.
    assert train(data.folder, tmp_path / "run", small(CUDA | {"data.workers": 0, "trainer.compile": False}), 1)[
        "finished"
    ]


def test_ranking_equals_the_cpus(data, model):
    requests = pa.Table.from_pylist(held_out_requests(data))
    cpu, cuda = (Ranker.load(model, device).rank_table(requests)["scores"].to_pylist() for device in ("cpu", "cuda"))
    for ours, theirs in zip(cuda, cpu, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.skipif(not has_torchrec(), reason="needs TorchRec")
def test_sharded_tables_pass_the_selftest_on_every_gpu(tmp_path):
    assert [check for check in selftest(folder=tmp_path) if not check.passed] == []
