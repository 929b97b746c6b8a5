"""Training's sampler against the one that `prepare` runs, which draws until each list is full."""

import numpy as np
import pytest
import torch
from helpers import prepared, with_users_events
from scipy.stats import chi2_contingency

from quorank.data.jagged import Jagged
from quorank.data.loading.blocks import EventOrder
from quorank.data.loading.pools import Pools
from quorank.data.loading.sampler import EventDraws, FairSampler, Sampler
from quorank.data.loading.stream import training_stream
from quorank.data.requests import PADDING
from quorank.data.sampling.lists import ListSampler

CPU = torch.device("cpu")


def log_of(repeats, items=1200):
    rng, chances = np.random.default_rng(0), 1 / np.arange(10, 10 + items)
    had = np.concatenate([rng.choice(items, 25, repeats, chances / chances.sum()) for _ in range(300)])
    had[3::5] = had[::5] if repeats else had[3::5]
    return {"user_id": np.arange(7500) // 25, "item_id": had, "timestamp": np.arange(7500), "categories": had % 4}


def everything(data):
    return training_stream(data, with_users_events(EventOrder(4, True)), 10**4, 0).requests(0)


@pytest.mark.parametrize(("law", "repeats"), [("mixer", False), ("fair", False), ("fair", True)])
def test_negatives_follow_the_law_of_the_held_out_ones(tmp_path, monkeypatch, law, repeats):
    data = prepared(tmp_path, log_of(repeats), sampler=law, split="none")
    assert data.manifest.repeats == repeats
    requests, sampler = everything(data), ListSampler(data, 6, CPU)
    ours = sampler.draw(requests, 1).candidates.numpy()
    assert all(len(set(row) - {PADDING}) == 7 for row in ours.tolist())
    monkeypatch.setattr("quorank.data.devices.CPU_LOOPS", False)
    assert (sampler.draw(requests, 1).candidates.numpy() == ours).all()

    pools, counts = Pools.read(data.folder / "pools"), data.catalogue.counts("item")
    exact = Sampler(pools, 6) if law == "mixer" else FairSampler(pools, counts, 6, repeats)
    blocks = [data.read_block("train", block) for block in range(len(data.sizes("train").rows))]
    events = Jagged.concat([Jagged.from_arrow(block["items"]) for block in blocks])
    users = np.concatenate([block["user"] for block in blocks])
    targets = np.setdiff1d(np.arange(len(events.values)), events.offsets)
    theirs = EventDraws(exact, events, np.zeros(len(events.values), bool)).draw(targets, 1, targets).candidates
    had = np.zeros((users.max() + 1, len(counts)), bool)
    had[users[events.row_of_value], events.values] = True

    def traits(lists, user):
        """Of one negative a list: its popularity, and whether its user had it. Of the list: who shares its pool."""
        pool, item = pools.of_item[pools.of_item_offsets[lists]], lists[:, 3]
        alike = (pool[:, 1:] == pool[:, :1]).sum(1)
        return np.log2(counts[item]).astype(int), had[user, item].astype(int), alike

    pairs = zip(traits(ours, requests.user), traits(theirs, users[events.row_of_value[targets]]), strict=True)
    for pair in pairs:
        tallies = np.stack([np.bincount(own, minlength=12) for own in pair])
        assert chi2_contingency(tallies[:, tallies.any(0)]).pvalue > 1e-3
    assert had[requests.user[:, None], ours[:, 1:]].any() == repeats


@pytest.mark.parametrize("law", ["mixer", "fair"])
def test_a_list_is_short_and_counted_where_its_user_has_had_nearly_everything(tmp_path, law):
    data = prepared(tmp_path, log_of(False, items=28), sampler=law, split="none")
    candidates, fallbacks = ListSampler(data, 6, CPU).draw(requests := everything(data), 1)
    assert (candidates[:, 4:] == PADDING).all() and (candidates[:, 1] != PADDING).float().mean() > 0.95
    assert fallbacks == len(requests)
