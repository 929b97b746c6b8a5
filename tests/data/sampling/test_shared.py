import numpy as np
import pytest
import torch
from helpers import prepared

from quorank.data.jagged import Jagged
from quorank.data.loading.blocks import EventOrder
from quorank.data.loading.pools import Pools
from quorank.data.loading.stream import training_stream
from quorank.data.sampling.shared import SharedSampler


def sampler_of(counts, draws, repeats=False):
    pools = Pools.build(counts, Jagged.singles(np.zeros(len(counts), np.int32)))
    return SharedSampler(pools, counts, draws, repeats)


def test_each_item_is_drawn_with_the_chance_that_is_stated():
    counts = np.array([0, 0, *(600 // np.arange(1, 61))])
    sampler, drawn, stated = sampler_of(counts, 16), np.zeros(len(counts)), np.zeros(len(counts))
    for key in range(4000):
        items, log_chances = sampler.items(key)
        drawn[items] += 1 / 4000
        stated[items] = np.exp(log_chances)
    assert not drawn[:2].any()
    np.testing.assert_allclose(drawn, stated, atol=0.03)


def test_a_small_catalogue_is_taken_whole():
    items, log_chances = sampler_of(np.array([0, 5, 0, 1, 2]), 8).items(0)
    assert (items.tolist(), log_chances.tolist()) == ([1, 3, 4], [0, 0, 0])


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize(("shared", "loops"), [(False, True), (True, True), (True, False)])
def test_a_request_avoids_its_own_moment_and_without_repeats_all_before_it(
    tmp_path, monkeypatch, repeats, shared, loops
):
    monkeypatch.setattr("quorank.data.devices.CPU_LOOPS", loops)
    rng = np.random.default_rng(0)
    log = {
        "user_id": rng.integers(0, 30, 900),
        "item_id": rng.integers(0, 80, 900),
        "timestamp": rng.integers(0, 14, 900),
    }
    data = prepared(tmp_path, log, split="none")
    users, items = (data.catalogue.vocabulary(owner) for owner in ("user", "item"))
    user, item = (
        np.array([dict(zip(own.ids.to_pylist(), own.indices, strict=True))[str(value)] for value in log[column]])
        for own, column in ((users, "user_id"), (items, "item_id"))
    )
    events = np.unique(np.stack([user, log["timestamp"], item], 1), axis=0)
    stream = training_stream(data, EventOrder(4, shared, user_events=True), 100, seed=1)
    sampler = sampler_of(data.catalogue.counts("item"), 40, repeats)
    for step in range(stream.steps_per_epoch):
        requests = stream.requests(step)
        draw = sampler.draw(requests, step, torch.device("cpu"))
        for row in range(len(requests)):
            own = events[events[:, 0] == requests.user[row]]
            now = own[requests.past_events[row], 1]
            expected = own[own[:, 1] == now if repeats else own[:, 1] <= now, 2]
            assert requests.candidates[row, 0] in expected
            assert (draw.avoided[row].numpy() == np.isin(draw.items, expected)).all()
