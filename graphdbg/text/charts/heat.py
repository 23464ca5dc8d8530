"""Histograms, and maps in which a denser character stands for more."""

import math
from collections.abc import Sequence

import numpy as np

from graphdbg.model.history import Point, Spread
from graphdbg.model.values import Array, widened
from graphdbg.text.charts.bars import bars
from graphdbg.text.charts.plot import fault_marks, step_axis, value_labels
from graphdbg.text.page import Line, Span, line
from graphdbg.text.words import number

_SHADES = " ░▒▓█"
_RAMP = "·░▒▓█"


def histogram_plot(
    counts: Sequence[int], low: float, high: float, width: int, height: int
) -> list[Line]:
    tallest = max(counts) or 1
    labels = value_labels([tallest, *[None] * (height - 2), 0])
    thickness = max((width - len(labels[0]) - 1) // len(counts), 1)
    rows = bars([count / tallest for count in counts for _ in range(thickness)], height)
    left, middle, right = number(low), number(low / 2 + high / 2), number(high)
    room = len(rows[0]) - len(left) - len(right)
    axis = left + (middle if room > len(middle) + 2 else "").center(max(room, 1)) + right
    lines = [[Span(a, "dim"), Span(b, "name")] for a, b in zip(labels, rows, strict=True)]
    return [*lines, [Span(" " * len(labels[0]) + axis, "dim")]]


def _spaced(first: float, last: float, count: int) -> Array:
    # Over float64's whole range the last step overflows, and NumPy then puts `last` in its place.
    with np.errstate(over="ignore"):
        return np.linspace(first, last, count)


def _rebinned(spread: Spread, edges: Array) -> Array:
    """Each bin's count is taken as spread evenly over its width. `edges` are halved values."""
    total = np.concatenate([[0], np.cumsum(spread.counts, dtype=float)])
    own = _spaced(spread.min / 2, spread.max / 2, len(total))
    is_constant = not spread.min < spread.max
    below = np.where(edges > own[0], total[-1], 0) if is_constant else np.interp(edges, own, total)
    below[0], below[-1] = 0, total[-1]
    return np.asarray(np.diff(below))


def distribution_over_steps(points: Sequence[Point], width: int, height: int) -> list[Line]:
    """A column for each stretch of steps, shaded by where that stretch's elements lie."""
    spreads = [(p.step, p.spread) for p in points if p.spread and any(p.spread.counts)]
    low = min((spread.min for _, spread in spreads), default=0.0)
    high = max((spread.max for _, spread in spreads), default=0.0)
    edges = _spaced(low / 2, high / 2 if high > low else low / 2 + 0.5, height + 1)
    levels = [2 * float(each) for each in _spaced(edges[-1], edges[0], height)]
    labels = value_labels(
        [v if k % 3 == 0 or k == height - 1 else None for k, v in enumerate(levels)]
    )
    indent, first, last = len(labels[0]), points[0].step, points[-1].step
    columns = max(width - indent - 1, 8)
    density = np.zeros((height, columns))
    steps = np.array([step for step, _ in spreads], float)
    centres, reach = np.linspace(first, last, columns), (last - first) / columns / 2
    for column, centre in enumerate(centres):
        distances = np.abs(steps - centre)
        for k in np.flatnonzero(distances <= max(reach, distances.min(initial=np.inf))):
            density[:, column] += _rebinned(spreads[k][1], edges)
    shades = np.ceil(np.sqrt(density.clip(0) / density.max(0).clip(1e-9)) * 4 - 1e-6).astype(int)
    lines = fault_marks([p.step for p in points if not p.is_finite], first, last, indent, columns)
    for label, row in zip(labels, shades[::-1], strict=True):
        lines.append([Span(label, "dim"), Span("".join(_SHADES[each] for each in row), "name")])
    return lines + step_axis(first, last, indent, columns)


def heat_map(matrix: Array, width: int, height: int) -> list[Line]:
    """Each character is the mean of a block, unless the block holds a NaN or an infinity."""
    indent = len(str(len(matrix) - 1)) + 1
    room = max(width - indent - 1, 4)
    down, across = math.ceil(len(matrix) / height), math.ceil(matrix.shape[1] / room)
    starts = np.arange(0, matrix.shape[1], across)
    means, marks = [], []
    with np.errstate(all="ignore"):
        for top in range(0, len(matrix), down):
            band = widened(matrix[top : top + down]).real
            sizes = np.diff([*starts, band.shape[1]]) * len(band)
            means.append(np.add.reduceat(band.sum(0, dtype=float), starts) / sizes)
            nan, inf = (
                np.logical_or.reduceat(test(band).any(0), starts) for test in (np.isnan, np.isinf)
            )
            marks.append(np.where(nan, "N", np.where(inf, "I", "")))
        values = np.array(means)
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        shares = np.nan_to_num((values / 2 - low / 2) / (high / 2 - low / 2 or 1)).clip(0, 0.999)
    thickness = min(max(room // len(starts), 1), 4)
    ruler = "".join(str(start).ljust(8 * thickness) for start in starts[::8])[:room]
    lines: list[Line] = [[Span(" " * indent + ruler, "dim")]]
    for row, (mark_row, share_row) in enumerate(zip(marks, shares, strict=True)):
        cells = [
            Span(mark * thickness, "bad")
            if mark
            else Span(_RAMP[int(share * 5)] * thickness, "name")
            for mark, share in zip(map(str, mark_row), share_row, strict=True)
        ]
        lines.append(line(Span(f"{row * down} ".rjust(indent), "dim"), cells))
    block = f"; each is the mean of {down}x{across}" if down * across > 1 else ""
    key = line(f"{number(low)} ", Span(_RAMP, "name"), f" {number(high)}{block}; ")
    return [*lines, line(key, Span("N", "bad"), " NaN, ", Span("I", "bad"), " infinity")]
