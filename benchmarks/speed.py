"""Time Quorank beside a plain PyTorch transcription of the paper's recipe, in one run and on one core.

LOG is a folder with log.parquet, items.parquet and requests.parquet. The result is the table of docs/speed.md.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

from quorank.data.blocks import EventOrder
from quorank.data.dataset import Dataset
from quorank.data.pools import Pools
from quorank.data.prepare.log import prepare
from quorank.data.prepare.settings import PrepareSettings
from quorank.data.sampler import Sampler
from quorank.data.stream import training_stream
from quorank.data.synthetic import write_synthetic_log
from quorank.pipelines.export import export
from quorank.pipelines.history import read_history
from quorank.pipelines.ranker import Ranker
from quorank.pipelines.settings import settings_from
from quorank.pipelines.train import train

DIM, HIDDEN, HEAD, DROPOUT = 64, 128, 32, 0.2
PLAIN_BATCH, REPEATS, WINDOW_STEPS = 256, 3, 30
Row = tuple[str, list[float], list[float]]


class Plain(nn.Module):
    """A padded history per target, `nn.Embedding` and the MLP head, at Quorank's default sizes."""

    def __init__(self, items: int, encoder: str, history: int) -> None:
        super().__init__()
        self.items, self.dropout, self.recurrent = nn.Embedding(items, DIM), nn.Dropout(DROPOUT), encoder == "gru4rec"
        self.gru, self.out = nn.GRU(DIM, HIDDEN, batch_first=True), nn.Linear(HIDDEN, DIM)
        self.positions = nn.Parameter(torch.zeros(history, DIM))
        layer = nn.TransformerEncoderLayer(DIM, 2, HIDDEN, DROPOUT, batch_first=True)
        self.attention = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Sequential(nn.Linear(2 * DIM, HEAD), nn.ReLU(), nn.Linear(HEAD, 1))

    def forward(self, history: Tensor, lengths: Tensor, candidates: Tensor) -> Tensor:
        x = self.dropout(self.items(history))
        if self.recurrent:
            user = self.out(self.gru(x)[0][torch.arange(len(x)), lengths - 1])
        else:
            mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
            user = self.attention(x + self.positions, mask, is_causal=True)[torch.arange(len(x)), lengths - 1]
        vectors = self.items(candidates)
        return self.head(torch.cat([user[:, None].expand_as(vectors), vectors], 2))[..., 0]


def rates(work: Callable[[], object], amount: int) -> list[float]:
    """Units a second, after one call to warm up."""
    result = []
    for _ in range(REPEATS + 1):
        start = time.perf_counter()
        work()
        result.append(amount / (time.perf_counter() - start))
    return result[1:]


def plain_training(data: Dataset, encoder: str, history: int) -> list[float]:
    sampler = Sampler(Pools.read(data.folder / "pools"), 19)
    requests = training_stream(data, EventOrder(history), sampler, PLAIN_BATCH, seed=0).requests(0)
    arrays = requests.sequences.padded(0, history), requests.end, np.maximum(requests.candidates, 0)
    batch, labels = [torch.tensor(array).long() for array in arrays], torch.tensor(requests.labels).float()
    model = Plain(data.catalogue.fields["item"].size, encoder, history)
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(*batch), labels).backward()
        optimizer.step()

    torch.set_flush_denormal(True)
    return rates(step, len(requests))


def training(data: Dataset, work: Path) -> Iterator[Row]:
    """Quorank's figure is what a real run logs, with its loader and side features."""
    for encoder in ("gru4rec", "sasrec"):
        for history in (50, 200):
            run = work / f"{encoder}-{history}"
            settings = {"model.encoder": encoder, "data.max_history": history, "adapter.max_epochs": 0}
            settings |= {"base.max_steps": (REPEATS + 1) * WINDOW_STEPS, "trainer.log_steps": WINDOW_STEPS}
            settings |= {
                "validation.max_requests": 1,
                "trainer.threads": 1,
                "data.workers": 0,
                "wandb.mode": "disabled",
            }
            train(data.folder, run, settings_from(settings | {"trainer.accelerator": "cpu"}), devices=1)
            ours = [row["requests_per_second"] for row in read_history(run)]
            yield f"stage 1, {encoder}, history {history}", ours[-REPEATS:], plain_training(data, encoder, history)


def ranking(model: Path, requests: Path, work: Path) -> Iterator[Row]:
    """Both rank with a GRU and no adapter, from the user's own ids."""
    ranker, table = Ranker.load(model), pq.read_table(requests, columns=["history", "candidates"])
    index = {
        str(name): place for place, name in enumerate(ranker.collator.catalogue.vocabulary("item").ids.to_pylist())
    }
    plain = Plain(len(index) + 1, "gru4rec", 50).eval()

    @torch.inference_mode()
    def rank_plainly(rows: list[dict[str, list]]) -> None:
        for chunk in (rows[start : start + PLAIN_BATCH] for start in range(0, len(rows), PLAIN_BATCH)):
            histories = [[index.get(str(item), 0) for item in row["history"][-50:]] for row in chunk]
            candidates = torch.tensor([[index.get(str(item), 0) for item in row["candidates"]] for row in chunk])
            padded = torch.tensor([row + [0] * (50 - len(row)) for row in histories])
            plain(padded, torch.tensor([len(row) for row in histories]), candidates).argsort(1, descending=True)

    known = [item for row in table["candidates"].to_pylist() for item in row]
    for width in (20, 1000):
        rows = [
            row | {"candidates": np.resize(known[place : place + width], width).tolist()}
            for place, row in enumerate(table[:300].to_pylist())
        ]
        some, many = rows[:50], table.from_pylist(rows * (1 + 200 // width))
        yield (
            f"rank singly, {width:,} candidates",
            rates(lambda some=some: [ranker.rank(**row, adapter=False) for row in some], len(some)),
            rates(lambda some=some: [rank_plainly([row]) for row in some], len(some)),
        )
        yield (
            f"rank in bulk, {width:,} candidates",
            rates(lambda many=many: ranker.rank_table(many, adapter=False), len(many)),
            rates(lambda rows=many.to_pylist(): rank_plainly(rows), len(many)),  # noqa: B008
        )
    command = [sys.executable, "-m", "quorank.pipelines", "rank", model, requests, "--out", work / "ranked.parquet"]
    yield (
        "`quorank rank`, start-up included",
        rates(lambda: subprocess.run(command, check=True, capture_output=True), len(table)),
        [],
    )


def preparing(work: Path, events: int) -> Row:
    log, items = write_synthetic_log(work / str(events), events // 20, events // 50)
    outputs = (work / str(events) / f"data-{number}" for number in range(REPEATS + 1))
    speed = rates(lambda: prepare(log, next(outputs), PrepareSettings(items=str(items))), events)
    return f"`prepare`, {events:,} synthetic events", speed, []


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):,.0f} ({min(values):,.0f}-{max(values):,.0f})" if values else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", metavar="LOG", type=Path)
    parser.add_argument("--events", type=int, default=3_000_000, help="Of the larger log that `prepare` is timed on.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        prepare(options.log / "log.parquet", work / "data", PrepareSettings(items=str(options.log / "items.parquet")))
        rows = list(training(Dataset(work / "data"), work))
        rows += ranking(export(work / "gru4rec-50", work / "model"), options.log / "requests.parquet", work)
        rows += [preparing(work, events) for events in (options.events // 10, options.events)]
    print("| Requests or events a second | Quorank | Plain | Ratio |\n|---|---|---|---|")
    for label, ours, plain in rows:
        ratio = f"{statistics.median(ours) / statistics.median(plain):.1f}x" if plain else ""
        print(f"| {label} | {spread(ours)} | {spread(plain)} | {ratio} |")


if __name__ == "__main__":
    main()
