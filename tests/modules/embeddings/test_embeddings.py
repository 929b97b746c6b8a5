import itertools
import math
import random

import numpy as np
import pytest
import torch

from quorank.data.assignment import RowMap, assign_rows
from quorank.data.errors import QuorankError
from quorank.data.hashing import distinct
from quorank.data.partition import Partition
from quorank.modules.embeddings.layout import Demand, Table, plan_layouts
from quorank.modules.embeddings.placement import sharded_tables
from quorank.modules.embeddings.qr import QREmbedding, QREmbeddingBag, QRFeatures
from quorank.modules.embeddings.replicated import ReplicatedTables, initialise
from quorank.modules.embeddings.tables import Tables
from quorank.modules.settings import EmbeddingSettings

COMBINERS = ["sum", "product", "concat", "features", "path"]
PARTITIONS = [Partition.mixed_radix, Partition.chinese_remainder]


def plan(ids, frequent=0, dim=48, **settings):
    return plan_layouts([Demand("item", ids, frequent)], dim, EmbeddingSettings(**settings))[0]


def rebuild(partition, rows):
    """The only number with these rows, by positional notation or by the Chinese remainder theorem."""
    if partition.divisors[0] > 1:
        return sum(row * divisor for row, divisor in zip(rows, partition.divisors, strict=True))
    whole = math.prod(partition.sizes)
    return (
        sum(row * (whole // m) * pow(whole // m, -1, m) for row, m in zip(rows, partition.sizes, strict=True)) % whole
    )


@pytest.mark.parametrize("make", PARTITIONS)
def test_no_two_ids_share_all_their_rows(make):
    """An id that can be rebuilt from its rows shares them with no other, however many ids there are."""
    rng = random.Random(0)
    for _ in range(300):
        ids, parts = int(2 ** rng.uniform(2, 44)), rng.randint(2, 6)
        partition = make(ids, parts, rng.choice([None, rng.randint(2, 50)]))
        near = [edge + step for edge in (2**24, 2**31, 2**32) for step in range(-2, 5)]
        numbers = [n for n in [0, ids - 1, *near, *(rng.randrange(ids) for _ in range(20))] if n < ids]
        for array in (np.array(numbers), torch.tensor(numbers)):
            rows = list(zip(*(part.tolist() for part in partition.split(array)), strict=True))
            assert [rebuild(partition, row) for row in rows] == numbers


@pytest.mark.parametrize("make", PARTITIONS)
def test_small_partitions_are_distinct_by_exhaustion(make):
    for ids, parts in itertools.product(range(1, 130), range(2, 5)):
        assert len({tuple(make(ids, parts).split(number)) for number in range(ids)}) == ids


def test_a_compression_is_a_hard_budget_or_refused():
    rng, met = random.Random(0), 0
    for _ in range(400):
        ids, compression = int(10 ** rng.uniform(1, 10)), 10 ** rng.uniform(0, 3.5)
        options = {
            "kind": rng.choice(["qr", "qr", "hash"]),
            "combine": rng.choice(COMBINERS),
            "partition": rng.choice(["mixed_radix", "chinese_remainder"]),
            "parts": rng.choice([2, 3, 4]),
        }
        try:
            layout = plan(ids, rng.randrange(ids), compression=compression, **options)
        except QuorankError as error:
            assert "cannot be met" in str(error)
            continue
        met += 1
        assert sum(table.rows * table.dim for table in layout.tables) <= ids * 48 / compression
        assert options["kind"] == "hash" or math.prod(layout.partition.sizes) > ids
    assert met > 200


def test_the_limit_of_two_parts_is_twice_the_root():
    assert sum(plan(9999, compression=49.9).partition.sizes) == 200
    with pytest.raises(QuorankError, match=r"the most is 49\.99"):
        plan(9999, compression=50)
    assert plan(9999, compression=50, parts=3).compression >= 50


def test_auto_gives_frequent_ids_rows_of_their_own_and_unseen_ids_the_fallback():
    counts = np.array([0, *[50] * 100, *[2] * 4000, 0, 0])
    layout = plan(4100, frequent=100)
    row_map = RowMap(
        assign_rows(np.flatnonzero(counts), counts, layout.own_rows),
        layout.partition,
        {t.name: t.rows for t in layout.tables},
    )
    rows = row_map.rows(np.arange(len(counts)))
    own = rows["item__own"]
    assert layout.compression > 6
    assert all(np.count_nonzero(own == row) == 1 for row in own[1:101])
    assert len(set(zip(*(part[:4101] for part in rows.values()), strict=True))) == 4101
    assert all((part[-2:] == part[0]).all() for part in rows.values())


def test_auto_keeps_a_full_table_where_sharing_saves_nothing():
    assert len(plan(5000, frequent=4900).tables) == 1
    assert len(plan(1000).tables) == 1
    assert len(plan(1000, threshold=999).tables) == 3


def test_tables_have_settings_of_their_own():
    demands = [
        Demand("item", 10_000, 0),
        Demand("item_tags", 5000, 0, is_id=False),
        Demand("item_genre", 20, 0, is_id=False),
    ]
    settings = EmbeddingSettings(compression=8, tables={"item": {"kind": "hash", "placement": "sharded"}})
    item, tags, genre = layouts = plan_layouts(demands, 16, settings)
    assert (item.partition.sizes, tags.combine, genre.partition.sizes) == ((1250,), "product", (21,))
    assert [table.name for table in sharded_tables(layouts, settings, 2, can_shard=True)] == ["item"]
    with pytest.raises(QuorankError, match="did you mean item_tags"):
        plan_layouts(demands, 16, EmbeddingSettings(tables={"item_tag": {"kind": "full"}}))


def test_without_torchrec_auto_replicates_and_sharded_is_refused():
    layouts = [plan(10**7)]
    assert sharded_tables(layouts, EmbeddingSettings(), 2, can_shard=True)
    assert not sharded_tables(layouts, EmbeddingSettings(), 2, can_shard=False)
    with pytest.raises(QuorankError, match="pip install"):
        sharded_tables(layouts, EmbeddingSettings(placement="sharded"), 2, can_shard=False)


@pytest.mark.parametrize("budget", [10**6, 10**7, 10**8])
def test_a_memory_budget_is_kept_and_used(budget):
    demands = [
        Demand("item", 3_000_000, 400_000),
        Demand("user", 900_000, 1000),
        Demand("item_genre", 20, 0, is_id=False),
    ]
    used = sum(t.bytes for layout in plan_layouts(demands, 32, EmbeddingSettings(memory=budget)) for t in layout.tables)
    assert 0.9 * budget < used <= budget


def test_a_memory_budget_that_cannot_be_met_is_refused():
    with pytest.raises(QuorankError, match="need at least"):
        plan(10**6, memory="10KB")


@pytest.mark.parametrize("combine", COMBINERS)
def test_every_id_has_its_own_vector(combine):
    torch.manual_seed(0)
    embedding = QREmbedding(2000, 16, 4, combine=combine)
    vectors = embedding(torch.arange(2000))
    assert len(vectors.unique(dim=0)) == 2000
    assert (vectors < 0).any()
    assert sum(parameter.numel() for parameter in embedding.parameters()) <= 2000 * 16 / 4
    with pytest.raises(RuntimeError, match="outside"):
        embedding(torch.tensor([2000]))


def test_bags_multiply_per_id_and_then_pool():
    bag = QREmbeddingBag(1000, 8, 3.9, mode="sum")
    quotients, remainders = bag.embedding.weights
    assert len(remainders) == 4
    pooled = bag(torch.tensor([0, 5, 1, 4]), torch.tensor([0, 2, 4]))
    torch.testing.assert_close(pooled[0], quotients[0] * remainders[0] + quotients[1] * remainders[1])
    assert not torch.allclose(pooled[0], pooled[1])
    assert not pooled[2].any()


def test_a_row_starts_the_same_in_any_shard():
    table = Table("item", 10_001, 4)
    whole, shard = torch.empty(10_001, 4), torch.empty(5000, 4)
    initialise(whole, table, 0, seed=1)
    initialise(shard, table, 5001, seed=1)
    assert torch.equal(whole[5001:], shard)
    assert len(whole.unique(dim=0)) == len(whole)


@pytest.mark.parametrize("loops", [True, False])
def test_replicated_tables_follow_row_wise_adagrad(monkeypatch, loops):
    monkeypatch.setattr("quorank.data.devices.CPU_LOOPS", loops)
    rng = np.random.default_rng(0)
    expected, accumulator = rng.normal(size=(6, 4)), np.zeros(6)
    tables = Tables(ReplicatedTables({"t": torch.tensor(expected).float()}, eps=0.01))
    tables.set_learning_rate(0.1)
    for rows in ([0, 3], [3, 5, 1], []):
        gradient = rng.normal(size=(len(rows), 4))
        tables({"t": torch.tensor(rows, dtype=torch.int64)})["t"].backward(torch.tensor(gradient).float())
        tables.step()
        accumulator[rows] += (gradient**2).mean(1)
        expected[rows] -= 0.1 * gradient / (np.sqrt(accumulator[rows])[:, None] + 0.01)
    np.testing.assert_allclose(tables.state()["t.weight"], expected, atol=1e-6)


@pytest.mark.parametrize("bound", [50, 2**40])
def test_distinct_finds_what_numpy_does_and_refuses_a_row_outside_the_table(bound):
    values = np.random.default_rng(0).integers(0, bound, 300).repeat(2)
    found, inverse = distinct(values, bound)
    assert sorted(found) == np.unique(values).tolist()
    assert (found[inverse] == values).all()
    with pytest.raises(IndexError):
        distinct(np.array([bound]), bound)


def test_many_features_train_as_separate_tables_under_row_wise_adagrad_would():
    torch.manual_seed(0)
    sizes = [5, 3000, 40_000]
    features = QRFeatures(sizes, 8, compression=10, learning_rate=0.1)
    expected = [features.quotients.clone(), features.remainders.clone()]
    sums = [torch.zeros(len(table)) for table in expected]
    for _ in range(3):
        ids, target = torch.stack([torch.randint(n, (64,)) for n in sizes], 1), torch.randn(64, 3, 8)
        (features(ids) * target).sum().backward()
        features.step()
        tables = [table.requires_grad_() for table in expected]
        rows = ids // features.radices + features.first_rows[0], ids % features.radices + features.first_rows[1]
        gradients = torch.autograd.grad((tables[0][rows[0]] * tables[1][rows[1]] * target).sum(), tables)
        sums = [total + g.square().mean(1) for total, g in zip(sums, gradients, strict=True)]
        steps = [0.1 * g / (total.sqrt() + 1e-8)[:, None] for total, g in zip(sums, gradients, strict=True)]
        expected = [(table - step).detach() for table, step in zip(tables, steps, strict=True)]
    torch.testing.assert_close([features.quotients, features.remainders], expected)
    every_id = torch.arange(40_000)[:, None] % torch.tensor(sizes)
    assert len(features.eval()(every_id).flatten(0, 1).unique(dim=0)) == sum(sizes)
    with pytest.raises(RuntimeError, match="outside"):
        features(torch.tensor([[5, 0, 0]]))
