"""Averaged weights and snapshot ensembles."""

from itertools import count

import numpy as np
import pytest
from helpers import assert_same_state, held_out_requests, last_state, small

from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.serving.export import export
from quorank.pipelines.train import train
from quorank.pipelines.training import averaging


@pytest.mark.parametrize("average", ["weights", "snapshots"])
def test_snapshots_combine_survive_a_stop_and_export(data, tmp_path, monkeypatch, average):
    settings = small({"base.average": average, "base.max_epochs": 3, "adapter.max_epochs": 0, "checkpoint.keep": 1})
    combination_wins = count(0, -1)
    monkeypatch.setattr(averaging, "headline", lambda metrics: next(combination_wins))
    metrics = train(data.folder, tmp_path / "run", settings, 1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(averaging, "validate", lambda *args: 1 / 0)
        train(data.folder, tmp_path / "stopped", settings, 1)
    assert train(data.folder, tmp_path / "stopped", settings, 1) == metrics
    assert_same_state(last_state(tmp_path / "run"), last_state(tmp_path / "stopped"))

    ranker, wins = Ranker.load(export(tmp_path / "run", tmp_path / "model")), []
    assert len(ranker.manifest.weights) == (1 if average == "weights" else 3)
    for request in held_out_requests(data, "validation"):
        positive, *others = ranker.rank(request["history"], request["candidates"]).scores
        wins.append(np.mean([(positive > other) + (positive == other) / 2 for other in others]))
    evaluated = evaluate(tmp_path / "run", devices=1, split="validation").systems["base"]["gauc"].mean
    assert np.mean(wins) == pytest.approx(evaluated, abs=1e-3) == metrics["base"]["validation"]["gauc"]
