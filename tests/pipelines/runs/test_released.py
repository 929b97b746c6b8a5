"""What an earlier release stored still opens. Each archive holds synthetic data, a stopped run and its export."""

import json
import shutil
from pathlib import Path

import pytest

from quorank.data.prepare.log.preparation import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.serving.export import export
from quorank.pipelines.settings import settings_from
from quorank.pipelines.train import train


@pytest.mark.parametrize(
    "archive", sorted((Path(__file__).parents[2] / "released").glob("*1.zip")), ids=lambda p: p.stem
)
def test_it_ranks_as_it_did_and_trains_on(archive, tmp_path, monkeypatch):
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    request = json.loads(Path("expected.json").read_text())
    scores = request.pop("scores")
    for model in ("model", export("run", "again")):
        assert Ranker.load(model).rank(**request).scores == pytest.approx(scores, abs=1e-5)
    assert train("data", "run", devices=1)["finished"]
    assert "adapted" in evaluate("run", devices=1).systems
    prepare(None, "later", PrepareSettings(append="data"))
    brief = settings_from({"base.max_steps": 1, "adapter.max_epochs": 0, "wandb.mode": "disabled"})
    assert train("later", "next", brief, 1, init="run")["finished"]
