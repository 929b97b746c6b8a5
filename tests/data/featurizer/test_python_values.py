"""Python values are read without Arrow or DuckDB where that can be. The results must be those of a file's reader."""

import datetime as dt
import random
from dataclasses import fields

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import prepared
from table_helpers import table_of

from quorank.data.errors import QuorankError
from quorank.data.featurizer.event_log import EventLog
from quorank.data.featurizer.featurizer import Featurizer
from quorank.data.featurizer.few_rows import FewRows, as_cells
from quorank.data.featurizer.ids import IdLookup, id_array
from quorank.data.featurizer.one_request import OneRequest
from quorank.data.io import times
from quorank.data.jagged import Jagged
from quorank.data.vocabulary import Vocabulary

START = dt.datetime(2024, 1, 13)
WORDS = ["a", "A", "b", " a", "a ", "7", "7.0", "07", "", "-", "n/a", "é", "e\u0301", "ａ", "a.0b", "true", "x y", None]  # noqa: RUF001
INTEGERS = [0, 1, 7, -99, 2**40, None]
NUMBERS = [0, 1, 2.5, -0.0, 7.0, -99, 1e300, float("inf"), -float("inf"), float("nan"), None]
CELLS = [WORDS, INTEGERS, [True, False, None], [1.0, 7.0, 2.5, None]]
NUMERIC_CELLS = [NUMBERS, NUMBERS, INTEGERS, ["1", "2.5", "n/a", None], [True, False]]


def drawn(rng, kinds, count):
    return rng.choices(rng.choice(kinds), k=count)


def assert_same(one, other):
    if isinstance(one, dict):
        one, other = (
            {key: own for key, own in side.items() if not isinstance(own, dict) or own} for side in (one, other)
        )
        assert one.keys() == other.keys()
        for key in one:
            assert_same(one[key], other[key])
    elif isinstance(one, Jagged):
        assert_same(one.values, other.values)
        assert_same(one.offsets, other.offsets)
    else:
        np.testing.assert_array_equal(one, other)


def assert_same_requests(one, other, ignored=()):
    for field in fields(one):
        if field.name not in ignored:
            assert_same(getattr(one, field.name), getattr(other, field.name))


def featurizers(data, log=None):
    pair = [Featurizer(data.schema, data.catalogue, 5, needs_user=False) for _ in range(2)]
    for featurizer in pair if log else ():
        featurizer.log = EventLog.read(log, data.schema)
    return pair


@pytest.mark.parametrize(
    ("logged", "dates", "missing"), [(False, False, ()), (True, False, ("-99", "b")), (True, True, ())]
)
def test_one_request_is_featurised_as_a_row_of_a_table(tmp_path, logged, dates, missing):
    rng = random.Random(0)

    def time(n):
        return START + dt.timedelta(hours=n) if dates else 1_700_000_000 + 3600 * n

    def rows(count):
        return {
            "user_id": [f"{n % 9}" for n in range(count)],
            "item_id": [rng.choice(["1", "7", "a", "A", "é", "i"]) for _ in range(count)],
            "timestamp": [time(n) for n in range(count)],
            "device": [["a", "7", "true"][n % 3] for n in range(count)],
            "hour": [n / 3 for n in range(count)],
        }

    options = {"context": ("device", "hour"), "missing": missing, "split": "none"}
    if logged:
        shown = rows(90) | {"price": list(range(90)), "badge": ["a", "1", "7"] * 30, "tags": ["a|b", "b"] * 45}
        pq.write_table(pa.table(shown | {"click": [0, 1] * 45}), tmp_path / "shown.parquet")
        options |= {"requests": tmp_path / "shown.parquet", "label": "click", "event_features": ("device",)}
        options["candidate_features"] = "price:numeric", "badge", "tags:multi"
    data = prepared(tmp_path, rows(120), **options)
    ours, theirs = featurizers(data, tmp_path / "log.parquet" if logged else None)
    one, quick = OneRequest(ours), 0
    for _ in range(150):
        count, moment = rng.randint(1, 3), time(rng.randint(-5, 130))
        spellings = [moment.isoformat(), f"{moment}+02:00", moment.replace(tzinfo=dt.UTC)] if dates else [moment + 0.5]
        request = {
            "history": drawn(rng, [WORDS, INTEGERS, WORDS + INTEGERS], rng.randint(0, 7)),
            "candidates": drawn(rng, [WORDS, INTEGERS, WORDS + INTEGERS], count),
            "user_id": rng.choice([1, "2", " 3", "4.0", "new", 77, -99]),
            "timestamp": rng.choice([None, moment, *spellings]),
            "device": drawn(rng, CELLS, 1)[0],
            "hour": drawn(rng, NUMERIC_CELLS, 1)[0],
            "candidate_price": drawn(rng, NUMERIC_CELLS, count),
            "candidate_badge": drawn(rng, CELLS, count),
            "candidate_tags": drawn(rng, [["a|b", "c", "", None], [["a"], ["b", "c"], []]], count),
        }
        found = one.quickly(request)
        if found is not None:
            quick += 1
            expected = theirs.lists(one.as_table(request)).take(np.zeros(1, np.int64), 5)[0]
            assert_same_requests(found, expected)
        assert +ours.tally == +theirs.tally
    assert quick > 80
    with pytest.raises(QuorankError, match="units" if logged else "no column 'history'"):
        one(request | ({"timestamp": 5 if dates else START} if logged else {"history": None}))


def test_python_ids_get_the_indices_of_arrows_however_many_they_are():
    rng, texts = random.Random(0), [*map(str, range(0, 300, 2)), "-4", str(2**40), "a", "é", "x y", "true"]
    lookup = IdLookup(Vocabulary.empty().extended(pa.array(texts, pa.large_string())), codes=False)
    for count in (1, 3, 30, 150) * 20:
        ids = drawn(rng, [range(300), [*range(9), -4, 2**40], WORDS, INTEGERS, [True, False], [0, 1, 2, True]], count)
        assert lookup(ids, "it").tolist() == lookup(id_array(ids), "it").tolist()


FEATURES = """
features:
- {cross: [shop, {column: price, buckets: 4}]}
- {statistic: count, by: shop, window: 7200, buckets: 4}
- {statistic: rate, by: shop, window: 36000, buckets: 4}
"""


@pytest.mark.parametrize(("missing", "group"), [((), None), (("-99", "b"), "request")])
def test_a_few_rows_are_featurised_as_a_file_of_them(tmp_path, missing, group):
    rng, count = random.Random(0), 300
    columns = {
        "timestamp": [str(START + dt.timedelta(minutes=7 * n)) for n in range(count)],
        "shop": rng.choices(["a", "b", "7", "é", "x y"], k=count),
        "seller_id": rng.choices(["a", "A", "1", "7"], k=count),
        "member": rng.choices(["yes", "no"], k=count),
        "price": [rng.lognormvariate(0, 1) for _ in range(count)],
        "tags": rng.choices(["a|b", "b", "a|c"], k=count),
        "label": rng.choices([0, 1], k=count),
    }
    (tmp_path / "features.yaml").write_text(FEATURES.split("- {statistic: rate")[0] if group else FEATURES)
    options = {
        "features": tmp_path / "features.yaml",
        "missing": missing,
        "roles": ("timestamp:time",),
        "split": "none",
    }
    data = table_of(
        tmp_path, columns | ({group: [n // 4 for n in range(count)]} if group else {}), group=group, **options
    )
    assert data.schema.temporal and data.schema.column("timestamp").dates
    ours, theirs = featurizers(data)
    few_rows = FewRows(ours)
    for _ in range(60):
        count = rng.randint(1, 6)
        moments = [START + dt.timedelta(minutes=rng.randint(0, 3000)) for _ in range(count)]
        given = {name: drawn(rng, CELLS, count) for name in ("shop", "seller_id")} | {
            "timestamp": rng.choice([moments, list(map(str, moments)), [None, *map(str, moments[1:])]]),
            "member": drawn(rng, [["yes", "T", "0", "?", None], [True, False], [0, 1]], count),
            "price": drawn(rng, NUMERIC_CELLS, count),
            "tags": drawn(rng, [["a|b", "c", "", None], [["a"], ["b", "c"], []]], count),
            "request": [5] * count,
        }
        given |= {"label": rng.choices([0, 1, None], k=count)} if rng.random() < 0.5 else {}
        table = pa.table({name: as_cells(cells, name, missing) for name, cells in given.items()})
        for rows in ([dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)], table):
            every = theirs.rows(table)[0]
            assert_same_requests(few_rows(rows), every.take(np.arange(len(every)), 5)[0], ("sequences", "sequence"))
            assert +ours.tally == +theirs.tally
    assert few_rows(table.drop_columns("price")) is None
    assert (
        group is None
        or few_rows(
            pa.concat_tables(
                [table, table.drop_columns(group).append_column(group, [[6] * count])], promote_options="default"
            )
        )
        is None
    )


def test_plain_dates_are_read_as_duckdb_reads_them(monkeypatch):
    rng = random.Random(0)
    moments = [dt.datetime(1, 1, 1) + dt.timedelta(days=rng.uniform(4e5, 36e5)) for _ in range(40)]
    clocks = ["", " %H:%M", " %H:%M:%S"]
    iso = [*clocks, "T%H:%M:%S", "T%H:%M:%S.%f", " %H:%M:%S.5Z", "T%H:%M:%S+02:00", " %H:%M:%S.%f-11:30"]
    cases = [(usual, "%Y-%m-%d", iso) for usual in (None, "ISO 8601", "%d/%m/%Y")]
    cases += [(usual, usual, clocks) for usual in ("%d/%m/%Y", "%m-%d-%Y", "%Y.%m.%d", "%Y-%m-%d")]
    cases += [("%m/%d/%Y", "%-m/%-d/%Y", [" %-H:%M"])]
    columns = [pa.array([None, *(m.strftime(day + rng.choice(ends)) for m in moments)]) for _, day, ends in cases]
    with monkeypatch.context() as patch:
        patch.setattr(times, "connect", None)
        quick = [times.parse_times(cells, "it", usual=case[0]) for cells, case in zip(columns, cases, strict=True)]
    monkeypatch.setattr(times, "_FEW", 0)
    for cells, (usual, *_), (found, clock) in zip(columns, cases, quick, strict=True):
        expected, expected_clock = times.parse_times(cells, "it", usual=usual)
        assert (found.to_pylist(), clock) == (expected.to_pylist(), expected_clock)
    for odd in ("2024-02-30", "2024-01-01 24:00:00", "2024-01-01 10:00:60", "2024-1-1", "٢٠٢٤-01-01", "20240101"):
        assert times.few_dates([odd], None) is None
