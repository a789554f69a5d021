"""Bar and scatter plots as SVG text. The same figures always give the same bytes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

WIDTH, HEIGHT = 760, 300
LEFT, RIGHT, TOP, BOTTOM = 48, 748, 44, 252
COLOURS = ("#0072b2", "#e69f00", "#999999", "#56b4e9")


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>'


def _rule(y: float, colour: str) -> str:
    return f'<path d="M{LEFT} {y:.1f}H{RIGHT}" stroke="{colour}"/>'


class _Plot:
    """A title, a legend, and a vertical axis that takes in `low` and `high`."""

    def __init__(self, title: str, names: Iterable[str], low: float, high: float) -> None:
        unit = 10.0 ** math.floor(math.log10((high - low) / 8))
        step = next(unit * k for k in (1, 2, 5, 10) if (high - low) / (unit * k) <= 8)
        first, last = math.floor(low / step), math.ceil(high / step)
        self.low, self.high = first * step, last * step
        self.parts = [f"<title>{escape(title)}</title>", _box(0, 0, WIDTH, HEIGHT, "#fff")]
        self.parts.append(_text(12, 22, title, "start"))
        for tick in (i * step for i in range(first, last + 1)):
            y = self.y(tick)
            self.parts += _rule(y, "#ddd"), _text(LEFT - 6, y + 4, f"{tick:g}", "end")
        x = float(RIGHT)
        for name, colour in reversed(list(zip(names, COLOURS, strict=False))):
            x -= 36 + 6 * len(name)
            self.parts += _box(x, 13, 10, 10, colour), _text(x + 14, 22, name, "start")

    def y(self, value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (value - self.low) / (self.high - self.low)

    def __str__(self) -> str:
        size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
        style = 'font-family="sans-serif" font-size="12" fill="#222"'
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
        return "\n".join([head, *self.parts, "</svg>\n"])


def bars(
    title: str, labels: Sequence[tuple[str, str]], series: Mapping[str, Sequence[float]]
) -> str:
    """Each place has a label, and a second one that neighbours may share. 0 draws no bar."""
    plot = _Plot(title, series, 0, max(max(values) for values in series.values()))
    pitch = (RIGHT - LEFT) / len(labels)
    width = 0.76 * pitch / len(series)
    for place, (values, colour) in enumerate(zip(series.values(), COLOURS, strict=False)):
        for i, value in enumerate(values):
            x, y = LEFT + (i + 0.12) * pitch + place * width, plot.y(value)
            plot.parts += [_box(x, y, width, BOTTOM - y, colour)] if value else []
    for i, (label, _) in enumerate(labels):
        plot.parts.append(_text(LEFT + (i + 0.5) * pitch, BOTTOM + 16, label))
    for shared, group in itertools.groupby(range(len(labels)), lambda i: labels[i][1]):
        places = list(group)
        plot.parts.append(_text(LEFT + (places[0] + len(places) / 2) * pitch, BOTTOM + 34, shared))
    return str(plot)


def ratios(title: str, across: str, series: Mapping[str, Sequence[tuple[float, float]]]) -> str:
    """Points over a logarithmic axis, with a line at a ratio of 1."""
    xs, ys = zip(*itertools.chain(*series.values()), strict=True)
    plot = _Plot(title, series, min(0.9, *ys), max(1.1, *ys))
    low, high = math.log2(min(xs)) - 0.2, math.log2(max(xs)) + 0.2

    def x_of(value: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(value) - low) / (high - low)

    plot.parts += _rule(plot.y(1), "#222"), _text((LEFT + RIGHT) / 2, BOTTOM + 34, across)
    for power in range(math.ceil(low), math.floor(high) + 1):
        plot.parts.append(_text(x_of(2**power), BOTTOM + 16, str(2**power)))
    for points, colour in zip(series.values(), COLOURS, strict=False):
        plot.parts += (
            f'<circle cx="{x_of(x):.1f}" cy="{plot.y(y):.1f}" r="4" fill="{colour}"/>'
            for x, y in points
        )
    return str(plot)
