"""Requests ranked a second, from the user's own ids to their order."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from plain import Plain
from torch import Tensor

from quorank.pipelines.ranker import Ranker
from quorank.pipelines.serving.export import export
from quorank.pipelines.train import train

from .bench import LARGE, Bench, Row, quorank, ratio, spread

_HISTORY, _PLAIN_BATCH = 50, 256
Rows = list[dict[str, Any]]


@torch.inference_mode()
def _plainly(model: Plain, index: dict[int, int], rows: Rows) -> None:
    device = model.items.weight.device
    for row in rows:
        history = [index.get(item, 0) for item in row["history"][-_HISTORY:]]
        candidates = torch.tensor([[index.get(item, 0) for item in row["candidates"]]], device=device)
        scores = model(torch.tensor([history + [0] * (_HISTORY - len(history))], device=device), candidates)[0]
        _ = scores.tolist(), [row["candidates"][position] for position in scores.argsort(descending=True).tolist()]


@torch.inference_mode()
def _plainly_in_bulk(model: Plain, index: Tensor, histories: Tensor, candidates: Tensor) -> None:
    """From padded arrays of ids, which an array maps to indices."""
    for history, ids in zip(histories.split(_PLAIN_BATCH), candidates.split(_PLAIN_BATCH), strict=True):
        ids.gather(1, model(index[history], index[ids]).argsort(1, descending=True)).cpu()


def _singly(ranker: Ranker, rows: Rows, adapter: bool) -> None:
    for row in rows:
        ranker.rank(**row, adapter=adapter)


def contest(bench: Bench) -> Iterator[Row]:
    folder, requests = bench.scratch(), bench.logs / LARGE / "requests.parquet"
    brief = {"base.max_steps": 150, "adapter.max_steps": 30, "validation.max_requests": 2000}
    assert train(bench.data().folder, folder / "run", bench.settings(brief), devices=1)["adapter_helped"]
    ranker = Ranker.load(export(folder / "run", folder / "model"), bench.device)
    ids = [int(name) for name in ranker.scorer.collator.catalogue.vocabulary("item").ids.to_pylist()]
    index, rng = {item: number + 1 for number, item in enumerate(ids)}, np.random.default_rng(0)
    histories = pq.read_table(requests)["history"].to_pylist()
    for width, count in ((20, 3000), (1000, 512)):
        rows = [{"history": h, "candidates": rng.choice(ids, width, False).tolist()} for h in histories[:count]]
        padded = [(row["history"][-_HISTORY:] + [0] * _HISTORY)[:_HISTORY] for row in rows]
        arrays = [index.get(item, 0) for item in range(10_000)], padded, [row["candidates"] for row in rows]
        arrays = tuple(map(np.array, arrays))
        for adapter in (True, False):
            plain = Plain(len(ids) + 1, 0, "gru4rec", _HISTORY, adapter).eval().to(bench.device)
            label, some = f"{width:,} candidates, {'adapted' if adapter else 'base'}", rows[:200]
            singly = partial(_singly, ranker, some, adapter), partial(_plainly, plain, index, some)
            yield ratio(f"singly, {label}", *bench.rates(*((side, len(some)) for side in singly)), goal=3)
            bulk = (
                partial(ranker.rank_table, pa.Table.from_pylist(rows), adapter),
                partial(_plainly_in_bulk, plain, *(torch.tensor(array, device=bench.device) for array in arrays)),
            )
            yield ratio(f"in bulk, {label}", *bench.rates(*((side, count) for side in bulk)), goal=3)
    command = partial(quorank, "rank", folder / "model", requests, "--out", folder / "ranked.parquet")
    (speeds,) = bench.rates((command, len(histories)))
    yield Row(f"`quorank rank` on {len(histories):,} requests, start-up included", spread(speeds), "", "")
