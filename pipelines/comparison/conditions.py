"""The conditions of `--require`, and the names of the figures that they can be about."""

import math
import operator
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from ...data.errors import QuorankError, suggestion
from ...data.schema import Schema
from ...modules.registry import REQUEST_METRICS, ROW_METRICS
from ..evaluation.catalogue import METRICS
from ..evaluation.results import MEAN, Scores
from .results import DIFFERENCE, ENOUGH_REQUESTS, FIRST, NEW, OLD, OVERLAP, Comparison, Paired, Verdict

_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CATALOGUE = "catalogue."


class Condition(NamedTuple):
    """A condition bounds one figure of a comparison."""

    figure: str
    relation: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `FIGURE >= NUMBER`, or the same with another relation."""
        match = re.fullmatch(r"\s*(.*[^<>=\s])\s*([<>]=?)\s*([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)\s*", text)
        if not match or not math.isfinite(float(match[3])):
            raise QuorankError(
                f"--require {text!r} is not a figure, one of < <= > >=, and a number; write 'gauc >= 0' in quotes"
            )
        return cls(match[1], match[2], float(match[3]))

    def __str__(self) -> str:
        return f"{self.figure} {self.relation} {self.bound:.15g}"

    def require_possible(self, schema: Schema) -> None:
        """Refuse a misspelt figure before any work is done. Only the requests can tell whether a slice exists."""
        names = _possible_figures(schema)
        if not any(self.figure == name or self.figure.endswith(f":{name}") for name in names):
            raise self._unknown(self.figure.rpartition(":")[2], names)

    def verdict(self, figures: Mapping[str, float]) -> Verdict:
        """Judge the condition by the figures of a comparison."""
        if self.figure not in figures:
            metric, _, end = self.figure.rpartition(".")
            if metric in figures and end in ("low", "high"):
                raise QuorankError(
                    f"--require '{self}': {metric} is over fewer than {ENOUGH_REQUESTS} requests, which give no "
                    "interval; compare on more"
                )
            raise self._unknown(self.figure, figures)
        value = figures[self.figure]
        return Verdict(condition=str(self), value=value, holds=_OPERATORS[self.relation](value, self.bound))

    def _unknown(self, name: str, known: Iterable[str]) -> QuorankError:
        fix = suggestion(name, known) or "; docs/compare.md lists the figures"
        return QuorankError(f"--require '{self}': this comparison has no figure {name!r}{fix}")


def _possible_figures(schema: Schema) -> list[str]:
    metrics, several = list(REQUEST_METRICS) if schema.has_rivals else [], len(schema.objectives) > 1
    for objective in schema.objectives:
        metrics += [f"{name}/{objective.label}" if several else name for name in ROW_METRICS.get(objective.loss, ())]
    metrics += [MEAN] if several else []
    metrics += [_CATALOGUE + name for name in METRICS] if schema.has_history else []
    return [
        *(metric + part for metric in metrics for part in ("", ".low", ".high", f".{OLD}", f".{NEW}")),
        *(start + name for start in ("", _CATALOGUE) for name in ("requests", f"top.{FIRST}", f"top.{OVERLAP}")),
        *(f"{cost}.{part}" for cost in ("latency", "size") for part in (OLD, NEW, "ratio")),
    ]


def figures_of(result: Comparison) -> dict[str, float]:
    """Give every figure of a comparison by the name that a condition uses."""
    figures = _figures(result, "") | (_figures(result.catalogue, _CATALOGUE) if result.catalogue else {})
    for kind, slices in result.slices.items():
        for label, scores in slices.items():
            figures |= _figures(scores, f"{kind}={label}:")
    costs = {"latency": (result.old.latency_ms, result.new.latency_ms), "size": (result.old.bytes, result.new.bytes)}
    for name, (old, new) in costs.items():
        figures |= {f"{name}.{OLD}": old, f"{name}.{NEW}": new, f"{name}.ratio": new / old}
    return figures


def _figures(scores: Scores, prefix: str) -> dict[str, float]:
    figures: dict[str, float] = {"requests": scores.requests}
    for metric, difference in scores.systems[DIFFERENCE].items():
        figures[metric] = difference.mean
        figures |= {f"{metric}.{system}": scores.systems[system][metric].mean for system in (OLD, NEW)}
        if (margin := difference.margin) is not None:
            figures |= {f"{metric}.low": difference.mean - margin, f"{metric}.high": difference.mean + margin}
    if isinstance(scores, Paired):
        figures |= {f"top.{name}": estimate.mean for name, estimate in scores.top.items()}
    return {prefix + name: value for name, value in figures.items()}
