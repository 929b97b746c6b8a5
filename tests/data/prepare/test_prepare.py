import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same_state, held_out_requests, ids_of, last_state, prepared, sequences, small

from quorank.data.dataset import Dataset
from quorank.data.errors import QuorankError
from quorank.data.synthetic import write_synthetic_log
from quorank.pipelines.train import train

HEADER = "user_id,item_id,timestamp\n"
CLEAN = HEADER + "u,a,1\nu,b,2\nv,c,1\nu,é,3\n"


def test_any_log_is_split_as_a_plain_sort_would_split_it(tmp_path):
    rng = np.random.default_rng(0)
    rows = list(zip(*(rng.integers(0, bound, 6000).tolist() for bound in (900, 40, 30)), strict=True))
    log = dict(zip(("user_id", "item_id", "timestamp"), zip(*rows, strict=True), strict=True))
    data = prepared(tmp_path, log, ties="file", sampler="mixer")
    expected = {}
    for user, item, _ in sorted(dict.fromkeys(rows), key=lambda row: row[2]):
        expected.setdefault(str(user), []).append(str(item))
    assert sequences(data) == expected
    assert sum(data.manifest.report.dropped.values()) == len(rows) - len(set(rows)) > 0

    for split, back in (("validation", 2), ("test", 1)):
        requests = held_out_requests(data, split)
        assert {r["user_id"] for r in requests} == {user for user, items in expected.items() if len(items) >= 3}
        for request in requests:
            events = expected[request["user_id"]]
            assert (request["history"], request["candidates"][0]) == (events[:-back], events[-back])
            assert request["labels"] == [1] + [0] * (len(request["candidates"]) - 1)
            assert not set(request["candidates"][1:]) & {*request["history"], events[-back]}
    training = [item for items in expected.values() for item in (items[:-2] if len(items) >= 3 else items)]
    assert {name: data.catalogue.counts("item")[i] for i, name in ids_of(data, "item").items()} == {
        name: training.count(name) for name in set(training)
    }


def test_changing_the_held_out_events_changes_nothing_that_is_learned(tmp_path):
    log, items = write_synthetic_log(tmp_path, 200, 1500)
    columns = {name: np.array(values) for name, values in pq.read_table(log).to_pydict().items()}
    columns["hour"] = np.arange(len(columns["user_id"])) % 97 / 4
    held_out = columns["user_id"] != np.roll(columns["user_id"], -2)
    changed = columns | {
        "item_id": np.where(held_out, 1499, columns["item_id"]),
        "hour": columns["hour"] + 50 * held_out,
    }
    for name, version in (("one", columns), ("other", changed)):
        data = prepared(tmp_path / name, version, items=items, context=("hour",))
        train(data.folder, tmp_path / name / "run", small({"base.max_epochs": 1, "adapter.max_epochs": 1}), 1)
    assert_same_state(last_state(tmp_path / "one" / "run"), last_state(tmp_path / "other" / "run"))


def test_storage_grows_with_events_and_not_with_history_length(tmp_path):
    def size(users):
        events = np.arange(60_000)
        items = np.random.default_rng(0).integers(0, 5000, 60_000)
        data = prepared(tmp_path / str(users), {"user_id": events % users, "item_id": items, "timestamp": events})
        return sum(path.stat().st_size for path in data.folder.rglob("*"))

    assert size(users=30) < 1.2 * size(users=3000) < 40 * 60_000


def test_preparing_twice_gives_the_same_data(tmp_path):
    log, items = write_synthetic_log(tmp_path, 300, 500)
    assert len({prepared(tmp_path / name, log, items=items).manifest.fingerprint for name in "ab"}) == 1


def test_tied_events_keep_file_order_and_are_reported(tmp_path):
    items = np.random.default_rng(0).permutation(400_000)
    data = prepared(
        tmp_path,
        {"user_id": np.arange(400_000) % 2, "item_id": items, "timestamp": np.zeros(400_000, int)},
        ties="file",
    )
    assert sequences(data) == {str(user): [str(item) for item in items[user::2]] for user in (0, 1)}
    assert data.manifest.report.tied_share == pytest.approx(1, abs=1e-4)


def test_a_repeat_is_a_target_and_never_a_negative_of_the_mixer(tmp_path):
    data = prepared(tmp_path, HEADER + "u,a,1\nu,b,2\nu,a,3\nu,a,4\nv,c,1\nv,d,2\n", sampler="mixer")
    (request,) = held_out_requests(data)
    assert (request["history"], request["candidates"][0], set(request["candidates"][1:])) == (
        list("aba"),
        "a",
        {"c", "d"},
    )
    assert data.manifest.report.repeat_share == pytest.approx(2 / 6)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (
            "customer,item_id,timestamp\n1,2,3\n",
            "no column 'user_id'. Its columns are: customer, item_id, timestamp.*--user",
        ),
        ("user_id,User ID,item_id,timestamp\n".replace("user_id", "userId"), "2 columns named like"),
        (HEADER, "has no rows"),
        ("", "is empty"),
        (HEADER + ",a,1\n", "no usable rows: 1 with no user id"),
        (CLEAN + "u,x,4,extra\n", "row 6 has 4 cells, not 3"),
        (HEADER + "u,a,1700000000\nu,b,1600000000000\n", "different units"),
        (HEADER + "u,a,1\nu,b,soon\n", "cannot be read, such as 'soon'"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_behind(tmp_path, log, message):
    with pytest.raises(QuorankError, match=message):
        prepared(tmp_path, log)
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "mine").write_text("kept")
    with pytest.raises(QuorankError, match="already exists"):
        prepared(tmp_path, CLEAN)
    assert [path.read_text() for path in (tmp_path / "data").iterdir()] == ["kept"]


def test_odd_names_stay_text(tmp_path):
    odd = "x\"); DROP TABLE raw; --'"
    columns = {odd: [1, 1], "item_id": [1, 2], "timestamp": [1, 2], f"{odd}?": ["a", "b"]}
    data = prepared(tmp_path / "it's [a] *folder", columns, user=odd, context=(f"{odd}?",))
    assert sequences(data) == {"1": ["1", "2"]}


def test_a_newer_format_is_refused_by_its_version(tmp_path):
    manifest = prepared(tmp_path, CLEAN).folder / "dataset.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 3', '"format_version": 4'))
    with pytest.raises(QuorankError, match="format version 4"):
        Dataset(manifest.parent)


def cells_of(data, field, owner="item"):
    names = ids_of(data, field) | {0: None}
    indices = ids_of(data, owner)
    cells = data.catalogue.cells(field, np.array(list(indices))).to_arrow().to_pylist()
    return {name: [names[value] for value in cell] for name, cell in zip(indices.values(), cells, strict=True)}


@pytest.mark.parametrize(
    "cells", [[["x", "y"], [], ["y"]], ["x|y", None, "y"], ["x | y", "", "y|"], ["['x', 'y']", "[]", '["y"]']], ids=str
)
def test_categories_as_lists_or_text(tmp_path, cells):
    pq.write_table(pa.table({"Item_ID": ["a", "b", "new"], "Categories": cells}), tmp_path / "items.parquet")
    data = prepared(tmp_path, CLEAN, items=tmp_path / "items.parquet")
    assert cells_of(data, "item_categories") == {"a": ["x", "y"], "b": [None], "c": [None], "é": [None], "new": ["y"]}


def test_categories_may_be_a_column_of_the_log(tmp_path):
    data = prepared(tmp_path, "user_id,item_id,timestamp,genre\nu,a,1,x|y\nu,b,2,z\n", category="genre")
    assert cells_of(data, "item_genre") == {"a": ["x", "y"], "b": ["z"]}


def test_the_kinds_of_attributes_are_inferred_or_given(tmp_path):
    ids = np.arange(200)
    items = {
        "item_id": ids,
        "nested": [{"a": 1}] * 200,
        "title": [f"title {i}" for i in ids],
        "price": np.where(ids % 9 == 0, np.nan, ids / 7),
        "brand": [f"brand {i % 40}" for i in ids],
        "tags": [f"{i % 3}|{3 + i % 5}" for i in ids],
    }
    pq.write_table(pa.table(items), tmp_path / "items.parquet")
    pq.write_table(pa.table({"user_id": ids, "zip": 10_000 + ids % 50}), tmp_path / "users.parquet")
    log = {"user_id": ids, "item_id": ids, "timestamp": ids, "device": ["a", "b"] * 100}
    files = {"items": tmp_path / "items.parquet", "users": tmp_path / "users.parquet"}
    data = prepared(tmp_path, log, **files, user_features=("zip:categorical",), context=("device",))
    assert {field.name: field.kind for field in data.schema.features if field.column and field.kind != "id"} == {
        "item_price": "numeric",
        "item_brand": "categorical",
        "item_tags": "multi",
        "user_zip": "categorical",
        "context_device": "categorical",
    }
    assert any("'title' is not used" in note for note in data.manifest.report.notes)


@pytest.mark.parametrize(
    ("items", "message"),
    [("item_id,categories\nA,x\n", "describes no item of the log"), ("item_id,categories\na,x\na,y\n", "two values")],
)
def test_an_item_file_that_cannot_be_right_is_refused(tmp_path, items, message):
    (tmp_path / "items.csv").write_text(items)
    with pytest.raises(QuorankError, match=message):
        prepared(tmp_path, CLEAN, items=tmp_path / "items.csv")


def test_attributes_are_numbers_and_lists_as_a_table_would_have_them(tmp_path):
    items = {
        "item_id": range(60),
        "price": [f"${n}.5" if n % 5 else "NA" for n in range(60)],
        "tags": ["['a', 'b']"] * 60,
    }
    pq.write_table(pa.table(items), tmp_path / "items.parquet")
    log = {"user_id": [1] * 60, "item_id": range(60), "timestamp": range(60)}
    fields = prepared(tmp_path, log, items=tmp_path / "items.parquet").catalogue.features
    assert (fields["item_price"].kind, fields["item_tags"].kind) == ("numeric", "multi")
