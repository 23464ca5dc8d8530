"""Bars made of block characters."""

import math
from collections.abc import Sequence

from graphdbg.text.page import Line, Span
from graphdbg.text.words import number

_SPARKLINE_WIDTH = 24
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def bars(heights: Sequence[float], height: int = 1) -> list[str]:
    """Top row first. Heights run from 0 to 1, and one above 0 is never drawn as nothing."""
    eighths = [math.ceil(each * 8 * height) for each in heights]
    return [
        "".join(_EIGHTHS[min(max(each - 8 * row, 0), 8)] for each in eighths)
        for row in reversed(range(height))
    ]


def histogram_bars(counts: Sequence[float], low: float, high: float, height: int) -> list[Line]:
    tallest = max(counts) or 1
    rows: list[Line] = [[Span(row, "name")] for row in bars([n / tallest for n in counts], height)]
    left, right = number(low), number(high)
    return [*rows, [Span(f"{left} {right:>{max(len(counts) - len(left) - 1, 0)}}", "dim")]]


def sparkline(values: Sequence[float], *plotted: str) -> Span:
    """A chart of one line, which is a link to `plot` with those arguments."""
    count = min(_SPARKLINE_WIDTH, len(values))
    chosen = [values[round(k * (len(values) - 1) / max(count - 1, 1))] / 2 for k in range(count)]
    low, high = min(chosen), max(chosen)
    [row] = bars([max((each - low) / (high - low or 1), 0.01) for each in chosen])
    return Span(row, "name", ("plot", *plotted))
