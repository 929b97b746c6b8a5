"""The charts of reports, as inline SVG. Matplotlib takes longer to draw them than a small evaluation takes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple, Self

from .results import Estimate

_WIDTH, _HEIGHT, _ROW = 1000, 300, 22
_LETTER = 7
"""About the width of one, which decides the room for labels."""
_LONGEST_LABEL = 40
_GRID, _INK, _BAR = "#e4e7eb", "#1c2128", "#92c5de"


class Point(NamedTuple):
    """A point may have an interval of `margin` above and below it."""

    x: float
    y: float
    margin: float = 0


class Panel(NamedTuple):
    """A panel plots named series of points."""

    title: str
    series: Mapping[str, Sequence[Point]]
    labels: Sequence[str] = ()
    """Name the places 0, 1, … of the x axis. Without them it is numeric, and a line joins each series."""
    zero: bool = False
    """Whether the y axis reaches zero, which is then marked."""


class _Axis(NamedTuple):
    """An axis maps values from `low` to `high` to the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, values: Iterable[float], start: float, end: float) -> Self:
        finite = [value for value in values if math.isfinite(value)] or [0]
        room = (max(finite) - min(finite)) / 20
        room = room if room > 1e-9 * abs(max(finite)) else abs(max(finite)) / 20 or 1
        return cls(min(finite) - room, max(finite) + room, start, end)

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self) -> dict[float, str]:
        """Choose up to seven round values."""
        least = (self.high - self.low) / 6
        step = next(step for factor in (1, 2, 5, 10) if (step := factor * 10 ** math.floor(math.log10(least))) >= least)
        steps = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return {number * step: f"{number * step:,.10g}" for number in steps}


def _text(x: float, y: float, text: str, anchor: str = "middle", more: str = "") -> str:
    shown = text if len(text) <= 2 * _LONGEST_LABEL else text[: 2 * _LONGEST_LABEL - 1] + "…"
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" dominant-baseline="middle"{more}>{escape(shown)}</text>'


def _line(points: Iterable[tuple[float, float]], colour: str) -> str:
    return f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" fill="none" stroke="{colour}"/>'


def _dot(x: float, y: float, colour: str, radius: float = 4) -> str:
    return f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{colour}"/>'


def _svg(height: float, parts: Iterable[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" font-size="13" fill="{_INK}" role="img">{"".join(parts)}</svg>'


def _panel(panel: Panel, left: float, right: float, colours: Mapping[str, str]) -> Iterator[str]:
    series = {name: [p for p in own if math.isfinite(p.y)] for name, own in panel.series.items()}
    points, labels = [point for own in series.values() for point in own], panel.labels
    slanted = max(map(len, labels), default=0) * _LETTER * len(labels) > right - left
    top, bottom = 56, _HEIGHT - (80 if slanted else 26)
    x = _Axis(-0.5, len(labels) - 0.5, left, right) if labels else _Axis.around((p.x for p in points), left, right)
    ends = [p.y + side * p.margin for p in points for side in (-1, 1)]
    y = _Axis.around([*ends, 0] if panel.zero else ends, bottom, top)
    yield _text((left + right) / 2, top - 14, panel.title, more=' font-weight="600"')
    for value, text in y.ticks().items():
        yield _line([(left, y(value)), (right, y(value))], _INK if panel.zero and not value else _GRID)
        yield _text(left - 6, y(value), text, "end")
    for value, text in (dict(enumerate(labels)) or x.ticks()).items():
        slant = f' transform="rotate(-40 {x(value)} {bottom + 14})"'
        yield _text(x(value), bottom + 14, text, "end", slant) if slanted else _text(x(value), bottom + 14, text)
    for name, own in series.items():
        if not labels:
            yield _line(((x(p.x), y(p.y)) for p in own), colours[name])
        for p in own:
            yield _dot(x(p.x), y(p.y), colours[name], 4 if labels else 2)
            if p.margin:
                yield _line([(x(p.x), y(p.y - p.margin)), (x(p.x), y(p.y + p.margin))], colours[name])


def figure(panels: Sequence[Panel], colours: Mapping[str, str]) -> str:
    """Draw panels side by side, under one legend. `colours` has that of each series."""
    parts, left, width = [], 70.0, _WIDTH / len(panels)
    for name in dict.fromkeys(name for panel in panels for name in panel.series):
        parts += [_dot(left, 12, colours[name]), _text(left + 10, 12, name, "start")]
        left += 36 + _LETTER * len(name)
    for number, panel in enumerate(panels):
        parts += _panel(panel, number * width + 70, (number + 1) * width - 10, colours)
    return _svg(_HEIGHT, parts)


def bars(estimates: Mapping[str, Estimate], title: str) -> str:
    """Draw named estimates as horizontal bars with their intervals, the first on top."""
    left, bottom = 16 + _LETTER * min(max(map(len, estimates)), _LONGEST_LABEL), 30 + _ROW * len(estimates)
    ends = [own.mean + side * (own.margin or 0) for own in estimates.values() for side in (-1, 1)]
    x = _Axis.around([0, *ends], left, _WIDTH - 20)
    parts = [_text((left + _WIDTH) / 2, 12, title, more=' font-weight="600"')]
    for value, text in x.ticks().items():
        parts += [
            _line([(x(value), 30), (x(value), bottom)], _GRID if value else _INK),
            _text(x(value), bottom + 12, text),
        ]
    for number, (name, own) in enumerate(estimates.items()):
        y, margin, (start, end) = 30 + _ROW * (number + 0.5), own.margin or 0, sorted([x(0), x(own.mean)])
        parts.append(f'<rect x="{start}" y="{y - 7}" width="{end - start:.1f}" height="14" fill="{_BAR}"/>')
        parts += [_line([(x(own.mean - margin), y), (x(own.mean + margin), y)], _INK), _text(left - 6, y, name, "end")]
    return _svg(bottom + 24, parts)
