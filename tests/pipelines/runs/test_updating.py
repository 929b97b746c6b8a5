"""Daily updates: `train --init` on appended data, for each kind of data."""

import os
import shutil
import signal

import numpy as np
import pytest
from helpers import SMALL, assert_same_state, last_state, prepared

from quorank.data.dataset import Dataset
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.runs.history import read_history
from quorank.pipelines.runs.run import Run
from quorank.pipelines.serving.export import export
from quorank.pipelines.settings import settings_from
from quorank.pipelines.table_ranker import TableRanker
from quorank.pipelines.train import train
from quorank.pipelines.training import stages
from quorank.pipelines.training.module import StageModule
from quorank.slurm.signals import Interrupted

QUIET = {"wandb.mode": "disabled", "trainer.threads": 1, "trainer.accelerator": "cpu", "trainer.poll_steps": 1}
FIRST = {
    "catalogue": {name: value for name, value in SMALL.items() if name != "embedding.own_events"}
    | {"data.shared_negatives": 64, "embedding.compression": 2, "base.learning_rate": 0.02, "base.max_epochs": 4},
    "requests": {"model.dim": 16, "data.max_history": 4, "data.hide_rare": 0, "base.table_learning_rate": 0.1}
    | {"base.batch_size": 64, "base.max_epochs": 2, "adapter.batch_size": 128, "adapter.max_epochs": 1},
    "table": {"base.batch_size": 128, "base.max_epochs": 3, "embedding.threshold": 20, "embedding.own_events": 30},
}
RUINOUS = {"base.learning_rate": 1.0, "base.table_learning_rate": 30.0, "base.max_steps": 3}
RUINOUS |= {"adapter.learning_rate": 1e-30, "adapter.max_steps": 1}
FAILING_ADAPTER = {"base.max_steps": 4, "adapter.max_steps": 2, "adapter.learning_rate": 1.0}


def day_of(kind, folder, day, **options):
    """Day d brings the items 40 d to 40 d + 39. The even ones are chosen, and the odd ones hardly ever."""
    rng, size = np.random.default_rng(day), 1500 if day else 3000
    items = 40 * day + (7 * np.arange(size) + rng.integers(0, 3, size)) % 40
    items = np.where(rng.random(size) < 0.3, rng.integers(0, 40, size), items)
    label = ((items % 2 == 0) ^ (rng.random(size) < 0.05)) * 1
    times = 10_000 * day + np.arange(size)
    if kind == "table":
        rows = {"shop": [f"s{item}" for item in items], "price": rng.random(size), "label": label}
        return prepared(folder, rows, label="label", **options)
    if kind == "catalogue":
        items = np.where(rng.random(size) < 0.9, items // 2 * 2, items)
        if not day:  # Codes pay only in a larger table.
            items[::5] = 1000 + np.arange(size // 5)
        return prepared(
            folder, {"user_id": rng.integers(0, 300, size), "item_id": items, "timestamp": times}, **options
        )
    request = np.arange(size) // 3
    rows = {"user_id": request * 7 % 200, "item_id": items, "timestamp": times[3 * request], "label": label}
    return prepared(folder, rows | {"request": request}, requests=folder / "log.parquet", group="request", **options)


def scores_of(kind, run, items, log=None):
    """The `log` brings an older export's history statistics up to date."""
    shutil.rmtree(run.parent / "model", ignore_errors=True)
    model = export(run, run.parent / "model")
    if kind == "table":
        return np.array(TableRanker.load(model).score([{"shop": f"s{item}", "price": 0.5} for item in items]))
    if kind == "catalogue":
        return np.array(Ranker.load(model).rank([2, 4], list(items)).scores)
    return np.array(Ranker.load(model, log=log).rank(None if log else [], list(items), "new", time=11_499).scores)


def updated(data, out, init, devices=1, **more):
    return train(data.folder, out, settings_from(QUIET | more), devices, init=init)


@pytest.fixture(scope="module", params=list(FIRST))
def days(request, tmp_path_factory):
    """A first run, whose data is gone, and the data of the next day."""
    kind, folder = request.param, tmp_path_factory.mktemp("days")
    first = day_of(kind, folder / "0", 0)
    train(first.folder, folder / "run", settings_from(FIRST[kind] | QUIET), 1)
    second = day_of(kind, folder / "1", 1, append=first.folder)
    scores = scores_of(kind, folder / "run", range(80), folder / "1" / "log.parquet")
    shutil.rmtree(first.folder)
    return kind, folder / "run", scores, second


@pytest.fixture(scope="module")
def update(days):
    _, run, _, data = days
    return run.parent / "update", updated(
        data, run.parent / "update", run, **{"base.max_epochs": 4, "adapter.max_steps": 4}
    )


def test_an_update_learns_the_new_ids_from_the_new_rows_and_some_old_ones(days, update):
    (kind, _, before, data), (run, metrics) = days, update
    scores = scores_of(kind, run, range(80))
    assert not metrics["start"]["kept"] and (before[40::2, None] > before[41::2]).mean() < 0.7
    for own in (scores[:40], scores[40:]):
        assert (own[::2, None] > own[1::2]).mean() > 0.85
    opened = Run.open(run)
    split = opened.split_of("base")
    new = data.targets_after(split, 0).sum()
    assert opened.progress().stages["base"].steps_per_epoch == -(-round(1.5 * new) // opened.batch_size("base"))
    assert 1.5 * new < data.manifest.report.requests[split]
    assert (metrics["compression"].get("item", 0) > 1.5) == (kind == "catalogue")
    assert bool(opened.manifest.layouts[0].codes) == (kind == "catalogue")


def test_the_start_wins_over_a_ruinous_update_and_what_it_missed_stays_new(days, tmp_path):
    kind, run, before, data = days
    shutil.copytree(run, tmp_path / "first")
    assert updated(data, tmp_path / "second", tmp_path / "first", **RUINOUS)["start"]["kept"]
    shutil.rmtree(tmp_path / "first")
    kept = scores_of(kind, tmp_path / "second", range(80), data.folder.parent / "log.parquet")
    np.testing.assert_allclose(kept, before, atol=1e-4)

    same = prepared(tmp_path / "same", None, append=data.folder)
    updated(
        same, tmp_path / "third", tmp_path / "second", **{"base.max_epochs": 4, "adapter.max_epochs": 0} | sane(run)
    )
    scores = scores_of(kind, tmp_path / "third", range(40, 80))
    assert Run.open(tmp_path / "third").manifest.start.update and (scores[::2, None] > scores[1::2]).mean() > 0.85


def sane(run):
    base = Run.open(run).settings.base
    return {"base.learning_rate": base.learning_rate, "base.table_learning_rate": base.table_learning_rate}


def test_with_nothing_new_no_step_is_taken(days, update, tmp_path, monkeypatch):
    kind, _, _, data = days
    monkeypatch.setattr(StageModule, "training_step", None)
    metrics = updated(
        day_of(kind, tmp_path, 1, append=data.folder, overlap="drop" if kind == "table" else "auto"),
        tmp_path / "run",
        update[0],
    )
    assert metrics["finished"] and metrics["start"]["kept"] and metrics["compression"] == update[1]["compression"]
    assert (scores_of(kind, tmp_path / "run", range(80)) == scores_of(kind, update[0], range(80))).all()


def test_the_earlier_adapter_can_win_on_a_better_base(data, run, tmp_path):
    metrics = updated(data, tmp_path, run, **FAILING_ADAPTER | {"base.max_steps": 30})
    assert metrics["adapter"]["checkpoint"] == "adapter-000000000" and not metrics["start"]["kept"]
    assert metrics["adapter"]["validation"]["gauc"] > metrics["start"]["validation"]["gauc"]


def test_a_better_base_whose_adapter_fails_gives_way_to_the_whole_start(data, run, model, tmp_path):
    metrics = updated(data, tmp_path / "run", run, **FAILING_ADAPTER | {"adapter.schedule": "finetune"})
    assert read_history(tmp_path / "run")[0]["validation/gauc"] > metrics["base"]["validation"]["gauc"]
    assert Run.open(tmp_path / "run").progress().start.restored and metrics["start"]["kept"]
    assert metrics["adapter"]["validation"] == Run.open(run).progress().stages["adapter"].best
    old, new, request = (
        Ranker.load(model),
        Ranker.load(export(tmp_path / "run", tmp_path / "model")),
        ([1, 2], [3, 4, 5]),
    )
    assert all(old.rank(*request, adapter=adapts) == new.rank(*request, adapter=adapts) for adapts in (True, False))


@pytest.mark.parametrize("days", ["catalogue"], indirect=True)
def test_an_update_resumes_bit_for_bit_and_soon_needs_no_earlier_run(days, update, tmp_path, monkeypatch):
    _, run, _, data = days
    shutil.copytree(run, tmp_path / "first")
    original, go_on = StageModule.on_train_batch_start, stages.go_on

    def stopping(self, *args):
        original(self, *args)
        if (self.stage, self.progress.step) in {("base", 3), ("adapter", 1)}:
            os.kill(os.getpid(), signal.SIGUSR1)

    def failing(*args):
        monkeypatch.setattr(stages, "go_on", go_on)
        raise Interrupted("before the first step")

    monkeypatch.setattr(StageModule, "on_train_batch_start", stopping)
    monkeypatch.setattr(stages, "go_on", failing)
    given = {"base.max_epochs": 4, "adapter.max_steps": 4}
    for attempt in range(3):
        with pytest.raises(Interrupted):
            updated(data, tmp_path / "run", tmp_path / "first", **given)
        if attempt == 1:
            shutil.rmtree(tmp_path / "first")
    assert updated(data, tmp_path / "run", tmp_path / "first", **given) == update[1]
    assert_same_state(last_state(tmp_path / "run"), last_state(update[0]))


@pytest.mark.parametrize("days", ["table"], indirect=True)
def test_an_update_can_be_refitted(days, update, tmp_path):
    whole = prepared(tmp_path, None, append=days[3].folder, split="none")
    metrics = train(whole.folder, tmp_path / "final", devices=1, refit=update[0])
    assert Run.open(tmp_path / "final").manifest.start.update and not metrics["start"]["kept"]
    assert Dataset(whole.folder).manifest.report.requests["train"] == 4500
