"""One self-contained HTML page for a comparison."""

from html import escape

from ..evaluation.charts import bars
from ..evaluation.pages import page, table
from ..evaluation.results import title_of
from .results import DIFFERENCE, Comparison
from .summary import signed, slices_with, summary_tables


def render_comparison(result: Comparison) -> str:
    """Render a comparison's tables, with a plot of the differences by slice."""
    name, metric = f"{result.new.path} against {result.old.path}", result.metrics[0]
    differences = {"all": result.systems[DIFFERENCE][metric]}
    for kind, slices in slices_with(result, metric).items():
        differences |= {f"{kind}={label}": scores.systems[DIFFERENCE][metric] for label, scores in slices.items()}
    parts = [
        f"<h1>{escape(name)}</h1>",
        f"<p>On {result.requests:,} requests ({escape(result.on)}), the new model's {escape(title_of(metric))} differs "
        f"from the old one's by <b>{signed(differences['all'])}</b>. Intervals are 95%, and paired by request; they do "
        "not cover the variation between training runs.</p>",
        *(f"<p><b>{escape(str(line))}</b></p>" for line in (*result.notes, *result.conditions)),
        bars(differences, f"{title_of(metric)}, new minus old"),
        *(f"<h2>{title}</h2>{table(header, rows)}" for title, (header, *rows) in summary_tables(result).items()),
    ]
    return page(name, parts)
