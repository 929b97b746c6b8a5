"""History statistics against plain scans of the events."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from priced_lists import prepared_traffic, traffic

from quorank.data.errors import QuorankError
from quorank.data.features.statistics import HistoryStatistics
from quorank.data.features.timeline import LAST, Timeline, Totals
from quorank.data.featurizer.event_log import EventLog
from quorank.data.featurizer.featurizer import Featurizer

TOTALS = Totals(np.array([0, 1, 0, 1]), np.array([0, 0, 0.1, LAST]))


def random_events(seed, count=3000):
    rng = np.random.default_rng(seed)
    keys = rng.integers(0, 2**63, 900).astype(np.uint64)[(900 * rng.random(count) ** 3).astype(int)]
    return keys, np.sort(rng.integers(0, 100, count)).astype(float), np.stack([np.ones(count), rng.random(count)], 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_timeline_gives_the_totals_of_strictly_earlier_events(seed):
    keys, times, amounts = random_events(seed)
    asked, moments = np.append(keys[:300], np.uint64(5)), np.random.default_rng(seed).integers(0, 105, 301) * 1.0
    totals, visits, latest = Timeline.build(keys, times, amounts, TOTALS).before(asked, moments)
    for row, (key, moment) in enumerate(zip(asked, moments, strict=True)):
        own = (keys == key) & (times < moment)
        last = times[own].max(initial=-np.inf)
        decayed = np.exp(-0.1 * (moment - times[own])).sum()
        expected = own.sum(), amounts[own, 1].sum(), decayed, amounts[own & (times == last), 1].sum()
        np.testing.assert_allclose(totals[row], expected)
        assert (visits[row], latest[row]) == (len(set(times[own])), last)


@pytest.mark.parametrize("seed", range(3))
def test_a_timeline_goes_on_from_its_state_even_within_one_time(seed):
    keys, times, amounts = random_events(seed)
    state = Timeline.build(keys[:2000], times[:2000], amounts[:2000], TOTALS).state()
    continued = Timeline.build(keys[2000:], times[2000:], amounts[2000:], TOTALS, state)
    moments = np.random.default_rng(seed).uniform(times[2000] + 0.1, 120, len(keys))
    ours, whole = continued.before(keys, moments), Timeline.build(keys, times, amounts, TOTALS).before(keys, moments)
    np.testing.assert_allclose(ours[0], whole[0])
    np.testing.assert_array_equal(ours[2], whole[2])


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """Data that knows the events up to a time, and only some of those at it. Items have a shop and tags."""
    folder, (events, shown) = tmp_path_factory.mktemp("known"), traffic()
    events = pa.Table.from_pylist(list({tuple(row.values()): row for row in events.to_pylist()}.values()))
    time = np.asarray(events["timestamp"])
    events = events.set_column(2, "timestamp", pa.array(np.where(abs(time - 6000) < 30, 6000, time)))
    # Items from 70 on are new after that time.
    events = events.filter((pc.field("item_id") < 70) | (pc.field("timestamp") > 6000))
    time = np.asarray(events["timestamp"])
    stored = (time < 6000) | ((time == 6000) & (np.arange(len(time)) % 2 == 0))
    items = {"item_id": range(70), "shop": [f"s{n % 5}" for n in range(70)]}
    pq.write_table(
        pa.table(items | {"tags": [[f"t{n % 3}", f"t{3 + n % 4}"] for n in range(70)]}), folder / "i.parquet"
    )
    earlier = shown.filter((pc.field("timestamp") < 6000) & (pc.field("item_id") < 70))
    data = prepared_traffic(folder, events.filter(stored), earlier, items=folder / "i.parquet", ties="together")
    return data, events, stored, shown


def raw_statistics(data, folder, log, rows, monkeypatch):
    pq.write_table(log, folder / "log.parquet")
    featurizer = Featurizer(data.schema, data.catalogue, 3, needs_user=False)
    featurizer.log = EventLog.read(folder / "log.parquet", data.schema)
    monkeypatch.setattr(HistoryStatistics, "normalised", lambda self, raw: raw)
    requests, order = featurizer.rows(rows)
    return requests.features["candidate"]["statistics"][np.argsort(order)]


def test_statistics_come_from_the_whole_earlier_past_also_of_unknown_ids(known, tmp_path, monkeypatch):
    data, events, _, shown = known
    spec, rows = data.schema.statistics, shown.filter(pc.field("timestamp") > 4000)
    raw = raw_statistics(data, tmp_path, events, rows, monkeypatch)
    user, item, time, action = (np.asarray(events[name]) for name in ("user_id", "item_id", "timestamp", "action"))
    (luxury,) = data.catalogue.vocabulary("event_action").encode(pa.array(["luxury"], pa.large_string()))
    signal = next(signal for signal in spec.signals if signal.indices == (luxury,))
    pairs_of_new_items = 0
    for values, row in zip(raw, rows.to_pylist(), strict=True):
        ours, earlier, own = dict(zip(spec.names, values, strict=True)), time < row["timestamp"], row["item_id"]
        mine = earlier & (user == row["user_id"])
        pair, of_item = mine & (item == own), earlier & (item == own)
        decayed = 0.5 ** (
            (min(row["timestamp"], time[earlier].max() + spec.silence) - time[of_item]) / spec.half_lives[2]
        )
        expected = {
            "user: count": np.log1p(mine.sum()),
            "user: visits": np.log1p(len(set(time[mine]))),
            "item: count": np.log1p(of_item.sum()),
            f"item: count with a half-life of {spec.half_lives[2]:.3g}": np.log1p(decayed.sum()),
            f"item: mean {signal.name}": ((action[of_item] == "luxury").sum() + 4 * signal.mean) / (of_item.sum() + 4),
            "user and item: count": np.log1p(pair.sum()),
        }
        if pair.any():
            last, pairs_of_new_items = time[pair].max(), pairs_of_new_items + (own >= 70)
            expected["user and item: visits since"] = np.log1p(len(set(time[mine & (time > last)])))
            expected[f"user and item: last {signal.name}"] = (action[pair & (time == last)] == "luxury").mean()
        if own < 70:
            expected["user and item_shop: count"] = np.log1p((mine & (item < 70) & (item % 5 == own % 5)).sum())
            tagged = [(earlier & (item < 70) & (item % n == own % n)).sum() for n in (3, 4)]
            expected["item_tags: count"] = np.log1p(tagged).mean()
        assert {name: ours[name] for name in expected} == pytest.approx(expected, abs=2e-3)
    assert pairs_of_new_items > 0


def test_an_event_that_is_in_the_state_and_the_log_counts_once(known, tmp_path, monkeypatch):
    data, events, stored, shown = known
    rows, at_the_end = shown.filter(pc.field("timestamp") > 6000), np.asarray(events["timestamp"]) == 6000
    assert (at_the_end & stored).any() and (at_the_end & ~stored).any()
    whole, new = (raw_statistics(data, tmp_path, log, rows, monkeypatch) for log in (events, events.filter(~stored)))
    of_items = [not name.startswith("user") for name in data.schema.statistics.names]
    np.testing.assert_allclose(new[:, of_items], whole[:, of_items], atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_no_event_at_or_after_a_requests_time_counts_before_or_after_the_stored_state(
    known, tmp_path, monkeypatch, seed
):
    data, events, _, shown = known
    rng = np.random.default_rng(seed)
    moment = [5500, 6000, 6001][seed] if seed < 3 else int(rng.choice(events["timestamp"]))
    rows = shown[:300].set_column(2, "timestamp", pa.array([moment] * 300))
    future, changed = np.asarray(events["timestamp"]) >= moment, events.to_pydict()
    for column in ("item_id", "action", "dwell", "user_id"):
        changed[column] = np.where(future, rng.permutation(changed[column]), changed[column])
    expected = raw_statistics(data, tmp_path, events, rows, monkeypatch)
    for log in (pa.table(changed), events.filter(~future)):
        np.testing.assert_array_equal(raw_statistics(data, tmp_path, log, rows, monkeypatch), expected)


def test_items_stop_ageing_when_the_log_falls_silent(known, tmp_path, monkeypatch):
    data, events, _, shown = known
    spec, last = data.schema.statistics, pc.max(events["timestamp"]).as_py()
    of_items = [name.startswith("item") for name in spec.names]
    soon, late, later = (
        raw_statistics(data, tmp_path, events, shown[:5].set_column(2, "timestamp", pa.array([time] * 5)), monkeypatch)
        for time in (last + 1, last + int(spec.silence) + 1, last + 5000)
    )
    np.testing.assert_array_equal(late[:, of_items], later[:, of_items])
    assert (soon[:, of_items] != late[:, of_items]).any()


def test_with_no_log_items_stay_as_last_seen_and_an_early_request_sees_none_of_them(known, monkeypatch):
    data, events, stored, _ = known
    monkeypatch.setattr(HistoryStatistics, "normalised", lambda self, raw: raw)
    featurizer = Featurizer(data.schema, data.catalogue, 3, needs_user=False)
    request = {"history": [1], "history_time": [1000], "history_action": ["budget"], "history_dwell": [1.0]}
    request |= {"device": "desk", "candidates": [7], "candidate_price": [1.0], "candidate_badge": ["a"]}
    lists = pa.Table.from_pylist([request | {"timestamp": time} for time in (6000, 6001, 20_000, None)])
    with pytest.raises(QuorankError, match="history_time has an empty value"):
        featurizer.lists(pa.Table.from_pylist([request | {"history_time": [None]}]))
    early, *later = featurizer.lists(lists).features["candidate"]["statistics"]
    names = data.schema.statistics.names
    assert early[names.index("item: count")] == 0 and featurizer.tally["unknown item pasts"] == 1
    count = np.count_nonzero(np.asarray(events["item_id"])[stored] == 7)
    assert later[0][names.index("item: count")] == pytest.approx(np.log1p(count))
    of_items = [name.startswith("item") for name in names]
    np.testing.assert_array_equal([one[of_items] for one in later], [later[0][of_items]] * 3)
