"""A tensor's elements, in rows that start with their index."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from graphdbg.model.errors import GraphdbgError
from graphdbg.model.values import (
    Array,
    NonFinite,
    Summary,
    chunks,
    count_non_finite,
    dtype_name,
    index_of,
    is_finite,
    is_inexact,
    is_numeric,
    summarize,
    widened,
)
from graphdbg.text.page import Lazy, Line, Page, Span, line, width_of
from graphdbg.text.table import Column, small_table
from graphdbg.text.words import faults_text, index_text, number

Ranges = Sequence[tuple[float, float]]

ELIDED_ABOVE = 2000
_EDGE_ROWS = 4
_LONGEST_STRING = 200
_WIDEST_STRING_CELL = 24


def element_text(element: Any) -> str:
    """The shortest text that tells the value from its neighbours."""
    if isinstance(element, bytes):
        try:
            text = element.decode()
        except UnicodeDecodeError:
            return repr(bytes(element))
        return f"b{text!r}"
    if isinstance(element, str):
        return repr(str(element))
    if isinstance(element, np.floating) and np.isfinite(element):
        # str() would obey the program's own print options.
        if element == 0 or 1e-4 <= abs(float(element)) < 1e7:
            return np.format_float_positional(element, trim="0")
        return np.format_float_scientific(element, trim="-")
    return str(element)


class TensorGrid:
    """Each line holds a stretch of the last axis."""

    def __init__(self, array: Array, width: int, ranges: Ranges = (), whole: bool = True) -> None:
        self._array = array
        self._shape = array.shape or (1,)
        self._ranges = ranges
        self._whole = whole
        self._label_width = len(index_text([max(size - 1, 0) for size in array.shape]))
        self._columns = self._shape[-1]
        self._cell_width = max(self._widest_element(), len(str(self._columns)) + 1)
        room = max((width - self._label_width - 1) // (self._cell_width + 2), 1)
        if room < self._columns:  # round counts make an element's index easy to add up
            room = next(count for count in (50, 20, 10, 8, 5, 4, 3, 2, 1) if count <= room)
        self._per_line = max(min(room, self._columns), 1)
        self._lines_per_row = -(-self._columns // self._per_line)
        self._rows = math.prod(self._shape[:-1])

    def _widest_element(self) -> int:
        array = self._array
        if array.size <= ELIDED_ABOVE or not is_numeric(array.dtype):
            texts = map(element_text, array.flat[:ELIDED_ABOVE])
            widest = max(map(width_of, texts), default=1)
            return widest if is_numeric(array.dtype) else min(widest, 4 * _WIDEST_STRING_CELL)
        if array.dtype.kind in "iu":
            ends = (array.flat[:ELIDED_ABOVE], array.flat[-ELIDED_ABOVE:])
            return max(len(str(each)) for end in ends for each in (end.min(), end.max())) + 1
        longest = {1: 10, 2: 11, 4: 15, 8: 24}.get(array.dtype.itemsize, 50)
        return 5 if array.dtype.kind == "b" else 32 if array.dtype == np.complex64 else longest

    def ruler(self) -> list[Line]:
        """Column numbers, or offsets from the index at the start of a line."""
        if self._array.size <= 1 or self._per_line == 1:
            return []
        sign = "+" if self._lines_per_row > 1 else ""
        return [self._ruler([f"{sign}{column}" for column in range(self._per_line)])]

    def _ruler(self, labels: Sequence[str]) -> Line:
        cells = "".join(f"  {label:>{self._cell_width}}" for label in labels)
        return [Span(" " * self._label_width + cells, "dim")]

    def lines(self) -> Sequence[Line]:
        return Lazy(self._rows * self._lines_per_row, self._line)

    def _line(self, number: int) -> Line:
        row, part = divmod(number, self._lines_per_row)
        start = part * self._per_line
        return self._row(row, range(start, min(start + self._per_line, self._columns)))

    def _row(self, row: int, columns: Sequence[int | None]) -> Line:
        leading = index_of(row, self._shape[:-1])
        values = self._array[leading] if self._array.ndim else self._array.reshape(1)
        label = index_text((*leading, columns[0])) if self._array.ndim else "[]"
        spans = [Span(label.ljust(self._label_width), "dim")]
        for column in columns:
            cell = Span("...", "dim") if column is None else self._cell(values[column])
            spans += [Span(" " * (2 + max(self._cell_width - width_of(cell.text), 0))), cell]
        return spans

    def _cell(self, element: Any) -> Span:
        text = element_text(element)
        if not is_numeric(self._array.dtype):
            cut = len(text) > _LONGEST_STRING and not self._whole
            return Span(text[:_LONGEST_STRING] + "... (-a shows all)" if cut else text)
        if "nan" in text or "inf" in text:
            return Span(text, "bad")
        marked = any(low <= element.real <= high for low, high in self._ranges)
        return Span(text, "marked" if marked else "")

    def corners(self, also: int | None) -> tuple[list[Line], list[Line]]:
        """A ruler and the first and last few lines, with the one that holds element `also`."""
        if self._rows > 1 and self._lines_per_row > 1:
            left = max((self._per_line - 1) // 2, 1)
            right = range(self._columns - left, self._columns)
            columns = [*range(left), None, *right]
            ruler = [self._ruler(["" if each is None else str(each) for each in columns])]
            shown = _ends(self._rows, None)
            return ruler, [_GAP if row is None else self._row(row, columns) for row in shown]
        extra = None if also is None else self.row_of(index_of(also, self._array.shape))
        shown = _ends(len(self.lines()), extra)
        return self.ruler(), [_GAP if row is None else self._line(row) for row in shown]

    def row_of(self, index: Sequence[int]) -> int:
        shape = self._array.shape
        full = [*index, *[0] * (len(shape) - len(index))]
        if len(full) > len(shape) or not all(-n <= k < n for k, n in zip(full, shape, strict=True)):
            raise GraphdbgError(f"{index_text(index)} is outside the shape {shape}.")
        if not shape:
            return 0
        flat = int(np.ravel_multi_index([k % n for k, n in zip(full, shape, strict=True)], shape))
        row, column = divmod(flat, self._columns)
        return int(row * self._lines_per_row + column // self._per_line)

    def index_at(self, row: int) -> tuple[int, ...]:
        leading, part = divmod(row, self._lines_per_row)
        return (*index_of(leading, self._shape[:-1]), part * self._per_line)

    def next_bad(self, after: int) -> tuple[int, tuple[int, ...]] | None:
        if is_inexact(self._array.dtype):
            for start in dict.fromkeys((after + 1, 0)):
                for offset, piece in chunks(self._array, start):
                    if not is_finite(piece):
                        flat = offset + int(np.isfinite(piece).argmin())
                        return flat, index_of(flat, self._array.shape)
        return None


_GAP = [Span("...", "dim")]


def _ends(count: int, extra: int | None) -> list[int | None]:
    """The first and last few numbers and `extra`, with None for each gap."""
    rows = range(count)
    chosen = sorted({*rows[:_EDGE_ROWS], *rows[-_EDGE_ROWS:], *([] if extra is None else [extra])})
    shown: list[int | None] = []
    for previous, row in zip([-1, *chosen], chosen, strict=False):
        shown += [row] if row == previous + 1 else [None, row]
    return shown


def tensor_page(
    title: Sequence[Line],
    array: Array,
    width: int,
    *,
    whole: bool = False,
    ranges: Ranges = (),
    statistics: bool = False,
    counts: NonFinite | bool | None = False,
) -> Page:
    """`counts` saves a pass over the elements where they are already known."""
    faults = count_non_finite(array) if isinstance(counts, bool) else counts
    heading: list[Line] = [line(title[0], f"  {dtype_name(array.dtype)} {array.shape}"), *title[1:]]
    if faults:
        heading.append(faults_line(faults, array.shape, element_text(array.flat[faults.first])))
    if ranges:
        heading.append(_ranges_line(array, ranges))
    if statistics:
        heading += statistics_lines(array, faults)
    if not array.size:
        return Page([[Span("(no elements)", "dim")]], heading)

    def page(width: int, expand: bool, whole: bool = whole) -> Page:
        whole |= expand
        grid, redo = TensorGrid(array, width, ranges, whole), partial(page, whole=whole)
        if whole or array.size <= ELIDED_ABOVE:
            return Page(grid.lines(), heading + grid.ruler(), grid=grid, redo=redo)
        ruler, lines = grid.corners(faults.first if faults else None)
        lines.append([Span(f"Add -a to see all {array.size:,} elements, or a slice.", "dim")])
        return Page(lines, heading + ruler, redo=redo)

    return page(width, expand=False)


def faults_line(faults: NonFinite, shape: tuple[int, ...] | None, first: str = "") -> Line:
    if faults.first < 0 or shape is None:  # only the counts are known
        size = "" if shape is None else f" of {math.prod(shape):,}"
        return line(Span(faults_text(faults), "bad"), size)
    where = f"; first at {index_text(index_of(faults.first, shape))}" if shape else ""
    value = f" = {first}" if first and shape else ""
    return line(Span(faults_text(faults), "bad"), f" of {math.prod(shape):,}{where}{value}")


def _ranges_line(array: Array, ranges: Ranges) -> Line:
    if not is_numeric(array.dtype):
        raise GraphdbgError("-r needs a tensor of numbers.")
    count = 0
    for _, piece in chunks(array):
        inside = [(low <= piece.real) & (piece.real <= high) for low, high in ranges]
        count += int(np.count_nonzero(np.logical_or.reduce(inside)))
    spans = ", ".join(f"[{number(low)}, {number(high)}]" for low, high in ranges)
    share = f" ({count / array.size:.2%})" if array.size else ""
    return line(Span(f"{count:,} of {array.size:,}", "marked"), f" elements{share} in {spans}")


def statistics_lines(array: Array, faults: NonFinite | None) -> list[Line]:
    if not is_numeric(array.dtype):
        return [[Span(f"No statistics for the dtype {dtype_name(array.dtype)}.", "dim")]]
    if array.dtype.kind == "b":
        true = int(np.count_nonzero(widened(array)))
        return _pairs({"False": array.size - true, "True": true, "total": array.size})
    return summary_lines(summarize(array), faults)


def summary_lines(summary: Summary, faults: NonFinite | None) -> list[Line]:
    bad = faults or NonFinite(0, 0, 0, 0)
    counts = {
        "nan": bad.nan,
        "-inf": bad.negative_inf,
        "negative": summary.negative,
        "zero": summary.zero,
        "positive": summary.positive,
        "+inf": bad.positive_inf,
    }
    present = {kind: count for kind, count in counts.items() if count}
    lines = _pairs({**present, "total": sum(counts.values())})
    if summary.min is not None:
        moments = ("min", "max", "mean", "std")
        lines += _pairs({key: number(getattr(summary, key)) for key in moments})
    return lines


def _pairs(cells: dict[str, Any]) -> list[Line]:
    row = [
        Span(str(value), "bad" if "nan" in key or "inf" in key else "")
        for key, value in cells.items()
    ]
    return small_table([Column(key, right=True) for key in cells], [row])
