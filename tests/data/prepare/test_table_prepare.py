"""Preparing a wide table: roles, labels, leaks and splits."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from table_helpers import mixed, stored_rows, table_of, without

from quorank.data.dataset import TEST, TRAIN, VALIDATION, Dataset
from quorank.data.errors import QuorankError
from quorank.data.features.columns import keys_of
from quorank.data.features.store import ColumnStore
from quorank.data.transforms import FeatureList, Transform
from quorank.pipelines.cli.main import run as quorank
from quorank.pipelines.features import apply_features


def test_roles_are_inferred_printed_and_overridden(tmp_path, capsys):
    columns = without(mixed(), "request") | {
        "zip": ["01234", "98765"] * 750,
        "seen": ["31/01/2024", "01/02/2024"] * 750,
    }
    pyarrow.csv.write_csv(pa.table(columns), tmp_path / "rows.csv")
    words = ["prepare", tmp_path / "rows.csv", "--label", "Label", "--roles", "amount:ignore", "--split", "random"]
    assert quorank([*map(str, words), "--out", str(tmp_path / "data")]) == 0
    roles = {column.name: column.role for column in Dataset(tmp_path / "data").schema.columns}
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
    split, times = ColumnStore(data.folder).read("split"), np.asarray(rows["timestamp"])
    assert times[split == TRAIN].max() < times[split == VALIDATION].min() <= times[split == VALIDATION].max()
    assert times[split == VALIDATION].max() < times[split == TEST].min()
    for column, option in (("request", "group"), ("shop", "split_by")):
        split = ColumnStore(table_of(tmp_path / option, mixed(), **{option: column}).folder).read("split")
        assert len(set(zip(mixed()[column], split, strict=True))) == len(set(mixed()[column]))
        assert set(split) == {TRAIN, VALIDATION, TEST}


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
    assert (manifest.request_schema.columns[0].role, manifest.request_schema.objective.loss) == (role, "binary")
    assert (manifest.request_schema.split, manifest.report.events) == ("random", 199)


def test_a_long_lived_group_neither_trains_on_the_future_nor_shows_its_labels(tmp_path):
    columns = without(mixed(), "amount") | {"timestamp": np.arange(1500) // 5 + np.arange(1500) % 5 * 20}
    data = table_of(tmp_path, columns, group="request")
    split = ColumnStore(data.folder).read("split")
    assert columns["timestamp"][split == TRAIN].max() < columns["timestamp"][split == VALIDATION].min()
    with pytest.raises(QuorankError, match="would leak"):
        rate = Transform(statistic="rate", by="shop", window=50, buckets=4)
        apply_features(data.folder, tmp_path / "rates", FeatureList(features=(rate,)))


def test_long_ids_match_after_a_dataframe_made_them_floats():
    assert (
        keys_of(pa.array([12345678901.0, None, 1.5]), "x") == keys_of(pa.array(["12345678901", "", "1.5"]), "x")
    ).all()


def test_appended_rows_are_new_ones_read_by_their_own_format_and_split_afresh(tmp_path):
    def rows(days, spelling):
        times = [dt.datetime(2024, 1, 1) + dt.timedelta(day) for day in days]
        return {
            "timestamp": [t.strftime(spelling) for t in times],
            "x": [d % 7 for d in days],
            "label": [d % 2 for d in days],
        }

    cutoffs = {"validation_from": "2024-01-25", "test_from": "2024-01-28"}
    first = table_of(tmp_path / "first", rows(range(31), "%d/%m/%Y"), **cutoffs)
    days = [*range(12), *range(31, 43)]
    both = table_of(tmp_path / "both", rows(days, "%m/%d/%Y"), append=first.folder, time_format="%m/%d/%Y")
    store = ColumnStore(both.folder)
    assert np.diff(store.column(both.schema, "timestamp")).tolist() == [86_400] * 42
    assert both.manifest.report.dropped == {"the values of an earlier row": 12} and store.read("split")[32] == TRAIN
