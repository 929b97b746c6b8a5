"""Each operation against NumPy, as a CPU's loop and as the stock operations that a GPU runs."""

import numpy as np
import pytest
import torch

from quorank.data import hashing
from quorank.data.assignment import assign_rows
from quorank.data.integer_ops import distinct, first_distinct, marked, occurrences, uniforms


@pytest.fixture(params=[True, False], autouse=True)
def loops(request, monkeypatch):
    monkeypatch.setattr("quorank.data.devices.CPU_LOOPS", request.param)


def test_uniforms_are_those_of_the_hosts_generator():
    counters = np.random.default_rng(0).integers(-(2**63), 2**63, 500)
    for key in (0, 2**63 - 1):
        assert (uniforms(key, torch.from_numpy(counters)).numpy() == hashing.uniforms(key, counters)).all()


@pytest.mark.parametrize(
    ("count", "bound", "blocks"), [(0, 9, 2), (1, 1, 3), (300, 50, 1), (300, 10**9, 7), (40, 5, 4)]
)
def test_distinct_values_come_by_block(count, bound, blocks):
    values = np.random.default_rng(0).integers(0, bound, count).repeat(2)
    found, inverse, counts = (part.numpy() for part in distinct(torch.from_numpy(values), bound, blocks))
    assert sorted(found[: counts.sum()]) == np.unique(values).tolist()
    assert (found[inverse] == values).all() and ((found >= 0) & (found < bound)).all()
    assert (found[: counts.sum()] // -(-bound // blocks) == np.arange(blocks).repeat(counts)).all()
    with pytest.raises((IndexError, RuntimeError), match="outside its table"):
        distinct(torch.tensor([bound]), bound)


def test_ranges_of_items_are_counted_and_marked():
    rng = np.random.default_rng(0)
    items, values = rng.integers(0, 13, 200, np.int32), rng.integers(0, 15, (60, 9), np.int32)
    starts, stops = np.sort(rng.integers(0, 201, (30, 2)).repeat(2, 0), 1).T.copy()
    stops[1::4] = np.minimum(stops[1::4] + 3, 200)
    ranges = [items[start:stop].tolist() for start, stop in zip(starts, stops, strict=True)]
    tensors = [torch.from_numpy(array) for array in (items, starts, stops)]
    expected = [[own.count(value) for value in row] for row, own in zip(values, ranges, strict=True)]
    assert occurrences(torch.from_numpy(values), *tensors).tolist() == expected
    marks = marked(tensors[0].long(), *tensors[1:], 12)
    assert marks.tolist() == [[column in own for column in range(12)] for own in ranges]


def test_the_first_distinct_values_are_kept():
    rng = np.random.default_rng(0)
    values, usable = rng.integers(0, 8, (200, 12), np.int32), rng.random((200, 12)) < 0.6
    columns = first_distinct(torch.from_numpy(values), torch.from_numpy(usable), 5)
    for row, allowed, found in zip(values, usable, columns.tolist(), strict=True):
        firsts = {row[column]: column for column in reversed(np.flatnonzero(allowed))}
        assert found == [*sorted(firsts.values()), *[12] * 5][:5]


@pytest.mark.parametrize("group", [1, 8])
def test_frequent_rows_are_spread_over_any_ranks_and_groups_stay_together(group):
    counts = np.append(0, 10**6 // np.arange(1, 50_004))
    numbers, own = assign_rows(np.arange(1, len(counts)), counts, 5002, group).T
    assert sorted(numbers) == list(range(len(counts))) and numbers[0] == 0
    assert (numbers % group == np.arange(len(counts)) % group).all()
    assert len(set(zip(numbers // group, np.arange(len(counts)) // group, strict=True))) == -(-len(counts) // group)
    read = np.random.default_rng(0).choice(len(counts), 10_000, p=counts / counts.sum())
    for rows in (numbers // group, own):
        for ranks in (2, 3, 4, 8):
            served = np.bincount(np.unique(rows[read]) // -(-(rows.max() + 1) // ranks))
            assert served.max() < 1.1 * served.mean()
