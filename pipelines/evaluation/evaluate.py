"""`quorank evaluate`: the baselines, the base model and the adapted model, side by side."""

from pathlib import Path
from typing import Literal

from ...data.errors import QuorankError
from ...data.folders import write_text
from ...data.settings import RequestFormat
from ...slurm.environment import is_first_process
from ..runs.history import read_history
from ..runs.run import Run, run_folder, validated_folder
from ..runs.tracker import log_summary
from ..runtime.launch import launch
from ..settings import TrainerSettings
from .results import Evaluation


def evaluate(
    run: str | Path,
    requests: str | Path | None = None,
    devices: int | None = None,
    split: Literal["validation", "test"] = "test",
    report: str | Path | None = None,
    options: RequestFormat | None = None,
) -> Evaluation:
    """Evaluate a run's best model on a held-out split, or on a file of labelled `requests`.

    Writes an HTML report to `report`, by default `report.html` in the run, and the metrics to its W&B summary.
    """
    source = Run.open(validated_folder(run) if split == "validation" and not requests else run)
    source.best_checkpoint()
    source.data.check_files()
    page = Path(report) if report else run_folder(run) / "report.html"
    if page.suffix != ".html":
        raise QuorankError(f"--report {page} must be an .html file")
    # The machine that evaluates need not be the kind that trained.
    trainer = TrainerSettings(timeout_minutes=source.settings.trainer.timeout_minutes)
    if options and not requests and (options.log or options.group):
        raise QuorankError("--log and --group go with --requests; a held-out split has its histories already")
    arguments = source.folder, split, requests, options or RequestFormat()
    result = launch(f"{__package__}.on_ranks:evaluate_on_ranks", arguments, devices, trainer)
    if is_first_process():
        from .report import render_report

        write_text(page, render_report(source.folder.name, result, read_history(source.folder)))
        # Closing the W&B run of a job that still trains would mark that one as finished.
        if source.progress().finished(*source.settings.stages):
            on = Path(requests).stem if requests else split
            values = {f"{on}/{system}/{n}": e.mean for system, own in result.systems.items() for n, e in own.items()}
            log_summary(source, values)
    return result
