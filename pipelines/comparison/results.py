"""The result of a comparison. Imports no torch."""

from pydantic import BaseModel, Field, computed_field

from ..evaluation.results import Estimate, Scores

OLD, NEW, DIFFERENCE = "old", "new", "difference"
FIRST, OVERLAP = "first", "overlap"
"""The share of lists whose first item is the same, and the share of the old top that is still in the new one."""
ENOUGH_REQUESTS = 30
"""On fewer there is no interval. The normal one would be too narrow, and of no width if they happen to agree."""


class Cost(BaseModel):
    """This says what one model costs to serve."""

    path: str
    bytes: int
    """Of its export."""
    latency_ms: float
    """The median time to score one request, once it is featurised."""
    latency_p95_ms: float


class Verdict(BaseModel):
    """A verdict is a condition, with the value that its figure turned out to have."""

    condition: str
    value: float
    holds: bool

    def __str__(self) -> str:
        return f"{self.condition} {'holds' if self.holds else 'fails'}: it is {self.value:.4g}"


class Paired(Scores):
    """This holds the systems `old`, `new` and their `difference`, and how alike the tops of their lists are."""

    top: dict[str, Estimate]


class Comparison(Paired):
    """A comparison holds two models' metrics on the same requests, overall and by slice, and their costs."""

    on: str
    """The split or file."""
    trained_on: int
    """The requests that were left out because a model has trained on them."""
    slices: dict[str, dict[str, Scores]]
    """An id is new, or rare, by the old model's training."""
    catalogue: Paired | None
    """The positives among all items, if both models were trained with shared negatives."""
    old: Cost
    new: Cost
    notes: list[str]
    conditions: list[Verdict] = Field(default_factory=list)

    @computed_field
    @property
    def passed(self) -> bool:
        """Tell whether every condition holds."""
        return all(verdict.holds for verdict in self.conditions)
