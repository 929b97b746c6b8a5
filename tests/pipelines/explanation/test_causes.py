"""Explanations, importance and drift, on data whose causes were planted."""

from collections import Counter
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import prepared, small
from priced_lists import as_lists, prepared_traffic, traffic
from scipy import special, stats
from table_helpers import table_of

from quorank.data.errors import QuorankError
from quorank.pipelines.cli.main import run as quorank
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.explainer import Explainer
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.serving.export import export
from quorank.pipelines.settings import settings_from
from quorank.pipelines.table_ranker import TableRanker
from quorank.pipelines.train import train

KEYS, FILLERS = 4, range(100, 108)


def rows_of(count, seed, shift=0.0, shops="abcd"):
    """Only `price` decides the label."""
    rng = np.random.default_rng(seed)
    price = rng.normal(shift, 1, count)
    columns = {"price": price, "weight": rng.normal(size=count), "shop": rng.choice(list(shops), count)}
    columns["tags"] = [f"t{a}|u{b}" for a, b in rng.integers(0, 3, (count, 2))]
    return pa.table(columns | {"label": rng.random(count) < special.expit(3 * price)})


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("table"), rows_of(5000, 0)
    data = table_of(folder, rows, split="none")
    train(data.folder, folder / "run", settings_from({"base.max_epochs": 3, "wandb.mode": "disabled"}), 1)
    return SimpleNamespace(rows=rows, run=folder / "run", model=export(folder / "run", folder / "model"))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Key `k` is followed by item `10 + k`, two to four events later. The items between tell nothing."""
    folder, rng, events = tmp_path_factory.mktemp("log"), np.random.default_rng(0), []
    for user in range(600):
        key = user % KEYS
        items = [*rng.choice(FILLERS, rng.integers(0, 4)), key, *rng.choice(FILLERS, rng.integers(1, 4)), 10 + key]
        events += [{"user_id": user, "item_id": int(item), "timestamp": time} for time, item in enumerate(items)]
    data = prepared(folder, pa.Table.from_pylist(events).to_pydict(), split="none")
    quick = {"base.max_epochs": 12, "base.learning_rate": 0.02, "adapter.max_epochs": 0, "model.dropout": 0}
    train(data.folder, folder / "run", small(quick), 1)
    return export(folder / "run", folder / "model")


def test_an_explanation_finds_the_planted_feature(table):
    ranker, rows = TableRanker.load(table.model), rows_of(300, 1).drop_columns("label")
    explained = Explainer(ranker).explain(rows, top=2)
    assert explained.column_names == ["features"]
    price = np.asarray(rows["price"])
    strongest = [own[0] for own in explained["features"].to_pylist()]
    clear = np.flatnonzero(abs(price) > 0.5)
    assert all(strongest[row]["name"] == "price" and strongest[row]["effect"] * price[row] > 0 for row in clear)
    # The oracle writes the middles of training's quartiles into the user's own column.
    typical = np.quantile(table.rows["price"], [0.125, 0.375, 0.625, 0.875])
    others = [ranker.score(rows.set_column(0, "price", [np.full(len(rows), value)])) for value in typical]
    expected = ranker.score(rows) - np.mean(others, 0)
    assert [strongest[row]["effect"] for row in clear] == pytest.approx(expected[clear], abs=0.03)


def test_an_explanation_finds_the_planted_past_event(log):
    ranker, candidates = Ranker.load(log), [10, 11, 12, 13]
    requests = [{"history": [101, 107, key, 104, 102], "candidates": candidates} for key in range(KEYS)]
    explained = Explainer(ranker).explain([*requests, {"history": [], "candidates": [10, 10, 999]}]).to_pylist()
    for key, (request, own) in enumerate(zip(requests, explained, strict=False)):
        assert ranker.rank(request["history"], candidates).ranked[0] == 10 + key
        strongest, history = own["events"][key][0], request["history"]
        assert (strongest["item_id"], strongest["back"]) == (key, 3) and strongest["effect"] > 0.5
        for event in own["events"][key]:
            place = len(history) - event["back"]
            shorter = history[:place] + history[place + 1 :]
            change = np.subtract(ranker.rank(history, candidates).scores, ranker.rank(shorter, candidates).scores)
            assert event["item_id"] == history[place]
            assert event["effect"] == pytest.approx(change[key] - change.mean(), abs=1e-4)
    assert explained[-1]["events"] == [[], [], []] and explained[-1]["features"][0] == explained[-1]["features"][1]
    with pytest.raises(QuorankError, match="explain-top"):
        Explainer(ranker).explain(requests, top=0)
    for wrong in (requests[0], ["history"], [{"history": [], "candidates": [2**70]}]):
        with pytest.raises(QuorankError, match=r"list of dictionaries|64 bits"):
            Explainer(ranker).explain(wrong)


def test_the_command_adds_explanations_and_changes_nothing_else(log, tmp_path, capsys):
    rows = [{"history": [2, 104], "candidates": [10, 12, 999]}, {"history": [1], "candidates": []}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    command, outputs = ["rank", str(log), str(tmp_path / "in.parquet"), "--out", str(tmp_path / "out.parquet")], []
    for flags in ([], ["--explain", "--explain-top", "1"]):
        assert quorank([*command, "--devices", "1", *flags]) == 0
        outputs.append((pq.read_table(tmp_path / "out.parquet"), capsys.readouterr().out))
    (plain, said), (explained, said_again) = outputs
    assert explained.drop_columns(["features", "events"]).equals(plain) and said == said_again
    events = explained["events"].to_pylist()
    assert [len(own) for own in events[0]] == [1, 1, 1] and events[0][1][0]["item_id"] == 2 and events[1] == []


def test_ranks_that_share_the_work_give_the_same_explanations(table):
    explainer, rows, parts = Explainer(TableRanker.load(table.model)), rows_of(5, 1), []
    for rank in range(2):
        world = SimpleNamespace(rank=rank, ranks=2, gather=lambda own: parts.append(own) or parts)
        shared = explainer.explain(rows, 1, world=world)["features"].to_pylist()
    alone = explainer.explain(rows, 1)["features"].to_pylist()
    assert [own[0]["effect"] for own in shared] == pytest.approx([own[0]["effect"] for own in alone], abs=1e-5)


def test_attributes_and_statistics_are_causes_and_rows_are_explained_like_lists(tmp_path):
    """Only an item's colour decides a click, and each item is shown too seldom for its id to tell."""
    (events, shown), rng = traffic(200), np.random.default_rng(0)
    items = rng.permutation(len(shown))
    colours = np.array(["red", "blue", "green", "grey"])[np.arange(len(shown)) % 4]
    shown = shown.set_column(shown.column_names.index("item_id"), "item_id", [items])
    shown = shown.set_column(shown.column_names.index("clicked"), "clicked", [(colours[items] == "red").astype(int)])
    sizes = [f"s{a}|z{b}" for a, b in rng.integers(0, 3, (len(shown), 2))]
    described = pa.table({"item_id": np.arange(len(shown)), "colour": colours, "sizes": sizes})
    pq.write_table(described, tmp_path / "items.parquet")
    data = prepared_traffic(tmp_path, events, shown, items=tmp_path / "items.parquet")
    quick = {"base.max_epochs": 4, "base.batch_size": 32, "base.learning_rate": 0.01, "adapter.max_epochs": 0}
    train(data.folder, tmp_path / "run", small(quick), 1)
    result = evaluate(tmp_path / "run", devices=1)
    assert next(iter(result.importance.features)) == "colour" and result.importance.features["colour"].loss.is_positive
    assert {"history", "history_action", "price", "sizes", "statistics of user and colour"} < {
        *result.importance.features
    }
    assert result.drift["item_id"].unseen == 1 and result.drift["colour"].psi < 0.05

    model, some = export(tmp_path / "run", tmp_path / "model"), shown[:40]
    of_lists = (
        Explainer(Ranker.load(model, log=tmp_path / "events.parquet"))
        .explain(as_lists(events, some), top=1)["features"]
        .to_pylist()
    )
    of_rows = Explainer(TableRanker.load(model, log=tmp_path / "events.parquet")).explain(some, top=1)["features"]
    for listed, (row,), item in zip(chain(*of_lists), of_rows.to_pylist(), items, strict=False):
        assert row["name"] == listed[0]["name"] and row["effect"] == pytest.approx(listed[0]["effect"], abs=1e-3)
        assert colours[item] != "red" or (row["name"] == "colour" and row["effect"] > 0)


def test_importance_finds_the_planted_feature_and_loses_what_shuffling_the_file_loses(table, tmp_path):
    rows, ranker = rows_of(1500, 2), TableRanker.load(table.model)
    pq.write_table(rows, tmp_path / "rows.parquet")
    importance = evaluate(table.run, tmp_path / "rows.parquet", 1, importance=1500).importance
    (name, price), *others = importance.features.items()
    assert name == "price" and all(own.shift < price.shift / 5 and abs(own.loss.mean) < 0.01 for _, own in others)
    positive = np.asarray(rows["label"])

    def auc(scores):
        return stats.mannwhitneyu(scores[positive], scores[~positive]).statistic / positive.sum() / (~positive).sum()

    shuffled = rows.set_column(0, "price", [np.random.default_rng(0).permutation(rows["price"])])
    before, after = ranker.score(rows), ranker.score(shuffled)
    assert price.loss.mean == pytest.approx(auc(before) - auc(after), abs=2 * price.loss.margin)
    assert price.shift == pytest.approx(abs(special.logit(before) - special.logit(after)).mean(), rel=0.1)
    assert evaluate(table.run, tmp_path / "rows.parquet", 1, importance=0).importance is None


def test_drift_is_the_stability_index_of_the_raw_columns(table, tmp_path):
    rows = rows_of(4000, 3, shift=0.7, shops="aaabcdee")
    pq.write_table(rows, tmp_path / "rows.parquet")
    drift = evaluate(table.run, tmp_path / "rows.parquet", 1, importance=0).drift

    def index(before, now):
        before, now = np.add(before, 0.5), np.add(now, 0.5)
        return stats.entropy(before, now) + stats.entropy(now, before)

    before, now = (Counter(own["shop"].to_pylist()) for own in (table.rows, rows))
    assert drift["shop"].psi == pytest.approx(index(*([own[shop] for shop in "abcde"] for own in (before, now))))
    assert drift["shop"].unseen == now["e"] / len(rows)
    edges = [-np.inf, *np.quantile(table.rows["price"], np.arange(1, 10) / 10), np.inf]
    deciles = (np.histogram(own["price"], edges)[0] for own in (table.rows, rows))
    assert drift["price"].psi == pytest.approx(index(*deciles), rel=0.05)
    assert list(drift)[:2] == ["shop", "price"] and drift["weight"].psi < 0.02 and drift["tags"].psi < 0.02
    page = (table.run / "report.html").read_text()
    assert f"<td>shop</td><td>{drift['shop'].psi:.3f}</td>" in page
