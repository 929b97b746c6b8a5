import datetime as dt
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same_state, held_out_requests, ids_of, last_state, prepared, sequences, small

from quorank.data.dataset import Dataset
from quorank.data.errors import QuorankError
from quorank.data.io.cells import numbers_of, split_cells
from quorank.data.synthetic import write_synthetic_log
from quorank.pipelines.train import train

HEADER = "user_id,item_id,timestamp\n"
CLEAN = HEADER + "u,a,1\nu,b,2\nv,c,1\nu,é,3\n"
CLEAN_SEQUENCES = {"u": ["a", "b", "é"], "v": ["c"]}


def test_any_log_is_split_as_a_plain_sort_would_split_it(tmp_path):
    rng = np.random.default_rng(0)
    rows = list(zip(*(rng.integers(0, bound, 6000).tolist() for bound in (900, 40, 30)), strict=True))
    data = prepared(tmp_path, dict(zip(("user_id", "item_id", "timestamp"), zip(*rows, strict=True), strict=True)))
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


def test_extreme_integer_ids_stay_distinct_and_a_null_is_counted(tmp_path):
    ids = [2**53, 2**53 + 1, -5, 2**63 - 1]
    data = prepared(tmp_path, {"user_id": [1] * 5, "item_id": [*ids, None], "timestamp": range(5)})
    assert sequences(data) == {"1": [str(number) for number in ids]}
    assert data.manifest.report.dropped == {"no item id": 1}


def test_text_ids_keep_their_spelling(tmp_path):
    data = prepared(tmp_path, HEADER + "NA,007,1\nNA,7,2\nNA,null,3\nNA,7.10,4\n,x,5\nNA,y,\n")
    assert sequences(data) == {"NA": ["007", "7", "null", "7.10"]}
    assert data.manifest.report.dropped == {"no user id": 1, "no readable time": 1}


def test_one_id_saved_in_two_ways_is_one_id(tmp_path):
    data = prepared(tmp_path, HEADER + "12,caf\u00e9,1\n12.0,cafe\u0301\0,2\n")
    assert data.manifest.report.users == data.manifest.report.items == 1


def test_numbers_are_read_as_people_write_them_or_refused():
    written = ["2,5", "-0,125", "1,926.19", "1.926,19", "1,000,000", "1e3", " 7 ", "n/a", None]
    np.testing.assert_array_equal(
        numbers_of(pa.array(written), "x"), [2.5, -0.125, 1926.19, 1926.19, 1e6, 1e3, 7, np.nan, np.nan]
    )
    for value, message in (("1,926", "decimal point or not"), ("about 5", "about 5")):
        with pytest.raises(QuorankError, match=message):
            numbers_of(pa.array([value]), "x")


def test_ids_that_a_dataframe_made_floats_are_integers_again_or_refused(tmp_path):
    data = prepared(tmp_path / "a", {"user_id": [7.0, float("nan"), 7.0], "item_id": [1, 2, 3], "timestamp": [1, 2, 3]})
    assert sequences(data) == {"7": ["1", "3"]}
    with pytest.raises(QuorankError, match="cannot be an exact id"):
        prepared(tmp_path / "b", {"user_id": [2.0**53], "item_id": [1], "timestamp": [1]})


SECONDS = [1_699_999_198 + step for step in range(4)]
MOMENTS = [dt.datetime.fromtimestamp(second, dt.UTC) for second in SECONDS]
ZONES = [moment.astimezone(dt.timezone(dt.timedelta(hours=-3 * place))) for place, moment in enumerate(MOMENTS)]
TIMES = {
    "seconds": SECONDS,
    "floats": [float(second) for second in SECONDS],
    "milliseconds": [1000 * second for second in SECONDS],
    "nanoseconds apart, as text": [str(10**9 * SECONDS[0] + step) for step in range(4)],
    "nanosecond timestamps": pa.array([10**9 * SECONDS[0] + step for step in range(4)], pa.timestamp("ns")),
    "numbers of different widths": ["9", "10", "10.5", "100"],
    "zoned timestamps": pa.array(MOMENTS, pa.timestamp("s", "Asia/Tokyo")),
    "dates": [dt.date(2023, 12, 30) + dt.timedelta(days) for days in range(4)],
    "text with zones": [moment.isoformat() for moment in ZONES],
    "day first": ["30/01/2024 09:00", "01/02/2024 08:00", "01/02/2024 10:00", "02/03/2024 00:00"],
    "month first": ["12/31/23 11:00 PM", "1/2/24 9:00 AM", "1/2/24 1:00 PM", "2/1/24 1:00 AM"],
    "month names": ["Dec 31, 2023", "Jan 2, 2024", "Feb 1, 2024", "Apr 1, 2024"],
}


@pytest.mark.parametrize("spelling", TIMES)
def test_times_give_the_true_order(tmp_path, spelling):
    data = prepared(tmp_path, {"user_id": [1] * 4, "item_id": list("dcba"), "timestamp": TIMES[spelling][::-1]})
    assert sequences(data) == {"1": list("abcd")}


def test_an_ambiguous_date_is_refused_until_its_format_is_given(tmp_path):
    log = HEADER + "u,a,01/02/2024\nu,b,02/01/2024\n"
    with pytest.raises(QuorankError, match=r"ambiguous.*--time-format"):
        prepared(tmp_path, log)
    assert sequences(prepared(tmp_path, log, time_format="%d/%m/%Y")) == {"u": ["b", "a"]}


def test_tied_events_keep_file_order_and_are_reported(tmp_path):
    items = np.random.default_rng(0).permutation(400_000)
    data = prepared(
        tmp_path, {"user_id": np.arange(400_000) % 2, "item_id": items, "timestamp": np.zeros(400_000, int)}
    )
    assert sequences(data) == {str(user): [str(item) for item in items[user::2]] for user in (0, 1)}
    assert data.manifest.report.tied_share == pytest.approx(1, abs=1e-4)


def test_a_repeat_is_a_target_and_never_a_negative(tmp_path):
    data = prepared(tmp_path, HEADER + "u,a,1\nu,b,2\nu,a,3\nu,a,4\nv,c,1\nv,d,2\n")
    (request,) = held_out_requests(data)
    assert (request["history"], request["candidates"][0], set(request["candidates"][1:])) == (
        list("aba"),
        "a",
        {"c", "d"},
    )
    assert data.manifest.report.repeat_share == pytest.approx(2 / 6)


SAVED_AS = {
    "semicolons": CLEAN.replace(",", ";").encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "double colons": CLEAN.replace(",", "::").encode(),
    "Windows": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "other names": CLEAN.replace(HEADER, "UserID, Item Id ,TIMESTAMP\n").encode(),
    "a title and empty rows": ("Export, all users\n\n" + CLEAN.replace("v,", "\n,,\n \nv,")).encode(),
    "padded cells": CLEAN.replace(",", " , ").encode(),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()).encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "JSON Lines": "\n".join(
        json.dumps(dict(zip(HEADER.strip().split(","), line.split(","), strict=True)))
        for line in CLEAN.splitlines()[1:]
    ).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, form):
    path = tmp_path / ("log.csv.gz" if form == "gzip" else "log.csv")
    path.write_bytes(SAVED_AS[form])
    assert sequences(prepared(tmp_path, path)) == CLEAN_SEQUENCES


@pytest.mark.parametrize(("encoding", "separator"), [("latin-1", "::"), ("cp1252", ","), ("utf-16", "\t")])
def test_another_encoding_is_named_and_then_read(tmp_path, encoding, separator):
    (tmp_path / "log.txt").write_bytes(CLEAN.replace(",", separator).encode(encoding))
    with pytest.raises(QuorankError, match="--encoding"):
        prepared(tmp_path, tmp_path / "log.txt")
    assert sequences(prepared(tmp_path, tmp_path / "log.txt", encoding=encoding)) == CLEAN_SEQUENCES


@pytest.fixture
def spark(tmp_path):
    def part(name, items):
        (tmp_path / "log" / name).parent.mkdir(parents=True, exist_ok=True)
        columns = {"user_id": pa.array([1] * len(items), pa.int64()), "item_id": pa.array(items, pa.string())}
        pq.write_table(pa.table(columns), tmp_path / "log" / name)

    part("dt=2024-01-02/part-10.snappy.parquet", ["d"])
    part("dt=2024-01-02/part-9.snappy.parquet", ["c"])
    part("dt=2024-01-01/part-0.snappy.parquet", ["b", "a"])
    part("dt=2024-01-01/part-1.snappy.parquet", [])
    part("_temporary/0/dt=2024-01-01/part-0.snappy.parquet", ["uncommitted"])
    (tmp_path / "log" / "_SUCCESS").touch()
    (tmp_path / "log" / "dt=2024-01-01" / ".part-0.snappy.parquet.crc").write_bytes(b"crc")
    return tmp_path / "log"


def test_a_spark_folder_or_a_glob_gives_committed_rows_once(tmp_path, spark):
    assert sequences(prepared(tmp_path / "a", spark, time="dt")) == {"1": list("bacd")}
    assert sequences(prepared(tmp_path / "b", spark / "*-02" / "*.parquet", time="dt")) == {"1": list("cd")}


def test_a_truncated_part_is_named_before_any_work(tmp_path, spark, monkeypatch):
    monkeypatch.setattr("quorank.data.prepare.log.preparation.connect", None)
    part = spark / "dt=2024-01-02" / "part-10.snappy.parquet"
    part.write_bytes(part.read_bytes()[:-20])
    with pytest.raises(QuorankError, match=r"part-10\.snappy\.parquet cannot be read"):
        prepared(tmp_path, spark, time="dt")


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


@pytest.mark.parametrize("closed", ["", '"'])
def test_a_stray_quote_never_loses_rows(tmp_path, closed):
    log = f'user_id\titem_id\ttimestamp\tquery\nu\ta\t1\t"red shoes\nu\tb\t2\thats\nu\tc\t3\ttv 55{closed}\n'
    with pytest.raises(QuorankError, match="--quoting off"):
        prepared(tmp_path, log)
    assert sequences(prepared(tmp_path, log, quoting="off")) == {"u": list("abc")}


def test_a_quoted_cell_may_hold_lines_of_prose(tmp_path):
    log = 'user_id,item_id,timestamp,review\nu,a,1,"Fine.\nRed, white, blue, and cheap.\n"\nu,b,2,\n'
    assert sequences(prepared(tmp_path, log)) == {"u": list("ab")}


def test_json_keys_that_are_not_used_may_hold_anything(tmp_path):
    rows = [
        {"user_id": 1, "item_id": "2024-01-01", "timestamp": time, "extra": [7, "x", {}][time]} for time in range(3)
    ]
    assert sequences(prepared(tmp_path, "\n".join(map(json.dumps, rows)))) == {"1": ["2024-01-01"] * 3}


def test_a_delta_table_is_refused(tmp_path, spark):
    (spark / "_delta_log").mkdir()
    with pytest.raises(QuorankError, match="deleted rows"):
        prepared(tmp_path, spark, time="dt")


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
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(QuorankError, match="format version 3"):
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
    assert {field.name: field.kind for field in data.manifest.fields if field.column and field.kind != "id"} == {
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


def test_a_list_has_no_empty_value_at_its_ends():
    cells = pa.array(["[]", "1|2|", "|3", "['4', '5']", "|"])
    assert split_cells(cells, "|", "x").to_pylist() == [None, ["1", "2"], ["3"], ["4", "5"], None]


def test_a_point_among_decimal_commas_is_not_guessed():
    with pytest.raises(QuorankError, match="may group digits"):
        numbers_of(pa.array(["1.234", "2.345,50", "12,5"]), "x")


def test_dates_that_may_begin_with_a_short_year_are_not_strewn_over_decades(tmp_path):
    log = {"user_id": [1] * 3, "item_id": list("abc"), "timestamp": ["24-01-30", "24-02-01", "24-03-15"]}
    with pytest.raises(QuorankError, match="%y-%m-%d"):
        prepared(tmp_path, log)
    assert sequences(prepared(tmp_path, log, time_format="%y-%m-%d")) == {"1": list("abc")}
    monthly = log | {"timestamp": ["23-01-01", "23-02-01", "24-01-01"]}
    with pytest.raises(QuorankError, match="ambiguous"):
        prepared(tmp_path / "monthly", monthly)
    day_first = log | {"timestamp": ["30-01-24", "01-02-24", "15-03-24"]}
    assert sequences(prepared(tmp_path / "other", day_first)) == {"1": list("abc")}


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("day = 2024-06-01", "a"),
        ("day != 2024-06-01", "b"),
        ("long != 1234567890123456789", "b"),
        ("text > 1234567890123456789", "b"),
    ],
)
def test_filters_compare_dates_and_long_integers_exactly(tmp_path, where, kept):
    long = [1234567890123456789, 1234567890123456790, None]
    log = {"user_id": [1] * 3, "item_id": list("abc"), "timestamp": [1, 2, 3], "long": long}
    log |= {"day": [dt.datetime(2024, 6, 1), dt.datetime(2024, 6, 2), None], "text": pa.array(long).cast(pa.string())}
    assert sequences(prepared(tmp_path, log, where=[where])) == {"1": [kept]}


def test_a_delta_table_beside_the_files_does_not_matter(tmp_path):
    (tmp_path / "other" / "_delta_log").mkdir(parents=True)
    (tmp_path / "a.csv").write_text(CLEAN)
    assert sequences(prepared(tmp_path, tmp_path / "*.csv")) == sequences(prepared(tmp_path / "clean", CLEAN))


def test_attributes_are_numbers_and_lists_as_a_table_would_have_them(tmp_path):
    items = {
        "item_id": range(60),
        "price": [f"${n}.5" if n % 5 else "NA" for n in range(60)],
        "tags": ["['a', 'b']"] * 60,
    }
    pq.write_table(pa.table(items), tmp_path / "items.parquet")
    log = {"user_id": [1] * 60, "item_id": range(60), "timestamp": range(60)}
    fields = prepared(tmp_path, log, items=tmp_path / "items.parquet").catalogue.fields
    assert (fields["item_price"].kind, fields["item_tags"].kind) == ("numeric", "multi")
