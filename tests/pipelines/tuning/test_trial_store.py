"""The trial store, with scores that are given and no training."""

import pytest
from optuna.trial import TrialState

from quorank.pipelines.evaluation.results import Estimate
from quorank.pipelines.tuning.settings import STRATEGIES, SearchSettings
from quorank.pipelines.tuning.space import Range
from quorank.pipelines.tuning.study import StudyManifest
from quorank.pipelines.tuning.trial_store import TrialStore


def store_in(folder, strategy="local"):
    manifest = StudyManifest(
        data=folder,
        fingerprint="",
        budget=1,
        search=SearchSettings(strategy=strategy),
        fixed={},
        space={"base.learning_rate": Range(low=0.001, high=1, log=True)},
        defaults={"base.learning_rate": 0.01},
        hints=[],
        adapts=False,
        meta={},
    )
    folder.mkdir(exist_ok=True)
    return TrialStore(folder, manifest, "base")


def run_trials(store, *scores):
    for score in scores:
        with store.next_trial() as trial:
            store.record(trial, TrialState.COMPLETE, score, {"scores": {"0": score}})
    return [trial.params for trial in store.trials()]


@pytest.mark.parametrize("older_journal", [False, True])
@pytest.mark.parametrize(("margin", "winner"), [(0.05, 1), (0.2, 0), (None, 0)])
def test_the_winner_follows_from_the_lead(tmp_path, margin, winner, older_journal):
    run_trials(store := store_in(tmp_path), 0.5, 0.6)
    assert (store.best().number, store.fallback().number) == (1, 0)
    store.record_lead(Estimate(mean=0.1, margin=margin))
    assert store.study.user_attrs.keys() == {"lead"}
    if older_journal:
        store.study.set_user_attr("winner", winner)
    assert store_in(tmp_path).best().number == winner and store_in(tmp_path).fallback() is None


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_worker_killed_while_it_begins_a_trial_changes_no_proposal(tmp_path, monkeypatch, strategy):
    scores = (0.5, 0.6, 0.4)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("optuna.Study.ask", lambda self: 1 / 0)
        run_trials(store_in(tmp_path / "killed", strategy), *scores)
    resumed, straight = (run_trials(store_in(tmp_path / name, strategy), *scores) for name in ("killed", "straight"))
    assert resumed == straight
