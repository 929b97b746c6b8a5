"""`quorank demo`: the whole pipeline on a small synthetic log, with no account or network."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..data.folders import require_unused
from ..data.prepare.prepare import prepare
from ..data.prepare.settings import PrepareSettings
from ..data.synthetic import write_synthetic_log
from ..modules.embeddings.placement import has_torchrec
from .evaluation.evaluate import evaluate
from .evaluation.results import Evaluation
from .settings import settings_from
from .train import train

USERS, ITEMS = 3000, 3000


class Demo(NamedTuple):
    """This holds the demo's evaluation and one example request."""

    evaluation: Evaluation
    history: list[int]
    next_item: int
    """What the user really picked next."""
    ranked: list[int]


def demo(out: str | Path | None = None) -> Demo:
    """Prepare a synthetic log, train on it, evaluate and rank.

    The log, data, run and model are kept in the new folder `out`, or in a temporary one.
    """
    from .ranker import Ranker
    from .serving.export import export

    if out is not None:
        require_unused(Path(out))
    with tempfile.TemporaryDirectory(prefix="quorank-demo-") if out is None else nullcontext(out) as name:
        folder = Path(name)
        log, items = write_synthetic_log(folder, USERS, ITEMS)
        prepare(log, folder / "data", PrepareSettings(items=str(items)))
        settings = {
            "trainer.accelerator": "cpu",
            "embedding.placement": "sharded" if has_torchrec() else "auto",
            "model": {"dim": 32, "hidden": 32},
            "data.max_history": 20,
            "base": {"max_epochs": 4, "batch_size": 1024},
            "adapter": {"max_epochs": 3, "batch_size": 256},
            "wandb.mode": "offline",
        }
        train(folder / "data", folder / "run", settings_from(settings), devices=2)
        evaluation = evaluate(folder / "run", devices=1)
        ranker = Ranker.load(export(folder / "run", folder / "model"))
        *history, next_item = pq.read_table(log, filters=pc.field("user_id") == 0)["item_id"].to_pylist()
        candidates = [*(item for item in range(7, ITEMS, ITEMS // 9) if item != next_item), next_item]
        return Demo(evaluation, history, next_item, ranker.rank(history, candidates, user=0).ranked)
