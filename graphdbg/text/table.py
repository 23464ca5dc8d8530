"""Columns that line up, with rows made on demand."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphdbg.text.page import Lazy, Line, Link, Span, line_width, width_of

_MEASURED_ROWS = 400
_WIDEST = 60
Cell = Span | str | list[Span]


class Column(NamedTuple):
    title: str
    right: bool = False
    link: Link | None = None


def table(
    columns: Sequence[Column], count: int, cells: Callable[[int], Sequence[Cell]], gap: int = 2
) -> tuple[Line, Sequence[Line]]:
    """The heading and the rows. Of a long table, only a spread of rows is measured."""
    widths = [width_of(column.title) for column in columns]
    for row in {*range(0, count, count // _MEASURED_ROWS + 1), *range(count)[-1:]}:
        for position, cell in enumerate(cells(row)):
            widths[position] = max(widths[position], min(line_width(_spans(cell)), _WIDEST))

    def lay_out(row: Sequence[Cell]) -> Line:
        spans: list[Span] = []
        debt = 0  # a cell that overflows takes its room from the padding that follows
        for column, width, cell in zip(columns, widths, row, strict=True):
            content = _spans(cell)
            room = width - line_width(content) - debt
            debt = max(-room, 0)
            padding = " " * room
            spans += [Span(padding), *content] if column.right else [*content, Span(padding)]
            spans.append(Span(" " * gap))
        while spans and not spans[-1].text.strip():
            spans.pop()
        return spans

    heading = lay_out([Span(column.title, "strong", column.link) for column in columns])
    return heading, Lazy(count, lambda row: lay_out(cells(row)))


def small_table(columns: Sequence[Column], rows: Sequence[Sequence[Cell]]) -> list[Line]:
    heading, lines = table(columns, len(rows), rows.__getitem__)
    return [heading, *lines] if any(column.title for column in columns) else list(lines)


def _spans(cell: Cell) -> list[Span]:
    if isinstance(cell, list):
        return cell
    return [Span(cell) if isinstance(cell, str) else cell]
