"""A page in a window: its scroll position, cursor and search. Only visible rows are ever made."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from graphdbg.model.errors import GraphdbgError
from graphdbg.text.page import Line, Link, Page, chained, plain
from graphdbg.text.words import index_text
from graphdbg.ui.screen.cells import Piece, pieces, wrapped

_SCAN_SECONDS = 1.0
_KEPT_LINES = 500
_MOST_COUNTED_LINES = 1000
Position = tuple[int, int]
"""A line, and which of the screen rows that it is wrapped to."""


class View:
    """Lines are numbered through the heading and the body alike."""

    def __init__(self, label: str, page: Page, laid_out_for: int) -> None:
        self.label = label
        self.link = 0
        """Which of the cursor line's links is chosen."""
        self.pattern: re.Pattern[str] | None = None
        self.clip = False
        self._width, self._height = laid_out_for, 24
        self._fixed, self._room = 0, 24
        self._last_bad = -1
        self.unfolded = page.unfolded
        self._show(page)

    def _show(self, page: Page) -> None:
        self.page = page
        self._made: dict[object, list[list[Piece]]] = {}
        self._starts: dict[object, Sequence[int]] = {}
        self.lines = chained(page.heading, page.lines)
        self._body = len(page.heading)
        self.cursor = min(self._body + page.start, len(self.lines) - 1)
        self._top: Position = (self._body + page.start if page.start else 0, 0)

    def resize(self, width: int, height: int) -> None:
        if width != self._width and self.page.redo:
            share = max(self._top[0] - self._body, 0) / max(len(self.page.lines), 1)
            count, position = len(self.lines), (self.cursor, (self._top[0], 0))
            self._show(self.page.redo(width, False))
            if len(self.lines) == count:
                self.cursor, self._top = position
            elif share:
                self.reveal(self._body + int(share * len(self.page.lines)), at_top=True)
        self._width, self._height = width, max(height, 1)
        heading_rows = sum(len(self._rows_of(line)) for line in range(self._body))
        # A heading that would crowd out the body scrolls with it.
        self._fixed = self._body if heading_rows <= height * 0.6 else 0
        self._room = max(self._height - (heading_rows if self._fixed else 0), 1)
        self._top = max(min(self._top, self._last_top()), (self._fixed, 0))

    def redraw(self) -> None:
        """Makes the page again, after the data behind it has grown."""
        if self.page.redo and not self.page.grid:
            position = self.cursor, self._top
            self._show(self.page.redo(self._width, False))
            self.cursor, self._top = min(position[0], len(self.lines) - 1), position[1]

    def _rows_of(self, line: int, chosen: int | None = None) -> list[list[Piece]]:
        key = (line, chosen, self.pattern, self.clip, self._width)
        if key not in self._made:
            if len(self._made) > _KEPT_LINES:
                self._made.clear()
            whole = pieces(self.lines[line], chosen, self.pattern)
            is_clipped = self.clip and line >= self._body
            self._made[key] = [whole] if is_clipped else wrapped(whole, self._width)
        return self._made[key]

    def _moved(self, position: Position, rows: int) -> Position:
        line, row = position
        row += rows
        while row < 0 and line > self._fixed:
            line -= 1
            row += len(self._rows_of(line))
        while line < len(self.lines) and row >= (height := len(self._rows_of(line))):
            line, row = line + 1, row - height
        return line, max(row, 0)

    def _last_top(self) -> Position:
        return self._moved((len(self.lines), 0), -self._room)

    def visible(self, focused: bool = False) -> list[tuple[int, list[Piece]]]:
        """Each screen row, with the number of its line."""

        def rows_of(line: int) -> list[tuple[int, list[Piece]]]:
            chosen = self.link if focused and line == self.cursor else None
            return [(line, row) for row in self._rows_of(line, chosen)]

        shown = [row for line in range(self._fixed) for row in rows_of(line)]
        line, skipped = self._top
        while len(shown) < self._height and line < len(self.lines):
            shown += rows_of(line)[skipped:]
            line, skipped = line + 1, 0
        return shown[: self._height]

    def span(self) -> tuple[int, int]:
        """The first and the last scrolling line in view."""
        return self._top[0], max(self._top[0], self._moved(self._top, self._room - 1)[0])

    def _row_number(self, position: Position) -> int:
        """Among the screen rows of the body. In a very long page, each line counts as one."""
        line, row = position
        if line < self._body:
            return 0
        if len(self.page.lines) > _MOST_COUNTED_LINES or self.page.grid:
            return line - self._body
        key = (self.clip, self._width)
        if key not in self._starts:
            heights = (len(self._rows_of(k)) for k in range(self._body, len(self.lines)))
            self._starts = {key: [0, *accumulate(heights)]}
        return self._starts[key][line - self._body] + row

    def _row_count(self) -> int:
        return self._row_number((len(self.lines), 0))

    def thumb(self) -> range:
        """The rows that the scroll bar's thumb covers; none if everything is in view."""
        last_top = self._last_top()
        if last_top <= (self._fixed, 0):
            return range(0)
        total = self._row_count() + self._body
        length = max(min(self._height**2 // total, self._height - 1), 1)
        share = self._row_number(self._top) / max(self._row_number(last_top), 1)
        start = round(share * (self._height - length))
        return range(start, start + length)

    def position_text(self) -> str:
        if not self.thumb():
            return ""
        total = max(self._row_count(), 1)
        ends = (self._top, self._moved(self._top, self._room - 1))
        first, last = (min(self._row_number(each), total - 1) for each in ends)
        share = f"{min((last + 1) / total, 0.99 if self._top < self._last_top() else 1):.0%}"
        if grid := self.page.grid:
            return (
                f"{index_text(grid.index_at(first))} to {index_text(grid.index_at(last))}  {share}"
            )
        return f"{first + 1:,}-{last + 1:,} of {total:,}  {share}"

    def scroll(self, rows: int) -> None:
        self._top = min(self._moved(self._top, rows), self._last_top())
        first, last = self.span()
        self._put_cursor(min(max(self.cursor, first), last))

    def scroll_pages(self, pages: float) -> None:
        self.scroll(round(pages * max(self._room - 1, 1)))

    def _put_cursor(self, line: int) -> None:
        line = max(min(line, len(self.lines) - 1), 0)
        if line != self.cursor:
            self.cursor, self.link = line, 0

    def reveal(self, line: int, at_top: bool = False) -> None:
        """Puts the cursor on a line, and scrolls no more than it takes to show it."""
        self._put_cursor(line)
        if self.cursor < self._fixed:
            return
        if at_top or (self.cursor, 0) < self._top:
            self._top = (self.cursor, 0)
        else:
            lowest = self._moved((self.cursor + 1, 0), -self._room)
            self._top = max(self._top, min(lowest, (self.cursor, 0)))
        self._top = min(self._top, self._last_top())

    def home(self) -> None:
        self._top = (self._fixed, 0)
        self._put_cursor(self._body if self._fixed else 0)

    def links(self, line: int | None = None) -> list[Link]:
        spans = self.lines[self.cursor if line is None else line] if self.lines else ()
        return [span.link for span in spans if span.link]

    def step_link(self, direction: int) -> None:
        """Chooses the next or the previous link, on this line or another."""
        if 0 <= self.link + direction < len(self.links()):
            self.link += direction
        elif not self.page.grid:
            line = self._scan(self.cursor + direction, lambda k: bool(self.links(k)), direction)
            if line is not None:
                self.reveal(line)
                self.link = 0 if direction > 0 else len(self.links()) - 1

    def _scan(self, start: int, test: Callable[[int], bool], direction: int = 1) -> int | None:
        """The next line that passes, going round at the end."""
        deadline = time.monotonic() + _SCAN_SECONDS
        for offset in range(len(self.lines)):
            line = (start + offset * direction) % len(self.lines)
            if test(line):
                return line
            if time.monotonic() > deadline:
                self.reveal(line, at_top=True)
                raise GraphdbgError(f"Nothing up to line {line:,}. Ask again to go on from here.")
        return None

    def search(self, pattern: re.Pattern[str] | None) -> bool:
        """Says whether anything matches. With None, goes to the next match of the last pattern."""
        start = 0 if pattern else self.cursor + 1
        self.pattern = wanted = pattern or self.pattern
        if wanted is None:
            raise GraphdbgError("Type a regular expression after the /.")
        line = self._scan(start, lambda k: any(map(wanted.search, self._texts(k))))
        if line is not None:
            self.reveal(line)
        return line is not None

    def _texts(self, line: int) -> Iterator[str]:
        """What a search looks in: the line, and the names that are shortened in it."""
        spans = self.lines[line]
        yield plain(spans)
        yield from (span.link[-1] for span in spans if span.link and "…" in span.text)

    def _expand(self) -> None:
        redo = self.page.redo
        if self.page.grid is None and redo and (whole := redo(self._width, True)).grid:
            self._show(whole)
            self.resize(self._width, self._height)

    def go_to(self, index: Sequence[int]) -> None:
        self._expand()
        if self.page.grid is None:
            raise GraphdbgError("@ goes to an element of a tensor. Print one first, with pt.")
        line = self._body + self.page.grid.row_of(index)
        first, last = self.span()
        self.reveal(line, at_top=not first <= line <= last)

    def next_bad(self) -> str:
        """Goes to the next NaN or infinity, and says where it is."""
        self._expand()
        if self.page.grid:
            if found := self.page.grid.next_bad(self._last_bad):
                self._last_bad, index = found
                self.go_to(index)
                return f"Not finite: {index_text(index)}"
        elif self.page.details:
            if bad := [self._body + row for row in self.page.details.bad_lines]:
                self.reveal(next((line for line in bad if line > self.cursor), bad[0]))
                return ""
        else:
            line = self._scan(
                self.cursor + 1, lambda k: any(s.style == "bad" for s in self.lines[k])
            )
            if line is not None:
                self.reveal(line)
                return ""
        return "There is no NaN or infinity here."

    def subject(self) -> str | None:
        """The tensor or node that the menu acts on."""
        row = self.cursor - self._body
        if self.page.subject is None and self.page.details and 0 <= row < len(self.page.lines):
            return self.page.details.subject(row)
        return self.page.subject

    def details(self, width: int) -> Sequence[Line]:
        if not self.page.details or not self.page.lines:
            return ()
        return self.page.details.lines(max(self.cursor - self._body, 0), width)
