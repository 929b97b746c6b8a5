"""Requests ranked a second, from the user's own ids to their order."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from plain import Plain

from quorank.pipelines.export import export
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.train import train

from .bench import LARGE, Bench, Row, quorank, ratio, spread

_HISTORY, _PLAIN_BATCH = 50, 256
Rows = list[dict[str, Any]]


@torch.inference_mode()
def _plainly(model: Plain, index: dict[int, int], rows: Rows, size: int) -> list[list[int]]:
    ranked, device = [], model.items.weight.device
    for chunk in (rows[start : start + size] for start in range(0, len(rows), size)):
        histories = [[index.get(item, 0) for item in row["history"][-_HISTORY:]] for row in chunk]
        candidates = torch.tensor([[index.get(item, 0) for item in row["candidates"]] for row in chunk], device=device)
        padded = torch.tensor([row + [0] * (_HISTORY - len(row)) for row in histories], device=device)
        orders = model(padded, candidates).argsort(1, descending=True).tolist()
        ranked += [[row["candidates"][place] for place in order] for row, order in zip(chunk, orders, strict=True)]
    return ranked


def _singly(ranker: Ranker, rows: Rows, adapter: bool) -> None:
    for row in rows:
        ranker.rank(**row, adapter=adapter)


def contest(bench: Bench) -> Iterator[Row]:
    folder, requests = bench.scratch(), bench.logs / LARGE / "requests.parquet"
    brief = {"base.max_steps": 150, "adapter.max_steps": 30, "validation.max_requests": 2000}
    assert train(bench.data().folder, folder / "run", bench.settings(brief), devices=1)["adapter_helped"]
    ranker = Ranker.load(export(folder / "run", folder / "model"), bench.device)
    ids = [int(name) for name in ranker.collator.catalogue.vocabulary("item").ids.to_pylist()]
    index, rng = {item: place + 1 for place, item in enumerate(ids)}, np.random.default_rng(0)
    histories = pq.read_table(requests)["history"].to_pylist()
    for width, count in ((20, 3000), (1000, 512)):
        rows = [{"history": h, "candidates": rng.choice(ids, width, False).tolist()} for h in histories[:count]]
        for adapter in (True, False):
            plain = Plain(len(ids) + 1, 0, "gru4rec", _HISTORY, adapter).eval().to(bench.device)
            label, some = f"{width:,} candidates, {'adapted' if adapter else 'base'}", rows[:200]
            singly = partial(_singly, ranker, some, adapter), partial(_plainly, plain, index, some, 1)
            yield ratio(f"singly, {label}", *bench.rates(*((side, len(some)) for side in singly)), goal=3)
            bulk = (
                partial(ranker.rank_table, pa.Table.from_pylist(rows), adapter),
                partial(_plainly, plain, index, rows, _PLAIN_BATCH),
            )
            yield ratio(f"in bulk, {label}", *bench.rates(*((side, count) for side in bulk)), goal=3)
    command = partial(quorank, "rank", folder / "model", requests, "--out", folder / "ranked.parquet")
    (speeds,) = bench.rates((command, len(histories)))
    yield Row(f"`quorank rank` on {len(histories):,} requests, start-up included", spread(speeds), "", "")
