"""The options of `quorank tune`. Imports neither torch nor Optuna."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from ...data.settings import Section

STRATEGIES = {
    "local": f"{__package__}.strategies.local:Local",
    "bayesian": f"{__package__}.strategies.samplers:Bayesian",
    "random": f"{__package__}.strategies.base:Strategy",
    "grid": f"{__package__}.strategies.samplers:Grid",
    "evolutionary": f"{__package__}.strategies.samplers:Evolutionary",
    "population": f"{__package__}.strategies.population:Population",
}
"""Each name that `--strategy` takes has the import path of its class, which only a worker imports."""


class SearchSettings(Section):
    """These settings say how a study searches."""

    strategy: str = "local"
    """local is Bayesian search near the best trial. In a population, poor trials go on from a good one's weights."""
    pruner: Literal["curve", "hyperband", "sample", "median", "none"] = "curve"
    """How a trial ends early: by its extrapolated curve, Hyperband over epochs or over the data, or the median."""
    folds: PositiveInt = Field(default=1, le=5)
    """A challenger must lead the best trial on each of this many validation folds in turn."""
    auto_dsn: bool = False
    """First choose a table's operations and field widths in one weight-sharing network."""
    space: Path | None = None
    """A YAML file that changes the search space."""
    warm_start: tuple[Path, ...] = ()
    """An earlier study, or a folder of them. The best settings of the nearest are tried first. May be repeated."""
    cold_start: bool = False
    """Do not begin with the defaults."""
    trust_best: bool = False
    """Take the best trial even if its lead over the defaults is within chance."""
    no_refit: bool = False
    """Keep the winning trial as it is, and do not train it again with the validation split added."""
    max_trials: PositiveInt = Field(default=10_000, le=100_000)
    """Of each stage."""

    @field_validator("strategy")
    @classmethod
    def _is_registered(cls, name: str) -> str:
        if name not in STRATEGIES:
            raise ValueError(f"choose one of {', '.join(STRATEGIES)}")
        return name
