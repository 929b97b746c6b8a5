"""Wide tables, from the raw file to scores."""

import json
import os
import signal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from helpers import assert_same_state, last_state, prepared
from scipy import optimize, sparse, stats

from quorank.data.dataset import Dataset
from quorank.data.errors import QuorankError
from quorank.data.statistics import auc
from quorank.data.synthetic import write_synthetic_log, write_synthetic_table
from quorank.data.table.buckets import fit_edges
from quorank.data.table.encoder import TableEncoder
from quorank.data.table.features import Feature, FeatureList
from quorank.data.table.rows import Rows
from quorank.data.table.search.linear import Coded, FoldModel
from quorank.data.table.search.search import Search
from quorank.data.table.store import TEST, TRAIN, VALIDATION, Store
from quorank.data.table.temporal import window_statistic
from quorank.pipelines.checkpoints import read_state
from quorank.pipelines.cli.main import run as quorank
from quorank.pipelines.evaluate import evaluate
from quorank.pipelines.export import export
from quorank.pipelines.features import apply_features, find_features
from quorank.pipelines.rank import rank
from quorank.pipelines.settings import settings_from
from quorank.pipelines.table_ranker import TableRanker
from quorank.pipelines.train import train

QUIET = {"wandb.mode": "disabled", "trainer.accelerator": "cpu", "trainer.threads": 1, "base.max_epochs": 3}
STATISTICS = [
    Feature(statistic=statistic, by="card", column=column, window=3600, buckets=8)
    for statistic, column in [
        ("count", None),
        ("rate", None),
        ("since_last", None),
        ("sum", "noise1"),
        ("mean", "noise1"),
        ("distinct", "noise0"),
    ]
]
LISTED = FeatureList(features=(*STATISTICS, Feature(cross=("a", "b", "c")), Feature(column="noise1", buckets=64)))


def settings(more=None):
    return settings_from(QUIET | (more or {}))


def table_of(folder, rows, **options):
    if isinstance(rows, pa.Table):
        rows = rows.to_pydict()
    return prepared(folder, rows, **{"label": "label"} | options)


def mixed(rows=1500, seed=0):
    rng = np.random.default_rng(seed)
    price, shop, tags = rng.lognormal(3, 1, rows).round(2), rng.integers(0, 12, rows), rng.integers(0, 6, (rows, 2))
    value = np.log(price) - 3 + (shop % 3 - 1) + (tags == 0).any(1)
    return {
        "row_id": np.arange(rows),
        "request": np.arange(rows) // 5,
        "price": [None if n % 17 == 0 else p for n, p in enumerate(price)],
        "shop": [f"Shop {n}" for n in shop],
        "tags": [f"t{a}|t{b}" for a, b in tags],
        "amount": 1000 + 50 * (value + rng.normal(0, 0.3, rows)),
        "label": (value + rng.logistic(size=rows) > 0.5).astype(int),
    }


def without(columns, *names):
    return {name: values for name, values in columns.items() if name not in names}


def stored_rows(data, split):
    rows = Rows.from_arrow(pq.read_table(data.folder / split))
    return sorted(map(tuple, np.hstack([rows.ids, rows.numbers])))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    rows = pq.read_table(write_synthetic_table(folder / "rows.parquet", 6000, noise=4))
    return rows, table_of(folder, rows)


def test_roles_are_inferred_printed_and_overridden(tmp_path, capsys):
    columns = without(mixed(), "request") | {
        "zip": ["01234", "98765"] * 750,
        "seen": ["31/01/2024", "01/02/2024"] * 750,
    }
    pyarrow.csv.write_csv(pa.table(columns), tmp_path / "rows.csv")
    words = ["prepare", tmp_path / "rows.csv", "--label", "Label", "--roles", "amount:ignore", "--split", "random"]
    assert quorank([*map(str, words), "--out", str(tmp_path / "data")]) == 0
    roles = {column.name: column.role for column in Dataset(tmp_path / "data").manifest.table.columns}
    expected = ["id", "numeric", "categorical", "multi", "ignore", "categorical", "time"]
    assert roles == dict(zip(["row_id", "price", "shop", "tags", "amount", "zip", "seen"], expected, strict=True))
    assert "categorical" in (printed := capsys.readouterr().out) and "warning" not in printed


def test_a_file_as_people_save_it_gives_the_clean_files_data(tmp_path):
    rows = pa.table(without(mixed(300), "request", "amount"))
    lines = [
        ";".join(
            [
                str(r["row_id"]),
                str(r["price"] or "").replace(".", ","),
                r["shop"].upper(),
                r["tags"],
                ["No", "YES"][r["label"]],
            ]
        )
        for r in rows.to_pylist()
    ]
    clean = table_of(tmp_path / "clean", rows)
    messy = table_of(
        tmp_path / "messy",
        "\n".join(["An export", "", "row_id;price;shop;tags;LABEL", *lines, "Total;5;;;120", ";;;;"]),
    )
    headless = table_of(tmp_path / "headless", "\n".join(lines), label="c5", no_header=True)
    assert stored_rows(clean, "train") == stored_rows(messy, "train") == stored_rows(headless, "train")


@pytest.mark.parametrize(
    "leak", [lambda y: y * 3.5, lambda y: [None if v else 1.0 for v in y], lambda y: np.where(y, "a|buy", "a|b")]
)
def test_a_column_that_gives_the_label_away_is_named(tmp_path, leak):
    columns = without(mixed(), "amount")
    (warning,) = table_of(tmp_path, columns | {"refund": leak(columns["label"])}).manifest.report.notes
    assert "'refund' alone gives an AUC of 1.000" in warning


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"label": ["cat", "dog"] * 750}, {}, "--positive"),
        ({"label": ["cat", "dog", "eel"] * 500}, {}, "numbers, or two classes"),
        ({"label": [1] * 1500}, {}, "one value"),
        ({}, {"roles": ("price:number",)}, "numeric"),
        ({}, {"roles": ("shop:numeric",)}, "must hold numbers"),
        ({}, {"split": "time"}, "--time"),
        ({}, {"split": "group"}, "--split-by"),
        ({}, {"split_by": "shop", "group": "request"}, "several values"),
        ({}, {"split_by": "shop", "split": "random"}, "--split group"),
        ({}, {"items": "items.csv"}, "is for logs"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, change, options, message):
    with pytest.raises(QuorankError, match=message):
        table_of(tmp_path, mixed() | change, **options)
    assert not (tmp_path / "data").exists()


def test_splits_respect_time_groups_and_units(tmp_path, planted):
    rows, data = planted
    split, times = Store(data.folder).read("split"), np.asarray(rows["timestamp"])
    assert times[split == TRAIN].max() < times[split == VALIDATION].min() <= times[split == VALIDATION].max()
    assert times[split == VALIDATION].max() < times[split == TEST].min()
    for column, option in (("request", "group"), ("shop", "split_by")):
        split = Store(table_of(tmp_path / option, mixed(), **{option: column}).folder).read("split")
        assert len(set(zip(mixed()[column], split, strict=True))) == len(set(mixed()[column]))
        assert set(split) == {TRAIN, VALIDATION, TEST}


@pytest.mark.parametrize("seed", range(5))
def test_window_statistics_equal_a_scan_of_strictly_earlier_rows(seed):
    rng = np.random.default_rng(seed)
    times, keys = np.sort(rng.integers(0, 60, 200)).astype(float), rng.integers(0, 4, 200).astype(np.uint64)
    numbers = np.where(rng.random(200) < 0.2, np.nan, rng.integers(-9, 9, 200))
    others = rng.integers(0, 5, 200).astype(np.uint64)
    oracles = {
        "count": (None, lambda row, seen: seen.sum()),
        "since_last": (None, lambda row, seen: times[row] - times[seen].max() if seen.any() else np.nan),
        "sum": (numbers, lambda row, seen: np.nansum(numbers[seen])),
        "mean": (
            numbers,
            lambda row, seen: (
                np.ma.filled(np.ma.masked_invalid(numbers[seen]).mean(), np.nan) if seen.any() else np.nan
            ),
        ),
        "rate": (numbers, lambda row, seen: (np.nansum(numbers[seen]) + 0.6) / (np.isfinite(numbers[seen]).sum() + 2)),
        "distinct": (others, lambda row, seen: len(set(others[seen]) - {0})),
    }
    for statistic, (values, oracle) in oracles.items():
        expected = [
            oracle(row, (keys == key) & (times < time) & (times >= time - 7)) if key else np.nan
            for row, (key, time) in enumerate(zip(keys, times, strict=True))
        ]
        np.testing.assert_allclose(window_statistic(statistic, times, keys, values, 7, 0.3), expected)


def test_changing_the_future_changes_no_earlier_feature_and_no_search(tmp_path, planted):
    rows, data = planted
    future = np.flatnonzero(Store(data.folder).read("split") == TEST)
    order = np.arange(len(rows))
    order[future] = np.random.default_rng(0).integers(0, len(rows), len(future))
    other = table_of(tmp_path, rows.take(order).set_column(0, "timestamp", rows["timestamp"]))
    for name, source in (("one", data), ("other", other)):
        apply_features(source.folder, tmp_path / name, LISTED)
    one, two = Dataset(tmp_path / "one"), Dataset(tmp_path / "other")
    assert one.manifest.table == two.manifest.table
    assert all(stored_rows(one, split) == stored_rows(two, split) for split in ("train", "validation"))
    assert stored_rows(one, "test") != stored_rows(two, "test")
    searches = [find_features(d.folder, tmp_path / f"found{n}", 600, ["temporal"]) for n, d in enumerate((data, other))]
    assert searches[0] == searches[1]


def test_raw_rows_get_the_features_that_training_saw(tmp_path, planted):
    rows, data = planted
    apply_features(data.folder, tmp_path / "all", LISTED)
    stored, split = Dataset(tmp_path / "all"), Store(data.folder).read("split")
    encoder = TableEncoder(stored.folder, stored.manifest.table)
    for name, code in (("train", TRAIN), ("test", TEST)):
        chosen = np.random.default_rng(0).permutation(np.flatnonzero(split == code))
        again, _ = encoder(rows.take(chosen).drop_columns("label"))
        assert sorted(map(tuple, np.hstack([again.ids, again.numbers]))) == stored_rows(stored, name)

    # Rows after the stored ones see those, and each other.
    times = np.asarray(rows["timestamp"])
    cut = {"validation_from": "2023-11-16T00:00", "test_from": "2023-11-16T06:00"}
    early = times < times[-200]
    for name, part in (("early", rows.filter(early)), ("whole", rows)):
        apply_features(table_of(tmp_path / name, part, **cut).folder, tmp_path / name / "with", LISTED)
    late = [
        TableEncoder(tmp_path / name / "with", Dataset(tmp_path / name / "with").manifest.table)(rows.filter(~early))[0]
        for name in ("early", "whole")
    ]
    assert (late[0].ids == late[1].ids).all() and (late[0].numbers == late[1].numbers).all()


def test_the_search_finds_what_was_planted_and_its_list_can_be_edited(tmp_path, planted):
    _, data = planted
    found = find_features(data.folder, tmp_path / "found", 600)
    best = sorted(found.features, key=lambda feature: -feature.gain)[:2]
    assert {feature.source for feature in best} == {"a x b x c", "count() by card over 3600"}
    assert "a x b x c" in (tmp_path / "found" / "features.svg").read_text()
    listing = tmp_path / "found" / "features.yaml"
    assert FeatureList.read(listing) == found
    listing.write_text(listing.read_text() + "- {cross: [card, {column: noise1, buckets: 3}]}\n")
    assert apply_features(tmp_path / "found", tmp_path / "edited", listing).features[-1].name == "card x noise1:3"
    for line, message in {
        "{cross: [a, bb]}": "no column 'bb'",
        "{column: a, buckets: 4}": "is categorical",
        "{by: a}": "features 1",
    }.items():
        listing.write_text(f"features:\n- {line}")
        with pytest.raises(QuorankError, match=message):
            apply_features(data.folder, tmp_path / "bad", listing)


def test_an_interrupted_search_writes_its_best_so_far(tmp_path, planted, monkeypatch):
    settle = Search._settle
    monkeypatch.setattr(
        Search, "_settle", lambda self: (self.found and os.kill(os.getpid(), signal.SIGINT), settle(self))
    )
    found = find_features(planted[1].folder, tmp_path / "found", 600)
    assert found.features and not any(feature.cross for feature in found.features)
    assert Dataset(tmp_path / "found").manifest.table.listed == found


def test_each_fold_reaches_the_optimum_of_its_penalised_loss():
    rng = np.random.default_rng(0)
    ids, folds = rng.integers(0, 5, (2, 400)).astype(np.int32), np.arange(400) % 8
    labels = (rng.logistic(size=400) + ids[0] > 3).astype(float)
    model = FoldModel(labels, folds, True, [Coded(row, 5) for row in ids], 2.0).refitted(300)
    design = sparse.hstack([np.ones((400, 1)), *(sparse.coo_array(np.eye(5)[row]) for row in ids)]).toarray()

    def losses(w):
        return np.logaddexp(0, design @ w) - labels * (design @ w)

    best = optimize.minimize(lambda w: losses(w)[folds != 3].sum() + (w[1:] ** 2).sum(), np.zeros(11)).x
    np.testing.assert_allclose(model.losses()[folds == 3], losses(best)[folds == 3], atol=2e-3)


def test_common_values_and_outliers_get_buckets_of_their_own():
    values = np.concatenate([np.zeros(9000), np.arange(1, 1000), [1e9, np.nan, np.inf]])
    buckets = np.searchsorted(fit_edges(values, 8), values[:-2], side="right")
    sizes = np.bincount(buckets)
    assert sizes[0] == 9000 and len(sizes) == 9 and sizes[-1] <= 21 and sizes[1:-1].min() > 100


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
    assert out.column_names == ["row_id", "score"]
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


def test_the_adapter_learns_from_a_rows_group(tmp_path):
    rng = np.random.default_rng(0)
    price = rng.normal(size=(1500, 1)) * 3 + rng.normal(size=(1500, 4))
    columns = {
        "request": np.arange(6000) // 4,
        "price": price.ravel(),
        "label": (price < price.mean(1)[:, None]).ravel(),
    }
    data = table_of(tmp_path, pa.table(columns).take(rng.permutation(6000)), group="request")
    metrics = train(
        data.folder, tmp_path / "run", settings({"adapter.max_epochs": 5, "adapter.learning_rate": 0.01}), 1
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


def test_a_logs_items_take_crosses_from_a_list(tmp_path):
    log, _ = write_synthetic_log(tmp_path, 200, 300)
    ids = np.arange(300)
    pq.write_table(
        pa.table({"item_id": ids, "colour": (ids % 3).astype(str), "price": ids * 1.5}), tmp_path / "i.parquet"
    )
    (tmp_path / "list.yaml").write_text(
        "features:\n- {cross: [colour, {column: price, buckets: 2}]}\n- {cross: [a, b]}"
    )
    data = prepared(tmp_path, log, items=tmp_path / "i.parquet", features=tmp_path / "list.yaml")
    (cross,) = [name for name in data.catalogue.fields if "_x_" in name]
    cells = data.catalogue.cells(
        cross, data.catalogue.vocabulary("item").encode(pa.array(ids.astype(str), pa.large_string()))
    )
    (edge,) = data.manifest.edges["price:2"]
    assert len(set(zip(cells.values, ids % 3, ids * 1.5 < edge, strict=True))) == len(set(cells.values)) == 6
    assert "feature a x b is not used" in data.manifest.report.notes[-1]


@pytest.mark.parametrize(
    ("cells", "role"),
    [
        ([f"10.0.{n % 9}.{n % 7}" for n in range(200)], "categorical"),
        ([f"${n % 90}.50" for n in range(200)], "numeric"),
        ([f"2024-01-{n % 28 + 1:02d}" if n % 3 else "NA" for n in range(200)], "time"),
        ([f"{n} {n * 37 % 1000:03d},5" for n in range(1, 201)], "numeric"),
        (["a|b", *(f"title {n}" for n in range(199))], "id"),
        (pa.array(range(200), pa.duration("s")), "numeric"),
        (pa.array([[0.5, 1.5]] * 200), "ignore"),
        (pa.nulls(200, pa.timestamp("s")), "ignore"),
    ],
)
def test_awkward_columns_get_a_role_and_cost_no_rows(tmp_path, cells, role):
    rows = pa.table({"odd": cells, "x": np.arange(200) % 7, "label": ["NA", *["0.00", "1.00"] * 99, "1"]})
    if rows["odd"].type == pa.string():
        pyarrow.csv.write_csv(rows, tmp_path / "rows.csv")
        rows = tmp_path / "rows.csv"
    manifest = table_of(tmp_path, rows).manifest
    assert (manifest.table.columns[0].role, manifest.table.target.task) == (role, "binary")
    assert (manifest.table.split, manifest.report.events) == ("random", 199)


def test_a_long_lived_group_neither_trains_on_the_future_nor_shows_its_labels(tmp_path):
    columns = without(mixed(), "amount") | {"timestamp": np.arange(1500) // 5 + np.arange(1500) % 5 * 20}
    data = table_of(tmp_path, columns, group="request")
    split = Store(data.folder).read("split")
    assert columns["timestamp"][split == TRAIN].max() < columns["timestamp"][split == VALIDATION].min()
    with pytest.raises(QuorankError, match="would leak"):
        rate = Feature(statistic="rate", by="shop", window=50, buckets=4)
        apply_features(data.folder, tmp_path / "rates", FeatureList(features=(rate,)))


def test_rows_whose_past_is_not_known_are_counted(tmp_path, planted):
    rows, data = planted
    apply_features(data.folder, tmp_path / "all", FeatureList(features=tuple(STATISTICS[:2])))
    encoder = TableEncoder(tmp_path / "all", Dataset(tmp_path / "all").manifest.table)
    later = rows["timestamp"][-1].as_py() + np.array([10, 4000, 9000])
    encoder(rows[:3].set_column(0, "timestamp", [later]).drop_columns("label"))
    assert {name: count for name, count in (+encoder.tally).items() if "pasts" in name} == {
        "unknown pasts of rate() by card over 3600": 2
    }
