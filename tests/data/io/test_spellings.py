"""One value is one value however an exporter spells it, in preparing, appending and ranking."""

import bz2
import datetime as dt
import gzip
import io
import json
import tarfile
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import prepared, sequences
from table_helpers import stored_rows, table_of

from quorank.data.errors import QuorankError
from quorank.data.features.columns import keys_of, read_values
from quorank.data.featurizer.event_log import read_request_times
from quorank.data.featurizer.featurizer import Featurizer
from quorank.data.featurizer.one_request import OneRequest
from quorank.data.io.lists import split_cells
from quorank.data.io.source import Source
from quorank.data.schema import Column
from quorank.data.settings import TextFormat

BOOLEANS = [("t", "f"), ("True", "False"), ("TRUE", "FALSE"), ("yes", "no"), ("1.0", "0.0")]
FLAGS = [None if n % 7 == 0 else n % 3 == 0 for n in range(42)]
EVENTS = {"user_id": [n % 4 for n in range(42)], "item_id": [n % 9 for n in range(42)], "timestamp": range(42)}
LABELS = {"label": [0, 1] * 21}


def as_csv(columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join("" if cell is None else str(cell) for cell in row) + "\n" for row in rows)


def flags(true, false, none=None):
    return [{True: true, False: false, None: none}[flag] for flag in FLAGS]


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    source = Source(path, ["a", "b"], TextFormat(**options))
    return source.read(source.columns).to_pydict()


def featurizer_of(data):
    return Featurizer(data.schema, data.catalogue, 10, False)


def test_a_tables_booleans_are_the_same_in_every_spelling(tmp_path):
    clean = table_of(tmp_path, {"paid": FLAGS} | LABELS)
    expected = featurizer_of(clean).packed(pa.table({"paid": FLAGS}))["cell"]
    for number, (true, false) in enumerate(BOOLEANS):
        roles = ["paid:categorical"] if true == "1.0" else []
        data = table_of(tmp_path / str(number), as_csv({"paid": flags(true, false, "NA")} | LABELS), roles=roles)
        assert stored_rows(data, "train") == stored_rows(clean, "train")
        assert (featurizer_of(clean).packed(pa.table({"paid": flags(true, false)}))["cell"] == expected).all()


def test_a_column_of_zeros_and_ones_takes_booleans_when_ranking(tmp_path):
    packed = featurizer_of(table_of(tmp_path, {"paid": flags(1, 0)} | LABELS)).packed
    numbers, words, typed = (packed(pa.table({"paid": c}))["cell"] for c in (flags(1, 0), flags("t", "f"), FLAGS))
    assert len(np.unique(numbers)) == 3 and (numbers == words).all() and (numbers == typed).all()


def test_earlier_data_and_other_letters_keep_their_spelling(tmp_path):
    cells, earlier = pa.array(["t", "f"]), Column.model_validate({"name": "paid", "role": "categorical"})
    assert (read_values(cells, earlier, "|") == keys_of(cells, "paid")).all()
    assert table_of(tmp_path, {"status": flags("N", "F")} | LABELS).schema.features[0].size == 4


def test_a_logs_booleans_are_the_same_when_appended_and_ranked(tmp_path):
    data = prepared(tmp_path, as_csv(EVENTS | {"paid": flags(1, 0, "NA")}), context=["paid"])
    later = EVENTS | {"timestamp": range(50, 92), "paid": FLAGS}
    data = prepared(tmp_path / "next", later, append=data.folder)
    assert sorted(data.catalogue.vocabulary("context_paid").ids.to_pylist()) == ["false", "true"]
    encoded = featurizer_of(data).encoder.encode("request", lambda _: pa.array(["t", "True", "1", "f"]))
    true, *others, false = encoded["context_paid"].values
    assert others == [true, true] and {true, false} == {1, 2}


@pytest.mark.parametrize(
    ("cells", "where"), [(("t", "f"), "paid != false"), ((1, 0), "paid = True"), (("true", "false"), "paid = 1")]
)
def test_a_filter_knows_booleans_in_any_spelling(tmp_path, cells, where):
    log = {"user_id": [1] * 3, "item_id": list("abc"), "timestamp": range(3), "paid": [None, *cells]}
    assert sequences(prepared(tmp_path, log, where=[where])) == {"1": ["b"]}


def test_a_stray_word_among_a_few_numbers_is_refused_until_it_is_settled(tmp_path):
    stars = [1, 2, 3, 4, 5, "pending"] * 7
    with pytest.raises(QuorankError, match=r"categorical.*pending.*--missing"):
        table_of(tmp_path, as_csv({"stars": stars} | LABELS))
    with pytest.raises(QuorankError, match=r"stars:categorical.*pending.*--missing"):
        prepared(tmp_path, as_csv(EVENTS | {"stars": stars}), event_features=["stars"])
    with pytest.raises(QuorankError, match="about 2"):
        table_of(tmp_path, as_csv({"stars": [1, 2, 3, 4, 5, "about 2"] * 7} | LABELS))
    data = table_of(
        tmp_path, as_csv({"stars": stars, "rooms": [1, 2, 3, 4, 5, "6+"] * 7} | LABELS), missing=["pending"]
    )
    assert (data.schema.named("numeric"), data.schema.named("categorical")) == (["stars"], ["rooms"])


def test_a_number_for_none_is_missing_with_zeros_after_it_and_in_requests(tmp_path):
    assert read(tmp_path / "t", "a,b\n-99.0,-99.5\n.0,-99\n", missing=["-99", ""]) == {
        "a": [None, ".0"],
        "b": ["-99.5", None],
    }
    data = prepared(tmp_path, EVENTS | {"age": [-99, 20, 30, 40, 50, 60] * 7}, context=["age"], missing=["-99"])
    featurizer, request = featurizer_of(data), {"history": [1], "candidates": [2], "user_id": None}
    one = [OneRequest(featurizer).quickly(request | {"age": age}) for age in (-99, None, 20)]
    many = featurizer.lists(pa.Table.from_pylist([request | {"age": age} for age in (-99, None, 20)]))
    buckets = many.features["request"]["context_age"].values.tolist()
    assert buckets[0] == buckets[1] != buckets[2]
    assert [own.features["request"]["context_age"].values[0] for own in one] == buckets


@pytest.mark.parametrize(
    ("rows", "cells"),
    [
        ("C:\\\\new\t1", ["C:\\new"]),
        ("x\\ty\t1\nz\\n\t2", ["x\ty", "z\n"]),
        ("C:\\new\\table\t1", ["C:\\new\\table"]),
        ("\\\\host\\share\t1", ["\\\\host\\share"]),
        ('"Big" one\t1\n"Small"\t\\N\n"open\t3\nshut"\t4', ['"Big" one', '"Small"', '"open', 'shut"']),
        ('"24"" TV"\t1\n"x\ty" \t2', ['24" TV', "x\ty "]),
    ],
)
def test_tabs_have_a_databases_escapes_and_quotes_where_the_text_shows_it(tmp_path, rows, cells):
    assert read(tmp_path / "t", f"a\tb\n{rows}\n")["a"] == cells


def test_a_first_row_that_ends_in_a_clock_is_not_libsvm(tmp_path):
    assert read(tmp_path / "t", "7,2024-01-31 12:30\n", columns=["a", "b"])["b"] == ["2024-01-31 12:30"]


def test_hives_separator_is_found(tmp_path):
    assert read(tmp_path / "t", "x y\x01\\N\n", columns=["a", "b"]) == {"a": ["x y"], "b": [None]}


@pytest.mark.parametrize(
    ("cell", "values"),
    [
        ("[UUID('ab-01'), UUID('cd-02')]", ["ab-01", "cd-02"]),
        ("[Decimal('7'), Decimal('8')]", ["7", "8"]),
        ("[b'x' b'y']", ["x", "y"]),
        ("[u'x', b, u]", ["x", "b", "u"]),
        ('c("x", "y")', ["x", "y"]),
        ("List(x, y)", ["x", "y"]),
        ("tensor([7, 8])", ["7", "8"]),
        ("set()", None),
        ("[x|y]", ["x", "y"]),
        ('[\n  "x",\n  undefined,\n  "y\\tz"\n]', ["x", "", "y\tz"]),
    ],
)
def test_a_list_is_read_whatever_printed_its_values(cell, values):
    assert split_cells(pa.array([cell]), "|", "x").to_pylist() == [values]


def test_arrays_of_one_value_are_lists_and_guids_are_not(tmp_path):
    guids = [f"{{0000000{n % 3}-aaaa-bbbb-cccc-0123456789ab}}" for n in range(42)]
    schema = table_of(tmp_path, {"tags": flags("{a}", "{b}"), "shop": guids} | LABELS).schema
    assert (schema.named("multi"), schema.named("categorical")) == (["tags"], ["shop"])


def test_categories_that_are_sorted_or_paths_are_not_one_value(tmp_path):
    paths = ["Home,Bath,Taps", "Home,Bath,Mats", "Toys,Cars"]
    pq.write_table(pa.table({"item_id": range(3), "categories": paths}), tmp_path / "items")
    with pytest.raises(QuorankError, match="--list-separator ','"):
        prepared(tmp_path, EVENTS, items=tmp_path / "items")


def test_ids_in_wide_decimals_stay_distinct(tmp_path):
    ids = [2**64 - 1, 2**64 - 2]
    log = {"user_id": [1, 1], "item_id": pa.array(map(Decimal, ids), pa.decimal256(76, 38)), "timestamp": [1, 2]}
    assert sequences(prepared(tmp_path, log)) == {"1": list(map(str, ids))}


@pytest.mark.parametrize("kind", [pa.int64(), pa.timestamp("s")])
def test_the_year_9999_is_no_other_unit(tmp_path, kind):
    far = 253_402_214_400
    log = {"user_id": [1] * 4, "item_id": list("abcd"), "timestamp": pa.array([far] * 3 + [1_700_000_000], kind)}
    data = prepared(tmp_path, log, split="none")
    assert sequences(data)["1"][0] == "d"
    later = {"user_id": [1], "item_id": ["e"], "timestamp": pa.array([1_700_000_009], kind)}
    data = prepared(tmp_path / "next", later, append=data.folder)
    assert sequences(data)["1"][:2] == ["d", "e"]
    if kind != pa.int64():
        assert read_request_times(pa.array([far], kind), "t", data.schema.log, True).to_pylist() == [far * 10**6]


@pytest.mark.parametrize("name", ["created", "seenAt", "event_ms", "epoch"])
def test_epochs_split_by_time_under_other_names(tmp_path, name):
    rows = {name: 1_650_000_000_000 + 1000 * np.arange(42), "x": np.arange(42) % 5} | LABELS
    assert table_of(tmp_path, rows).schema.split == "time"


@pytest.mark.parametrize(
    ("name", "form"), [("dt", "%Y%m%d"), ("when", "%Y%m%dT%H%M%SZ"), ("when", "%a %b %d %H:%M:%S %Y")]
)
def test_times_that_need_a_format_are_not_split_at_random(tmp_path, name, form):
    rows = as_csv({name: [f"{dt.datetime(2024, 1, 1) + dt.timedelta(n):{form}}" for n in range(42)]} | LABELS)
    with pytest.raises(QuorankError, match="--time-format"):
        table_of(tmp_path, rows)
    assert table_of(tmp_path, rows, time=name, time_format=form).schema.split == "time"


def test_a_spreadsheets_days_are_not_split_at_random(tmp_path):
    with pytest.raises(QuorankError, match="--split random"):
        table_of(tmp_path, {"day": 45_300 + np.arange(42) // 2} | LABELS)


def test_a_duration_is_no_unreadable_date(tmp_path):
    assert table_of(tmp_path, {"wait": flags("0 days 01:00:00", "2 days 00:30:00")} | LABELS).schema.time is None


def tar_of(content):
    sink, member = io.BytesIO(), tarfile.TarInfo("log.csv")
    member.size = len(content)
    with tarfile.open(fileobj=sink, mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


OTHER_FORMATS = {
    "not named .gz, .bz2": bz2.compress(b"a,b\n1,2\n"),
    "tar archive": tar_of(b"a,b\n1,2\n"),
    "SQLite": b"SQLite format 3\0\x10\0",
    "ORC": b"ORC\x11\0\0\n\x06",
    "libsvm": b"# comment\n+1 3:2E-3 9:1\n",
    "LETOR": b"2 qid:7 1:0.5\n",
    "--encoding": "a,b\n1,2\n".encode("utf-16-le"),
    "is empty": b" [ ]\n",
}


@pytest.mark.parametrize("cause", OTHER_FORMATS)
def test_a_file_that_is_no_table_is_refused_for_what_it_is(tmp_path, cause):
    with pytest.raises(QuorankError, match=cause):
        read(tmp_path / "t.json", OTHER_FORMATS[cause])


@pytest.mark.parametrize(
    ("early", "late", "values"),
    [
        (1, 2**63, ["1", str(2**63)]),
        (0.5, 10**20 + 1, ["0.5", str(10**20 + 1)]),
        ([1], [2, 10**19], [["1"], ["2", str(10**19)]]),
        ([], [1.5], [[], [1.5]]),
        (None, [7], [None, [7]]),
        (None, None, [None, None]),
        (True, 2, ["true", "2"]),
        (1, 1e30, [1, 1e30]),
    ],
)
def test_a_late_json_value_changes_its_keys_type(tmp_path, monkeypatch, early, late, values):
    monkeypatch.setattr("quorank.data.io.json_rows.MAX_ROW_CHARACTERS", 20)
    rows = [{"b": {"x": "}"}, "a": value} for value in (early, early, late)] + [{"b": {"y": {}}, "é.": "x"}]
    columns = read(tmp_path / "t", "\ufeff" + "\r\n \r\n".join(map(json.dumps, rows)))
    assert columns["a"] == [values[0], *values, None] and columns["é."] == [None, None, None, "x"]


def test_json_parts_may_lack_a_key_or_be_empty(tmp_path):
    parts = [b"", b'{"a": 1, "b": null}', b"{}", b'{"a": "x", "b": [2], "c": true}', b'{"a": 4, "d": null}']
    for number, part in enumerate(parts):
        (tmp_path / f"part-{number}.json.gz").write_bytes(gzip.compress(part))
    source = Source(tmp_path, [], TextFormat())
    assert source.read(source.columns).to_pydict() == {
        "a": ["1", None, "x", "4"],
        "b": [None, None, [2], None],
        "c": [None, None, True, None],
        "d": [None] * 4,
    }


@pytest.mark.parametrize("order", [1, -1])
def test_lists_may_be_typed_in_one_log_and_text_in_the_appended_one(tmp_path, order):
    first, second = [[["a", "b, c"]] * 42, ["['a' 'b, c']", "a|d"] * 21][::order]
    data = prepared(tmp_path, EVENTS | {"tags": first}, event_features=["tags"])
    data = prepared(tmp_path / "next", EVENTS | {"timestamp": range(50, 92), "tags": second}, append=data.folder)
    assert sorted(data.catalogue.vocabulary("event_tags").ids.to_pylist()) == ["a", "b, c", "d"]


def test_json_lines_may_have_another_encoding(tmp_path):
    assert read(tmp_path / "t", '{"a": "é"}\r{"a": 1}'.encode("utf-16"), encoding="utf-16") == {"a": ["é", "1"]}
    with pytest.raises(QuorankError, match="--encoding"):
        read(tmp_path / "t", ('{"a": "e"}\n' * 9000 + '{"a": "é"}').encode("latin-1"))
