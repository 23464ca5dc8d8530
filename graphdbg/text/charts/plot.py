"""Lines over steps, drawn in Braille dots."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from graphdbg.text.page import Line, Span, line
from graphdbg.text.words import number

_STYLES = ["name", "keyword", "good", "series4", "series5"]
_BLANK = "⠀ "


class Curve(NamedTuple):
    label: str
    steps: Sequence[int]
    values: Sequence[float]
    bad_steps: Sequence[int]


def smoothed(values: Sequence[float], weight: float) -> list[float]:
    """A moving average with no pull towards zero at the start. It passes over non-finite values."""
    result, total, norm = [], 0.0, 0.0
    for value in values:
        if math.isfinite(value):
            total, norm = total * weight + value * (1 - weight), norm * weight + (1 - weight)
            value = total / norm
        result.append(value)
    return result


def step_axis(first: int, last: int, indent: int, width: int) -> list[Line]:
    labels = [" "] * width
    count = min(max(width // 18, 1), max(last - first, 1))
    ticks = {round(first + (last - first) * k / count) for k in range(count + 1)}
    rule = ["─"] * width
    for tick in sorted(ticks):
        column = column_of(tick, first, last, width)
        text = f"{tick:,}"
        start = max(min(column - len(text) // 2, width - len(text)), 0)
        rule[column], labels[start : start + len(text)] = "┬", text
    return [
        [Span(" " * (indent - 1) + "└" + "".join(rule), "dim")],
        [Span(" " * indent + "".join(labels), "dim")],
    ]


def column_of(step: int, first: int, last: int, width: int) -> int:
    return round((step - first) / max(last - first, 1) * (width - 1))


def fault_marks(steps: Sequence[int], first: int, last: int, indent: int, width: int) -> list[Line]:
    columns = {column_of(step, first, last, width) for step in steps}
    marks = [Span("x", "bad") if column in columns else Span(" ") for column in range(width)]
    return [line(Span("nan/inf│".rjust(indent), "dim"), marks)] if columns else []


def value_labels(values: Sequence[float | None]) -> list[str]:
    """The left axis, one label for each row, with as many digits as tell them apart."""
    for digits in (3, 4, 6, 9):
        texts = ["" if value is None else f"{value:.{digits}g}" for value in values]
        if len(set(texts) - {""}) == len(set(values) - {None}):
            break
    widest = max(7, *map(len, texts))
    return [text.rjust(widest) + ("┤" if text else "│") for text in texts]


def line_plot(
    curves: Sequence[Curve], width: int, height: int, log: bool = False, smoothing: float = 0
) -> list[Line]:
    def placed(value: float) -> float:
        is_drawn = math.isfinite(value) and (value > 0 or not log)
        # Halved, so that a range as wide as a float's does not overflow.
        return math.nan if not is_drawn else math.log10(value) if log else value / 2

    heights = [list(map(placed, smoothed(curve.values, smoothing))) for curve in curves]
    drawn = [each for values in heights for each in values if not math.isnan(each)]
    low, high = min(drawn, default=0.0), max(drawn, default=0.0)
    if low == high:
        low, high = low - (abs(low) or 1) / 20, high + (abs(high) or 1) / 20
    labelled = {*range(0, height - 2, 3), height - 1}
    levels = [high - (high - low) * (row / (height - 1)) for row in range(height)]
    shown = [10 ** min(each, 308) if log else each * 2 for each in levels]
    labels = value_labels([each if row in labelled else None for row, each in enumerate(shown)])
    indent = len(labels[0])
    columns = max(width - indent - 1, 8)
    first, last = min(c.steps[0] for c in curves), max(c.steps[-1] for c in curves)

    cells = [[Span(" ")] * columns for _ in range(height)]
    for position, (curve, values) in enumerate(zip(curves, heights, strict=True)):
        xs = [(step - first) / max(last - first, 1) for step in curve.steps]
        ys = [(value - low) / (high - low) for value in values]
        style = _STYLES[position % len(_STYLES)]
        for row, text in enumerate(_dots(xs, ys, columns, height)):
            for column, character in enumerate(text):
                if character not in _BLANK:
                    cells[row][column] = Span(character, style)
        points = [(x, y) for x, y in zip(xs, ys, strict=True) if not math.isnan(y)]
        if points and len(curves) > 1:  # a letter at its end tells it apart without colour
            x, y = points[-1]
            row, column = round((1 - y) * (height - 1)), round(x * (columns - 1))
            cells[row][column] = Span(_key(position), style)

    lines = fault_marks([s for c in curves for s in c.bad_steps], first, last, indent, columns)
    lines += [line(Span(label, "dim"), row) for label, row in zip(labels, cells, strict=True)]
    lines += step_axis(first, last, indent, columns)
    return lines + [_legend(k, curve, len(curves), log) for k, curve in enumerate(curves)]


def _dots(xs: Sequence[float], ys: Sequence[float], columns: int, rows: int) -> list[str]:
    """Coordinates run from 0 to 1. A NaN leaves a gap."""
    from plotille import Canvas  # not needed until something is plotted

    across, up = 2 * columns - 1, 4 * rows - 1
    canvas = Canvas(columns, rows, 0, 0, across + 1, up + 1)
    previous = None
    for x, y in zip(xs, ys, strict=True):
        point = None if math.isnan(y) else (round(x * across), round(y * up))
        if point and previous:
            canvas.line(*previous, *point)
        elif point:
            canvas.point(*point)
        previous = point
    return str(canvas.plot(linesep="\n")).split("\n")


def _key(position: int) -> str:
    return "123456789abcdefghijklmnopqrstuvwyz"[position % 34]


def _legend(position: int, curve: Curve, count: int, log: bool) -> Line:
    last = curve.values[-1]
    spans = line(
        Span(f"  {_key(position) if count > 1 else ' '} ── ", _STYLES[position % len(_STYLES)]),
        f"{curve.label} = ",
        Span(number(last), "strong" if math.isfinite(last) else "bad"),
        f" at {curve.steps[-1]:,}",
    )
    if curve.bad_steps:
        spans += line("; ", Span("not finite", "bad"), f" first at {curve.bad_steps[0]:,}")
    if log and any(value <= 0 for value in curve.values):
        spans.append(Span("; values of 0 or less are not drawn", "dim"))
    return spans
