"""A log that takes posted events, against the same events read from one file."""

import datetime as dt
import errno
import json
import os
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from helpers import prepared, sequences
from priced_lists import prepared_traffic, traffic

from quorank.data.errors import QuorankError
from quorank.data.features.columns import id_keys
from quorank.data.features.statistics import HistoryStatistics
from quorank.data.features.timeline import usual_times
from quorank.data.featurizer.event_log import EventLog
from quorank.data.featurizer.featurizer import Featurizer
from quorank.data.featurizer.posted_events import PostedEvents
from quorank.data.io.posted import PostedWriter, posted_files
from quorank.data.io.source import Source
from quorank.data.jagged import Jagged
from quorank.data.settings import TextFormat
from quorank.pipelines.server.bodies import event_body


@pytest.fixture(scope="module", params=["together", "file"])
def shop(request, tmp_path_factory):
    folder, (events, shown) = tmp_path_factory.mktemp("shop"), traffic(120)
    events = events.append_column("tags", pa.array([["a", "b", "c"][: n % 4] for n in events["item_id"].to_pylist()]))
    events = events.append_column("device", pa.array(np.where(np.asarray(events["dwell"]) > 40, "phone", "desk")))
    items = {"item_id": range(70), "genres": [[f"t{n % 3}", f"t{3 + n % 4}"] for n in range(70)]}
    pq.write_table(pa.table(items), folder / "items.parquet")
    early = pc.field("timestamp") < 6000
    options = {"items": folder / "items.parquet", "event_features": ("action", "dwell", "tags", "device")}
    options |= {"ties": request.param, "where": ("dwell > 5",)}
    return prepared_traffic(folder, events.filter(early), shown.filter(early), **options), events, shown


def featurizer_of(data, path, events=None):
    if events is not None:
        pq.write_table(events, path)
    featurizer = Featurizer(data.schema, data.catalogue, 4, needs_user=False)
    featurizer.log = EventLog.read(path, data.schema)
    return featurizer


def assert_same_requests(one, other, rows):
    ours, theirs = (requests.take(np.arange(len(requests)), 4)[0] for requests, _ in (one.rows(rows), other.rows(rows)))
    np.testing.assert_array_equal(ours.past_events, theirs.past_events)
    np.testing.assert_array_equal(ours.sequences.values, theirs.sequences.values)
    for scope, values in theirs.features.items():
        for key, expected in values.items():
            found = ours.features[scope][key]
            if isinstance(expected, Jagged):
                assert found.equals(expected).all(), key
            else:
                np.testing.assert_allclose(found, expected, atol=2e-4, err_msg=key)


def post(featurizer, events, writer=None):
    posted = PostedEvents(featurizer.log)
    table = posted.table(events)
    if writer:
        writer.append(table)
    return featurizer.logged.add(featurizer.logged.encoded(posted.log(table)))


def test_late_tied_and_repeated_posts_give_what_one_file_gives_also_after_a_restart(shop, tmp_path, monkeypatch):
    data, events, shown = shop
    monkeypatch.setattr("quorank.data.featurizer.item_pasts._SMALLEST_PART", 4)
    rng = np.random.default_rng(0)
    events = events.take(rng.permutation(len(events)))
    rows = shown.set_column(2, "timestamp", pc.if_else(pc.greater(shown["request"], 900), None, shown["timestamp"]))
    live, writer = (
        featurizer_of(data, tmp_path / "log.parquet", events[:300]),
        PostedWriter(tmp_path / "log.parquet.posted"),
    )
    live.rows(rows)
    start = 300
    while start < len(events):
        stop = start + int(rng.choice([1, 3, 80]))
        post(live, events[start:stop].to_pylist(), writer)
        start = stop
    assert post(live, events[250:400].to_pylist(), writer) == 0
    whole = featurizer_of(data, tmp_path / "whole.parquet", events)
    assert_same_requests(live, whole, rows)
    assert_same_requests(featurizer_of(data, tmp_path / "log.parquet"), whole, rows)


def test_one_request_gets_what_many_get(shop, tmp_path):
    data, events, shown = shop
    featurizer = featurizer_of(data, tmp_path / "log.parquet", events[:500])
    post(featurizer, events[500:].to_pylist())
    rows = shown[:300].set_column(
        2, "timestamp", pa.array([None if r < 90 else 3000 + 20 * r for r in shown["request"][:300].to_pylist()])
    )
    requests, _ = featurizer.rows(rows)
    for number, request in enumerate(pc.unique(rows["request"])):
        own, expected = rows.filter(pc.field("request") == request), requests.take(np.array([number]), 4)[0]
        moment = own["timestamp"][0].as_py() or np.inf
        found = featurizer.logged.one(id_keys(own["user_id"], data.schema.feature("user"))[0], moment)
        assert found.sequences.values.tolist() == expected.sequences.values.tolist()
        np.testing.assert_array_equal(found.values["numbers"], expected.features["event"]["numbers"])
        keys, context = id_keys(own["item_id"], data.schema.feature("item")), expected.features["request"]
        statistics = featurizer.statistics.one(found.past, moment, keys, expected.candidates[0], context, Counter())
        np.testing.assert_array_equal(statistics, expected.features["candidate"]["statistics"])


def test_a_post_adds_up_few_events_however_long_the_log_is(shop, tmp_path, monkeypatch):
    data, events, shown = shop
    times = np.arange(20_000) + 7000
    long = events.take(times % len(events)).set_column(2, "timestamp", pa.array(times))
    featurizer, built, build = featurizer_of(data, tmp_path / "log.parquet", long), [], HistoryStatistics.timelines
    featurizer.rows(shown[:1].set_column(2, "timestamp", pa.array([30_000])))

    def counted(self, events, *arguments, **options):
        built.append(len(events.time))
        return build(self, events, *arguments, **options)

    monkeypatch.setattr(HistoryStatistics, "timelines", counted)
    for time in range(30_000, 30_020):
        assert post(featurizer, [events[:1].to_pylist()[0] | {"timestamp": time, "dwell": 9.0}]) == 1
    assert built == list(range(1, 21))


@pytest.mark.parametrize("seed", range(20))
def test_strays_are_those_that_a_scan_of_the_gaps_finds(seed):
    rng = np.random.default_rng(seed)
    gaps = rng.integers(0, 3, 900).astype(float)
    gaps[rng.choice([*range(12), 400, *range(888, 900)], 8)] = rng.lognormal(3.5, 1.5, 8).round()
    times, outer = np.append(0, gaps.cumsum()), 10
    silences = np.flatnonzero(gaps > max(4 * gaps[outer:-outer].max(), (times[-1 - outer] - times[outer]) / 20)) + 1
    expected = times[silences[silences <= outer].max(initial=0) : silences[silences > outer].min(initial=len(times))]
    np.testing.assert_array_equal(usual_times(times), expected)


def stored(folder):
    return Source(folder, ["n"], TextFormat()).read(["n"])["n"].to_pylist()


def test_a_write_that_is_torn_at_any_byte_loses_nothing_before_or_after_it(tmp_path):
    writer = PostedWriter(tmp_path / "posted")
    writer.append(pa.table({"n": ["first"]}))
    (path,) = posted_files(writer.folder)
    size = path.stat().st_size
    writer.append(pa.table({"n": ["é\n\u2028"]}))
    writer.close()
    content, again = path.read_bytes(), PostedWriter(writer.folder)
    again.append(pa.table({"n": ["next"]}))
    assert stored(writer.folder) == ["first", "é\n\u2028", "next"]
    for cut in range(size, len(content)):
        path.write_bytes(content[:cut] + bytes(cut % 2 * 100))
        assert stored(writer.folder) == ["first", "next"]


def test_a_write_that_fails_is_taken_back_and_a_second_writer_is_refused(tmp_path, monkeypatch):
    writer, rival = PostedWriter(tmp_path / "posted"), PostedWriter(tmp_path / "posted")
    writer.append(pa.table({"n": ["first"]}))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "fsync", full)
        writer.append(pa.table({"n": ["refused"]}))
    writer.append(pa.table({"n": ["next"]}))
    assert stored(writer.folder) == ["first", "next"]
    with pytest.raises(QuorankError, match="another server"):
        PostedWriter(writer.folder)
    writer.close()
    with pytest.raises(QuorankError, match="another server"):
        rival.append(pa.table({"n": ["unseen"]}))


def test_events_that_come_after_their_file_was_deleted_get_a_new_one(tmp_path):
    writer = PostedWriter(tmp_path / "posted")
    writer.append(pa.table({"n": ["cleared out"]}))
    posted_files(writer.folder)[0].unlink()
    writer.append(pa.table({"n": ["next"]}))
    assert stored(writer.folder) == ["next"]


def test_a_column_that_comes_later_is_empty_in_earlier_files_and_other_files_are_refused(tmp_path):
    writer = PostedWriter(tmp_path / "posted")
    writer.append(pa.table({"m": ["first"]}))
    writer.append(pa.table({"m": ["next"], "n": [1.5]}))
    assert stored(writer.folder) == [None, 1.5]
    with pytest.raises(QuorankError, match="would be read as posted events"):
        PostedWriter(tmp_path)


def test_append_reads_posted_events_whatever_the_spelling_of_the_first_log(tmp_path):
    lines = [f"{n % 3};{n};{13 + n}/01/2024;4,5;view;Drama" for n in range(12)]
    text = "\n".join(["userId;item_id;timestamp;rating;event;categories", *lines])
    data = prepared(tmp_path, text, time_format="%d/%m/%Y", where=("rating >= 4",), split="none", separator=";")
    featurizer, writer = featurizer_of(data, tmp_path / "log.csv"), PostedWriter(tmp_path / "log.csv.posted")
    event = {"user_id": 0, "rating": 5.0, "event": "view", "categories": "War|Drama"}
    assert post(featurizer, [event | {"item_id": "new", "timestamp": "2024-02-01T10:00:00.5+01:00"}], writer) == 1
    assert post(featurizer, [event | {"item_id": 9, "timestamp": "22/01/2024"}], writer) == 0
    assert post(featurizer, [event | {"item_id": "low", "timestamp": "02/02/2024", "rating": 1.0}], writer) == 0
    with pytest.raises(QuorankError, match="timestamp"):
        post(featurizer, [event | {"item_id": 1, "timestamp": 1_700_000_000}], writer)
    appended = prepared(tmp_path / "next", writer.folder, append=data.folder)
    assert sequences(appended) == sequences(data) | {"0": ["0", "3", "6", "9", "new"]}


@pytest.fixture(scope="module")
def dated(tmp_path_factory):
    log = {
        "userId": [n % 3 for n in range(12)],
        "item_id": range(12),
        "timestamp": [dt.datetime(2024, 1, 1 + n) for n in range(12)],
        "dwell": pa.array([n + 0.1 for n in range(12)], pa.float32()),
        "event": ["view"] * 12,
        "device": ["phone", "desk"] * 6,
        "categories": ["War|Drama"] * 12,
    }
    return prepared(tmp_path_factory.mktemp("dated"), log, event_features=("dwell",), context=("device",), split="none")


FIRST = {"user_id": 0, "item_id": 0, "timestamp": "2024-01-01", "dwell": 0.1, "event": "view", "device": "phone"}


def test_a_posted_copy_of_a_logged_event_counts_once_whatever_the_precision_of_its_numbers(dated, tmp_path):
    featurizer, writer = featurizer_of(dated, dated.folder.parent / "log.parquet"), PostedWriter(tmp_path / "posted")
    posted = PostedEvents(featurizer.log)
    assert set(posted.required) == FIRST.keys()
    event = event_body(posted).read(json.dumps(FIRST).replace("user_id", "userId").encode())
    assert post(featurizer, [event, event | {"dwell": float(np.float32(0.1))}], writer) == 0
    assert post(featurizer, [event | {"dwell": dwell} for dwell in (0.1001, 2**24, 2**24 + 1)], writer) == 3
    assert sequences(prepared(tmp_path, writer.folder, append=dated.folder))["0"] == ["0"] * 4 + ["3", "6", "9"]


@pytest.mark.parametrize(
    "wrong",
    [
        *({"timestamp": time} for time in ("0001-01-01T00:00+05:00", "12024-01-01", "2024-13-01", "", 5)),
        {"categories": ["War"] * 1025},
        {"user_id": " "},
    ],
    ids=lambda wrong: str(wrong)[:40],
)
def test_an_event_that_could_not_be_stored_or_prepared_is_refused_by_its_place(dated, wrong):
    featurizer = featurizer_of(dated, dated.folder.parent / "log.parquet")
    with pytest.raises(QuorankError, match=rf"^events\[1\]\.{next(iter(wrong))} "):
        post(featurizer, [FIRST, FIRST | wrong])


def test_times_that_were_accepted_one_by_one_can_be_read_together(tmp_path):
    log = {"user_id": [1] * 5, "item_id": range(5), "timestamp": range(1_700_000_000, 1_700_000_005)}
    data, path = prepared(tmp_path, log, split="none"), tmp_path / "log.parquet"
    events = [{"user_id": 1, "item_id": 1, "timestamp": time} for time in (-1_800_000_000, 1_800_000_000)]
    post(featurizer_of(data, path), events, PostedWriter(tmp_path / "log.parquet.posted"))
    assert len(featurizer_of(data, path).logged) == 7
