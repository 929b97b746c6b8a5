"""Appending data, starting from an earlier run, and the final refit."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import assert_same_state, held_out_requests, ids_of, prepared, sequences, small

from quorank.data.dataset import Dataset
from quorank.data.errors import QuorankError
from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.data.synthetic import write_synthetic_log
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.runs.checkpoints import read_state
from quorank.pipelines.runs.history import read_history
from quorank.pipelines.runs.run import Run
from quorank.pipelines.serving.export import export
from quorank.pipelines.settings import settings_from
from quorank.pipelines.train import train

QUICK = {"wandb.mode": "disabled", "trainer.threads": 1, "trainer.accelerator": "cpu"}


@pytest.fixture(scope="module")
def next_day(data, tmp_path_factory):
    """More events of old and new users, on old and new items, with a few of yesterday's rows again."""
    folder = tmp_path_factory.mktemp("next")
    today = pq.read_table(write_synthetic_log(folder, 500, 1800, seed=1)[0]).to_pydict()
    today["timestamp"] = [time + 10**8 for time in today["timestamp"]]
    today = pa.concat_tables([pa.table(today), pq.read_table(data.folder.parent / "log.parquet")[:50]])
    (folder / "today.csv").write_text(
        "\n".join(["userId,itemId,timestamp", *(",".join(map(str, r.values())) for r in today.to_pylist())])
    )
    (folder / "new.csv").write_text("item_id,categories\n" + "".join(f"{item},fresh\n" for item in range(1500, 1800)))
    prepare(folder / "today.csv", folder / "data", PrepareSettings(append=data.folder, items=str(folder / "new.csv")))
    return Dataset(folder / "data")


def test_appending_equals_preparing_everything_and_keeps_the_indices(data, next_day, tmp_path):
    both = pq.read_table(data.folder.parent / "log.parquet").to_pydict()
    for line in (next_day.folder.parent / "today.csv").read_text().splitlines()[1:]:
        for column, cell in zip(both.values(), line.split(","), strict=True):
            column.append(int(cell))
    assert sequences(next_day) == sequences(prepared(tmp_path, both))
    assert sum(next_day.manifest.report.dropped.values()) == 50
    for field in ("item", "user", "item_categories"):
        assert ids_of(data, field).items() < ids_of(next_day, field).items()
    old = np.arange(data.catalogue.features["item"].size)
    assert (
        data.catalogue.cells("item_categories", old).values == next_day.catalogue.cells("item_categories", old).values
    ).all()


@pytest.mark.parametrize("split", ["last", "time"])
def test_what_earlier_data_trained_on_is_never_held_out(data, tmp_path, split):
    prepare(None, tmp_path / "all", PrepareSettings(append=data.folder, split="none"))
    (tmp_path / "new.csv").write_text("user_id,item_id,timestamp\n0,1,1800000000\n")
    prepare(tmp_path / "new.csv", tmp_path / "next", PrepareSettings(append=tmp_path / "all", split=split))
    later = Dataset(tmp_path / "next")
    assert later.manifest.report.training_events == data.manifest.report.events
    assert [(r["user_id"], r["candidates"][0]) for r in held_out_requests(later)] == [("0", "1")]


def id_vectors(run, checkpoint):
    state, assignment = (
        read_state(run / "checkpoints" / checkpoint),
        torch.tensor(np.load(run / "rows" / "item.npy")).long(),
    )
    rows = [*Run.open(run).manifest.layouts[0].partition.split(assignment[:, 0]), assignment[:, 1]]
    return sum(
        state[f"tables.item__{name}.weight"][part]
        for name, part in zip(("quotient", "remainder", "own"), rows, strict=True)
    )


@pytest.mark.parametrize(("placement", "devices"), [("replicated", 1), ("sharded", 2)])
def test_known_ids_keep_their_vectors_and_new_ids_get_rows(data, run, next_day, tmp_path, placement, devices):
    still = {
        "base.max_steps": 1,
        "base.learning_rate": 1e-30,
        "base.table_learning_rate": 1e-30,
        "adapter.max_epochs": 0,
    }
    train(
        next_day.folder, tmp_path, settings_from(QUICK | still | {"embedding.placement": placement}), devices, init=run
    )
    before, after = id_vectors(run, Run.open(run).best_checkpoint().name), id_vectors(tmp_path, "base-000000001")
    known = np.flatnonzero(data.catalogue.counts("item"))
    assert torch.equal(after[known], before[known])
    trained = np.flatnonzero(next_day.catalogue.counts("item"))
    assert len(after[trained].unique(dim=0)) == len(trained) > len(known)
    assert Run.open(tmp_path).manifest.layouts[0].own_rows > Run.open(run).manifest.layouts[0].own_rows


def test_starting_from_an_earlier_run_begins_ahead(data, run, tmp_path):
    short = {"base.max_steps": 2, "adapter.max_epochs": 0}
    warm, cold = (train(data.folder, tmp_path / str(bool(init)), small(short), 1, init=init) for init in (run, None))
    assert warm["base"]["validation"]["gauc"] > cold["base"]["validation"]["gauc"] + 0.02


def test_only_the_adapter_is_retrained_on_new_candidate_lists(data, run, model, tmp_path):
    rows = [
        {
            "user_id": r["user_id"],
            "timestamp": 1_800_000_000 + place,
            "candidates": [*r["candidates"], "new"],
            "labels": [*r["labels"], 0],
        }
        for place, r in enumerate(held_out_requests(data))
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "lists.parquet")
    prepare(None, tmp_path / "data", PrepareSettings(append=data.folder, requests=str(tmp_path / "lists.parquet")))
    settings = settings_from(QUICK | {"base.max_epochs": 0, "adapter.max_epochs": 5})
    assert train(tmp_path / "data", tmp_path / "run", settings, 1, init=run)["adapter_helped"]
    old, new = Ranker.load(model), Ranker.load(export(tmp_path / "run", tmp_path / "model"))
    weights = [
        {n: t for n, t in r.scorer.models[0].named_state().items() if not n.startswith("adapter")} for r in (old, new)
    ]
    assert_same_state(*weights)
    request = ["1", "2", "3"], rows[0]["candidates"]
    assert new.rank(*request, adapter=False) == old.rank(*request, adapter=False) != new.rank(*request)


def test_a_refit_repeats_the_schedule_on_every_event(data, tmp_path):
    tuned = {"base.max_epochs": 4, "base.min_gain": 0.5, "base.patience": 9, "adapter.learning_rate": 0.01}
    # Slow tables keep validation rising, so that the best epoch comes after a drop in the rates.
    first = train(data.folder, tmp_path / "tuned", small(tuned | {"base.table_learning_rate": 0.01}), 1)
    report = prepare(None, tmp_path / "all", PrepareSettings(append=data.folder, split="none"))
    assert report.training_events == report.events == data.manifest.report.events

    with pytest.raises(QuorankError, match="--split none"):
        train(data.folder, tmp_path / "final", devices=1, refit=tmp_path / "tuned")
    with pytest.raises(QuorankError, match="no validation requests to stop by"):
        train(tmp_path / "all", tmp_path / "final", devices=1)
    final = train(tmp_path / "all", tmp_path / "final", devices=1, refit=tmp_path / "tuned")
    assert final["finished"] and final["adapter_helped"] == first["adapter_helped"]

    def rates(run):
        return [row["learning_rate"] for row in read_history(run) if row["stage"] == "base" and row["epoch"] % 1 == 0]

    best = Run.open(tmp_path / "tuned").progress().stages["base"]
    assert rates(tmp_path / "final") == rates(tmp_path / "tuned")[: best.best_step // best.steps_per_epoch]
    assert len(set(rates(tmp_path / "final"))) > 1
    assert Ranker.load(export(tmp_path / "final", tmp_path / "model")).rank([1], [2, 3]).scores[0] != 0


def test_a_start_that_cannot_keep_the_vectors_is_refused(data, run, tmp_path):
    with pytest.raises(QuorankError, match=r"model\.dim is 32.*without --init"):
        train(data.folder, tmp_path / "a", small({"model.dim": 32}), 1, init=run)
    with pytest.raises(QuorankError, match="prepare it with --append"):
        train(prepared(tmp_path, data.folder.parent / "log.parquet").folder, tmp_path / "b", small(), 1, init=run)


def test_a_refit_takes_no_other_length(data, run, tmp_path):
    prepare(None, tmp_path / "all", PrepareSettings(append=data.folder, split="none"))
    with pytest.raises(QuorankError, match=r"leave out base\.max_steps"):
        train(tmp_path / "all", tmp_path / "final", settings_from({"base.max_steps": 3}), refit=run)
