"""What makes a step fit for a GPU, checked without one."""

import numpy as np
import pytest
import torch
from helpers import NO_NOISE, assert_same_state, last_state, prepared, small
from torch._dynamo.utils import counters

from quorank.data import collate
from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.data.shapes import FixedShapes
from quorank.data.synthetic import write_synthetic_traffic
from quorank.modules.registry import ENCODERS
from quorank.pipelines.runs.building import add_adapter, build_model
from quorank.pipelines.runs.planning import plan_run
from quorank.pipelines.runtime.launch import launch
from quorank.pipelines.runtime.world import World
from quorank.pipelines.settings import TrainerSettings, settings_from, values_of
from quorank.pipelines.train import train
from quorank.pipelines.training import compiled
from quorank.pipelines.training.feed import Feed
from quorank.pipelines.training.module import StageModule
from quorank.slurm.environment import Place

BRIEF = NO_NOISE | {"base.max_steps": 6, "adapter.max_steps": 6, "data.workers": 0}
CATALOGUE = {"data.shared_negatives": 64, "embedding.order": "arbitrary"}
CASES = {
    **{name: ("log", {"model.encoder": name}) for name in ENCODERS},
    "catalogue": ("log", CATALOGUE),
    "dsn on a log": ("log", {"model.interaction": "dsn"}),
    "features of every scope": ("rich", {}),
    "logged requests": ("traffic", {}),
    "a wide table": ("table", {}),
}
OF_LOGS = (
    "data.max_history",
    "data.negatives",
    "data.shared_negatives",
    "model.dim",
    "model.hidden",
    "model.head_hidden",
)


@pytest.fixture(scope="module")
def sets(data, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("step"), np.random.default_rng(0)
    events, shown = write_synthetic_traffic(folder / "traffic", 60, 90)
    options = PrepareSettings(requests=str(shown), group="request_id", label="clicked", position="position")
    prepare(events, folder / "traffic" / "data", options)
    item, tags = rng.integers(0, 200, 1500), lambda n: ["|".join("abcde"[: 1 + own % 4]) for own in n]
    log = {"user_id": rng.integers(0, 80, 1500), "item_id": item, "timestamp": np.arange(1500)}
    log |= {"categories": tags(item), "kind": tags(rng.integers(0, 9, 1500)), "price": rng.random(1500)}
    rich = prepared(folder / "rich", log, event_features=("kind:multi",), context=("price",))
    rows = {"list": np.arange(900) // 3, "a": rng.integers(0, 9, 900), "x": rng.random(900)}
    rows |= {"tags": tags(rng.integers(0, 9, 900)), "label": rng.integers(0, 2, 900)}
    table = prepared(folder / "table", rows, label="label", group="list")
    return {"log": data.folder, "traffic": folder / "traffic" / "data", "rich": rich.folder, "table": table.folder}


def settings_of(kind, overrides):
    settings = small(BRIEF | overrides)
    if kind != "table":
        return settings
    given = values_of(settings, only_given=True)
    return settings_from({name: value for name, value in given.items() if not name.startswith(("model.", *OF_LOGS))})


def parts_of(sets, folder, name, stage, device, overrides):
    kind, own = CASES[name]
    run = plan_run(sets[kind], folder, settings_of(kind, own | overrides))
    run.write()
    world = World(Place(), torch.device(device), None, None)
    model = build_model(run, world)
    if stage == "adapter":
        add_adapter(model, run)
    return run, world, model


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {
        name: p.grad.to_dense()
        for name, p in model.named_parameters()
        if p.grad is not None and p.grad.to_dense().any()
    }


@pytest.mark.parametrize("stage", ["base", "adapter"])
@pytest.mark.parametrize("name", CASES)
def test_a_gpus_operations_at_fixed_shapes_give_a_cpus_loss_and_gradients(sets, tmp_path, monkeypatch, name, stage):
    run, world, model = parts_of(sets, tmp_path / "cpu", name, stage, "cpu", {})
    with torch.no_grad():
        for parameter in model.eval().parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    feed = Feed(run, world, stage, model)
    losses = [model.summed_loss(feed.make(step).batch) for step in (9, 10)]
    expected = [(loss.detach(), gradients(model, loss)) for loss in losses]

    monkeypatch.setattr("quorank.data.devices.CPU_LOOPS", False)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    run, world, _ = parts_of(sets, tmp_path / "fixed", name, stage, "cpu", {"trainer.compile": True})
    feed, dense = Feed(run, world, stage, model), compiled.CompiledLoss(model, world.device)
    for step, (loss, gradient) in zip((9, 10), expected, strict=True):
        batch = feed.make(step).batch
        assert len(batch.buckets) == run.spec.schema.has_history and not batch.mask[-1].any()
        padded = dense(model.tables.look_up(batch.lookups), batch)
        torch.testing.assert_close(padded.detach(), loss, rtol=1e-5, atol=0)
        torch.testing.assert_close(gradients(model, padded), gradient, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_a_whole_step_runs_on_a_device_that_has_no_values(sets, tmp_path, monkeypatch, name):
    """The meta device refuses to be mixed with the CPU, or to be read. Only the counts are lent to it."""
    stage, counts, read = "base" if name in ("catalogue", *list(ENCODERS)[::2]) else "adapter", [], collate.read_counts
    monkeypatch.setattr("quorank.data.devices.CPU_LOOPS", False)
    monkeypatch.setattr(
        "quorank.data.sampling.lists.ListSampler._calibrate", lambda self, _: setattr(self, "_tries", 20)
    )
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(collate, "read_counts", lambda own: counts.append(read(own)) or counts[-1])
    run, world, model = parts_of(sets, tmp_path / "cpu", name, stage, "cpu", {"trainer.compile": True})
    feed = Feed(run, world, stage, model)
    before = len(counts)
    feed.make(9)
    assert len(counts) - before == 2

    monkeypatch.setattr(collate, "read_counts", lambda own: counts.pop(0))
    run, world, model = parts_of(sets, tmp_path / "meta", name, stage, "meta", {"trainer.compile": True})
    module, step = StageModule(model, stage, run, None, world), Feed(run, world, stage, model).make(9)
    loss = module.training_step(step)
    loss.backward()
    module.on_after_backward()
    assert loss.is_meta and not counts


def test_a_sharded_step_has_two_synchronisations_and_three_all_to_alls(data, tmp_path):
    """The shards are read and updated by FBGEMM's kernels, as on a GPU, and must train what a lone CPU does."""
    cases = [
        {"embedding.placement": "sharded", "embedding.combine": "concat", "model.encoder": "shan"},
        {"embedding.tables.item.placement": "sharded", "adapter.max_epochs": 0} | CATALOGUE,
        {"embedding.placement": "replicated", "adapter.max_epochs": 0},
    ]
    folders = [tmp_path / str(number) for number in range(len(cases))]
    for folder, case in zip(folders, cases, strict=True):
        plan_run(data.folder, folder, small(BRIEF | case)).write()
    counts = launch("counting:count_steps", (folders,), 2, TrainerSettings(threads=1, accelerator="cpu"))
    for own, all_to_alls in zip(counts, (3, 2, 3, 1), strict=True):
        assert own == {"synchronisations": 2, "alltoall_base_": all_to_alls, "allgather_": 1, "allreduce_": 1}
    for folder, case in zip(folders, cases, strict=True):
        alone = {name: value for name, value in case.items() if not name.endswith("placement")}
        train(data.folder, lone := folder.with_suffix(".alone"), small(BRIEF | alone), 1)
        assert_same_state(last_state(folder), last_state(lone), 1e-5)


@pytest.fixture
def graphs(monkeypatch):
    """Dynamo captures graphs as it would for a GPU, and they are counted and run as they are."""
    captured, compile_with = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile_with(f, **options, backend=lambda g, _: captured.append(g) or g)
    )
    torch.compiler.reset()
    counters.clear()
    yield captured
    torch.compiler.reset()


@pytest.mark.parametrize("name", CASES)
def test_the_dense_part_is_one_graph(sets, tmp_path, graphs, name):
    stage = "base" if name in ("catalogue", *list(ENCODERS)[1::2]) else "adapter"
    run, world, model = parts_of(sets, tmp_path, name, stage, "cpu", {"trainer.compile": True, "model.dropout": 0.2})
    StageModule(model, stage, run, None, world).training_step(Feed(run, world, stage, model).make(0))
    assert len(graphs) == 1 and not counters["graph_break"]


@pytest.mark.parametrize("name", ["catalogue", "logged requests"])
def test_a_whole_run_compiles_a_few_times_and_trains_the_same_weights(sets, tmp_path, graphs, name):
    kind, own = CASES[name]
    whole = own | {"base.max_steps": 50, "adapter.max_steps": 20, "data.workers": 1}
    for folder, compiles in (("eager", False), ("compiled", True)):
        train(sets[kind], tmp_path / folder, small(BRIEF | whole | {"trainer.compile": compiles}), 1)
    assert 2 <= len(graphs) <= 8 and not counters["graph_break"]
    assert_same_state(last_state(tmp_path / "eager"), last_state(tmp_path / "compiled"), 1e-3)


def test_one_long_list_widens_its_batch_and_lengthens_nothing_else(sets, tmp_path):
    run, world, model = parts_of(sets, tmp_path, "gru4rec", "base", "cpu", {})
    batch = (feed := Feed(run, world, "base", model)).make(0).batch
    shapes, wide = FixedShapes(feed._collator.fields, {}, [batch]), {}
    for name in ("candidates", "mask", "labels"):
        wide[name] = torch.nn.functional.pad(getattr(batch, name), (0, 500))
    usual, padded = shapes(batch), shapes(batch._replace(**wide))
    assert len(padded.mask) == len(usual.mask) and 508 <= padded.mask.shape[1] < 4 * 508
    assert (padded.items.shape, padded.buckets[0].items.shape) == (usual.items.shape, usual.buckets[0].items.shape)


def test_a_batch_is_the_same_while_another_thread_compiles(sets, tmp_path, monkeypatch):
    run, world, model = parts_of(sets, tmp_path, "catalogue", "base", "cpu", {})
    before = (feed := Feed(run, world, "base", model)).make(0).batch
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert torch.equal(feed.make(0).batch.items, before.items)
