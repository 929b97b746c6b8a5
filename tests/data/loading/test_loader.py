import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from helpers import prepared, with_negatives, with_users_events

from quorank.data.dataset import Dataset
from quorank.data.loading.blocks import EventOrder
from quorank.data.loading.epoch import EpochPlan
from quorank.data.loading.stream import held_out_stream, prefetch, training_stream
from quorank.data.synthetic import write_synthetic_log


def stream_of(data, order, batch_size, seed=0, rank=0, ranks=1):
    return training_stream(data, with_users_events(order), batch_size, seed, rank, ranks)


def as_tuples(requests):
    starts = requests.sequences.offsets[requests.sequence]
    histories = [
        tuple(requests.sequences.values[s : s + end].tolist()) for s, end in zip(starts, requests.end, strict=True)
    ]
    return list(zip(requests.user.tolist(), histories, map(tuple, requests.candidates.tolist()), strict=True))


def epoch(data, order, number, ranks=1, workers=0, seed=0):
    """The global batches, as lists of (user, history, candidates)."""
    streams = [stream_of(data, order, 500, seed, rank, ranks) for rank in range(ranks)]
    steps = range(number * streams[0].steps_per_epoch, (number + 1) * streams[0].steps_per_epoch)
    parts = zip(*(prefetch(stream.requests, steps, workers) for stream in streams), strict=True)
    drawn = with_negatives(data, 5)
    return [
        [one for part in own for one in as_tuples(drawn(part, step))] for step, own in zip(steps, parts, strict=True)
    ]


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """10,007 training targets, each a different item."""
    targets = np.append(np.random.default_rng(0).integers(1, 40, 400), 0)
    targets[-1] = 10_007 - targets.sum()
    users = np.repeat(np.arange(len(targets)), targets + 3)
    columns = {"user_id": users, "item_id": np.arange(len(users)), "timestamp": np.arange(len(users))}
    return prepared(tmp_path_factory.mktemp("numbered"), columns)


@pytest.mark.parametrize("shared", [True, False])
def test_each_target_comes_once_an_epoch_in_the_same_batches_for_any_ranks_and_workers(numbered, shared):
    order = EventOrder(8, shared)
    first = epoch(numbered, order, 0)
    positives = [candidates[0] for batch in first for _, _, candidates in batch]
    assert len(positives) == len(set(positives)) == 10_007
    assert {len(batch) for batch in first} == {476, 477}
    for ranks, workers in [(1, 1), (2, 0), (2, 2), (3, 1), (3, 3)]:
        assert epoch(numbered, order, 0, ranks, workers) == first
    for other in (epoch(numbered, order, 1), epoch(numbered, order, 0, seed=1)):
        again = [candidates[0] for batch in other for _, _, candidates in batch]
        assert again != positives
        assert sorted(again) == sorted(positives)


@pytest.mark.parametrize("order", [EventOrder(8, True), EventOrder(8), EventOrder(8, per_user=2)])
def test_a_history_is_the_events_just_before_its_target(numbered, order):
    events = {}
    for block in range(len(numbered.sizes("train").rows)):
        table = numbered.read_block("train", block)
        events |= dict(zip(table["user"].to_pylist(), table["items"].to_pylist(), strict=True))
    requests = [request for batch in epoch(numbered, order, 0) for request in batch]
    assert len(requests) == (2 * 401 if order.per_user else 10_007)
    for user, history, candidates in requests:
        place = events[user].index(candidates[0])
        assert 0 < len(history) <= 8 if order.shared else len(history) == min(place, 8)
        assert list(history) == events[user][place - len(history) : place]
        assert not set(candidates[1:]) & set(events[user])


def test_any_plan_covers_each_target_once():
    rng = np.random.default_rng(0)
    for _ in range(150):
        targets = rng.integers(1, rng.choice([3, 50, 3000]), rng.integers(1, 12))
        plan, ranks = (
            EpochPlan(np.arange(len(targets)), targets, int(2 ** rng.uniform(5, 14))),
            int(rng.integers(1, 10)),
        )
        seen = [np.zeros(count, int) for count in targets]
        for step in range(plan.steps):
            pieces = [piece for rank in range(ranks) for piece in plan.pieces(step, rank, ranks)]
            assert sum(stop - start for _, start, stop in pieces) == plan.batch_size(step)
            for block, start, stop in pieces:
                seen[block][start:stop] += 1
        assert all((counts == 1).all() for counts in seen)


@pytest.mark.parametrize(("ranks", "most"), [(2, 0.56), (3, 0.56), (4, 0.31)])
def test_a_rank_reads_about_its_share_of_the_bytes(tmp_path, ranks, most):
    data = prepared(tmp_path, write_synthetic_log(tmp_path, 3000, 500)[0])
    total = sum(data.read_block("train", block).nbytes for block in range(len(data.sizes("train").rows)))
    read = Counter()

    class Counting(Dataset):
        def read_block(self, split, block):
            table = super().read_block(split, block)
            read[rank] += table.nbytes
            return table

    for rank in range(ranks):
        stream = stream_of(Counting(data.folder), EventOrder(8, True), 1000, 0, rank, ranks)
        for step in range(stream.steps_per_epoch):
            stream.requests(step)
    assert max(read.values()) < most * total


def test_blocks_of_very_unequal_size_and_one_row_on_two_ranks(tmp_path):
    items = np.append(np.arange(1000) % 2, [2, 3, 4])
    users = np.repeat([1, 2, 3], [1000, 2, 1])
    data = prepared(tmp_path, {"user_id": users, "item_id": items, "timestamp": np.arange(1003)})
    assert sum(map(len, epoch(data, EventOrder(8, True), 0, ranks=3))) == 997 + 1
    streams = [held_out_stream(data, "test", 8, 64, rank=rank, ranks=2) for rank in range(2)]
    assert [stream.steps_per_epoch for stream in streams] == [1, 1]
    assert sorted(len(stream.requests(0)) for stream in streams) == [0, 1]


def test_held_out_candidates_do_not_depend_on_batch_size_or_ranks(data):
    def everything(batch_size, ranks, limit=None):
        streams = [held_out_stream(data, "validation", 8, batch_size, limit, rank=r, ranks=ranks) for r in range(ranks)]
        return sorted(r for s in streams for step in range(s.steps_per_epoch) for r in as_tuples(s.requests(step)))

    assert len(everything(64, 1)) == 400
    assert everything(64, 1) == everything(7, 3)
    assert len(everything(64, 1, limit=101)) == 101
    assert everything(64, 1, limit=101) == everything(9, 2, limit=101)


def test_identical_rows_get_different_negatives_on_every_rank_and_epoch(tmp_path):
    users = np.concatenate([np.repeat(np.arange(600), 4), np.full(3000, 600)])
    items = np.concatenate([np.tile(np.arange(4), 600), 4 + np.arange(3000)])
    data = prepared(tmp_path, {"user_id": users, "item_id": items, "timestamp": np.arange(len(users))})
    epochs = [epoch(data, EventOrder(8), number, ranks=2, workers=2) for number in (0, 1, 0)]
    assert epochs[0] == epochs[2]
    (second,) = data.catalogue.vocabulary("item").encode(pa.array(["1"], pa.large_string()))
    drawn = [c for batches in epochs[:2] for batch in batches for _, _, c in batch if c[0] == second]
    assert len(set(drawn)) == len(drawn) == 1200


def test_memory_is_flat_in_the_data_and_over_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr("quorank.data.prepare.log.splitting._BLOCK_EVENTS", (2048, 2048))

    def peaks(users):
        data = prepared(tmp_path / str(users), write_synthetic_log(tmp_path / str(users), users, 500)[0])
        stream, result = stream_of(data, EventOrder(8, True), 2048), []
        stream.requests(0)
        tracemalloc.start()
        for step, _ in enumerate(prefetch(stream.requests, range(3 * stream.steps_per_epoch), 2), 1):
            if step % stream.steps_per_epoch == 0:
                result.append(tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes())
        tracemalloc.stop()
        return result

    pa.default_memory_pool().release_unused()
    small, large = peaks(3000), peaks(24_000)
    assert large[-1] < 1.3 * small[-1]
    assert large[-1] < 1.2 * large[0]


def test_prefetch_does_not_run_ahead_of_a_slow_consumer():
    made = []
    for taken, _ in enumerate(prefetch(made.append, range(200), workers=3), 1):
        assert len(made) <= taken + 6
