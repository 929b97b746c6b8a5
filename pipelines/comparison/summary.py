"""A comparison as tables of text, for the terminal and the page alike."""

from collections.abc import Mapping

from ..evaluation.results import Estimate, Scores, title_of
from ..runs.capacity import size_text
from .results import DIFFERENCE, FIRST, NEW, OLD, OVERLAP, Comparison, Paired

Rows = list[list[str]]
"""A header, and then the rows."""
_TOPS = {FIRST: "same first item", OVERLAP: "old top still in the top"}


def signed(difference: Estimate) -> str:
    """Spell a difference with its sign and its margin."""
    return ("+" if difference.mean > 0 else "") + str(difference)


def slices_with(result: Comparison, metric: str) -> dict[str, dict[str, Scores]]:
    """Keep the slices that have a metric, of the kinds that divide the requests."""
    kinds = {
        kind: {label: scores for label, scores in slices.items() if metric in scores.systems[DIFFERENCE]}
        for kind, slices in result.slices.items()
    }
    return {kind: slices for kind, slices in kinds.items() if len(slices) > 1}


def _cells(scores: Scores, metric: str) -> list[str]:
    values = (f"{scores.systems[system][metric].mean:.4f}" for system in (OLD, NEW))
    return [*values, signed(scores.systems[DIFFERENCE][metric])]


def _metrics(title: str, scores: Paired) -> Rows:
    return [[title, OLD, NEW, DIFFERENCE], *([metric, *_cells(scores, metric)] for metric in scores.metrics)]


def _tops(tops: Mapping[str, Paired | None]) -> Rows:
    shown = {name: scores.top for name, scores in tops.items() if scores and scores.top}
    rows = [[name, *(f"{top[key].mean:.1%}" if key in top else "" for key in _TOPS)] for name, top in shown.items()]
    return [["top of", *_TOPS.values()], *rows]


def summary_tables(result: Comparison) -> dict[str, Rows]:
    """Return the tables by their titles."""
    old, new, metric = result.old, result.new, result.metrics[0]
    tables = {"Metrics": _metrics("metric", result)}
    if result.catalogue:
        tables["The whole catalogue"] = _metrics(f"{result.catalogue.requests:,} among all items", result.catalogue)
    tables["By slice"] = [
        [f"{title_of(metric)} by slice", "requests", OLD, NEW, DIFFERENCE],
        *(
            [f"{kind}={label}", f"{scores.requests:,}", *_cells(scores, metric)]
            for kind, slices in slices_with(result, metric).items()
            for label, scores in slices.items()
        ),
    ]
    tables["The top of the lists"] = _tops({"the candidates": result, "the catalogue": result.catalogue})
    times = {
        "median latency": (old.latency_ms, new.latency_ms),
        "95th percentile": (old.latency_p95_ms, new.latency_p95_ms),
    }
    tables["Latency and size"] = [
        ["cost", OLD, NEW, "ratio"],
        *([name, f"{before:.3f} ms", f"{now:.3f} ms", f"{now / before:.2f}"] for name, (before, now) in times.items()),
        ["size", size_text(old.bytes), size_text(new.bytes), f"{new.bytes / old.bytes:.2f}"],
    ]
    return {title: rows for title, rows in tables.items() if rows[1:]}
