from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from quorank.data.requests import WEIGHT
from quorank.data.schema import Objective
from quorank.pipelines.evaluation.evaluator import ALL, RequestMeans, RowMetrics
from quorank.pipelines.evaluation.report import render_report
from quorank.pipelines.evaluation.results import Evaluation


def means_of(scores):
    """The first candidate of each request is its positive."""
    means, labels = RequestMeans(), torch.eye(scores.shape[1])[:1].expand_as(scores)
    means.update({"model": scores}, SimpleNamespace(labels=labels, mask=labels >= 0, targets=None), {})
    return means


def test_ranks_with_unequal_shares_are_weighed_by_request():
    hits = means_of(torch.tensor([[1.0, 0]] * 10))
    hits.merge(means_of(torch.tensor([[0.0, 1]] * 990)))
    assert hits.compute()[ALL].systems["model"]["hit@1"].mean == pytest.approx(0.01)


def test_the_interval_is_scipys():
    scores = np.random.default_rng(0).random((500, 9))
    values = (scores[:, :1] > scores[:, 1:]).mean(1)
    estimate = means_of(torch.tensor(scores)).compute()[ALL].systems["model"]["gauc"]
    low, high = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    assert (estimate.mean - estimate.margin, estimate.mean + estimate.margin) == pytest.approx((low, high))


@pytest.mark.parametrize(("loss", "first", "second"), [("binary", "auc", "log_loss"), ("numeric", "r2", "mse")])
def test_labels_that_are_all_alike_have_no_metric_that_needs_two(loss, first, second):
    labels, rows = torch.tensor([[0.0], [0], [0], [1]]), RowMetrics([Objective(label="y", loss=loss)])
    scores = {"popularity": labels, "base": labels[..., None] + 1, "adapted": labels[..., None]}
    batch = SimpleNamespace(labels=labels, mask=labels >= 0, targets=None)
    rows.update(scores, batch, {"source": np.array(["zeros", "zeros", "both", "both"])})
    results = rows.compute()
    both, zeros = results["source", "both"], results["source", "zeros"]
    assert both.metrics[0] == first and both.systems["adapted"][first].mean == 1
    assert not {first, "calibration"} & {name for own in zeros.systems.values() for name in own}
    assert zeros.metrics[0] == f"minus_{second}" and zeros.systems["gain"][f"minus_{second}"].mean > 0
    for whole in (both, zeros):
        slices = {"source": {"zeros": zeros, "both": whole}}
        assert render_report("run", Evaluation(**dict(whole), on="file", skipped=0, slices=slices, samplers={}), [])


def test_rows_without_weight_have_no_metrics():
    labels, rows = torch.tensor([[0.0], [1]]), RowMetrics([Objective(label="y", loss="binary")])
    batch = SimpleNamespace(labels=labels, mask=labels >= 0, targets={WEIGHT: torch.zeros(2, 1, 1)})
    rows.update({"base": labels[..., None]}, batch, {})
    assert rows.compute() == {}


def test_a_labels_name_stays_text_in_the_report():
    systems = {name: {"minus_log_loss/<i>": {"mean": 0.1, "margin": 0.1}} for name in ("base", "adapted", "gain")}
    result = Evaluation(requests=2, systems=systems, on="<i>", skipped=0, slices={}, samplers={})
    assert "<i>" not in render_report("<i>", result, [])
