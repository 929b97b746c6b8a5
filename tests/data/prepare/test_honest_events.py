"""Nothing but a real signal tells an event from its negatives: no file order, split, sampler or context."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import held_out_requests, ids_of, prepared, sequences, small, with_negatives, with_users_events

from quorank.data.dataset import FINAL, Dataset
from quorank.data.errors import QuorankError
from quorank.data.featurizer.event_log import EventLog
from quorank.data.featurizer.featurizer import Featurizer
from quorank.data.loading.blocks import EventOrder
from quorank.data.loading.stream import training_stream
from quorank.data.prepare.prepare import prepare_fold
from quorank.data.requests import NUMBERS
from quorank.pipelines.cli import display
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.train import train


def random_log(users, events, items, times=10**9, seed=0):
    rng, size = np.random.default_rng(seed), users * events
    return {
        "user_id": np.repeat(np.arange(users), events),
        "item_id": rng.integers(0, items, size),
        "timestamp": rng.integers(0, times, size),
    }


def baskets():
    """No item occurs twice, so each tells its user and time."""
    log = random_log(40, 30, 1, times=8)
    return log | {"item_id": np.random.default_rng(1).permutation(1200), "kind": np.arange(1200) % 2}


def shuffled(log):
    order = np.random.default_rng(2).permutation(len(log["user_id"]))
    return {name: values[order] for name, values in log.items()}


def training_requests(data, order):
    stream = training_stream(data, with_users_events(order), 64, seed=0)
    drawn = with_negatives(data, 5)
    return (drawn(stream.requests(step), step) for step in range(stream.steps_per_epoch))


@pytest.mark.parametrize("split", ["last", "time"])
def test_the_files_order_among_simultaneous_events_changes_nothing(tmp_path, split):
    log = random_log(60, 40, 25, times=6)
    log |= {"kind": np.arange(2400) % 2, "device": np.arange(2400) // 2 % 2, "categories": np.arange(2400) % 3}
    options = {"split": split, "event_features": ("kind",), "context": ("device",)}
    one, other = prepared(tmp_path / "a", log, **options), prepared(tmp_path / "b", shuffled(log), **options)
    assert one.manifest.fingerprint == other.manifest.fingerprint


@pytest.mark.parametrize("shared", [False, True])
def test_a_training_history_ends_just_before_its_targets_moment(tmp_path, shared):
    log = baskets()
    data = prepared(tmp_path, log, split="none", event_features=("kind",))
    time_of = dict(zip(map(str, log["item_id"]), log["timestamp"], strict=True))
    items, users, events, gaps, targets = ids_of(data, "item"), ids_of(data, "user"), sequences(data), {}, []
    for requests in training_requests(data, EventOrder(7, shared)):
        histories = requests.sequences.to_arrow().to_pylist()
        for at, end in enumerate(requests.end):
            target, user = items[requests.candidates[at, 0]], users[requests.user[at]]
            earlier = [item for item in events[user] if time_of[item] < time_of[target]]
            assert [items[index] for index in histories[requests.sequence[at]][:end]] == earlier[-end:]
            assert 0 < end <= 7 and (shared or end == min(7, len(earlier)))
            gap = requests.features["request"][NUMBERS][at, 0]
            assert gaps.setdefault(time_of[target] - time_of[earlier[-1]], gap) == gap
            targets.append(target)
    later = [item for own in events.values() for item in own if time_of[item] > time_of[own[0]]]
    assert sorted(targets) == sorted(later)


@pytest.mark.parametrize("options", [{}, {"validation_from": "4", "test_from": "6"}], ids=["last", "time"])
def test_every_held_out_event_is_a_request_after_all_strictly_earlier_events(tmp_path, options):
    log = baskets()
    data = prepared(tmp_path, log, **options)
    time_of, events = dict(zip(map(str, log["item_id"]), log["timestamp"], strict=True)), sequences(data)
    for split, back, period in (("validation", 2, (4, 5)), ("test", 1, (6, 7))):
        expected = []
        for own in events.values():
            times = period if options else [sorted({time_of[item] for item in own})[-back]]
            expected += [(i, [e for e in own if time_of[e] < time_of[i]]) for i in own if time_of[i] in times]
        assert sorted((r["candidates"][0], r["history"]) for r in held_out_requests(data, split)) == sorted(expected)


def test_appending_to_a_moment_that_was_trained_on_holds_none_of_it_out(tmp_path):
    first = prepared(tmp_path / "a", {"user_id": [1] * 3, "item_id": [1, 2, 3], "timestamp": [1, 2, 3]}, split="none")
    more = {"user_id": [1] * 20, "item_id": range(4, 24), "timestamp": [3] * 20}
    report = prepared(tmp_path / "b", more, append=first.folder, split="last").manifest.report
    assert report.training_events == report.events == 23


@pytest.mark.parametrize("sampler", ["fair", "mixer"])
def test_a_log_without_ties_trains_alike_under_both_rules(tmp_path, sampler):
    log = random_log(30, 20, 200)
    one, other = (prepared(tmp_path / ties, log, ties=ties, sampler=sampler) for ties in ("file", "together"))
    assert held_out_requests(one) == held_out_requests(other)
    for a, b in zip(*(training_requests(data, EventOrder(7, True)) for data in (one, other)), strict=True):
        np.testing.assert_equal((a.candidates, a.end, a.sequences.values), (b.candidates, b.end, b.sequences.values))


def test_a_log_and_carried_histories_give_the_prepared_histories_in_any_order(tmp_path):
    log = baskets()
    data, log = prepared(tmp_path, log, event_features=("kind",)), shuffled(log)
    pq.write_table(pa.table(log), tmp_path / "shuffled.parquet")
    request = held_out_requests(data)[0]
    own = np.flatnonzero(log["user_id"] == int(request["user_id"]))
    own = own[np.argsort(log["timestamp"][own], kind="stable")]
    columns = {"history": "item_id", "history_time": "timestamp", "history_kind": "kind"}
    row = request | {name: log[column][own].tolist() for name, column in columns.items()}
    table, items, results = (
        pa.Table.from_pylist([row | {"timestamp": row["history_time"][-1]}]),
        ids_of(data, "item"),
        [],
    )
    for events in (None, EventLog.read(tmp_path / "shuffled.parquet", data.schema)):
        featurizer = Featurizer(data.schema, data.catalogue, 9, needs_user=False)
        featurizer.log = events
        batch = featurizer.lists(table).take(np.array([0]), 9)[0]
        assert [items[index] for index in batch.sequences.values] == request["history"][-9:]
        results.append([batch.features[scope][NUMBERS] for scope in ("event", "request")])
    np.testing.assert_equal(*results)


def test_events_a_nanosecond_apart_are_not_simultaneous(tmp_path):
    times = pa.array(1_700_000_000 * 10**9 + np.array([0, 1, 1, 2]), pa.timestamp("ns"))
    data = prepared(tmp_path, {"user_id": [1] * 4, "item_id": list("abcd"), "timestamp": times}, split="none")
    again = prepared(tmp_path / "again", None, append=data.folder)
    for tied in (pq.read_table(version.folder / "train")["tied"][0].as_py() for version in (data, again)):
        assert tied == EventLog.read(tmp_path / "log.parquet", data.schema).tied.tolist() == [False, False, True, False]


def clues(data, categories):
    """Return the GAUC, and its standard error, of each thing that should not tell a test event from its negatives."""
    counts = {name: data.catalogue.counts("item")[index] for index, name in ids_of(data, "item").items()}
    results = []
    for request in held_out_requests(data):
        candidates, history = request["candidates"], set(request["history"])
        kinds = [categories[int(item)] for item in candidates]
        scores = np.array(
            [
                [counts[item], item in history, len(own), sum(len(own & other) for other in kinds) / len(own)]
                for item, own in zip(candidates, kinds, strict=True)
            ]
        )
        results.append((1 + np.sign(scores[0] - scores[1:])).mean(0) / 2)
    return np.mean(results, 0), np.std(results, axis=0) / len(results) ** 0.5


@pytest.mark.parametrize(
    ("shape", "split"), [((3000, 5, 9000), "last"), ((1500, 20, 60), "last"), ((6, 3000, 6000), "time")], ids=str
)
def test_on_random_items_nothing_tells_a_positive_from_its_negatives(tmp_path, shape, split):
    rng = np.random.default_rng(3)
    categories = [set(rng.integers(0, 5, 1 + item % 3).tolist()) for item in range(shape[2])]
    items = {"item_id": range(shape[2]), "categories": [sorted(own) for own in categories]}
    pq.write_table(pa.table(items), tmp_path / "items.parquet")
    for sampler in ("fair", "mixer"):
        options = {"items": tmp_path / "items.parquet", "split": split, "sampler": sampler}
        gauc, error = clues(prepared(tmp_path / sampler, random_log(*shape), **options), categories)
        assert (abs(gauc - 0.5) <= 3 * error).all() == (sampler == "fair"), (sampler, gauc, error)


def test_where_users_never_repeat_no_negative_is_in_the_history(tmp_path):
    rng = np.random.default_rng(0)
    log = random_log(200, 20, 1) | {"item_id": np.concatenate([rng.permutation(80)[:20] for _ in range(200)])}
    for request in held_out_requests(prepared(tmp_path, log)):
        assert len(set(request["candidates"]) - set(request["history"])) == 20


def test_a_negative_may_be_in_the_history_but_never_in_the_positives_moment(tmp_path):
    log = random_log(100, 40, 60, times=5)
    data, moments = prepared(tmp_path, log), {}
    for user, item, time in zip(*log.values(), strict=True):
        moments.setdefault(str(user), {}).setdefault(time, set()).add(str(item))
    requests = held_out_requests(data)
    assert any(set(request["candidates"][1:]) & set(request["history"]) for request in requests)
    for request in requests:
        assert not set(request["candidates"][1:]) & max(moments[request["user_id"]].items())[1]
    prepare_fold(data, tmp_path / "final", FINAL)
    assert held_out_requests(Dataset(tmp_path / "final")) == requests


def test_a_model_of_random_items_scores_a_half_and_its_report_tells_of_later_training_events(tmp_path, capsys):
    log = random_log(500, 8, 40)
    data = prepared(tmp_path, log)
    times = np.sort(log["timestamp"].reshape(500, 8))
    share = (times[:, :-2].ravel() > times[:, -1:]).mean()
    assert data.manifest.report.later_training_share == pytest.approx(share)
    assert prepared(tmp_path / "by-time", log, split="time").manifest.report.later_training_share is None

    train(data.folder, tmp_path / "run", small(), 1)
    result = evaluate(tmp_path / "run", devices=1)
    for system, metrics in result.systems.items():
        assert abs(metrics["gauc"].mean - (0 if system == "gain" else 0.5)) <= 1.5 * (metrics["gauc"].margin or 0)
    for sampler in result.samplers.values():  # Being in the history must not give a positive away.
        assert sampler.systems["own frequency"]["gauc"].mean == pytest.approx(0.5)
    assert result.later_training_share == pytest.approx(share)
    display.evaluation(result)
    for text in (capsys.readouterr().out, (tmp_path / "run" / "report.html").read_text()):
        assert f"{share:.0%} of training events are later" in text


def shop(times):
    log, rng = random_log(150, 30, 300, times), np.random.default_rng(4)
    item = log["item_id"]
    return log | {
        "price": rng.lognormal(2, 1, 300)[item] * np.where(rng.random(4500) < 0.1, 0.8, 1),
        "title": np.char.add("item ", item.astype(str)),
        "size": item % 8,
        "device": np.where(rng.random(4500) < 0.8, item % 2, 1 - item % 2),
        "city": np.char.add("city ", (log["user_id"] % 70).astype(str)),
        "page": np.char.add("page ", (item % 12).astype(str)),
    }


@pytest.mark.parametrize(("column", "times"), [("price", 10**9), ("title", 10**9), ("size", 6)])
def test_a_context_that_describes_the_item_is_refused(tmp_path, column, times):
    with pytest.raises(QuorankError, match=rf"'{column}' describes the event's own item.*--event-features.*--items"):
        prepared(tmp_path, shop(times), context=(column,))
    if column == "title":
        prepared(tmp_path, shop(times), context=(column,), trust_context=(column,))


def test_a_context_that_only_goes_with_the_item_passes(tmp_path):
    notes = prepared(tmp_path, shop(10**9), context=("device", "city", "page")).manifest.report.notes
    assert [note.split("'")[1] for note in notes if "follows the item" in note] == ["page"]


def test_a_context_of_the_time_passes_though_items_are_short_lived(tmp_path):
    log = random_log(150, 30, 3, times=10_000)
    day = log["timestamp"] // 100
    prepared(tmp_path, log | {"item_id": 3 * day + log["item_id"], "day_id": day}, context=("day_id",))


@pytest.mark.parametrize("ties", ["together", "file"])
def test_rows_that_differ_in_their_context_are_two_events_in_preparing_and_in_ranking(tmp_path, ties):
    log = "user_id,item_id,timestamp,step\nu,a,1,view\nu,a,2,cart\nu,a,2,buy\nu,a,2,buy\nv,b,1,view\n"
    data = prepared(tmp_path, log, context=("step",), ties=ties)
    assert sequences(data) == {"u": ["a"] * 3, "v": ["b"]}
    assert sum(data.manifest.report.dropped.values()) == 1
    assert len(EventLog.read(tmp_path / "log.csv", data.schema).events) == 4
