"""One self-contained HTML page for an evaluation."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from ..runs.progress import CATALOGUE_NDCG
from .charts import Panel, Point, bars, figure
from .pages import page, table
from .results import (
    ADAPTED,
    BASE,
    CONSTANT,
    FREQUENCY,
    GAIN,
    LOGGED_ORDER,
    NO_HISTORY,
    NOTABLE_PSI,
    POPULARITY,
    RECENCY,
    Drift,
    Estimate,
    Evaluation,
    Importance,
    Scores,
    TableSize,
    later_training_note,
    title_of,
)

_PLOTTED = 20
_COLOURS = {
    POPULARITY: "#8a8f98",
    BASE: "#2166ac",
    ADAPTED: "#d6604d",
    GAIN: "#1b7837",
    CONSTANT: "#c9ccd1",
    LOGGED_ORDER: "#000000",
    FREQUENCY: "#b8860b",
    RECENCY: "#762a83",
    "adapter": "#d6604d",
}


def render_report(name: str, result: Evaluation, history: Sequence[Mapping[str, Any]]) -> str:
    """Render an evaluation and the run's learning curves as one HTML page."""
    metrics = result.metrics
    of_log = POPULARITY in result.systems
    lacking = "both a positive and a negative" if of_log else "a label"
    skipped = f" {result.skipped:,} without {lacking} were left out." if result.skipped else ""
    parts = [
        f"<h1>{escape(name)}</h1>",
        f"<p>{result.requests:,} requests of <b>{escape(result.on)}</b>.{skipped} {_verdict(result)} "
        "Intervals are 95%, over requests; they do not cover the variation between training runs.</p>",
        _systems(result),
        f"<p>{later_training_note(result.later_training_share)}</p>" if result.later_training_share else "",
        f"<p>The rows{NO_HISTORY} are a control: the same models, shown no history. "
        "What the adapter gains there comes from recognising how the candidates were drawn.</p>"
        if of_log
        else "",
        _catalogue(result.catalogue) if result.catalogue else "",
        _sizes(result.table_sizes) if result.table_sizes else "",
        _importance(result.importance) if result.importance else "",
        _drift(result.drift) if result.drift else "",
        *(_section(f"By {kind}", slices, metrics[0]) for kind, slices in result.slices.items()),
        _section("Under samplers that training never saw", result.samplers, metrics[0]),
        "<p>These draw only items that have training events and are not in the history, so only requests whose "
        "positive is such an item count.</p>"
        if result.samplers
        else "",
        "<h2>Learning curves</h2>" + _learning_curves(history, CATALOGUE_NDCG if result.catalogue else metrics[0]),
    ]
    return page(name, parts)


def _systems(scores: Scores) -> str:
    rows = [[system, *(str(own.get(name, "")) for name in scores.metrics)] for system, own in scores.systems.items()]
    return table(["", *scores.metrics], rows)


def _catalogue(scores: Scores) -> str:
    method = f"The positives of {scores.requests:,} requests among all items, as recommend would offer them."
    return f"<h2>The whole catalogue</h2><p>{method}</p>{_systems(scores)}"


def _sizes(sizes: Sequence[TableSize]) -> str:
    points = [Point(place, size.ndcg) for place, size in enumerate(sizes)]
    labels = [f"{size.form}, {size.bytes:,} bytes" for size in sizes]
    plot = figure([Panel("Validation NDCG@10", {BASE: points}, labels, zero=True)], _COLOURS)
    rows = [[size.form, f"{size.bytes:,}", f"{size.ndcg:.4f}"] for size in sizes]
    return f"<h2>Accuracy against size</h2>{plot}{table(['item table', 'bytes', 'NDCG@10'], rows)}"


def _importance(importance: Importance) -> str:
    metric, features = title_of(importance.metric), importance.features
    method = (
        f"Each input was shuffled among {importance.requests:,} requests; an id was made unknown, and the history "
        "emptied. Inputs that tell the same thing cover for each other, so each may seem to matter little."
    )
    shifts = {name: Estimate(mean=own.shift, margin=None) for name, own in list(features.items())[:_PLOTTED]}
    rows = [[name, f"{own.shift:.4f}", str(own.loss)] for name, own in features.items()]
    plot, header = bars(shifts, "Mean change of a score"), ["input", "change of score", f"{metric} lost"]
    return f"<h2>Feature importance</h2><p>{method}</p>{plot}{table(header, rows)}"


def _drift(drift: Mapping[str, Drift]) -> str:
    method = (
        f"The population stability index of each feature against the training rows. Below 0.1 is usually read as "
        f"stable, and above {NOTABLE_PSI} as a large shift. Unseen values are those that no training row has."
    )
    rows = [[name, f"{own.psi:.3f}", f"{own.unseen:.1%}"] for name, own in drift.items()]
    return f"<h2>Drift from the training data</h2><p>{method}</p>{table(['feature', 'PSI', 'unseen'], rows)}"


def _verdict(result: Evaluation) -> str:
    if GAIN not in result.systems:
        return "" if ADAPTED in result.systems else "This run has no adapter that beat its base model on validation."
    metric, gain = next(iter(result.systems[GAIN].items()))
    return f"The adapter's gain in {escape(title_of(metric))}, paired by request, is <b>{gain}</b>."


def _intervals(slices: Mapping[str, Scores], systems: Sequence[str], metric: str) -> dict[str, list[Point]]:
    series = {}
    for index, system in enumerate(systems):
        estimates, shift = (s.systems[system][metric] for s in slices.values()), 0.12 * (index - (len(systems) - 1) / 2)
        series[system] = [Point(place + shift, own.mean, own.margin or 0) for place, own in enumerate(estimates)]
    return series


def _section(title: str, slices: Mapping[str, Scores], metric: str) -> str:
    slices = {
        label: scores
        for label, scores in slices.items()
        if metric in scores.systems[BASE if BASE in scores.systems else ADAPTED]
    }
    if not slices:
        return ""
    systems = [
        s for s, own in next(iter(slices.values())).systems.items() if metric in own and not s.endswith(NO_HISTORY)
    ]
    panels = [Panel(title_of(metric), _intervals(slices, [s for s in systems if s != GAIN], metric), list(slices))]
    if GAIN in systems:
        panels.append(Panel("The adapter's gain", _intervals(slices, [GAIN], metric), list(slices), zero=True))
    rows = [
        [label, f"{s.requests:,}", *(str(s.systems[system][metric]) for system in systems)]
        for label, s in slices.items()
    ]
    return f"<h2>{escape(title)}</h2>{figure(panels, _COLOURS)}{table([title_of(metric), 'requests', *systems], rows)}"


def _learning_curves(history: Sequence[Mapping[str, Any]], metric: str) -> str:
    panels, stages = [], dict.fromkeys(row["stage"] for row in history)
    for key, title in {"loss": "Training loss", f"validation/{metric}": f"Validation {title_of(metric)}"}.items():
        rows = [row for row in history if row.get(key) is not None]
        curves = {stage: [Point(row["step"], row[key]) for row in rows if row["stage"] == stage] for stage in stages}
        panels.append(Panel(f"{title}, by step", curves))
    return figure(panels, _COLOURS)
