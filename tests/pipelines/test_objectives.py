"""Several labels, weights and display positions, from `prepare` to `rank`."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import prepared, small

from quorank.data.dataset import Dataset
from quorank.data.errors import QuorankError
from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.data.settings import RequestFormat
from quorank.pipelines.cli.main import run as quorank
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.serving.export import export
from quorank.pipelines.settings import settings_from
from quorank.pipelines.table_ranker import TableRanker
from quorank.pipelines.train import train

QUIET = {"trainer.accelerator": "cpu", "trainer.threads": 1, "wandb.mode": "disabled"}


def impressions(rows, seed=0):
    """Four kinds of item have known rates of two labels, and known mean seconds."""
    rng = np.random.default_rng(seed)
    kind = rng.integers(0, 4, rows)
    truth = {"click": np.array([0.1, 0.3, 0.5, 0.7])[kind], "like": np.array([0.4, 0.3, 0.1, 0.05])[kind]}
    columns = {name: (rng.random(rows) < rate).astype(int) for name, rate in truth.items()}
    truth["seconds"] = np.array([100.0, 300, 200, 400])[kind]
    columns |= {"seconds": rng.normal(truth["seconds"], 50), "kind": np.array(list("abcd"))[kind]}
    return columns | {"user_id": rng.integers(0, 200, rows), "item_id": kind, "timestamp": np.arange(rows)}, truth


def trained(folder, columns, of_log, settings=None, **options):
    """Train on rows, as a wide table or as logged impressions with their own log."""
    if of_log:
        data = prepared(folder, columns, requests=folder / "log.parquet", **options)
    else:
        data = prepared(folder, {n: v for n, v in columns.items() if n not in ("user_id", "timestamp")}, **options)
    quick = {"base.batch_size": 256, "base.learning_rate": 0.01, "base.max_epochs": 4, "adapter.max_epochs": 0}
    train(data.folder, folder / "run", settings_from(QUIET | quick | (settings or {})), 1)
    log = folder / "log.parquet" if of_log else None
    model = export(folder / "run", folder / "model")
    return SimpleNamespace(data=data, run=folder / "run", model=model, log=log, ranker=TableRanker.load(model, log=log))


@pytest.fixture(scope="module", params=["log", "table"])
def several(request, tmp_path_factory):
    columns, _ = impressions(10_000)
    options = {"candidate_features": ("kind",)} if request.param == "log" else {}
    return trained(tmp_path_factory.mktemp("several"), columns, bool(options), label="click,like,seconds", **options)


def later_rows(count):
    columns, truth = impressions(count, seed=1)
    return pa.table(columns | {"timestamp": columns["timestamp"] + 10_000}), truth


def test_each_label_of_ungrouped_rows_gets_a_calibrated_score(several):
    assert sum(several.data.manifest.report.requests[s] for s in ("validation", "test")) == pytest.approx(2000, abs=3)
    rows, truth = later_rows(300)
    scores = several.ranker.predict(rows.drop_columns(list(truth)))
    assert list(scores) == ["score", "score_click", "score_like", "score_seconds"]
    np.testing.assert_array_equal(scores["score"], scores["score_click"])
    for label, tolerance in {"click": 0.04, "like": 0.04, "seconds": 12}.items():
        assert abs(scores[f"score_{label}"] - truth[label]).mean() < tolerance


def test_the_blend_is_chosen_when_ranking(several, tmp_path, capsys):
    pq.write_table(rows := later_rows(50)[0], tmp_path / "rows.parquet")
    words = ["rank", several.model, tmp_path / "rows.parquet", "--out", tmp_path / "out.parquet"]
    words = list(map(str, words + (["--log", several.log] if several.log else [])))
    assert quorank([*words, "--blend", "like:2, seconds:-0.01"]) == 0
    out = pq.read_table(tmp_path / "out.parquet")
    np.testing.assert_allclose(out["score"], 2 * np.asarray(out["score_like"]) - np.asarray(out["score_seconds"]) / 100)
    np.testing.assert_allclose(several.ranker.score(rows, blend={"like": 2, "seconds": -0.01}), out["score"])
    for blend, message in {"likes:1": "click, like, seconds", "like": "is not like", "like:nan": "finite"}.items():
        assert quorank([*words, "--blend", blend]) != 0 and message in capsys.readouterr().err
    assert pq.read_table(tmp_path / "out.parquet") == out
    if several.log:
        ranker, kinds = Ranker.load(several.model, log=several.log), {"kind": list("abcd")}
        for blend, best in ((None, 3), ({"like": 1}, 0)):
            assert ranker.rank(None, range(4), 1, candidate_features=kinds, blend=blend).ranked[0] == best


def test_evaluate_measures_every_label_of_a_file_as_rank_scores_it(several, tmp_path):
    pq.write_table(rows := later_rows(400)[0], tmp_path / "rows.parquet")
    options = RequestFormat(log=several.log and str(several.log))
    result = evaluate(several.run, tmp_path / "rows.parquet", 1, report=tmp_path / "r.html", options=options)
    scores, measured = several.ranker.predict(rows), result.systems["base"]
    like, seconds = np.asarray(rows["like"]), np.asarray(rows["seconds"])
    expected = {
        "log_loss/like": -np.log(1 - abs(like - scores["score_like"])).mean(),
        "calibration/like": scores["score_like"].mean() / like.mean(),
        "auc/like": (scores["score_like"][like == 1, None] > scores["score_like"][like == 0]).mean() / 2
        + (scores["score_like"][like == 1, None] >= scores["score_like"][like == 0]).mean() / 2,
        "r2/seconds": 1 - np.square(seconds - scores["score_seconds"]).mean() / seconds.var(),
    }
    assert {name: measured[name].mean for name in expected} == pytest.approx(expected, abs=5e-3)
    assert result.systems["constant"]["log_loss/like"].mean > measured["log_loss/like"].mean


@pytest.mark.parametrize("of_log", [True, False])
def test_a_weight_counts_a_row_so_many_times(tmp_path, of_log):
    """Positives weigh 3, which triples the odds."""
    columns, truth = impressions(10_000)
    columns = {n: v for n, v in columns.items() if n not in ("like", "seconds")} | {"w": 1 + 2 * columns["click"]}
    options = {"candidate_features": ("kind",), "no_statistics": True} if of_log else {}
    steady = {"base.running_mean": True, "base.table_learning_rate": 0.01, "base.max_epochs": 6}
    ranker = trained(tmp_path, columns, of_log, steady, label="click", weight="w", **options).ranker
    rows, truth = later_rows(200)
    errors = ranker.score(rows) - 3 * truth["click"] / (1 + 2 * truth["click"])
    assert abs(np.bincount(rows["item_id"], errors) / np.bincount(rows["item_id"])).max() < 0.06


@pytest.mark.parametrize("of_log", [True, False])
def test_position_recovers_the_true_order_that_the_clicks_hide(tmp_path, of_log):
    """The worse an item, the higher it tends to be shown, and the top is clicked so much more that it looks best."""
    rng, requests = np.random.default_rng(0), 2500
    appeal = np.linspace(-1, 1, 5)
    item = (np.arange(5) + rng.normal(0, 1.3, (requests, 5))).argsort(1).ravel()
    position, request = np.tile(np.arange(5), requests), np.arange(5 * requests) // 5
    clicked = rng.random(len(item)) < 1 / (1 + np.exp(1.2 * position - appeal[item] - 1.5))
    columns = {"request": request, "user_id": request, "timestamp": request, "item_id": item, "clicked": clicked}
    rows = pa.table({"request": [0] * 5, "user_id": [-1] * 5, "timestamp": [requests] * 5, "item_id": range(5)})
    orders = []
    for name, more in (("with", {"shown_at": position}), ("without", {})):
        options = {"group": "request", "label": "clicked", "position": "shown_at" if more else None}
        ranker = trained(tmp_path / name, columns | more, of_log, {"base.batch_size": 64}, **options).ranker
        orders.append(np.argsort(ranker.score(rows)).tolist())
    assert orders == [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0]]


def test_grades_order_a_request_and_requests_without_a_positive_are_kept(tmp_path):
    rng, request = np.random.default_rng(0), np.arange(6000) // 4
    item = np.concatenate([rng.permutation(8)[:4] for _ in range(1500)])
    grade = np.where(request % 2, item // 2, 0)
    columns = {"request": request, "user_id": request, "timestamp": request, "item_id": item, "grade": grade}
    result = trained(tmp_path, columns, True, {"base.batch_size": 32}, group="request", label="grade")
    assert sum(result.data.manifest.report.requests[s] for s in ("logged", "validation", "test")) == 1500
    assert evaluate(result.run, devices=1).systems["base"]["ndcg"].mean > 0.99
    lists = pa.Table.from_pylist([{"user_id": -1, "timestamp": 1500, "candidates": [0, 6, 2, 4]}])
    (ranked,) = Ranker.load(result.model, log=result.log).rank_table(lists).to_pylist()
    assert ranked["ranked"] == [6, 4, 2, 0]
    np.testing.assert_allclose(ranked["score_grade"], [0, 1.5, 0.5, 1], atol=0.25)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"w": -np.ones(300)}, {"weight": "w"}, "weight of 0 or more"),
        ({"w": np.zeros(300)}, {"weight": "w"}, "nothing to learn"),
        ({"p": np.full(300, 0.5)}, {"position": "p"}, "whole numbers"),
        ({}, {"label": "click,click"}, "different columns"),
        ({}, {"weight": "click"}, "share 'click'"),
        ({}, {"label": "click,liked"}, "liked"),
    ],
)
@pytest.mark.parametrize("of_log", [True, False])
def test_labels_weights_and_positions_that_make_no_sense_are_refused(tmp_path, of_log, change, options, message):
    requests = {"requests": tmp_path / "log.parquet"} if of_log else {}
    with pytest.raises(QuorankError, match=message):
        prepared(tmp_path, impressions(300)[0] | change, **{"label": "click"} | requests | options)


def test_an_adapter_is_refused_where_no_candidate_has_rivals(tmp_path):
    data = prepared(tmp_path, impressions(300)[0], label="click", requests=tmp_path / "log.parquet")
    with pytest.raises(QuorankError, match="--group"):
        train(data.folder, tmp_path / "run", small(), 1)


def appended(data, folder, columns, **options):
    folder.mkdir()
    pq.write_table(pa.table(columns), folder / "more.parquet")
    prepare(
        None, folder / "data", PrepareSettings(append=data.folder, requests=str(folder / "more.parquet"), **options)
    )
    return Dataset(folder / "data")


def test_appended_labels_keep_their_order_kind_and_scale_and_late_ones_are_filled_in(tmp_path):
    columns, _ = impressions(400)
    early = columns | {"like": pa.array(columns["like"], mask=columns["timestamp"] >= 200)}
    options = {"label": "click,like,seconds", "split": "none"}
    first = prepared(tmp_path, early, requests=tmp_path / "log.parquet", **options)
    filled = appended(first, tmp_path / "filled", columns)
    assert filled.manifest.report.requests["logged"] == 400
    assert filled.schema.objectives[1].mean == pytest.approx(columns["like"].mean())

    later = columns | {"timestamp": columns["timestamp"] + 400, "seconds": columns["seconds"] + 999}
    assert appended(first, tmp_path / "later", later).schema.objectives[2] == first.schema.objectives[2]
    with pytest.raises(QuorankError, match="must stay click,like,seconds"):
        appended(first, tmp_path / "swapped", later, label="like,click,seconds")
    with pytest.raises(QuorankError, match="was binary"):
        appended(first, tmp_path / "graded", later | {"like": 3 * later["like"]})


@pytest.mark.parametrize("several", ["log"], indirect=True)
def test_a_run_cannot_start_from_one_with_other_inputs(several, tmp_path):
    data = appended(several.data, tmp_path / "more", later_rows(50)[0], no_statistics=True)
    with pytest.raises(QuorankError, match="other labels or statistics"):
        train(data.folder, tmp_path / "run", settings_from(QUIET), 1, init=several.run)


@pytest.mark.parametrize("of_log", [True, False])
def test_the_constant_to_beat_is_the_weighted_mean(tmp_path, of_log):
    columns, _ = impressions(500)
    weights, requests = 20.0 - 19.5 * columns["click"], {"requests": tmp_path / "log.parquet"} if of_log else {}
    data = prepared(tmp_path, columns | {"w": weights}, label="click", weight="w", split="none", **requests)
    assert data.schema.objective.mean == pytest.approx(np.average(columns["click"], weights=weights))
