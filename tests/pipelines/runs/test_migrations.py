"""What an earlier release stored still opens whole. tests/released/store.py made the archive of format 2, and
store_chain.py that of format 3.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
from helpers import held_out_requests, last_state

from quorank.data.dataset import Dataset
from quorank.data.prepare.prepare import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.pipelines.compare import compare
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.rank import rank
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.runs.history import read_history
from quorank.pipelines.runs.run import Run
from quorank.pipelines.serving.export import export
from quorank.pipelines.settings import settings_from
from quorank.pipelines.train import train
from quorank.pipelines.tuning.tune import tune

RELEASED = Path(__file__).parents[2] / "released"
BRIEF = settings_from({"base.max_steps": 1, "adapter.max_epochs": 0, "wandb.mode": "disabled"})
INPUTS = {"events": "lists", "log": "lists", "table": "rows", "numeric": "rows", "study": "rows"}


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    shutil.unpack_archive(RELEASED / f"format-{getattr(request, 'param', 2)}.zip", tmp_path)
    for path in [*tmp_path.rglob("run.json"), *tmp_path.rglob("study.json")]:
        path.write_text(path.read_text().replace("/stored", str(tmp_path)))
    monkeypatch.chdir(tmp_path)


def assert_stored_scores(model, name):
    rank(model, f"inputs/{INPUTS[name]}.parquet", "scores.parquet", devices=1)
    now, then = (pq.read_table(path).to_pydict() for path in ("scores.parquet", f"{name}-scores.parquet"))
    for column, expected in then.items():
        if column.startswith("score"):
            np.testing.assert_allclose(now[column], expected, atol=1e-5, rtol=1e-7)
        else:
            assert now[column] == expected


def test_format_1_ranks_as_it_did_and_trains_on(tmp_path, monkeypatch):
    shutil.unpack_archive(RELEASED / "format-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    request = json.loads(Path("expected.json").read_text())
    scores = request.pop("scores")
    for model in ("model", export("run", "again")):
        assert Ranker.load(model).rank(**request).scores == pytest.approx(scores, abs=1e-5)
    assert train("data", "run", devices=1)["finished"]
    assert "adapted" in evaluate("run", devices=1).systems
    prepare(None, "later", PrepareSettings(append="data"))
    assert train("later", "next", BRIEF, 1, init="run")["finished"]


@pytest.mark.parametrize("name", ["events", "log", "table", "numeric"])
def test_an_export_and_its_run_give_the_stored_scores_and_metrics(stored, name):
    assert_stored_scores(f"{name}-model", name)
    assert_stored_scores(export(f"{name}-run", "again"), name)
    result = evaluate(f"{name}-run", devices=1)
    for system, metrics in json.loads(Path("metrics.json").read_text())[name].items():
        for metric, estimate in metrics.items():
            assert result.systems[system][metric].mean == pytest.approx(estimate["mean"], rel=1e-5, abs=1e-5)
    assert train(f"{name}-data", f"{name}-run", devices=1)["finished"]


def test_a_run_exports_to_onnx_with_the_inputs_and_scores_that_it_had(stored):
    inputs = {"history": [[3, 4]], "candidates": [[5, 6, 7]], "adapter": True, "user": [2]}
    inputs |= {"context_device": [[1]], "context_load": [[9]], "context_pages": [[1, 2]]}
    then, now = (
        onnxruntime.InferenceSession(Path(model, "model.onnx")).run(None, {n: np.array(v) for n, v in inputs.items()})
        for model in ("log-model", export("log-run", "again", onnx=True))
    )
    np.testing.assert_allclose(now, then, atol=1e-5)


@pytest.mark.parametrize(("name", "devices"), [("log", 2), ("table", 1)])
def test_a_half_finished_sharded_run_resumes_and_finishes(stored, name, devices):
    run = Path(f"{name}-stopped")
    stopped_at, before = Run.open(run).progress().total_steps, last_state(run)
    assert train(f"{name}-data", run, devices=devices)["finished"]
    assert [row["step"] for row in read_history(run)][: stopped_at + 1] == list(range(1, stopped_at + 2))
    assert any(tensor.any() for key, tensor in before.items() if key.startswith("adam.network.interaction."))
    assert export(run, "model").exists()


@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        ("events", "later-events", {}),
        ("log", "later-events", {"requests": "inputs/later-requests.parquet"}),
        ("table", "later-table", {}),
    ],
)
def test_data_takes_more_rows_and_trains_on(stored, name, file, options):
    report = prepare(f"inputs/{file}.parquet", "later", PrepareSettings(append=f"{name}-data", **options))
    added = pq.read_metadata(f"inputs/{file}.parquet").num_rows
    assert report.events == Dataset(Path(f"{name}-data")).manifest.report.events + added
    assert train("later", "next", BRIEF, 1, init=None if name == "table" else f"{name}-run")["finished"]


def test_data_that_is_appended_to_keeps_the_files_order_and_the_mixer(stored):
    prepare(None, "later", PrepareSettings(append="events-data"))
    earlier, later = Dataset(Path("events-data")), Dataset(Path("later"))
    for data in (earlier, later):
        assert (data.manifest.options["ties"], data.manifest.options["sampler"]) == ("file", "mixer")
        assert not data.schema.log.simultaneous
    assert held_out_requests(later) == held_out_requests(earlier)


def test_the_events_beside_logged_requests_still_train_a_base(stored):
    on_events = settings_from(
        {"base.train_on": "events", "base.max_steps": 2, "adapter.max_steps": 2, "wandb.mode": "disabled"}
    )
    assert train("log-data", "next", on_events, 1)["finished"]


def test_a_finished_study_opens_where_it_was_and_once_moved(stored):
    assert_stored_scores(export("study", "again"), "study")
    best = json.loads(Path("study/outcome.json").read_text())["best"]
    moved = Path("study").rename("moved")
    assert_stored_scores(export(moved, "once-more"), "study")
    assert evaluate(moved, devices=1, split="validation").systems["base"]["gauc"].mean == pytest.approx(best)


def test_a_half_finished_study_resumes_and_finishes(stored):
    outcome = tune("table-data", "study-stopped", 600, workers=0)
    assert sum(outcome.trials.values()) == 4 and "failed" not in outcome.trials
    assert export("study-stopped", "model").exists()


@pytest.mark.parametrize("stored", [3], indirect=True)
@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        ("events", "later-events", {}),
        ("log", "later-events", {"requests": "inputs/later-requests.parquet"}),
        ("table", "later-table", {}),
    ],
)
def test_a_run_of_format_3_is_updated_and_compared_with_its_export(stored, name, file, options):
    assert_stored_scores(f"{name}-model", name)
    assert_stored_scores(export(f"{name}-run", "again"), name)
    prepare(f"inputs/{file}.parquet", "later", PrepareSettings(append=f"{name}-data", **options))
    brief = settings_from({"base.max_steps": 1, "adapter.max_steps": 1, "wandb.mode": "disabled"})
    start = train("later", "next", brief, 1, init=f"{name}-run")["start"]["validation"]
    assert Run.open("next").manifest.start.update
    result = compare(f"{name}-model", "again", "later", split="validation")
    assert result.systems["old"]["gauc"].mean == pytest.approx(start["gauc"], abs=1e-4)
    assert result.old.bytes == result.new.bytes


@pytest.mark.parametrize("stored", [3], indirect=True)
def test_a_retraining_and_a_study_of_format_3_resume_and_go_on(stored):
    assert train("appended-data", "stopped", devices=1)["finished"]
    assert [row["step"] for row in read_history(Path("stopped"))] == list(range(1, 41))
    prepare(None, "later", PrepareSettings(append="appended-data"))
    assert train("later", "next", devices=1, init="stopped")["start"]["kept"]
    outcome = tune("table-data", "study-stopped", 600, workers=0)
    assert sum(outcome.trials.values()) == 3 and "failed" not in outcome.trials
