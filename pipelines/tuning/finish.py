"""End a study: keep the winner's settings, read the test split once, and draw the report."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import yaml
from matplotlib import rc_context
from matplotlib.figure import Figure
from optuna.trial import FrozenTrial, TrialState

from ...data.folders import write_text
from ..evaluation.evaluate import evaluate
from ..evaluation.pages import PLOT_STYLE, page, svg, table
from ..runs.run import STUDY_RUN, Run
from .outcome import Outcome
from .study import Clock, StudyManifest
from .trial_store import TrialStore

_ENDINGS = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "ended early", TrialState.FAIL: "failed"}


def finish(
    folder: Path, manifest: StudyManifest, stores: Sequence[TrialStore], structure: dict[str, Any], clock: Clock
) -> None:
    """Test the study's run, and write `best.yaml`, the report and, last, the outcome."""
    bests = [best for store in stores if (best := store.best())]
    chosen = {name: value for best in bests for name, value in best.params.items()}
    chosen |= {} if bests[0].user_attrs.get("defaults") else structure
    best, run = bests[-1], Run.open(folder / STUDY_RUN)
    write_text(folder / "best.yaml", yaml.safe_dump(manifest.fixed | chosen, sort_keys=False))
    outcome = Outcome(
        chosen=chosen,
        best=best.value or 0.0,
        defaults=defaults.value if (defaults := stores[0].defaults()) else None,
        leads={store.stage: lead for store in stores if (lead := store.lead())},
        trials=Counter(_ENDINGS[trial.state] for store in stores for trial in store.trials(*_ENDINGS)),
        test=evaluate(run.folder, devices=1) if run.data.manifest.report.requests["test"] else None,
        refitted=run.manifest.refit is not None,
        seconds=0,
        meta=manifest.meta,
    )
    write_text(folder / "report.html", _report(folder.name, outcome, stores))
    outcome.model_copy(update={"seconds": clock.elapsed()}).write(folder)


def _shown(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else ", ".join(value) if isinstance(value, list) else str(value)


def _score(trial: FrozenTrial) -> float | None:
    """Return a trial's value, or the best that it reached before it ended early."""
    return trial.value if trial.state == TrialState.COMPLETE else max(trial.intermediate_values.values(), default=None)


def _report(name: str, outcome: Outcome, stores: Sequence[TrialStore]) -> str:
    chosen = [[setting, _shown(value)] for setting, value in outcome.chosen.items()]
    parts = [f"<h1>{escape(name)}</h1>", table(["setting", "best"], chosen)]
    parts += [f"<p>{verdict}</p>" for verdict in outcome.verdicts()]
    if test := outcome.test:
        rows = [
            [system, *(str(metrics.get(name, "")) for name in test.metrics)] for system, metrics in test.systems.items()
        ]
        parts += ["<h2>The winner on the test split</h2>", table(["", *test.metrics], rows)]
    parts.append("<p>The scores below are on validation, and the best of many is flattered by chance.</p>")
    for store in stores:
        rows = [
            [
                str(trial.number + 1),
                trial.user_attrs.get("cause", _ENDINGS[trial.state])[:200],
                "" if (score := _score(trial)) is None else f"{score:.4f}",
                *(_shown(trial.params.get(name, "")) for name in store.space),
            ]
            for trial in store.trials(*_ENDINGS)
        ]
        with rc_context(PLOT_STYLE):
            plots = _plots(store)
        parts += [f"<h2>Trials of the {store.stage}</h2>", plots, table(["trial", "", "score", *store.space], rows)]
    return page(name, parts)


def _plots(store: TrialStore) -> str:
    figure = Figure((10, 3.2), layout="constrained")
    progress, size, importance = figure.subplots(1, 3)
    for state, colour in ((TrialState.PRUNED, "#b8bdc4"), (TrialState.COMPLETE, "#2166ac")):
        trials = [trial for trial in store.trials(state) if _score(trial) is not None]
        trials.sort(key=lambda trial: trial.user_attrs["seconds"])
        seconds, scores = [trial.user_attrs["seconds"] for trial in trials], np.array(list(map(_score, trials)), float)
        progress.scatter(seconds, scores, 14, colour, label=_ENDINGS[state])
        size.scatter([trial.user_attrs["parameters"] for trial in trials], scores, 14, colour)
        if state == TrialState.COMPLETE:
            progress.step(seconds, np.maximum.accumulate(scores), where="post", color=colour)
    progress.set(title="Progress", xlabel="seconds", ylabel="validation score")
    progress.legend(frameon=False)
    size.set(title="Accuracy against size", xlabel="parameters in tables")
    size.ticklabel_format(axis="x", style="sci", scilimits=(0, 4))
    importance.set(title="Importance")
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # Too few trials to tell.
        shares = optuna.importance.get_param_importances(
            _all_scored(store), evaluator=optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        )
        importance.barh(list(shares)[::-1], list(shares.values())[::-1], color="#2166ac")
    return svg(figure)


def _all_scored(store: TrialStore) -> optuna.Study:
    """Most trials end early, and Optuna would leave those out."""
    study = optuna.create_study(direction="maximize")
    for trial in store.trials(TrialState.COMPLETE, TrialState.PRUNED):
        if (score := _score(trial)) is not None and trial.params.keys() == store.space.keys():
            study.add_trial(optuna.create_trial(params=trial.params, distributions=trial.distributions, value=score))
    return study
