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
from .ledger import Ledger, winners
from .outcome import Outcome
from .study import Clock, StudyManifest

_ENDINGS = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "ended early", TrialState.FAIL: "failed"}


def finish(
    folder: Path, manifest: StudyManifest, ledgers: Sequence[Ledger], structure: dict[str, Any], clock: Clock
) -> None:
    bests = [best for _, best in winners(ledgers)]
    chosen = {name: value for best in bests for name, value in best.params.items()}
    chosen |= {} if bests[0].user_attrs.get("defaults") else structure
    best, run = bests[-1], Run.open(folder / STUDY_RUN)
    write_text(folder / "best.yaml", yaml.safe_dump(manifest.fixed | chosen, sort_keys=False))
    tested = run.data.manifest.report.requests["test"] > 0
    defaults = [t.value for t in ledgers[0].trials(TrialState.COMPLETE) if t.user_attrs.get("defaults")]
    outcome = Outcome(
        chosen=chosen,
        best=best.value or 0.0,
        defaults=defaults[0] if defaults else None,
        leads={one.stage: lead for one in ledgers if (lead := one.study.user_attrs.get("lead"))},
        trials=Counter(_ENDINGS[trial.state] for ledger in ledgers for trial in ledger.trials(*_ENDINGS)),
        test=evaluate(run.folder, devices=1) if tested else None,
        refitted=run.manifest.refit is not None,
        seconds=0,
        meta=manifest.meta,
    )
    write_text(folder / "report.html", _report(folder.name, outcome, ledgers))
    outcome.model_copy(update={"seconds": clock.elapsed()}).write(folder)


def _shown(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else ", ".join(value) if isinstance(value, list) else str(value)


def _score(trial: FrozenTrial) -> float | None:
    """What a trial that ended early had reached."""
    return trial.value if trial.state == TrialState.COMPLETE else max(trial.intermediate_values.values(), default=None)


def _report(name: str, outcome: Outcome, ledgers: Sequence[Ledger]) -> str:
    parts = [
        f"<h1>{escape(name)}</h1>",
        table(["setting", "best"], [[n, _shown(v)] for n, v in outcome.chosen.items()]),
        *(f"<p>{verdict}</p>" for verdict in outcome.verdicts()),
    ]
    if test := outcome.test:
        rows = [[system, *map(str, metrics.values())] for system, metrics in test.systems.items()]
        parts += ["<h2>The winner on the test split</h2>", table(["", *next(iter(test.systems.values()))], rows)]
    parts.append("<p>The scores below are on validation, and the best of many is flattered by chance.</p>")
    for ledger in ledgers:
        rows = [
            [
                str(trial.number + 1),
                trial.user_attrs.get("cause", _ENDINGS[trial.state])[:200],
                "" if (score := _score(trial)) is None else f"{score:.4f}",
                *(_shown(trial.params.get(name, "")) for name in ledger.space),
            ]
            for trial in ledger.trials(*_ENDINGS)
        ]
        with rc_context(PLOT_STYLE):
            plots = _plots(ledger)
        parts += [f"<h2>Trials of the {ledger.stage}</h2>", plots, table(["trial", "", "score", *ledger.space], rows)]
    return page(name, parts)


def _plots(ledger: Ledger) -> str:
    figure = Figure((10, 3.2), layout="constrained")
    progress, size, importance = figure.subplots(1, 3)
    for state, colour in ((TrialState.PRUNED, "#b8bdc4"), (TrialState.COMPLETE, "#2166ac")):
        trials = [trial for trial in ledger.trials(state) if _score(trial) is not None]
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
            _all_scored(ledger), evaluator=optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        )
        importance.barh(list(shares)[::-1], list(shares.values())[::-1], color="#2166ac")
    return svg(figure)


def _all_scored(ledger: Ledger) -> optuna.Study:
    """Most trials end early, and Optuna would leave those out."""
    study = optuna.create_study(direction="maximize")
    for trial in ledger.trials(TrialState.COMPLETE, TrialState.PRUNED):
        if (score := _score(trial)) is not None and trial.params.keys() == ledger.space.keys():
            study.add_trial(optuna.create_trial(params=trial.params, distributions=trial.distributions, value=score))
    return study
