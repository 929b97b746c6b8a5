"""Training, evaluating and scoring a wide table."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from helpers import assert_same_state, last_state
from scipy import stats
from table_helpers import mixed, table_of, without

from quorank.data.dataset import Dataset
from quorank.data.errors import QuorankError
from quorank.data.statistics import auc
from quorank.pipelines.cli.main import run as quorank
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.rank import rank
from quorank.pipelines.runs.checkpoints import read_state
from quorank.pipelines.runs.planning import plan_run
from quorank.pipelines.serving.export import export
from quorank.pipelines.settings import settings_from
from quorank.pipelines.table_ranker import TableRanker
from quorank.pipelines.train import train

QUIET = {"wandb.mode": "disabled", "trainer.accelerator": "cpu", "trainer.threads": 1, "base.max_epochs": 3}


def settings(more=None):
    return settings_from(QUIET | (more or {}))


def test_auc_and_its_interval_equal_scipys():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 500)
    scores = (labels + rng.normal(size=500)).round(1)
    area, errors = auc(scores, labels)
    wins = stats.mannwhitneyu(scores[labels == 1], scores[labels == 0]).statistic
    assert area == pytest.approx(wins / labels.sum() / (1 - labels).sum())
    resampled = [auc(scores[rows], labels[rows])[0] for rows in rng.integers(0, 500, (400, 500))]
    assert np.linalg.norm(errors) == pytest.approx(np.std(resampled), rel=0.1)


@pytest.mark.parametrize(
    ("label", "options"),
    [
        ("label", {"table.model": "linear"}),
        ("label", {"table.operations": "mlp,pairs,cross,self_attention", "table.dims": "shop:4,price:16:0"}),
        (
            "amount",
            {"base.average": "snapshots", "base.max_epochs": 10, "embedding.threshold": 5, "embedding.own_events": 100},
        ),
    ],
)
def test_an_export_scores_raw_rows_as_evaluation_does(tmp_path, label, options):
    unused = ["request", "amount" if label == "label" else "label"]
    data = table_of(tmp_path, without(mixed(), *unused), label=label)
    train(data.folder, tmp_path / "run", settings(options), 1)
    fresh = pa.table(without(mixed(400, seed=1), *unused))
    pyarrow.csv.write_csv(fresh, tmp_path / "fresh.csv")
    metrics = evaluate(tmp_path / "run", tmp_path / "fresh.csv", 1).systems["base"]
    assert (
        rank(export(tmp_path / "run", tmp_path / "model"), tmp_path / "fresh.csv", tmp_path / "out.parquet")["rows"]
        == 400
    )
    out, truth = pq.read_table(tmp_path / "out.parquet"), np.asarray(fresh[label])
    scores = np.asarray(out["score"])
    assert out.column_names == ["row_id", "score", f"score_{label}"]
    assert metrics["mse"].mean == pytest.approx(np.mean((scores - truth) ** 2), rel=1e-5)
    assert metrics["mae"].mean == pytest.approx(np.mean(np.abs(scores - truth)), rel=1e-5)
    if label == "label":
        assert metrics["log_loss"].mean == pytest.approx(-np.log(np.where(truth, scores, 1 - scores)).mean(), rel=1e-5)
    assert next(iter(metrics.values())).mean > 0.72
    ranker = TableRanker.load(tmp_path / "model")
    odd = ranker.score([*fresh[:2].to_pylist(), {"price": None, "shop": "a new one", "tags": None}])
    assert odd[:2] == pytest.approx(scores[:2], rel=1e-5) and np.isfinite(odd[2])
    assert +ranker.tally == {"rows": 3, "unknown values of shop": 1}
    pq.write_table(pa.table({"score": [1.0]}), tmp_path / "theirs.parquet")
    with pytest.raises(QuorankError, match="not an earlier ranking"):
        rank(tmp_path / "model", tmp_path / "fresh.csv", tmp_path / "theirs.parquet")


@pytest.mark.parametrize("interaction", ["dsn", "linear", "mlp"])
def test_the_adapter_learns_from_a_rows_group(tmp_path, interaction):
    rng = np.random.default_rng(0)
    price = rng.normal(size=(1500, 1)) * 3 + rng.normal(size=(1500, 4))
    columns = {
        "request": np.arange(6000) // 4,
        "price": price.ravel(),
        "label": (price < price.mean(1)[:, None]).ravel(),
    }
    data = table_of(tmp_path, pa.table(columns).take(rng.permutation(6000)), group="request")
    metrics = train(
        data.folder,
        tmp_path / "run",
        settings({"adapter.max_epochs": 5, "adapter.learning_rate": 0.01, "model.interaction": interaction}),
        1,
    )
    gain = evaluate(tmp_path / "run", devices=1).systems["gain"]
    assert metrics["adapter_helped"] and gain["auc"].mean > 0.1
    ranker, rows, order = (
        TableRanker.load(export(tmp_path / "run", tmp_path / "model")),
        pa.table(columns)[:39],
        rng.permutation(39),
    )
    assert ranker.score(rows.take(order)) == pytest.approx(ranker.score(rows)[order], abs=1e-5)
    assert ranker.score(rows[:1], adapter=False) == pytest.approx(ranker.score(rows, adapter=False)[:1], abs=1e-6)


def test_two_sharded_ranks_equal_one_with_averaged_weights(tmp_path):
    data = table_of(tmp_path, without(mixed(), "request", "amount"))
    shared = {"table.dropout": 0, "base.average": "weights", "embedding.threshold": 5, "checkpoint.keep": 9}
    shared |= {"base.batch_size": 32}
    one = train(data.folder, tmp_path / "one", settings(shared), 1)
    two = train(data.folder, tmp_path / "two", settings(shared | {"embedding.placement": "sharded"}), 2)
    assert two["base"]["validation"] == pytest.approx(one["base"]["validation"], abs=1e-4)
    assert_same_state(last_state(tmp_path / "one"), last_state(tmp_path / "two"), 1e-4)
    *snapshots, final = map(read_state, sorted((tmp_path / "two" / "checkpoints").iterdir()))
    for name in (name for name in final if not name.startswith("adam")):
        torch.testing.assert_close(final[name], torch.stack([state[name] for state in snapshots]).mean(0))


def test_a_table_is_refitted_on_all_rows_and_refuses_a_logs_settings(tmp_path, planted):
    _, data = planted
    first = train(data.folder, tmp_path / "run", settings(), 1)
    assert quorank(["prepare", "--append", str(data.folder), "--split", "none", "--out", str(tmp_path / "all")]) == 0
    train(tmp_path / "all", tmp_path / "final", devices=1, refit=tmp_path / "run")
    assert Dataset(tmp_path / "all").manifest.report.requests["train"] == 6000
    assert json.loads((tmp_path / "final" / "metrics.json").read_text())["base"]["epochs"] <= first["base"]["epochs"]
    with pytest.raises(QuorankError, match="does not apply"):
        train(data.folder, tmp_path / "other", settings({"model.encoder": "sasrec"}), 1)


def test_a_run_lends_its_settings_over_a_tables_defaults_and_a_linear_model_adapts_only_if_asked(tmp_path):
    data = table_of(tmp_path, without(mixed(), "amount"), group="request")
    first = {"table.model": "linear", "embedding.damping": 0.1, "embedding.threshold": 10, "base.max_epochs": 1}
    train(data.folder, tmp_path / "run", settings_from(first | {"wandb.mode": "disabled"}), 1)
    settings = plan_run(data.folder, tmp_path / "next", settings_from({}), init=tmp_path / "run").settings
    assert settings.embedding.damping == 0.1 and settings.stages == ["base"]
    assert plan_run(data.folder, tmp_path / "run", settings_from({"adapter.max_epochs": 5})).settings.stages[1:]
    ungrouped = table_of(tmp_path / "ungrouped", without(mixed(), "amount"))
    with pytest.raises(QuorankError, match="needs data prepared with --group"):
        plan_run(ungrouped.folder, tmp_path / "other", settings_from({"adapter.max_epochs": 5}))


def test_python_rows_may_hold_the_words_for_none_or_leave_cells_out(tmp_path):
    sizes = ["unknown", -1, *range(8)] * 10
    rows = "size,shop,label\n" + "".join(f"{size},s{n % 3},{n % 7 % 2}\n" for n, size in enumerate(sizes))
    data = table_of(tmp_path, rows, missing=["unknown", "-1"])
    train(data.folder, tmp_path / "run", settings({"table.model": "linear", "base.max_epochs": 1}), 1)
    ranker = TableRanker.load(export(tmp_path / "run", tmp_path / "model"))
    *empty, filled = ranker.score([{"shop": "s0"}, *({"shop": "s0", "size": size} for size in ("unknown", -1, 0))])
    assert empty == pytest.approx([empty[0]] * 3) and filled != pytest.approx(empty[0])
