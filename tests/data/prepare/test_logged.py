"""Logged requests, splits by time, row filters and object storage."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import held_out_requests, ids_of, prepared, sequences, small
from moto.server import ThreadedMotoServer
from pyarrow import fs

from quorank.data.errors import QuorankError
from quorank.data.loading.stream import stored_stream
from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.train import train

RNG = np.random.default_rng(0)
EVENTS = list(dict.fromkeys(zip(*(RNG.integers(0, bound, 3000).tolist() for bound in (100, 60, 200)), strict=True)))
LOG = dict(zip(("user_id", "item_id", "timestamp"), zip(*EVENTS, strict=True), strict=True))


def random_request(number):
    """A user's requests have different times. Items below 10 are picked when the list comes from `search`."""
    candidates = RNG.choice(70, RNG.integers(2, 30), replace=False)
    source = "search" if number // 3 % 2 else "feed"
    return {
        "user_id": str(number % 110),
        "timestamp": number // 6,
        "candidates": [str(item) for item in candidates],
        "labels": [int(item < 10 if source == "search" else item >= 60) for item in candidates],
        "source": source,
        "page": source,
    }


REQUESTS = [random_request(number) for number in range(1200)]


def history_before(user, time):
    return [str(item) for u, item, t in sorted(EVENTS, key=lambda event: event[2]) if str(u) == user and t < time]


def expected(requests):
    keys = ("user_id", "candidates", "labels")
    rows = [{key: r[key] for key in keys} | {"history": history_before(r["user_id"], r["timestamp"])} for r in requests]
    return in_order(rows)


def in_order(rows):
    return sorted(rows, key=lambda row: (row["user_id"], row["candidates"]))


def as_lists(folder, requests=REQUESTS):
    pq.write_table(pa.Table.from_pylist(requests), folder / "requests.parquet")
    return {"requests": folder / "requests.parquet"}


def as_impressions(folder):
    """Requests interleave, their ids repeat across users, and a list's later rows are logged a little later."""
    rows = [
        (place, f"{number // 110},{r['user_id']},{r['timestamp'] + (place > 0)},{item},{bool(label)},{r['source']}")
        for number, r in enumerate(REQUESTS)
        for place, (item, label) in enumerate(zip(r["candidates"], r["labels"], strict=True))
    ]
    lines = [
        "request,user_id,timestamp,item_id,clicked,source",
        *(row for _, row in sorted(rows, key=lambda row: row[0])),
    ]
    (folder / "shown.csv").write_text("\n".join(lines))
    return {"requests": folder / "shown.csv", "group": "request", "label": "clicked"}


def training_counts(data):
    return {
        name: count for index, name in ids_of(data, "item").items() if (count := data.catalogue.counts("item")[index])
    }


def counts_of(events):
    return dict(zip(*np.unique([str(item) for _, item, _ in events], return_counts=True), strict=True))


@pytest.mark.parametrize("form", [as_lists, as_impressions])
def test_logged_requests_get_histories_of_strictly_earlier_events(tmp_path, form):
    data = prepared(tmp_path, LOG, **form(tmp_path), validation_from="150", test_from="180", ties="file")
    for split, (start, stop) in {"logged": (0, 150), "validation": (150, 180), "test": (180, 999)}.items():
        assert in_order(held_out_requests(data, split)) == expected(
            r for r in REQUESTS if start <= r["timestamp"] < stop
        )
    assert training_counts(data) == counts_of(event for event in EVENTS if event[2] < 150)
    assert not data.manifest.report.dropped and not all(any(r["labels"]) for r in REQUESTS)


def test_leave_last_out_holds_out_requests_and_the_events_from_then_on(tmp_path):
    data = prepared(tmp_path, LOG, **as_lists(tmp_path), split="last", ties="file")
    by_user = {user: [r for r in REQUESTS if r["user_id"] == user] for user in {r["user_id"] for r in REQUESTS}}
    assert min(map(len, by_user.values())) >= 3
    assert in_order(held_out_requests(data, "test")) == expected(mine[-1] for mine in by_user.values())
    assert in_order(held_out_requests(data, "logged")) == expected(r for mine in by_user.values() for r in mine[:-2])
    assert training_counts(data) == counts_of(e for e in EVENTS if e[2] < by_user[str(e[0])][-2]["timestamp"])


def test_logged_batches_are_the_same_on_any_ranks(tmp_path):
    data = prepared(tmp_path, LOG, **as_lists(tmp_path))

    def epoch(number, ranks):
        streams = [stored_stream(data, "logged", 8, 1.0, 100, 0, rank, ranks) for rank in range(ranks)]
        steps = range(number * streams[0].steps_per_epoch, (number + 1) * streams[0].steps_per_epoch)
        return [
            tuple(row[row >= 0]) for step in steps for stream in streams for row in stream.requests(step).candidates
        ]

    assert epoch(0, 1) == epoch(0, 3) != epoch(1, 1)
    assert sorted(epoch(0, 1)) == sorted(epoch(1, 2))
    assert len(epoch(0, 1)) == data.manifest.report.requests["logged"] == pytest.approx(0.8 * len(REQUESTS), abs=10)


@pytest.mark.parametrize("train_on", ["auto", "events"])
def test_a_model_learns_from_logged_requests(tmp_path, train_on):
    data = prepared(tmp_path, LOG, **as_lists(tmp_path), context=("page",))
    settings = {
        "base.train_on": train_on,
        "base.max_epochs": 12,
        "adapter.max_epochs": 12,
        "adapter.learning_rate": 0.02,
    }
    train(data.folder, tmp_path / "run", small(settings), 1)
    result = evaluate(tmp_path / "run", devices=1)
    assert list(result.slices["candidate source"]) == ["feed", "search"]
    # The events say nothing about which candidates are picked, so a base trained on them leaves it all to the adapter.
    assert (result.systems["base"]["gauc"].mean > 0.9) == (train_on == "auto")
    assert train_on == "auto" or result.systems["gain"]["gauc"].mean > 0.1


def test_appended_requests_are_added_once(tmp_path):
    first = prepared(tmp_path, LOG, **as_lists(tmp_path, REQUESTS[:700]), split="none", ties="file")
    later = PrepareSettings(append=first.folder, requests=str(as_lists(tmp_path, REQUESTS[600:])["requests"]))
    report = prepare(None, tmp_path / "more", later)
    assert in_order(held_out_requests(type(first)(tmp_path / "more"), "logged")) == expected(REQUESTS)
    assert report.dropped["a copy of an earlier request"] == sum(len(r["labels"]) for r in REQUESTS[600:700])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [1]}, "request 1 does not have one label for each candidate"),
        ({"labels": ["yes", "maybe"]}, "maybe"),
        ({"timestamp": 1_700_000_000_000}, "different units"),
        ({"timestamp": "2024-01-01"}, "different units"),
        ({"user_id": "u1"}, "no user of the logged requests is in the log"),
        ({"candidates": ["sku1", "sku2"]}, "no item of the logged requests is in the log"),
        ({"labels": [0, 0]}, "two different labels"),
    ],
)
def test_requests_that_cannot_be_right_are_refused(tmp_path, change, message):
    request = {"user_id": 1, "timestamp": 5, "candidates": [1, 2], "labels": [1, 0]} | change
    with pytest.raises(QuorankError, match=message):
        prepared(tmp_path, LOG, **as_lists(tmp_path, [request]), split="none")


def test_a_click_row_beside_its_impression_and_a_request_sent_twice_count_once(tmp_path):
    request = {"user_id": 1, "timestamp": 500, "candidates": [23, 50, 23], "labels": [0, 0, 1]}
    other = request | {"candidates": [23, 51, 52]}
    data = prepared(tmp_path, LOG, **as_lists(tmp_path, [request, other, request]), split="none")
    kept = [(r["candidates"], r["labels"]) for r in held_out_requests(data, "logged")]
    assert kept == [(["23", "50"], [1, 0]), (["23", "51", "52"], [0, 0, 1])]


def test_rows_are_filtered_by_date(tmp_path):
    days = np.datetime64("2024-01-01") + np.array(LOG["timestamp"])
    for name, times in {"typed": days, "text": days.astype(str)}.items():
        data = prepared(tmp_path / name, LOG | {"timestamp": times}, where=("timestamp < 2024-01-11",))
        assert data.manifest.report.events == sum(time < 10 for time in LOG["timestamp"])
    with pytest.raises(QuorankError, match="holds dates"):
        prepared(tmp_path, LOG | {"timestamp": days}, where=("timestamp < 1704067200",))


def test_a_split_by_time_keeps_the_future_out_of_training(tmp_path):
    days = [str(np.datetime64("2024-01-01") + time) for time in LOG["timestamp"]]
    data = prepared(
        tmp_path, LOG | {"timestamp": days}, validation_from="2024-05-30", test_from="2024-06-29", ties="file"
    )
    assert training_counts(data) == counts_of(event for event in EVENTS if event[2] < 150)
    users, items = ids_of(data, "user"), ids_of(data, "item")
    for row in pq.read_table(data.folder / "train").to_pylist():
        assert [items[index] for index in row["items"]] == history_before(users[row["user"]], 150)
    for split, start, stop in (("validation", 150, 180), ("test", 180, 999)):
        expected = []
        for user in users.values():
            events = history_before(user, stop)
            expected += [(user, events[:at], events[at]) for at in range(len(history_before(user, start)), len(events))]
        requests = held_out_requests(data, split)
        assert sorted((r["user_id"], r["history"], r["candidates"][0]) for r in requests) == sorted(expected)
    share = prepared(tmp_path / "default", LOG, split="time").manifest.report.training_events / len(EVENTS)
    assert share == pytest.approx(0.8, abs=0.01)


def test_a_headerless_log_is_filtered_by_number_and_by_text(tmp_path):
    log = "u::a::10::buy::1\nu::b::3.5::buy::2\nu::c::4::view::3\nu::d::::buy::4\nu::e::4.0::Buy::5\n"
    options = {"columns": ("user_id", "item_id", "rating", "kind", "timestamp")}
    data = prepared(tmp_path / "a", log, **options, where=("Rating >= 4", "kind = 'buy'"))
    assert (sequences(data), data.manifest.report.dropped) == ({"u": ["a", "e"]}, {"no match for --where": 3})
    for where, message in [
        ("rating", "one comparison"),
        ("rating > 1 or 1=1", "one comparison"),
        ("kind > 3", "must hold numbers"),
    ]:
        with pytest.raises(QuorankError, match=message):
            prepared(tmp_path / "b", log, **options, where=(where,))


def test_a_large_log_spills_under_a_memory_limit(tmp_path):
    events = np.arange(3_000_000)
    log = {"user_id": events * 7919 % 5000, "item_id": events * 104_729 % 20_011, "timestamp": events[::-1]}
    data = prepared(tmp_path, log, memory_limit="100MB", spill=tmp_path / "spill")
    assert data.manifest.report.events == 3_000_000
    assert not list((tmp_path / "spill").iterdir())


def test_a_log_on_object_storage(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        query = f"?endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&scheme=http&region=us-east-1"
        store, _ = fs.FileSystem.from_uri(f"s3://key:hush@logs{query}&allow_bucket_creation=true")
        store.create_dir("logs")
        table = pa.table(LOG)
        pq.write_table(table[:1000], "logs/events/day=1/part-0.parquet", filesystem=store)
        pq.write_table(table[1000:], "logs/events/day=2/part-0.parquet", filesystem=store)
        with store.open_output_stream("logs/items.csv.gz") as file:
            file.write(b"item_id,categories\n1,a|b\n")
        items = f"s3://key:hush@logs/items.csv.gz{query}"
        prepare(f"s3://key:hush@logs/events{query}", tmp_path / "remote", PrepareSettings(items=items))
        with pytest.raises(QuorankError, match="does not exist") as refusal:
            prepare(f"s3://key:hush@logs/none{query}", tmp_path / "none")
    finally:
        server.stop()
    local = prepared(tmp_path, LOG)
    assert sequences(type(local)(tmp_path / "remote")) == sequences(local)
    assert "hush" not in (tmp_path / "remote" / "dataset.json").read_text() + str(refusal.value)
