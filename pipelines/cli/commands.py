"""One function a command. Each imports what it needs, so that `--help` and `submit` never load torch."""

import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ...data.prepare.settings import PrepareSettings
from ...data.settings import RequestFormat, TextFormat
from ...slurm.environment import is_first_process
from ...slurm.settings import Resources, read_profile
from ..settings import Cluster
from ..tuning.settings import SearchSettings
from . import display
from .parser import options_of, training_settings

if TYPE_CHECKING:
    from ...data.featurizer.item_filter import ItemFilter

_CONDITION_FAILED = 3
"""The exit status of a comparison that worked, and whose answer is no."""


def demo(command: Namespace) -> None:
    """Run the whole pipeline on a synthetic log, and print the results."""
    from ..demo import ITEMS, USERS, demo

    print(f"A synthetic log and impressions of {USERS:,} users and {ITEMS:,} items, trained on 2 ranks.", flush=True)
    result = demo(command.out)
    print(f"\nA user was shown {result.shown}, and clicked {result.clicked}.")
    print(f"The model ranks them {result.ranked}.\n")
    display.evaluation(result.evaluation)
    print("The log is synthetic, so these figures say nothing about real data.")


def prepare(command: Namespace) -> None:
    """Prepare a log or a wide table, and print its report."""
    from ...data.dataset import DataManifest
    from ...data.prepare.prepare import prepare
    from ..runs.capacity import plan

    report = prepare(command.log, command.out, options_of(PrepareSettings, command))
    schema = DataManifest.read(command.out).request_schema
    if schema.has_history:
        display.data_report(report, command.out, plan(command.out))
    else:
        display.table_report(report, command.out, schema)


def _left_of(command: Namespace) -> float:
    """A budget is for the whole command, its imports included."""
    return max(command.budget - (time.monotonic() - command.started), min(command.budget, 1e-3))


def features(command: Namespace) -> None:
    """Search for features or apply a list of them, and print them."""
    from ..features import apply_features, find_features

    if command.list:
        found = apply_features(command.data, command.out, command.list)
    else:
        found = find_features(command.data, command.out, _left_of(command), command.kinds, command.seed)
    display.features(found, command.out)


def train(command: Namespace) -> None:
    """Train or resume a run, and print its best checkpoints."""
    from ..train import train

    metrics = train(
        command.data,
        command.out,
        training_settings(command),
        command.devices,
        command.stage,
        command.init,
        command.refit,
        command.profile,
    )
    if is_first_process():
        display.training_summary(metrics)


def tune(command: Namespace) -> None:
    """Work on a study, and print its outcome."""
    from ..tuning.outcome import LeftToAnother
    from ..tuning.tune import tune

    search, settings = options_of(SearchSettings, command), training_settings(command)
    spent = time.monotonic() - command.started
    try:
        outcome = tune(command.data, command.out, command.budget, search, settings, command.workers, spent)
    except LeftToAnother as news:
        print(news)
    else:
        display.study(outcome, command.out)


def evaluate(command: Namespace) -> None:
    """Evaluate a run, and print its metrics."""
    from ..evaluation.evaluate import evaluate, report_path

    options = options_of(RequestFormat, command)
    show = (lambda result: print(result.model_dump_json(indent=1))) if command.json else display.evaluation
    evaluate(
        command.run,
        command.requests,
        command.devices,
        command.split,
        command.report,
        options,
        show,
        importance=command.importance,
    )
    if is_first_process() and not command.json:
        page = report_path(command.run, command.report)
        print(f"The full report: {page}" if page else "The run is read-only; for the full report, give --report FILE.")


def compare(command: Namespace) -> int:
    """Compare two models, print the result, and return the exit status that the conditions decide."""
    from ..compare import compare, page_path

    if not is_first_process():
        return 0
    result = compare(
        command.old,
        command.new,
        command.data,
        command.requests,
        split=command.split,
        by=command.by,
        require=command.require,
        report=command.report,
        options=options_of(RequestFormat, command),
        device=command.device,
        allow_code=command.allow_code,
        show=(lambda result: print(result.model_dump_json(indent=1))) if command.json else display.comparison,
    )
    if not command.json:
        page = page_path(command.new, command.report)
        print(f"The full report: {page}" if page else "NEW is read-only; for the full report, give --report FILE.")
    for line in result.notes if command.json else ():
        print(f"quorank: {line}", file=sys.stderr)
    for verdict in result.conditions:
        if not verdict.holds:
            print(f"quorank: {verdict}", file=sys.stderr)
    return 0 if result.passed else _CONDITION_FAILED


def export(command: Namespace) -> None:
    """Export a run's best model."""
    from ..serving.export import export
    from ..serving.manifest import ExportManifest

    print(f"Exported {export(command.run, command.out, command.onnx, command.index)}")
    if index := ExportManifest.read(command.out).index:
        recalls = " and ".join(f"{recall:.3f} of the best {k}" for k, recall in index.recall.items())
        print(
            f"Against exact search, its index found {recalls} items, on {index.queries:,} requests of the run's data."
        )


def _loading(command: Namespace) -> dict[str, Any]:
    return {name: getattr(command, name) for name in ("items", "text_model", "allow_code")}


def _print_tally(command: Namespace, done: str, tally: Mapping[str, int]) -> None:
    if is_first_process():
        kinds = "unknown", "empty", "short"
        fallbacks = [f"{count:,} {name}" for name, count in tally.items() if name.startswith(kinds) and count]
        print(f"{done} into {command.out}. Fallbacks: {', '.join(fallbacks) or 'none'}.")


def rank(command: Namespace) -> None:
    """Rank a file of requests, and print the fallbacks that they took."""
    from ..rank import rank

    options = options_of(RequestFormat, command)
    adapter = not command.no_adapter
    tally = rank(
        command.model,
        command.requests,
        command.out,
        adapter,
        command.devices,
        options,
        command.blend,
        explain=(5 if command.explain else None) if command.explain_top is None else command.explain_top,
        **_loading(command),
    )
    unit = "rows" if "rows" in tally else "requests"
    _print_tally(command, f"Ranked {tally[unit]:,} {unit}", tally)


def _item_filter(command: Namespace, options: TextFormat) -> "ItemFilter | None":
    from ...data.featurizer.item_filter import ItemFilter

    allow = command.allow if command.allow_file is None else command.allow_file
    exclude = command.exclude if command.exclude_file is None else command.exclude_file
    if allow is None and exclude is None and not command.where and command.attributes is None:
        return None
    # The separator and the names of columns are those of the command's input.
    text = TextFormat(encoding=options.encoding, missing=options.missing, list_separator=options.list_separator)
    return ItemFilter(allow, exclude, command.where, command.attributes, text)


def recommend(command: Namespace) -> None:
    """Recommend items for a file of requests, and print the fallbacks that they took."""
    from ..recommend import recommend

    options = options_of(RequestFormat, command)
    tally = recommend(
        command.model,
        command.requests,
        command.out,
        command.top,
        item_filter=_item_filter(command, options),
        keep_seen=command.keep_seen,
        adapter=command.adapter,
        exact=command.exact,
        devices=command.devices,
        options=options,
        **_loading(command),
    )
    _print_tally(command, f"Wrote recommendations for {tally['requests']:,} requests", tally)


def similar(command: Namespace) -> None:
    """Find similar items, and print the fallbacks that they took."""
    from ..recommend import similar

    options = options_of(TextFormat, command)
    tally = similar(
        command.model,
        command.input,
        command.out,
        command.top,
        item_filter=_item_filter(command, options),
        devices=command.devices,
        options=options,
        **_loading(command),
    )
    _print_tally(command, f"Wrote the neighbours of {tally['items']:,} items", tally)


def vectors(command: Namespace) -> None:
    """Write the vectors of items or of users, and print the fallbacks that they took."""
    from ..recommend import vectors

    options = options_of(RequestFormat, command)
    tally = vectors(
        command.model,
        command.requests,
        command.out,
        devices=command.devices,
        options=options,
        **_loading(command),
    )
    unit = "items" if command.requests is None else "requests"
    _print_tally(command, f"Wrote the vectors of {tally[unit]:,} {unit}", tally)


def serve(command: Namespace) -> int:
    """Answer HTTP requests until a signal comes, and return the exit status."""
    from .serve import serve_until_stopped

    return serve_until_stopped(command, _loading(command))


def plan(command: Namespace) -> None:
    """Print the memory that a run would need."""
    from ..runs.capacity import plan

    display.plan(plan(command.data, options_of(Cluster, command), training_settings(command)))


def submit(command: Namespace) -> None:
    """Queue a command on SLURM, or in a dry run print its job scripts."""
    from .submit import submit

    path = command.profile or os.environ.get("QUORANK_PROFILE")
    profile = read_profile(path) if path else {}
    for name in ("sbatch", "setup"):
        setattr(command, name, [*profile.pop(name, []), *getattr(command, name, [])])
    jobs = submit(command.inner, options_of(Resources, command, profile), command.dry_run)
    if not jobs:
        print("The run is already finished, so nothing was submitted.", file=sys.stderr)
    for job in jobs:
        print(f"Submitted job {job.id}, logging to {job.log}" if job.id else job.script)


def status(command: Namespace) -> None:
    """Print where a run stands, as text or JSON."""
    from ..runs.status import status

    result = status(command.run)
    if command.json:
        print(json.dumps(asdict(result), indent=1))
    else:
        display.status(result)


def selftest(command: Namespace) -> int:
    """Check this machine, print each result, and return the exit status."""
    from ..selftest import selftest

    checks = selftest(command.devices, command.folder)
    if not is_first_process():
        return 0
    for check in checks:
        print(f"{'ok  ' if check.passed else 'FAIL'}  {check.name}: {check.detail}")
    return 0 if all(check.passed for check in checks) else 1
