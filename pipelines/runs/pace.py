"""A stage's batch, learning rates and warm-up, as they follow from the data's size and the ranks. Imports no torch."""

import math
from typing import Literal, TypeVar

from pydantic import BaseModel

from ...data.dataset import Dataset, Split
from ..settings import Settings, Stage
from .defaults import usual_rates

N = TypeVar("N", int, float)
_MOST_CANDIDATES_A_STEP = 1 << 21
_MOST_GROWTH = 8
"""A batch so many times the usual one still trains as good a model."""
REQUESTS_A_RANK, _ROWS_A_RANK = 8192, 65_536
"""So many requests of a log, or rows of a wide table, fill a GPU. A batch does not grow to give a rank more."""
_WARMUP_STEPS_A_DOUBLING = 10


class Pace(BaseModel):
    """A pace holds the numbers that a stage trains with. A run stores them, so that it resumes on any ranks."""

    batch_size: int
    """Requests in a step, over all ranks."""
    learning_rate: float
    table_learning_rate: float
    warmup_steps: int = 0
    growth: float = 1.0
    """The batch is so many times the usual one."""
    ranks: int = 1
    """They were chosen for this many."""

    def warmup_factor(self, step: int) -> float:
        """Return the share of the learning rates that a step takes. Steps count from 0."""
        return min((step + 1) / (self.warmup_steps + 1), 1.0)


def split_of(data: Dataset, settings: Settings, stage: Stage) -> Split:
    """Name the split that a stage trains on."""
    on_events = stage == "base" and settings.base.train_on == "events"
    return "logged" if data.manifest.logged and not on_events else "train"


def stores_requests(data: Dataset, settings: Settings, stage: Stage) -> bool:
    """Tell whether a stage trains on stored requests, and not on events among sampled negatives."""
    return split_of(data, settings, stage) == "logged" or not data.schema.has_history


def usual_batch_size(data: Dataset, settings: Settings, stage: Stage) -> int:
    """Return the batch that suits the data's size on one rank."""
    stored = stores_requests(data, settings, stage)
    per_user = None if stored else settings.targets_per_user(stage)
    targets = int(data.sizes(split_of(data, settings, stage)).sampled(per_user).sum())
    width = data.manifest.most_candidates if stored else settings.data.negatives
    if not data.schema.has_history:
        # Its steps are so cheap that their fixed cost counts.
        size = max(32, min(targets // 40, 1024), min(targets // 1024, 65_536))
        return max(min(size, _MOST_CANDIDATES_A_STEP // (16 * width)), 1)
    # Enough steps an epoch for a small log to learn, and batches that fill a GPU for a large one.
    return min(max(32, min(targets // 128, 2048), min(targets // 4096, 65_536)), _MOST_CANDIDATES_A_STEP // width)


def choose_pace(data: Dataset, settings: Settings, stage: Stage, ranks: int = 1) -> Pace:
    """Resolve what the settings leave to `auto`. The ranks decide only the batch, and the rest follows from that."""
    given, usual = settings.of(stage), usual_batch_size(data, settings, stage)
    filling = ranks * (REQUESTS_A_RANK if data.schema.has_history else _ROWS_A_RANK)
    size = _given_or(given.batch_size, max(usual, min(usual * min(ranks, _MOST_GROWTH), filling)))
    growth = min(max(size / usual, 1), _MOST_GROWTH)
    plain, suited = _plain_rates(stage, min(size, usual)), usual_rates(data, settings, stage)
    # Against shared negatives, higher rates make the loss spike, and the model may never recover.
    scale = 1 if stage == "base" and settings.data.shared_negatives else math.sqrt(growth)
    dense, tables = suited.get("learning_rate", plain[0]) * scale, suited.get("table_learning_rate", plain[1]) * scale
    warmup = round(_WARMUP_STEPS_A_DOUBLING * math.log2(growth)) if given.learning_rate == "auto" else 0
    return Pace(
        batch_size=size,
        learning_rate=_given_or(given.learning_rate, dense),
        table_learning_rate=_given_or(given.table_learning_rate, tables),
        warmup_steps=_given_or(given.warmup_steps, warmup),
        growth=growth,
        ranks=ranks,
    )


def fixed_pace(data: Dataset, settings: Settings, stage: Stage) -> Pace:
    """Resolve `auto` as it was meant by the runs that store no pace, whose batch never followed the ranks."""
    given = settings.of(stage)
    size = usual_batch_size(data, settings, stage) if given.batch_size == "auto" else given.batch_size
    dense, tables = _plain_rates(stage, size)
    return Pace(
        batch_size=size,
        learning_rate=_given_or(given.learning_rate, dense),
        table_learning_rate=_given_or(given.table_learning_rate, tables),
        warmup_steps=_given_or(given.warmup_steps, 0),
    )


def _plain_rates(stage: Stage, size: int) -> tuple[float, float]:
    """Return the rates of the dense layers and of the tables. A small batch is noisy, and wants small steps."""
    scale = math.sqrt(min(size, 2048) / 512) if stage == "base" else 1
    return 3e-3 * scale, 0.05 * scale


def _given_or(setting: Literal["auto"] | N, resolved: N) -> N:
    return resolved if setting == "auto" else setting
