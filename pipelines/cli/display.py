"""Results as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from ...data.transforms import LIST_FILE, FeatureList
from ..evaluation.results import GAIN, NO_HISTORY, NOTABLE_PSI, Evaluation, Scores, later_training_note, title_of

if TYPE_CHECKING:
    from ...data.dataset import Report
    from ...data.schema import Schema
    from ..comparison.results import Comparison
    from ..runs.capacity import Plan
    from ..runs.status import Status
    from ..tuning.outcome import Outcome


_METRICS_A_TABLE = 8
_NAMED = 5
_ENOUGH_FOR_DRIFT = 200
"""On fewer requests, chance alone can give a notable index."""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(header[0], box=box.SIMPLE_HEAD, show_edge=False)
    for name in header[1:]:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, width=160).print(table)


def _facts(facts: Mapping[str, object]) -> None:
    width = max(map(len, facts))
    print("\n".join(f"{name:{width}}  {value}" for name, value in facts.items()))


def _rows(report: Report) -> dict[str, str]:
    """Account for every row."""
    earlier = f", after {report.earlier_rows:,} earlier ones" if report.earlier_rows else ""
    dropped = "; ".join(f"{count:,} with {reason}" for reason, count in report.dropped.items()) or "none"
    return {"rows read": f"{report.rows_read:,}{earlier}", "dropped": dropped, "rows kept": f"{report.rows_kept:,}"}


def data_report(report: Report, folder: Path, sizes: Plan) -> None:
    """Print what `prepare` made of a log, and the memory that its tables will need."""
    from ..runs.capacity import size_text

    training, export = size_text(sizes.configured.table_bytes), size_text(sizes.configured.export_bytes)
    counts = report.requests | {"train": report.requests["logged"] or report.requests["train"]}
    _facts(
        {
            "prepared": folder,
            **_rows(report),
            "events": f"{report.events:,}, of which {report.training_events:,} train",
            "ids": f"{report.users:,} users, {report.items:,} items",
            "requests": ", ".join(f"{count:,} {split}" for split, count in counts.items() if split != "logged"),
            "tables": f"{training} in training with the default settings, and {export} in an export",
            "tied times": f"{report.tied_share:.1%} of events are at the time of the user's previous one",
            "repeats": f"{report.repeat_share:.1%} of events are of an item that the user had before",
            "short pools": f"{report.sampler_fallbacks:,} held-out requests ran out of negatives in their pool",
        }
    )
    for note in report.notes:
        print(note)
    if report.later_training_share:
        print(later_training_note(report.later_training_share))


def table_report(report: Report, folder: Path, schema: Schema) -> None:
    """Print what `prepare` made of a wide table, with each column's role."""
    sizes = {feature.name: f"{feature.size - 1:,}" for feature in schema.features}
    uses = {schema.time: "time, of the event", schema.group: "group"}
    _table(
        ["column", "role", "values"],
        [[c.name, uses.get(c.name, c.role), sizes.get(c.name, "")] for c in schema.columns],
    )
    counts = ", ".join(f"{count:,} {split}" for split, count in report.requests.items() if split != "logged")
    _facts(
        {
            "prepared": folder,
            **_rows(report),
            "label": f"{schema.objective.label}, {schema.objective.loss}, "
            f"with a training mean of {schema.objective.mean:.4g}",
            "split": f"{schema.split}: {counts} {'groups' if schema.group else 'rows'}",
        }
    )
    print("Change a role with --roles NAME:ROLE.", *report.notes, sep="\n")


def features(found: FeatureList, folder: Path) -> None:
    """Print the features with their validation gains."""
    _table(
        ["feature", "validation gain"], [[f.name, "" if f.gain is None else f"{f.gain:+.4f}"] for f in found.features]
    )
    print(f"{len(found.features)} features are in {folder}, and listed in {folder / LIST_FILE}.")


def training_summary(metrics: Mapping[str, Any]) -> None:
    """Print each stage's best checkpoint, and say so if the adapter did not help."""
    for stage in ("base", "adapter"):
        if (best := metrics.get(stage)) and best["checkpoint"]:
            score = ""
            if best["validation"]:
                metric, value = next(iter(best["validation"].items()))
                score = f", validation {title_of(metric)} {value:.4f}"
            print(f"Best {stage}: {best['checkpoint']}{score}")
    if "adapter" in metrics and not metrics["adapter_helped"]:
        print("The adapter did not beat the base model on validation, so the run keeps the identity adapter.")


def evaluation(result: Evaluation) -> None:
    """Print each system's metrics and the adapter's gain, on the requests' own candidates and among all items."""
    skipped = f", {result.skipped:,} left out" if result.skipped else ""
    print(f"{result.requests:,} requests ({result.on}){skipped}")
    _scores(result)
    if result.catalogue:
        print(f"\n{result.catalogue.requests:,} requests among all items")
        _scores(result.catalogue)
    if result.importance:
        print(f"Scores depend most on: {'; '.join(list(result.importance.features)[:_NAMED])}.")
    drifted = [f"{name} (PSI {own.psi:.2f})" for name, own in result.drift.items() if own.psi > NOTABLE_PSI]
    if drifted and result.requests >= _ENOUGH_FOR_DRIFT:
        print(f"Drifted far from the training data: {'; '.join(drifted[:_NAMED])}.")
    if result.later_training_share:
        print(later_training_note(result.later_training_share))


def _scores(result: Scores) -> None:
    shown = {
        name: metrics for name, metrics in result.systems.items() if name != GAIN and not name.endswith(NO_HISTORY)
    }
    for start in range(0, len(result.metrics), _METRICS_A_TABLE):
        names = result.metrics[start : start + _METRICS_A_TABLE]
        rows = [[system, *(f"{own[n].mean:.4f}" if n in own else "" for n in names)] for system, own in shown.items()]
        _table(["model", *map(title_of, names)], [row for row in rows if any(row[1:])])
    if gains := result.systems.get(GAIN):
        metric, gain = next(iter(gains.items()))
        print(f"The adapter's gain in {title_of(metric)}: {gain} (95%, paired)")


def comparison(result: Comparison) -> None:
    """Print both models' metrics with their differences, the first by slice, and the conditions."""
    from ..comparison.summary import summary_tables

    print(f"{result.requests:,} requests ({result.on}). Differences are new minus old, with paired 95% intervals.")
    for header, *rows in summary_tables(result).values():
        print()
        _table(header, rows)
    print("", *result.notes, *result.conditions, sep="\n")


def study(result: Outcome, folder: Path) -> None:
    """Print a study's trials, chosen settings and scores."""
    counts = ", ".join(f"{count} {state}" for state, count in result.trials.items())
    chosen = {name: f"{value:.3g}" if isinstance(value, float) else value for name, value in result.chosen.items()}
    before = "" if result.defaults is None else f"; the base model with its defaults had {result.defaults:.4f}"
    model = "trained again with the validation split" if result.refitted else "the winning trial as it is"
    _facts({"trials": counts, **chosen, "validation": f"{result.best:.4f}{before}", "the run": model})
    for verdict in result.verdicts():
        print(verdict)
    if result.test:
        evaluation(result.test)
    print(f"In {folder}: best.yaml, report.html, and the run, which `quorank export {folder}` takes.")


def plan(result: Plan) -> None:
    """Print what each rank would hold and send, as configured and without QR, and whether it fits."""
    from ..runs.capacity import size_text

    for title, footprint in (("As configured", result.configured), ("Without QR", result.full)):
        print(f"{title}, on {result.ranks} devices:")
        rows = [
            [t.table, f"{t.rows:,}", str(t.width), t.placement, size_text(t.bytes_per_device)] for t in footprint.tables
        ]
        _table(["table", "rows", "width", "placement", "per GPU"], rows)
        if footprint.steps:
            sent = [
                [s.stage, f"{s.batch_size:,}", *map(size_text, (s.ids, s.rows, s.summed, s.sent))]
                for s in footprint.steps
            ]
            _table(["stage", "batch", "ids", "sharded rows", "all-reduce", "sent per GPU and step"], sent)
        print(
            f"{size_text(footprint.device_bytes)} per GPU: {size_text(footprint.table_bytes)} of tables, "
            f"{size_text(footprint.id_bytes)} of id arrays and {size_text(footprint.dense_bytes)} of dense layers.\n"
            f"{size_text(footprint.host_bytes)} of host memory per node, "
            f"an export of {size_text(footprint.export_bytes)}. "
            + (f"It will not fit: {footprint.problem}.\n" if footprint.problem else "It fits.\n")
        )


def status(result: Status) -> None:
    """Print a run's state, progress and jobs."""
    facts: dict[str, object] = {"state": result.state}
    if result.stage:
        limit = f" of at most {result.max_steps:,}" if result.max_steps else ""
        facts |= {
            "stage": result.stage,
            "progress": f"epoch {result.epoch:.2f}, step {result.step:,}{limit}",
            "best on validation": ", ".join(f"{stage} {gauc:.4f}" for stage, gauc in (result.best or {}).items())
            or "none yet",
            "last checkpoint": result.last_checkpoint or "none yet",
        }
    _facts(facts | {f"job {job}": state for job, state in result.jobs.items()})
