"""A wide table's features, and the search for them."""

import os
import signal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from helpers import prepared
from scipy import optimize, sparse
from table_helpers import as_rows, stored_rows, table_of

from quorank.data.dataset import TEST, TRAIN, Dataset
from quorank.data.errors import QuorankError
from quorank.data.features.buckets import fit_edges
from quorank.data.features.search.linear import Coded, FoldModel
from quorank.data.features.search.search import Search
from quorank.data.features.store import ColumnStore
from quorank.data.features.temporal import window_statistic
from quorank.data.featurizer.featurizer import Featurizer
from quorank.data.synthetic import write_synthetic_log
from quorank.data.transforms import FeatureList, Transform
from quorank.pipelines.features import apply_features, find_features

STATISTICS = [
    Transform(statistic=statistic, by="card", column=column, window=3600, buckets=8)
    for statistic, column in [
        ("count", None),
        ("rate", None),
        ("since_last", None),
        ("sum", "noise1"),
        ("mean", "noise1"),
        ("distinct", "noise0"),
    ]
]


LISTED = FeatureList(features=(*STATISTICS, Transform(cross=("a", "b", "c")), Transform(column="noise1", buckets=64)))


def featurizer_of(folder):
    data = Dataset(folder)
    return Featurizer(data.schema, data.catalogue, 1, needs_user=False)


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
    future = np.flatnonzero(ColumnStore(data.folder).read("split") == TEST)
    order = np.arange(len(rows))
    order[future] = np.random.default_rng(0).integers(0, len(rows), len(future))
    other = table_of(tmp_path, rows.take(order).set_column(0, "timestamp", rows["timestamp"]))
    for name, source in (("one", data), ("other", other)):
        apply_features(source.folder, tmp_path / name, LISTED)
    one, two = Dataset(tmp_path / "one"), Dataset(tmp_path / "other")
    assert one.schema == two.schema
    assert all(stored_rows(one, split) == stored_rows(two, split) for split in ("train", "validation"))
    assert stored_rows(one, "test") != stored_rows(two, "test")
    searches = [find_features(d.folder, tmp_path / f"found{n}", 600, ["temporal"]) for n, d in enumerate((data, other))]
    assert searches[0] == searches[1]


def test_raw_rows_get_the_features_that_training_saw(tmp_path, planted):
    rows, data = planted
    apply_features(data.folder, tmp_path / "all", LISTED)
    stored, split = Dataset(tmp_path / "all"), ColumnStore(data.folder).read("split")
    featurizer = featurizer_of(stored.folder)
    for name, code in (("train", TRAIN), ("test", TEST)):
        chosen = np.random.default_rng(0).permutation(np.flatnonzero(split == code))
        again, _ = featurizer.rows(rows.take(chosen).drop_columns("label"))
        assert sorted(map(tuple, as_rows(again))) == stored_rows(stored, name)

    # Rows after the stored ones see those, and each other.
    times = np.asarray(rows["timestamp"])
    cut = {"validation_from": "2023-11-16T00:00", "test_from": "2023-11-16T06:00"}
    early = times < times[-200]
    for name, part in (("early", rows.filter(early)), ("whole", rows)):
        apply_features(table_of(tmp_path / name, part, **cut).folder, tmp_path / name / "with", LISTED)
    late = [featurizer_of(tmp_path / name / "with").rows(rows.filter(~early))[0] for name in ("early", "whole")]
    assert (as_rows(late[0]) == as_rows(late[1])).all()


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
    assert Dataset(tmp_path / "found").schema.listed == found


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
    (cross,) = [name for name in data.catalogue.features if "_x_" in name]
    cells = data.catalogue.cells(
        cross, data.catalogue.vocabulary("item").encode(pa.array(ids.astype(str), pa.large_string()))
    )
    (edge,) = data.schema.edges["price:2"]
    assert len(set(zip(cells.values, ids % 3, ids * 1.5 < edge, strict=True))) == len(set(cells.values)) == 6
    assert "feature a x b is not used" in data.manifest.report.notes[-1]


def test_rows_whose_past_is_not_known_are_counted(tmp_path, planted):
    rows, data = planted
    apply_features(data.folder, tmp_path / "all", FeatureList(features=tuple(STATISTICS[:2])))
    featurizer = featurizer_of(tmp_path / "all")
    later = rows["timestamp"][-1].as_py() + np.array([10, 4000, 9000])
    featurizer.rows(rows[:3].set_column(0, "timestamp", [later]).drop_columns("label"))
    assert {name: count for name, count in (+featurizer.tally).items() if "pasts" in name} == {
        "unknown pasts of rate() by card over 3600": 2
    }
