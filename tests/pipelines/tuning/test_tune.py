"""Studies: what they try, what they keep, and how they survive."""

import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import (
    SMALL,
    assert_same_state,
    held_out_requests,
    last_state,
    prepared,
    ranks_of,
    small,
    start,
    wait_until,
)
from optuna.trial import TrialState
from table_helpers import mixed, table_of, without

from quorank.data.dataset import FINAL, TEST, TRAIN, VALIDATION, Dataset
from quorank.data.errors import QuorankError, TrainingFailed
from quorank.data.features.store import ColumnStore
from quorank.data.prepare.prepare import prepare, prepare_fold
from quorank.data.prepare.settings import PrepareSettings
from quorank.data.synthetic import write_synthetic_log
from quorank.pipelines.evaluation.evaluate import evaluate
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.runs import defaults
from quorank.pipelines.runs.history import read_history
from quorank.pipelines.runs.run import Run
from quorank.pipelines.runs.status import status
from quorank.pipelines.runtime.launch import launch
from quorank.pipelines.runtime.lock import file_lock, lock_holder
from quorank.pipelines.serving.export import export
from quorank.pipelines.settings import checked, load_settings, settings_from
from quorank.pipelines.train import train
from quorank.pipelines.tuning import trials
from quorank.pipelines.tuning.outcome import LeftToAnother, Outcome
from quorank.pipelines.tuning.settings import STRATEGIES, SearchSettings
from quorank.pipelines.tuning.strategies.base import Proposal, Strategy, best_trial
from quorank.pipelines.tuning.study import Clock, StudyManifest, plan_study
from quorank.pipelines.tuning.trial_store import TrialStore
from quorank.pipelines.tuning.tune import tune

QUICK = {"wandb.mode": "disabled", "trainer.accelerator": "cpu", "trainer.threads": 1, "base.batch_size": 256}
BRIEF = QUICK | {"base.max_epochs": 3}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return table_of(tmp_path_factory.mktemp("table"), without(mixed(), "request", "amount"))


def study(data, out, settings=BRIEF, budget=600, **search):
    outcome = tune(
        data.folder, out, budget, SearchSettings(**{"trust_best": True} | search), settings_from(settings), workers=0
    )
    return outcome, trials_of(out)


def trials_of(folder, stage="base"):
    return TrialStore(folder, StudyManifest.read(folder), stage).trials()


def test_a_study_begins_with_the_defaults_and_leaves_a_config_that_repeats_its_winner(table, tmp_path, monkeypatch):
    read, read_block = [], Dataset.read_block
    monkeypatch.setattr(Dataset, "read_block", lambda *args: read.append(args[1]) or read_block(*args))
    outcome, tried = study(table, tmp_path / "study", max_trials=6)
    winner = Run.open(tmp_path / "study").manifest.refit
    assert set(read[read.index("test") :]) == {"test"}
    default = train(table.folder, tmp_path / "default", settings_from(BRIEF), 1)["base"]["validation"]["auc"]
    assert tried[0].value == outcome.defaults == default <= outcome.best and len(tried) == 6
    train(table.folder, tmp_path / "again", load_settings(tmp_path / "study" / "best.yaml"), 1)
    assert_same_state(last_state(tmp_path / "again"), last_state(winner))
    assert evaluate(tmp_path / "study", devices=1) == outcome.test
    assert (export(tmp_path / "study", tmp_path / "model") / "model.json").exists()
    assert len(list((tmp_path / "study").glob("trials/*/*/checkpoints"))) == 1
    assert all(word in (tmp_path / "study" / "report.html").read_text() for word in ("Importance", "against size"))
    assert study(table, tmp_path / "study")[0] == outcome
    with pytest.raises(QuorankError, match="strategy is grid"):
        study(table, tmp_path / "study", strategy="grid")

    _, warm = study(table, tmp_path / "warm", max_trials=2, warm_start=(tmp_path,))
    assert warm[1].params == outcome.chosen


def test_the_winner_trains_again_with_the_validation_rows_and_no_test_row(table, tmp_path):
    outcome, _ = study(table, tmp_path / "study", max_trials=1)
    final, before = Run.open(tmp_path / "study"), ColumnStore(table.folder).read("split")
    assert (
        outcome.refitted
        and (ColumnStore(final.data.folder).read("split") == np.where(before == TEST, TEST, TRAIN)).all()
    )
    assert final.progress().stages["base"].step > Run.open(final.manifest.refit).progress().stages["base"].best_step
    assert status(tmp_path / "study").step == final.progress().total_steps
    kept, _ = study(table, tmp_path / "kept", max_trials=1, no_refit=True)
    assert not kept.refitted and Run.open(tmp_path / "kept").data.folder == table.folder
    assert kept.test.requests == outcome.test.requests and kept.test != outcome.test


@pytest.mark.parametrize("split", ["last", "time"])
def test_the_final_fold_of_a_log_keeps_the_test_requests(tmp_path, split):
    data = prepared(tmp_path, write_synthetic_log(tmp_path, 300, 200)[0], split=split)
    prepare_fold(data, tmp_path / "final", FINAL)
    before, after = (np.asarray(pq.read_table(f / "log.parquet")["split"]) for f in (data.folder, tmp_path / "final"))
    assert (before == VALIDATION).any() and (after == np.where(before == TEST, TEST, TRAIN)).all()
    assert held_out_requests(Dataset(tmp_path / "final")) == held_out_requests(data)


def test_a_final_training_that_runs_out_of_time_leaves_the_winning_trial(table, tmp_path, monkeypatch):
    elapsed = Clock.elapsed
    monkeypatch.setattr(Clock, "elapsed", lambda self: elapsed(self) + 700 * (tmp_path / "run").exists())
    outcome, _ = study(table, tmp_path, max_trials=1)
    assert not outcome.refitted
    assert_same_state(last_state(tmp_path / "run"), last_state(tmp_path / "trials/base-0000/fold-0"))


def test_a_final_training_that_fails_costs_no_study(table, tmp_path, monkeypatch):
    monkeypatch.setattr("quorank.pipelines.tuning.winner.prepare_fold", lambda *_: 1 / 0)
    outcome, _ = study(table, tmp_path, max_trials=2)
    assert outcome.test and not outcome.refitted and "ZeroDivision" in (tmp_path / "not-refitted.txt").read_text()


def test_a_moved_study_exports_validates_and_lends_its_weights(table, tmp_path):
    outcome, _ = study(table, tmp_path / "study", max_trials=1)
    moved = (tmp_path / "study").rename(tmp_path / "moved")
    assert evaluate(moved, devices=1) == outcome.test and export(moved, tmp_path / "model").exists()
    assert evaluate(moved, devices=1, split="validation").systems["base"]["auc"].mean == outcome.best
    for _ in range(2):
        kept = train(table.folder, tmp_path / "next", settings_from(QUICK | {"base.max_epochs": 0}), 1, init=moved)
        assert kept["base"]["validation"]["auc"] == outcome.best


def test_a_task_of_an_array_does_not_wait_for_the_final_training(table, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    with file_lock(tmp_path / ".finish"), pytest.raises(LeftToAnother):
        study(table, tmp_path, max_trials=1)
    with pytest.raises(QuorankError, match="not finished"):
        Run.open(tmp_path)
    assert study(table, tmp_path)[0].refitted


@pytest.mark.parametrize(("default", "wins"), [(0.06, False), (1e-6, True)])
def test_a_lead_within_chance_leaves_the_defaults(table, tmp_path, monkeypatch, default, wins):
    monkeypatch.setitem(defaults._TABLE_RATES["base"], "table_learning_rate", default)
    fixed = BRIEF | {"table.model": "linear", "table.l2": 3, "embedding.damping": 1, "base.learning_rate": 0.001}
    (space := tmp_path / "space.yaml").write_text("base.table_learning_rate: [0.05, 0.075, 0.1]")
    outcome, tried = study(
        table, tmp_path / "study", fixed, strategy="grid", pruner="none", space=space, trust_best=False
    )
    best = max(trial.value for trial in tried)
    assert outcome.leads["base"].mean == pytest.approx(best - outcome.defaults) and best > outcome.defaults
    assert outcome.best == (best if wins else outcome.defaults) and bool(outcome.chosen) == wins
    assert len(list((tmp_path / "study").glob("trials/*/*/checkpoints"))) == 1


def test_a_lead_pairs_the_requests_of_runs_that_batch_them_differently(data, run, tmp_path):
    other = small({"data.max_history": 300, "base.max_epochs": 1, "adapter.max_epochs": 0})
    train(data.folder, tmp_path / "other", other, 1)
    requests, wins = held_out_requests(data, "validation"), []
    for number, folder in enumerate((run, tmp_path / "other")):
        ranker = Ranker.load(export(folder, tmp_path / f"model{number}"))
        scores = [np.array(ranker.rank(one["history"], one["candidates"]).scores) for one in requests]
        wins.append([np.mean((own[0] > own[1:]) + (own[0] == own[1:]) / 2) for own in scores])
    lead = launch("quorank.pipelines.tuning.lead:lead_of", (run, tmp_path / "other"), 1, other.trainer)
    gaps = np.subtract(*wins)
    assert (lead.mean, lead.margin) == pytest.approx((gaps.mean(), 1.96 * gaps.std() / len(gaps) ** 0.5), abs=5e-4)


def test_a_space_file_changes_the_space_and_a_grid_covers_it_once(table, tmp_path):
    manifest = plan_study(table.folder, tmp_path / "study", 1, SearchSettings(), settings_from(BRIEF), None)
    gone = "".join(f"{name}: null\n" for name in manifest.space if name != "table.dim")
    (space := tmp_path / "space.yaml").write_text(
        gone + "table:\n  dim: [4, 8]\n  hidden: {low: 2, high: 3, integer: true}"
    )
    _, tried = study(table, tmp_path / "study", strategy="grid", space=space)
    assert sorted(tuple(sorted(t.params.items())) for t in tried[1:]) == [
        (("table.dim", dim), ("table.hidden", hidden)) for dim in "48" for hidden in (2, 3)
    ]
    for text, message in {
        "table.dimm: [4]": "table.dim",
        "table.dim: [5]": "multiple of 4",
        "table.l2: {low: 3}": "low and high",
    }.items():
        space.write_text(text)
        with pytest.raises(QuorankError, match=message):
            study(table, tmp_path / "other", space=space)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    "search",
    [
        {"strategy": "evolutionary", "pruner": "hyperband"},
        {"strategy": "random", "pruner": "sample"},
        {"strategy": "bayesian", "pruner": "curve"},
        {"strategy": "local", "cold_start": True},
    ],
)
def test_pruners_end_trials_and_the_winner_has_seen_all_the_data(table, tmp_path, search):
    outcome, tried = study(table, tmp_path, BRIEF | {"base.max_epochs": 4}, max_trials=9, **search)
    assert outcome.trials["ended early"] and "failed" not in outcome.trials
    assert outcome.best == max(trial.value for trial in tried if trial.state == TrialState.COMPLETE)
    assert Run.open(tmp_path).settings.data.sample == 1


def test_a_failed_trial_is_recorded_with_its_cause_and_the_search_goes_on(table, tmp_path):
    (space := tmp_path / "space.yaml").write_text("base.learning_rate: [0.001, 1e30]")
    settings = BRIEF | {"table.model": "dsn", "base.warmup_steps": 0}
    outcome, tried = study(table, tmp_path / "study", settings, strategy="random", space=space, max_trials=6)
    failed = [trial for trial in tried if trial.state == TrialState.FAIL]
    assert failed and all(trial.params["base.learning_rate"] == "1e30" for trial in failed) and len(tried) == 6
    assert "NaN" in failed[0].user_attrs["cause"] and outcome.chosen["base.learning_rate"] == "0.001"


def test_a_broken_worker_leaves_the_study_to_be_resumed(table, tmp_path, monkeypatch):
    run = trials.TrialRunner.run
    with monkeypatch.context() as patch, pytest.raises(TrainingFailed, match=r"in a row.*ZeroDivision"):
        patch.setattr(trials.TrialRunner, "run", lambda self: 1 / 0 if self.trial.number else run(self))
        study(table, tmp_path, max_trials=22, strategy="random", pruner="none")
    assert study(table, tmp_path)[0].trials == {"finished": 2, "failed": 20}


def test_a_trial_that_is_lucky_on_one_fold_does_not_win(table, tmp_path, monkeypatch):
    scores = [[0.7, 0.6, 0.8], [0.72, 0.5, 0.7], [0.6, 0.5, 0.7], [0.71, 0.61, 0.81]]
    real = trials.TrialRunner._train
    monkeypatch.setattr(
        trials.TrialRunner,
        "_train",
        lambda self, fold, *rest: real(self, fold, *rest) and scores[self.trial.number][fold],
    )
    outcome, tried = study(table, tmp_path, BRIEF | {"base.max_epochs": 1}, folds=3, pruner="none", max_trials=4)
    assert [len(trial.user_attrs["scores"]) for trial in (tried[0], *tried[2:])] == [3, 1, 3]
    assert tried[1].value < tried[0].value and outcome.chosen == tried[3].params
    assert outcome.best == pytest.approx(0.71)


def test_folds_validate_on_new_rows_and_respect_users_and_time(table, data, tmp_path):
    prepare_fold(table, tmp_path / "table", 2)
    before, after = (ColumnStore(folder).read("split") for folder in (table.folder, tmp_path / "table"))
    assert ((before == TEST) == (after == TEST)).all() and (before[after == VALIDATION] == TRAIN).all()
    log, _ = write_synthetic_log(tmp_path, 300, 200)
    for name, source in {"last": data, "time": prepared(tmp_path, log, split="time")}.items():
        prepare_fold(source, tmp_path / name, 1)
        before, after = (pq.read_table(folder / "log.parquet") for folder in (source.folder, tmp_path / name))
        assert before["item"] == after["item"]
        old, new, users = np.asarray(before["split"]), np.asarray(after["split"]), np.asarray(after["user"])
        assert (old[new != TEST] == TRAIN).all() and (new == VALIDATION).sum() > 200
        assert (np.diff(new)[np.diff(users) == 0] >= 0).all()


class Halving(Strategy):
    def propose(self, trials, seed):
        best = best_trial(trials)
        return Proposal(best.params | {"table.l2": trials[-1].params["table.l2"] / 2}, attrs={"from": best.number})


def test_a_new_strategy_takes_one_class_and_one_registration(table, tmp_path, monkeypatch):
    with pytest.raises(QuorankError, match=r"--strategy is 'halving': choose one of local, .*population"):
        checked(SearchSettings, {"strategy": "halving"}, flags=True)
    monkeypatch.setitem(STRATEGIES, "halving", f"{__name__}:Halving")
    outcome, tried = study(table, tmp_path, strategy="halving", pruner="none", max_trials=3)
    first = tried[0].params
    assert [trial.params for trial in tried] == [first | {"table.l2": first["table.l2"] / n} for n in (1, 2, 4)]
    assert tried[1].user_attrs["from"] == 0 and outcome.trials == {"finished": 3} and outcome.refitted


def test_planning_a_study_imports_neither_torch_nor_optuna():
    program = "import sys, quorank.pipelines.tuning.study; assert not {'torch', 'optuna'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_population_hands_on_weights(table, tmp_path):
    _, tried = study(table, tmp_path, QUICK, strategy="population", max_trials=9)
    heirs = [(trial, tried[trial.user_attrs["parent"]]) for trial in tried[4:]]
    assert any(heir.params != parent.params for heir, parent in heirs)
    for heir, parent in heirs:
        manifest = json.loads((tmp_path / f"trials/base-{heir.number:04d}/fold-0/run.json").read_text())
        assert manifest["init"].endswith(f"base-{parent.number:04d}/fold-0")
    first_losses = [
        read_history(tmp_path / f"trials/base-{n:04d}/fold-0")[0]["loss"] for n in (4, tried[4].user_attrs["parent"])
    ]
    assert first_losses[0] < first_losses[1]


def test_auto_dsn_keeps_the_operation_and_fields_that_matter(tmp_path):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 2, (4, 6000))
    columns = {name: values.astype(str) for name, values in zip("abcd", ids, strict=True)}
    data = table_of(tmp_path, columns | {"label": (ids[0] + ids[1]) % 2})
    _, tried = study(
        data,
        tmp_path / "study",
        QUICK | {"base.max_epochs": 6, "base.learning_rate": 0.01},
        auto_dsn=True,
        max_trials=2,
        pruner="none",
    )
    found = json.loads((tmp_path / "study/supernet/structure.json").read_text())
    widths = dict(entry.split(":") for entry in found["table.dims"])
    assert "0" not in (widths["a"], widths["b"]) and "0" in (widths["c"], widths["d"])
    assert len(found["table.operations"]) < 4 and tried[1].value > 0.99


def test_adapter_trials_share_one_base(data, tmp_path):
    fixed = {name: value for name, value in SMALL.items() if "learning_rate" not in name} | {"base.max_epochs": 1}
    outcome, _ = study(data, tmp_path / "study", fixed | {"adapter.max_epochs": 1}, max_trials=2)
    runs = [json.loads(path.read_text()) for path in tmp_path.glob("study/trials/adapter-*/fold-0/metrics.json")]
    assert [run["base"]["steps"] for run in runs] == [0, 0] and runs[0]["base"] == runs[1]["base"]
    prepare(None, tmp_path / "all", PrepareSettings(append=data.folder, split="none"))
    for _ in range(2):
        assert train(tmp_path / "all", tmp_path / "final", devices=1, refit=tmp_path / "study")["base"]["epochs"] == 1
    assert {"model.encoder", "adapter.learning_rate"} <= outcome.chosen.keys()
    assert len(Ranker.load(export(tmp_path / "study", tmp_path / "model")).rank([1], [2, 3]).ranked) == 2


def test_a_budget_too_small_for_one_trial_still_gives_a_model(table, tmp_path):
    outcome, tried = study(table, tmp_path, QUICK | {"base.batch_size": 8}, budget=0.01)
    assert len(tried) == 1 and tried[0].user_attrs["epochs"] < 1 and outcome.test


def test_time_counts_once_and_only_while_a_worker_lives(tmp_path, monkeypatch):
    (tmp_path / "clock").mkdir()
    for name, span in {"a": "100 130", "b": "120 150", "c": "125 126"}.items():
        (tmp_path / "clock" / name).write_text(span)
    monkeypatch.setattr("time.time", lambda: 1007.0)
    assert Clock(tmp_path, 1000.0).elapsed() == 57


def test_no_trial_is_lost_or_run_twice_when_workers_are_killed(table, tmp_path):
    words = [
        "tune",
        table.folder,
        "--out",
        tmp_path,
        "--budget",
        600,
        "--workers",
        2,
        "--max-trials",
        10,
        "--pruner",
        "none",
    ]
    words += [
        word
        for name, value in (QUICK | {"base.batch_size": 16, "base.max_epochs": 2}).items()
        for word in (f"--{name}", value)
    ]

    def holder(number):
        return lock_holder(tmp_path / "trials" / f"base-{number:04d}" / "fold-0")

    with start(*words) as first:
        # A holder takes its lock a moment before it names itself.
        victim = int(wait_until(lambda: re.match(r"\S+ (\d+)", holder(1) or ""))[1])
        assert victim in ranks_of(first)
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: holder(5))
        first.kill()
    wait_until(lambda: not any(map(holder, range(10))))
    with (tmp_path / "journal.log").open("a") as journal:
        journal.write('{"op_code": 8, "torn')
    with start(*words) as second:
        _, errors = second.communicate()
        assert second.returncode == 0, errors
    tried = trials_of(tmp_path)
    assert Outcome.read(tmp_path).trials == {"finished": 10} and len({str(t.params) for t in tried}) == 10
    assert tried[1].user_attrs["deaths"] == tried[5].user_attrs["deaths"] == 1
