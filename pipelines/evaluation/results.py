"""The result of an evaluation. Imports no torch."""

from pydantic import BaseModel

POPULARITY, BASE, ADAPTED, GAIN = "popularity", "base", "adapted", "gain"
CONSTANT, LOGGED_ORDER, FREQUENCY, RECENCY = "constant", "logged order", "own frequency", "own recency"
MEAN = "mean"
"""Of several objectives' first metrics."""
FIT = "fit"
"""The share of a constant's loss that a model saves, as a mean over the objectives."""
NO_HISTORY = " without history"
Z95 = 1.959964
NOTABLE_PSI = 0.25
"""A population stability index above this is customarily read as a large shift."""


def title_of(metric: str) -> str:
    """Spell a metric's name for people to read."""
    name, _, label = metric.partition("/")
    if name.startswith("catalogue "):
        return name.replace("ndcg", "NDCG").replace("hr@", "HR@").replace("gauc", "GAUC")
    name = (
        name.replace("_", " ")
        if len(name.partition("@")[0]) > 4 or name in (MEAN, FIT) or name.startswith("hit")
        else name.upper()
    )
    return f"{name} of {label}" if label else name


def later_training_note(share: float) -> str:
    """Say how much of the future a model was trained on, when each user's last events are held out."""
    return (
        f"{share:.0%} of training events are later than a given test event, which can flatter the test figures; "
        "prepare with --split time to rule that out."
    )


class Estimate(BaseModel):
    """An estimate is a metric's value with its margin of error."""

    mean: float
    margin: float | None
    """Half the width of a 95% interval over requests, by the normal approximation. A lone request has none."""

    @property
    def is_positive(self) -> bool:
        """Tell whether its whole interval is above zero."""
        return self.margin is not None and self.mean > self.margin

    def __str__(self) -> str:
        return f"{self.mean:.4f}" + ("" if self.margin is None else f" ±{self.margin:.4f}")


class Scores(BaseModel):
    """This holds every system's metrics on one set of requests."""

    requests: int
    systems: dict[str, dict[str, Estimate]]
    """By system, then metric. `gain` is adapted minus base, paired by request. A baseline may lack some metrics."""

    @property
    def metrics(self) -> list[str]:
        """The names of the models' metrics."""
        return list(max(self.systems.values(), key=len))


class TableSize(BaseModel):
    """This gives one form of a run's item table: its size, and how the base model validated with it."""

    form: str
    bytes: int
    ndcg: float


class Reliance(BaseModel):
    """This says what becomes of a model when one of its inputs is shuffled."""

    shift: float
    """The mean absolute change of a score: the first label's logit or number."""
    loss: Estimate
    """How far the first metric falls, paired by request."""


class Importance(BaseModel):
    """This holds the permutation importance of a model's inputs, on a sample of requests."""

    requests: int
    metric: str
    features: dict[str, Reliance]
    """The largest shift is first."""


class Drift(BaseModel):
    """This says how far a feature's values are from those of the training rows."""

    psi: float
    """The population stability index."""
    unseen: float
    """The share of values that no training row has."""


class Evaluation(Scores):
    """An evaluation holds the scores on a split or file: overall, by slice and by sampler."""

    on: str
    """The split or file."""
    skipped: int
    """Requests without a positive or without a negative, and rows without a label."""
    slices: dict[str, dict[str, Scores]]
    samplers: dict[str, Scores]
    """The same positives among the negatives of samplers that training never saw."""
    catalogue: Scores | None = None
    """The positives among all items, for a model that was trained with shared negatives."""
    importance: Importance | None = None
    drift: dict[str, Drift] = {}
    table_sizes: list[TableSize] = []
    later_training_share: float | None = None
    """On the test split of `--split last`, the share of training events that are later than a given test event."""
