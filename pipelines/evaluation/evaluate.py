"""`quorank evaluate`: the baselines, the base model and the adapted model, side by side."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ...data.errors import QuorankError
from ...data.folders import is_read_only, write_text
from ...data.settings import RequestFormat
from ...slurm.environment import is_first_process
from ..runs.history import learning_curves
from ..runs.run import Run, run_folder, validated_folder
from ..runs.tracker import log_summary
from ..runtime.launch import launch
from ..settings import TrainerSettings
from .report import render_report
from .results import Evaluation

_MOST_FOR_IMPORTANCE = 100_000


def evaluate(
    run: str | Path,
    requests: str | Path | None = None,
    devices: int | None = None,
    split: Literal["validation", "test"] = "test",
    report: str | Path | None = None,
    options: RequestFormat | None = None,
    show: Callable[[Evaluation], None] | None = None,
    *,
    importance: int | None = None,
) -> Evaluation:
    """Evaluate a run's best model on a held-out split, or on a file of labelled `requests`.

    Writes an HTML report to `report`, by default `report.html` in the run, and the metrics to its W&B summary. A
    read-only run gets neither. `show` is given the result first, so that a full disk does not lose it.

    Feature importance is measured on so many requests as `importance` says, or by default on as many as cost little.
    """
    if importance is not None and not 0 <= importance <= _MOST_FOR_IMPORTANCE:
        raise QuorankError(f"--importance is {importance}; give from 0 to {_MOST_FOR_IMPORTANCE:,} requests")
    source = Run.open(validated_folder(run) if split == "validation" and not requests else run)
    source.best_checkpoint()
    source.data.check_files()
    if split == "test" and not requests and not source.data.manifest.report.requests["test"]:
        raise QuorankError(
            f"{source.data.folder} has no test split; give --split validation, or labelled requests with --requests"
        )
    page, history = report_path(run, report), learning_curves(source.folder, source.progress().curves)
    # The machine that evaluates need not be the kind that trained.
    trainer = TrainerSettings(timeout_minutes=source.settings.trainer.timeout_minutes)
    if options and not requests and (options.log or options.group):
        raise QuorankError("--log and --group go with --requests; a held-out split has its histories already")
    arguments = source.folder, split, requests, options or RequestFormat(), importance
    result = launch(f"{__package__}.on_ranks:evaluate_on_ranks", arguments, devices, trainer)
    if not is_first_process():
        return result
    if show:
        show(result)
    if page:
        write_text(page, render_report(source.folder.name, result, history))
    # Closing the W&B run of a job that still trains would mark that one as finished.
    if source.progress().finished(*source.settings.stages) and not is_read_only(source.folder):
        on = Path(requests).stem if requests else split
        values = {f"{on}/{system}/{n}": e.mean for system, own in result.systems.items() for n, e in own.items()}
        log_summary(source, values)
    return result


def report_path(run: str | Path, report: str | Path | None) -> Path | None:
    """Say where the report goes, which is nowhere for a read-only run unless `report` is given."""
    if not report:
        return None if is_read_only(folder := run_folder(run)) else folder / "report.html"
    return checked_page(report)


def checked_page(report: str | Path) -> Path:
    """Refuse a path to which a page must not or cannot be written."""
    if (page := Path(report)).suffix != ".html":
        raise QuorankError(f"--report {page} must be an .html file")
    if page.is_dir():
        raise QuorankError(f"--report {page} is a folder; name a file")
    if is_read_only(page.parent):
        raise QuorankError(f"--report {page} is in a read-only place; choose another")
    return page
