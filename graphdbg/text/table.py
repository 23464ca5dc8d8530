"""Columns that line up, with rows made on demand."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphdbg.text.page import Lazy, Line, Link, Page, Span, fitting, line_width, width_of
from graphdbg.text.shortening import shared_out, shortened_line

_MEASURED_ROWS = 400
_WIDEST = 60
_NARROWEST = 8
_SHARE_FOR_NAMES = 0.6
"""Of the width. Columns are dropped before a name has to make do with less."""
Cell = Span | str | list[Span]


class Column(NamedTuple):
    title: str
    right: bool = False
    link: Link | None = None
    drop: int = 0
    """Where a row does not fit, the column with the highest number goes first. 0 never goes."""
    shortens: bool = False
    """Whether its cells may be shortened in the middle."""


def table(
    columns: Sequence[Column],
    count: int,
    cells: Callable[[int], Sequence[Cell]],
    gap: int = 2,
    width: int | None = None,
) -> tuple[Line, Sequence[Line]]:
    """The heading and the rows. Of a long table, only a spread of rows is measured.

    Given a `width`, it drops and shortens what the columns allow until each row fits.
    """
    widths = {position: width_of(column.title) for position, column in enumerate(columns)}
    for row in {*range(0, count, count // _MEASURED_ROWS + 1), *range(count)[-1:]}:
        for position, cell in enumerate(cells(row)):
            most = width if width and columns[position].shortens else _WIDEST
            widths[position] = max(widths[position], min(line_width(_spans(cell)), most))
    if width is not None:
        widths = _fitted(columns, widths, gap, width)

    def lay_out(row: Sequence[Cell]) -> Line:
        spans: list[Span] = []
        debt = 0  # a cell that overflows takes its room from the padding that follows
        for position, allotted in widths.items():
            column, content = columns[position], _spans(row[position])
            if width is not None and column.shortens:
                content = shortened_line(content, max(allotted - debt, min(allotted, _NARROWEST)))
            room = allotted - line_width(content) - debt
            debt = max(-room, 0)
            padding = " " * room
            spans += [Span(padding), *content] if column.right else [*content, Span(padding)]
            spans.append(Span(" " * gap))
        while spans and not spans[-1].text.strip():
            spans.pop()
        return spans

    heading = lay_out([Span(column.title, "strong", column.link) for column in columns])
    return heading, Lazy(count, lambda row: lay_out(cells(row)))


def small_table(
    columns: Sequence[Column], rows: Sequence[Sequence[Cell]], width: int | None = None
) -> list[Line]:
    heading, lines = table(columns, len(rows), rows.__getitem__, width=width)
    return [heading, *lines] if any(column.title for column in columns) else list(lines)


def table_page(
    columns: Sequence[Column], count: int, cells: Callable[[int], Sequence[Cell]], width: int | None
) -> Page:
    """A table that follows the width of the screen."""

    def page(room: int | None) -> Page:
        heading, rows = table(columns, count, cells, width=room)
        return Page(rows, [heading])

    return fitting(page, width)


def _fitted(
    columns: Sequence[Column], measured: dict[int, int], gap: int, width: int
) -> dict[int, int]:
    """The width of each column that stays, by its position."""
    kept = dict(measured)
    while True:
        flexible = [position for position in kept if columns[position].shortens]
        room = width - gap * (len(kept) - 1) - sum(kept[k] for k in kept if k not in flexible)
        wanted = sorted(kept[position] for position in flexible)
        needed = sum(min(each, width // 6) for each in wanted[:-1])
        needed += sum(min(each, int(width * _SHARE_FOR_NAMES)) for each in wanted[-1:])
        least_useful = max(reversed(kept), key=lambda position: columns[position].drop)
        if needed <= room or len(kept) == 1 or not columns[least_useful].drop:
            break
        del kept[least_useful]
    shares = shared_out([kept[position] for position in flexible], room)
    for position, share in zip(flexible, shares, strict=True):
        kept[position] = max(share, min(kept[position], _NARROWEST))
    if (last := max(kept)) in flexible and not columns[last].right:
        kept[last] += max(room - sum(shares), 0)  # for the rows that were not measured
    return kept


def _spans(cell: Cell) -> list[Span]:
    if isinstance(cell, list):
        return cell
    return [Span(cell) if isinstance(cell, str) else cell]
