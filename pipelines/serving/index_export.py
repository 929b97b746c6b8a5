"""`quorank export --index`: add an index to an export, tuned and measured on the users of its run's data."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.numpy import save

from ...data.dataset import Dataset
from ...data.errors import QuorankError
from ...data.folders import checksum
from ...data.jagged import Jagged
from ...data.loading.blocks import EventOrder
from ...data.loading.stream import held_out_stream, training_stream
from ...data.requests import Requests
from ...data.schema import ITEM
from ...modules.spec import ModelSpec
from .exported_model import ExportedModel
from .index import LEAST_ITEMS, IndexSearch, build_index, require_faiss
from .index_tuning import tune
from .manifest import INDEX
from .retrieval import exact_search, query_vectors

_BATCHES, _BATCH_SIZE = 16, 125


def require_indexable(spec: ModelSpec) -> None:
    """Refuse a model that an index cannot serve, before anything is written."""
    if not spec.retrieves:
        raise QuorankError(
            "--index is for a model that retrieves by dot product, and this one was not trained with "
            "data.shared_negatives; leave it out"
        )
    if spec.schema.feature(ITEM).size <= LEAST_ITEMS:
        raise QuorankError(f"--index needs at least {LEAST_ITEMS} items; leave it out, and search is exact")
    require_faiss("--index")


def _requests(data: Dataset, max_history: int) -> Iterator[Requests]:
    """Yield a sample of the validation requests, or if there are none of the users' late training events."""
    stream = held_out_stream(data, "validation", max_history, _BATCH_SIZE, user_events=True)
    if not data.sizes("validation").targets.any():
        stream = training_stream(data, EventOrder(max_history, per_user=1, user_events=True), _BATCH_SIZE, 0)
    return map(stream.requests, range(min(stream.steps_per_epoch, _BATCHES)))


def write_index(folder: Path, data: Dataset) -> None:
    """Add the index to an export's folder and to its manifest."""
    model = ExportedModel.load(folder, allow_code=True)
    exact, batches = exact_search(model.scorer), list(_requests(data, model.scorer.spec.max_history))
    arrays = build_index(exact)
    queries = torch.cat([query_vectors(model.scorer, batch) for batch in batches])
    seen = Jagged.concat([batch.user_events.seen for batch in batches if batch.user_events])
    report = tune(IndexSearch(arrays, exact, ()), queries, None if model.manifest.repeats else seen)
    (folder / INDEX).write_bytes(save(arrays))
    files = model.manifest.files | {INDEX: checksum(folder / INDEX)}
    model.manifest.model_copy(update={"index": report, "files": files}).write(folder)
