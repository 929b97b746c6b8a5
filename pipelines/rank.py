"""`quorank rank`: stream a file of requests or rows through an exported model."""

from __future__ import annotations

import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from ..data.featurizer.histories import USER_ID
from ..data.featurizer.request_file import RequestFile
from ..data.io.cells import CANDIDATES
from ..data.settings import RequestFormat
from ..data.threads import limited_threads
from .model_source import ModelSource
from .output import Answer, Output, in_shares
from .ranker import Ranker
from .runtime.launch import check_devices, launch
from .serving.exported_model import Blend
from .settings import TrainerSettings
from .table_ranker import TableRanker

if TYPE_CHECKING:
    from .runtime.world import World

_RANKED = [USER_ID, CANDIDATES, "scores", "ranked"]
_OUTPUT = Output(b"scores", "ranking", (_RANKED, _RANKED[1:]))


def rank(
    model: str | Path,
    requests: str | Path,
    out: str | Path,
    adapter: bool = True,
    devices: int | None = None,
    options: RequestFormat | None = None,
    blend: Blend | None = None,
    allow_code: bool = False,
    *,
    items: str | Path | None = None,
    text_model: str | None = None,
    explain: int | None = None,
) -> Counter[str]:
    """Write a row for each row of `requests` to the Parquet file `out`. Return counts of them and of fallbacks.

    With a `blend`, the score is the weighted sum of the labels' predictions. `allow_code`, `items` and `text_model`
    are those of `Ranker.load`. With `explain`, each score gets so many of the causes that an `Explainer` finds.
    """
    if explain is not None:
        from .explainer import require_explained  # Plain ranking starts sooner without it.

        require_explained(explain)
    _OUTPUT.require_replaceable(Path(out))
    source = ModelSource(Path(model), items, text_model, allow_code)
    if not source.manifest().spec.schema.has_history and check_devices(devices) is None:
        # Encoding a table's rows takes longer than scoring them, and every rank would do it.
        devices = devices or 1
    arguments = source, requests, Path(out), adapter, options or RequestFormat(), blend, explain
    if check_devices(devices) is None and devices in (None, 1) and not _may_have_gpus():
        # Joining a world would import torch, which takes longer than ranking a small file.
        with limited_threads():
            return rank_on_ranks(None, *arguments)
    return launch(f"{__name__}:rank_on_ranks", arguments, devices, TrainerSettings())


def _may_have_gpus() -> bool:
    """Only torch can tell for sure. Without a driver's device file it would find none."""
    driver = any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg", "kfd"))
    return sys.platform != "linux" or driver or "SLURM_GPUS_ON_NODE" in os.environ


def rank_on_ranks(
    world: World | None,
    source: ModelSource,
    requests: str | Path,
    out: Path,
    adapter: bool,
    options: RequestFormat,
    blend: Blend | None,
    explain: int | None = None,
) -> Counter[str]:
    """Score a share of every part of the file with the whole model. Rank 0 writes the parts, in order.

    With no `world`, this process does it all on the CPU.
    """
    file = RequestFile(requests, source.manifest().spec.schema, options)
    ranker = source.load(TableRanker if file.as_rows else Ranker, world.device if world else "cpu")
    file.open_for(ranker.featurizer, labelled=False)
    answer = _answerer(ranker, file, world, adapter, blend)
    if explain:
        answer = _explaining(answer, ranker, world, explain, adapter, blend)

    def checked_tally() -> Counter[str]:
        # Every rank featurises all rows, but only its share of lists.
        tally = ranker.tally if file.as_rows or not world else sum(world.gather(ranker.tally), Counter[str]())
        ranker.featurizer.require_known(tally, file.source.location)
        return tally

    return _OUTPUT.write(out, answer(file.empty).schema, map(answer, file), checked_tally, world.rank if world else 0)


def _answerer(
    ranker: Ranker | TableRanker, file: RequestFile, world: World | None, adapter: bool, blend: Blend | None
) -> Answer:
    if isinstance(ranker, TableRanker):
        return lambda rows: pa.table(
            {name: rows[ours] for ours, name in file.ids.items()} | ranker.predict(rows, adapter, world, blend=blend)
        )
    answer = partial(ranker.rank_table, adapter=adapter, blend=blend)
    return in_shares(answer, world) if world else answer


def _explaining(
    answer: Answer, ranker: Ranker | TableRanker, world: World | None, top: int, adapter: bool, blend: Blend | None
) -> Answer:
    from .explainer import Explainer

    explainer = Explainer(ranker)

    def explained(rows: pa.Table) -> pa.Table:
        table, tally = answer(rows), ranker.tally.copy()
        causes = explainer.explain(rows, top, adapter, world, blend=blend)
        # Explaining has read the rows again, which must not count twice.
        ranker.tally.clear()
        ranker.tally.update(tally)
        return pa.table([*table.columns, *causes.columns], [*table.column_names, *causes.column_names])

    return explained
