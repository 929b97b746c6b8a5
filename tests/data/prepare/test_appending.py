"""What an append holds out, and which targets it marks as new."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import ids_of, prepared

from quorank.data.dataset import TEST, TRAIN, VALIDATION
from quorank.data.features.packed import KEYS
from quorank.data.features.store import ColumnStore
from quorank.data.loading.blocks import EventOrder
from quorank.data.loading.replay import Mix
from quorank.data.loading.stream import stored_stream, training_stream

KINDS = ["last", "time", "requests", "timed table", "table"]


def rows_of(kind, start, stop):
    """Every row has an item of its own, which is its number and its time."""
    numbers, rng = np.arange(start, stop), np.random.default_rng(start)
    label = {"label": rng.integers(0, 2, len(numbers))}
    if "table" in kind:
        return (
            {"shop": [f"s{n // 50}" for n in numbers], "price": numbers / 7}
            | label
            | ({"timestamp": numbers} if "timed" in kind else {})
        )
    return {"user_id": rng.integers(0, 400, len(numbers)), "item_id": numbers, "timestamp": numbers} | label


def prepared_as(kind, folder, rows, **options):
    if "append" not in options:
        options |= {"label": "label"} if "table" in kind else {"split": "time"} if kind == "time" else {}
    if kind == "requests":
        options |= {"requests": folder / "log.parquet", "no_statistics": True}
    return prepared(folder, rows, **options)


def splits_of(data):
    """The split of each row, by its number."""
    if not data.schema.has_history:
        return ColumnStore(data.folder).read("split")
    log = pq.read_table(data.folder / "log.parquet").sort_by("time")
    return np.asarray((log.filter(log["request"].is_valid()) if data.manifest.logged else log)["split"])


@pytest.fixture(scope="module", params=KINDS)
def days(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("days")
    chain = [prepared_as(kind, folder / "0", rows_of(kind, 0, 4000))]
    for day, rows in enumerate([rows_of(kind, 4000, 5000), rows_of(kind, 5000, 6000)], 1):
        chain.append(prepared_as(kind, folder / str(day), rows, append=chain[-1].folder))
    return kind, chain


def test_most_new_rows_train_and_nothing_that_trained_is_held_out(days):
    kind, chain = days
    for before, after in zip(map(splits_of, chain), map(splits_of, chain[1:]), strict=False):
        assert (after[: len(before)][before == TRAIN] == TRAIN).all()
        assert (after[len(before) :] == TRAIN).mean() > 0.65
        assert min((after == VALIDATION).sum(), (after == TEST).sum()) > 100
        if kind not in ("last", "table"):
            assert (np.diff(after) >= 0).all()


def test_rows_that_come_again_change_no_split_and_are_not_new(days, tmp_path):
    kind, chain = days
    again = prepared_as(kind, tmp_path, rows_of(kind, 5000, 6000), append=chain[-1].folder)
    assert (splits_of(again) == splits_of(chain[-1])).all()
    assert not again.targets_after("logged" if kind == "requests" else "train", 2).any()
    assert again.manifest.fingerprint not in again.manifest.ancestors


@pytest.mark.parametrize("days", ["time", "requests", "timed table"], indirect=True)
@pytest.mark.parametrize("later", [0, 1000])
def test_a_backfill_trains_and_leaves_rows_to_validate_on(days, later, tmp_path):
    kind, chain = days
    old, new = rows_of(kind, 10_000, 15_000) | {"timestamp": np.arange(-5000, 0)}, rows_of(kind, 6000, 6000 + later)
    data = prepared_as(kind, tmp_path, {name: [*old[name], *new[name]] for name in old}, append=chain[-1].folder)
    splits, before = splits_of(data), splits_of(chain[-1])
    for code in (VALIDATION, TEST):
        assert 0 <= (splits == code).sum() - (before == code).sum() < (100 if later else 1)
    first_events = 400 if kind == "time" else 0  # Which are not targets.
    assert data.targets_after("logged" if kind == "requests" else "train", 2).sum() >= 5000 - first_events + 0.8 * later


@pytest.mark.parametrize("learned", [0, 1])
def test_an_epoch_has_every_new_target_once_and_a_fresh_sample_of_old_ones_on_any_ranks(days, learned):
    kind, chain = days
    data, split = chain[-1], "logged" if kind == "requests" else "train"
    before, now = (splits_of(own) == TRAIN for own in (chain[learned], data))
    before = np.pad(before, (0, len(now) - len(before)))
    if kind in ("last", "time"):
        users = np.concatenate([rows_of(kind, *day)["user_id"] for day in ((0, 4000), (4000, 5000), (5000, 6000))])
        now[np.unique(users, return_index=True)[1]] = False
    new, mix = set(np.flatnonzero(now & ~before).tolist()), Mix.of(data, split, learned, 0.5)

    def epoch(number, ranks):
        found = []
        for rank in range(ranks):
            if kind in ("last", "time"):
                stream = training_stream(data, EventOrder(4, shared=True), 500, 0, rank, ranks, mix)
            else:
                stream = stored_stream(data, split, 4, 1.0, 500, 0, rank, ranks, mix)
            found += [stream.requests(number * stream.steps_per_epoch + n) for n in range(stream.steps_per_epoch)]
        if "table" in kind:
            return [tuple(row) for own in found for row in own.features["candidate"]["cell"].tolist()]
        items = ids_of(data, "item")
        return [int(items[item]) for own in found for item in own.candidates[:, 0].tolist()]

    first, second = epoch(0, 1), epoch(1, 1)
    assert sorted(first) == sorted(epoch(0, 3)) != sorted(second)
    assert len(first) == len(new) + round(len(new) / 2)
    if "table" not in kind:
        assert len(set(first)) == len(first) and new < set(first) & set(second) and now[first].all()


@pytest.mark.parametrize("days", ["table"], indirect=True)
def test_a_table_keeps_its_buckets_and_knows_which_values_each_ancestor_had(days):
    _, (first, second, third) = days
    assert third.schema.edges == first.schema.edges and third.schema.objectives == first.schema.objectives
    assert [f.knots for f in third.schema.features] == [f.knots for f in first.schema.features]
    for earlier in (first, second):
        known = third.known_to(earlier.manifest.fingerprint)
        assert not known.all() and (third.catalogue.array(KEYS)[known] == earlier.catalogue.array(KEYS)).all()


def test_one_new_event_for_each_user_still_trains_and_validates(tmp_path):
    def day(number):
        return {"user_id": np.arange(900), "item_id": (np.arange(900) + number) % 70, "timestamp": [number] * 900}

    first = {name: np.concatenate([day(n)[name] for n in range(5)]) for name in day(0)}
    data = prepared(tmp_path / "first", first)
    for number in (5, 6):
        data = prepared(tmp_path / str(number), day(number), append=data.folder)
        splits = splits_of(data)
        assert (splits[:-900] == TRAIN).all() and (splits[-900:] == TRAIN).mean() > 0.6
        assert data.manifest.report.requests["validation"] > 100


def test_a_rare_label_stays_in_both_held_out_splits(tmp_path):
    def rows(start, stop):
        return rows_of("timed table", start, stop) | {"label": (np.arange(start, stop) % 600 == 0) * 1}

    first = prepared(tmp_path / "a", rows(0, 20_000), label="label")
    splits = splits_of(prepared(tmp_path / "b", rows(20_000, 20_300), append=first.folder))
    assert {VALIDATION, TEST} < set(splits[::600].tolist())
