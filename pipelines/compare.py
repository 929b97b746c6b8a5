"""`quorank compare`: is a new model better than an old one, on the same requests?"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from ..data.dataset import Dataset
from ..data.errors import QuorankError
from ..data.folders import is_read_only, write_text
from ..data.schema import ITEM, Schema
from ..data.settings import RequestFormat
from .comparison.conditions import Condition, figures_of
from .comparison.contender import Contender, is_run, shared_schema, spec_of
from .comparison.page import render_comparison
from .comparison.pairing import on_catalogue, on_lists
from .comparison.results import Comparison
from .comparison.scoring import costs, score
from .comparison.sources import HeldOutSplit, LabelledFile, LogSplit, RequestSource, TableSplit
from .comparison.translation import index_map
from .evaluation.baselines import by_kind
from .evaluation.evaluate import checked_page
from .evaluation.evaluator import ALL
from .evaluation.results import later_training_note
from .runs.run import run_folder

_MOST_TRAINED_ON = 0.9
"""Beyond this share of the rows, what is left cannot stand for them."""


def compare(
    old: str | Path,
    new: str | Path,
    data: str | Path | None = None,
    requests: str | Path | None = None,
    *,
    split: HeldOutSplit = "test",
    by: str | None = None,
    require: Sequence[str] = (),
    report: str | Path | None = None,
    options: RequestFormat | None = None,
    device: str = "cpu",
    allow_code: bool = False,
    show: Callable[[Comparison], None] | None = None,
) -> Comparison:
    """Compare two runs or exports on a held-out `split` of `data`, or on a file of labelled `requests`.

    Requests that either model has trained on are left out. `by` names a column of the file to slice by. The result's
    `passed` says whether all conditions to `require` hold. Writes a page where `page_path` says. `show` is given the
    result first, so that a full disk does not lose it.
    """
    options, paths = options or RequestFormat(), [Path(old), Path(new)]
    if (data is None) == (requests is None):
        raise QuorankError("give prepared data with --data, or else a file with --requests")
    if data is not None and (options.log or options.group or by):
        raise QuorankError("--log, --group and --by go with --requests; leave them out for --data")
    if device != "cpu" and not torch.cuda.is_available():
        raise QuorankError(f"--device is {device}, but torch sees no GPU; leave it out")
    conditions = [Condition.parse(text) for text in ([require] if isinstance(require, str) else require)]
    dataset = None if data is None else _with_split(Dataset(Path(data)), split)
    schemas = {str(path): spec_of(path).schema for path in reversed(paths)}
    schema = shared_schema(schemas | ({str(data): dataset.schema} if dataset else {}))
    if dataset or options.group:
        schema.group = dataset.schema.group if dataset else options.group
    for condition in conditions:
        condition.require_possible(schema)
    page, models = page_path(new, report), [Contender(path, device, allow_code) for path in paths]
    if dataset is None:
        source = LabelledFile(str(requests), options, by, schema, models)
    else:
        source = (LogSplit if schema.has_history else TableSplit)(dataset, split, models)

    result = _judge(models, source, schema)
    if dataset and split == "validation":
        result.notes.append("A model that was chosen on this validation split looks a little better than it is.")
    if dataset and split == "test" and (share := dataset.manifest.report.later_training_share):
        result.notes.append(later_training_note(share))
    figures = figures_of(result)
    result.conditions = [condition.verdict(figures) for condition in conditions]
    if show:
        show(result)
    if page:
        write_text(page, render_comparison(result))
    return result


def page_path(new: str | Path, report: str | Path | None) -> Path | None:
    """Say where the page goes: to `report`, or else into the new run or beside the new export, unless read-only."""
    if report:
        return checked_page(report)
    folder = Path(new).resolve()
    page = run_folder(new) / "comparison.html" if is_run(folder) else Path(f"{folder}-comparison.html")
    return None if is_read_only(page.parent) else page


def _with_split(data: Dataset, split: HeldOutSplit) -> Dataset:
    data.check_files()
    if not data.manifest.report.requests[split]:
        other = "--split validation, or " if split == "test" and data.manifest.report.requests["validation"] else ""
        raise QuorankError(f"{data.folder} has no {split} split; give {other}labelled requests with --requests")
    return data


def _judge(models: Sequence[Contender], source: RequestSource, schema: Schema) -> Comparison:
    left_out, notes = _trained_on(models, source)
    retrieve = all(model.spec.retrieves for model in models)
    old, new = (score(model, source, left_out, models[1].manifest.repeats if retrieve else None) for model in models)
    if not (np.array_equal(old.keys, new.keys) and np.array_equal(old.labels.offsets, new.labels.offsets)):
        raise QuorankError(f"the two models divide {source.name} into different requests; say how with --group")
    slices = old.slices | {kind: labels[old.keys] for kind, labels in source.slices.items()}
    results, top = on_lists(schema, old, new, slices)
    if ALL not in results:
        wanted = "request with both a positive and a negative" if schema.has_history else "labelled row"
        raise QuorankError(f"there is no {wanted} in {source.name}")
    catalogue = None
    if old.lists and new.lists:
        catalogue = on_catalogue(old.lists, new.lists, index_map(models[0].catalogue, models[1].catalogue, ITEM))
    old_cost, new_cost = costs(models, [old.sample, new.sample])
    parts = {"slices": by_kind(results), "catalogue": catalogue, "old": old_cost, "new": new_cost, "notes": notes}
    return Comparison(**dict(results[ALL]), **parts, top=top, on=source.name, trained_on=new.left_out)


def _trained_on(models: Sequence[Contender], source: RequestSource) -> tuple[np.ndarray, list[str]]:
    """Mark the keys that either model has trained on, and say what was found."""
    left_out, notes = np.zeros(source.keys.max(initial=0) + 1, bool), []
    known = [model.training_data for model in models if model.training_data]
    for model in {model.path: model for model in models}.values():
        # Data that was appended to a model's trains on all that it did, so the other model's check covers both.
        if not model.training_data and any(map(model.came_before, known)):
            continue
        if isinstance(marked := source.trained_on(model), str):
            notes.append(f"Whether {model.path} has trained on these requests could not be checked: {marked}.")
        elif marked[source.keys].any():
            left_out |= marked[: len(left_out)]
            found = f"{model.path} has trained on {marked[source.keys].mean():.1%} of the rows of {source.name}"
            if left_out[source.keys].mean() > _MOST_TRAINED_ON:
                raise QuorankError(f"{found}; compare on later requests, such as the test split of the newest data")
            notes.append(f"{found}. Their requests are left out.")
    return left_out, notes
