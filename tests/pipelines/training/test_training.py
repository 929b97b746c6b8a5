"""Training in one process: stages, resume, checkpoints and refusals."""

import json
import os
import pickle
import pkgutil
import shutil
import signal

import pytest
import torch
from helpers import assert_same_state, curve, last_state, prepared, small

from quorank.data.errors import QuorankError, TrainingFailed
from quorank.data.folders import checksum
from quorank.modules.registry import ENCODERS
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.runs.checkpoints import read_state
from quorank.pipelines.runs.history import read_history
from quorank.pipelines.runs.progress import CheckpointManifest, StageProgress, list_checkpoints
from quorank.pipelines.runs.run import Run
from quorank.pipelines.runs.status import status
from quorank.pipelines.runtime.lock import locked
from quorank.pipelines.settings import Settings, StageSettings, settings_from
from quorank.pipelines.train import train
from quorank.pipelines.training.module import StageModule
from quorank.slurm.signals import Interrupted

# High rates make validation stall, so that the schedule decays and early stopping counts.
LONG = {
    "base.max_epochs": 9,
    "base.max_steps": 100,
    "base.validate_every_steps": 10,
    "base.min_gain": 0.01,
    "base.patience": 20,
    "adapter.max_steps": 20,
    "adapter.patience": 20,
    "adapter.validate_every_steps": 5,
    "trainer.poll_steps": 1,
    "trainer.log_steps": 1,
}


@pytest.fixture(scope="module")
def straight(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight") / "run"
    train(data.folder, folder, small(LONG | {"checkpoint.every_steps": 7}), 1)
    return folder


def signal_at(monkeypatch, stage, step, number=signal.SIGUSR1):
    original = StageModule.on_train_batch_start

    def hook(self, *args):
        original(self, *args)
        if (self.stage, self.progress.step + 1) == (stage, step):
            os.kill(os.getpid(), number)

    monkeypatch.setattr(StageModule, "on_train_batch_start", hook)


def test_a_stopped_run_resumes_bit_for_bit(data, straight, tmp_path, monkeypatch):
    last_of_epoch = Run.open(straight).progress().stages["base"].steps_per_epoch
    stops = sorted([("base", 37), ("base", last_of_epoch), ("base", 70)])
    numbers = [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT] * 2
    for (stage, step), number in zip([*stops, ("adapter", 3), ("adapter", 15)], numbers, strict=False):
        signal_at(monkeypatch, stage, step, number)
        with pytest.raises(Interrupted):
            train(data.folder, tmp_path, small(LONG), 1)
        assert list_checkpoints(tmp_path / "checkpoints")[-1] == f"{stage}-{step:09d}"
        assert not json.loads((tmp_path / "metrics.json").read_text())["finished"]
        assert (status(tmp_path).state, status(tmp_path).stage, status(tmp_path).step) == ("stopped", stage, step)
    assert train(data.folder, tmp_path, Settings(), 1)["finished"]
    assert_same_state(last_state(tmp_path), last_state(straight))
    assert curve(tmp_path) == curve(straight)
    assert [row["loss"] for row in read_history(tmp_path)] == [row["loss"] for row in read_history(straight)]
    assert len({row["learning_rate"] for row in curve(straight)}) > 3


@pytest.mark.parametrize("during", ["training.callbacks.supervisor.validate", "runs.checkpoint_writer.checksum"])
def test_a_signal_during_a_validation_or_a_save_leaves_one_whole_checkpoint(
    data, straight, tmp_path, monkeypatch, during
):
    original = pkgutil.resolve_name(f"quorank.pipelines.{during}")
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            f"quorank.pipelines.{during}", lambda *args: os.kill(os.getpid(), signal.SIGUSR1) or original(*args)
        )
        train(data.folder, tmp_path, small(LONG), 1)
    assert Run.open(tmp_path).progress().total_steps == read_history(tmp_path)[-1]["step"] < 100
    assert not list((tmp_path / "checkpoints").glob(".*"))
    train(data.folder, tmp_path, small(LONG), 1)
    assert_same_state(last_state(tmp_path), last_state(straight))


def test_stage_two_redoes_a_base_whose_checkpoints_are_damaged(data, straight, tmp_path):
    train(data.folder, tmp_path, small(LONG), 1, stage="base")
    (Run.open(tmp_path).best_checkpoint() / "__0_0.distcp").write_bytes(b"torn")
    assert train(data.folder, tmp_path, small(LONG), 1, stage="adapter")["finished"]
    assert_same_state(last_state(tmp_path), last_state(straight))


def test_a_finished_run_is_left_alone(data, straight, capsys):
    before = {path: path.stat().st_mtime_ns for path in (straight / "checkpoints").rglob("*")}
    assert train(data.folder, straight, small(LONG), 1)["finished"]
    assert "already finished" in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in (straight / "checkpoints").rglob("*")} == before
    assert status(straight).state == "finished"


def test_the_best_and_the_last_few_checkpoints_are_kept(straight):
    names = list_checkpoints(straight / "checkpoints")
    progress = [CheckpointManifest.read(straight / "checkpoints" / name).progress for name in names[-2:]]
    assert set(names) == {*names[-2:], *(best for p in progress for best in p.best_checkpoints().values())}
    assert names[-1] == "adapter-000000020"


@pytest.mark.parametrize(
    ("which", "harm"),
    [
        ("best", "flipped byte"),
        *(("last", harm) for harm in ("flipped byte", "truncated", "missing file", "torn manifest")),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_an_earlier_one_used(data, straight, tmp_path, capsys, harm, which):
    run = shutil.copytree(straight, tmp_path / "run")
    victim = run / "checkpoints" / list_checkpoints(run / "checkpoints")[-1 if which == "last" else 0]
    shard = victim / "__0_0.distcp"
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    {
        "flipped byte": lambda: shard.write_bytes(content),
        "truncated": lambda: shard.write_bytes(content[:100]),
        "missing file": shard.unlink,
        "torn manifest": lambda: (victim / "checkpoint.json").write_text('{"form'),
    }[harm]()
    train(data.folder, run, small(LONG), 1)
    assert str(victim) in capsys.readouterr().err
    assert_same_state(last_state(run), last_state(straight))


def test_loading_never_unpickles_arbitrary_objects(straight, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = shutil.copytree(Run.open(straight).best_checkpoint(), tmp_path / "checkpoint")
    (path / ".metadata").write_bytes(pickle.dumps(Payload()))
    manifest = CheckpointManifest.read(path)
    manifest.files[".metadata"] = checksum(path / ".metadata")
    manifest.write(path)
    with pytest.raises(QuorankError, match="mkdir"):
        read_state(path)
    assert not (tmp_path / "ran").exists()


def test_checkpoints_are_written_by_elapsed_time(data, tmp_path):
    settings = {"checkpoint.every_minutes": 1e-6, "checkpoint.keep": 99, "base.max_steps": 25, "adapter.max_epochs": 0}
    train(data.folder, tmp_path, small(settings), 1)
    assert list_checkpoints(tmp_path / "checkpoints") == ["base-000000010", "base-000000020", "base-000000025"]


@pytest.mark.parametrize("change", [{"model.dim": 32}, {"seed": 1}, {"base.batch_size": 64}, {"base.max_steps": 200}])
def test_an_incompatible_setting_is_refused_by_name(data, straight, change):
    with pytest.raises(QuorankError, match=f"^{next(iter(change))} is"):
        train(data.folder, straight, small(LONG | change), 1)


def test_other_data_is_refused_and_moved_data_is_not(data, straight, tmp_path):
    other = prepared(tmp_path, data.folder.parent / "log.parquet")
    with pytest.raises(QuorankError, match="is not the data"):
        train(other.folder, straight, small(LONG), 1)
    run, moved = shutil.copytree(straight, tmp_path / "run"), shutil.copytree(data.folder, tmp_path / "moved")
    assert train(moved, run, small(LONG), 1)["finished"]
    assert Run.open(run).data.folder == moved


def test_two_jobs_cannot_write_one_run(data, tmp_path):
    with locked(tmp_path), pytest.raises(QuorankError, match=f"being trained by process {os.getpid()}"):
        train(data.folder, tmp_path, small(), 1)


def test_a_folder_of_other_files_is_not_written_to(data, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(QuorankError, match="holds other files"):
        train(data.folder, tmp_path, small(), 1)
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_a_nan_stops_training_and_is_never_saved(data, tmp_path):
    with pytest.raises(TrainingFailed, match="NaN"):
        train(data.folder, tmp_path, small({"base.learning_rate": 1e30, "checkpoint.every_steps": 1}), 1)
    for name in list_checkpoints(tmp_path / "checkpoints"):
        assert all(tensor.isfinite().all() for tensor in read_state(tmp_path / "checkpoints" / name).values())
    assert not Run.open(tmp_path).progress().best_checkpoints()


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("trainer.accumulate_grad_batches", 2, "raise base.batch_size"),
        ("trainer.gradient_clip_val", 1, "clipped"),
        ("trainer.precision", "16-mixed", "use bf16"),
    ],
)
def test_settings_that_fused_tables_would_bypass_are_refused(name, value, advice):
    with pytest.raises(QuorankError, match=advice):
        settings_from({name: value})


def test_early_stopping_decays_and_then_ends():
    progress, settings = StageProgress(max_steps=99), StageSettings(patience=2, min_gain=0.01)
    for step, gauc in enumerate([0.5, 0.49, 0.6, 0.605, 0.59], 1):
        assert not progress.finished
        progress.step = step
        progress.record({"gauc": gauc}, settings)
    assert (progress.finished, progress.best_step, progress.decays) == (True, 4, 3)


def test_an_adapter_that_does_not_help_is_left_out(data, tmp_path):
    metrics = train(data.folder, tmp_path, small({"adapter.learning_rate": 1, "adapter.max_epochs": 1}), 1)
    assert json.loads((tmp_path / "metrics.json").read_text())["adapter_helped"] is metrics["adapter_helped"] is False
    assert Run.open(tmp_path).best_checkpoint().name.startswith("base")
    assert "adapted" not in evaluate(tmp_path, devices=1).systems


def test_the_stages_can_run_apart(data, straight, tmp_path):
    with pytest.raises(QuorankError, match="needs a finished base"):
        train(data.folder, tmp_path, small(LONG), 1, stage="adapter")
    assert not train(data.folder, tmp_path, small(LONG), 1, stage="base")["finished"]
    assert train(data.folder, tmp_path, small(LONG), 1, stage="adapter")["finished"]
    assert_same_state(last_state(tmp_path), last_state(straight))


@pytest.mark.parametrize("schedule", ["finetune", "joint"])
def test_the_other_schedules_train_the_base_too(data, tmp_path, schedule):
    metrics = train(data.folder, tmp_path, small({"adapter.schedule": schedule, "base.max_steps": 10}), 1)
    assert ("base" in metrics) == (schedule == "finetune")
    state = last_state(tmp_path)
    assert state["adam.network.encoder.out.weight.exp_avg"].any() and state["adapter.film.0.2.weight"].any()
    if schedule == "finetune":
        base = read_state(tmp_path / "checkpoints" / metrics["base"]["checkpoint"])
        assert not torch.equal(base["tables.item__quotient.weight"], state["tables.item__quotient.weight"])
        result = evaluate(tmp_path, devices=1, split="validation")
        assert result.systems["base"]["gauc"].mean == pytest.approx(metrics["base"]["validation"]["gauc"])


VARIANTS = [
    *({"model.encoder": name} for name in [*ENCODERS, "examples.own_encoder:DecayedMean"]),
    *({"embedding.combine": name} for name in ("product", "concat", "features", "path")),
    {"embedding.partition": "chinese_remainder", "embedding.parts": 3, "embedding.compression": 4},
    {"embedding.kind": "hash", "embedding.compression": 4},
    # With no popularity and no dot product, it only begins to learn in its second epoch.
    {"embedding.kind": "full", "model.features": False, "model.head": "mlp", "model.loss": "bce", "base.max_epochs": 4},
    {"trainer.precision": "bf16", "embedding.placement": "sharded"},
]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: ",".join(map(str, variant.values())))
def test_every_variant_learns_in_both_stages(data, tmp_path, variant):
    metrics = train(data.folder, tmp_path, small(variant | {"adapter.max_steps": 3, "trainer.log_steps": 10}), 1)
    losses = [row["loss"] for row in read_history(tmp_path) if row["stage"] == "base"]
    assert losses[-1] < 0.93 * losses[0]
    assert metrics["base"]["validation"]["gauc"] > 0.55
    assert last_state(tmp_path)["adapter.patches.weight2.slots"].any()


def test_profile_writes_a_trace_of_each_stage(data, tmp_path):
    train(data.folder, tmp_path / "run", small({"base.max_steps": 18, "adapter.max_steps": 8}), 1, profile=True)
    for stage, steps in (("base", 10), ("adapter", 3)):
        events = json.loads((tmp_path / "run" / "profile" / f"{stage}-rank0.json").read_text())["traceEvents"]
        assert sum(event["name"].startswith("Optimizer.step") for event in events) == steps
