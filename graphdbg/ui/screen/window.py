"""The whole screen as one widget: what goes where, and what each key and click does."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import urwid

from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.console import Console
from graphdbg.commands.state.display import Display, Progress
from graphdbg.commands.state.resume import Resume
from graphdbg.commands.state.stop import Reason
from graphdbg.model.errors import GraphdbgError, describe
from graphdbg.text.page import Line, Link, Page, Span, escaped, line
from graphdbg.text.shortening import shortened
from graphdbg.ui.command_history import CommandHistory
from graphdbg.ui.screen import cells
from graphdbg.ui.screen.cells import Piece, fitted, pieces, wrapped
from graphdbg.ui.screen.command_line import CommandLine
from graphdbg.ui.screen.view import View

_WIDE = 120
_PANE = 44
_KEPT_VIEWS = 50
_MARGINS = 2  # the cursor's mark and the scroll bar
_TITLE_BARS = {Reason.START: "bar-start"} | dict.fromkeys(
    [Reason.HIT, Reason.FAULT, Reason.ERROR], "bar-alarm"
)
_TYPING_KEYS = {
    "Tab": "complete/browse", "PgUp/Dn": "scroll", "^N": "next NaN", "/": "search",
    "Alt-←": "back", "F1": "help", "↑↓": "history",
}  # fmt: skip
_BROWSING_KEYS = {
    "↑↓": "row", "←→": "link", "Enter": "open", "Esc": "type", "^N": "next NaN",
    "Alt-←": "back", "F1": "help",
}  # fmt: skip


class Window(urwid.Widget):
    _selectable = True
    _sizing = frozenset([urwid.Sizing.BOX])

    def __init__(
        self,
        console: Console,
        history: CommandHistory,
        size: tuple[int, int],
        finish: Callable[[Resume | None], None],
        track_mouse: Callable[[bool], None],
        mouse: bool = True,
        progress: Progress = lambda message: None,
    ) -> None:
        super().__init__()
        self.mouse = mouse
        self._console = console
        self._finish = finish
        self._track_mouse = track_mouse
        self._progress = progress
        self._size = size
        self._input = CommandLine(history, lambda typed: console.complete(typed, self._display))
        self._browsing = False
        self._message: Sequence[Line] = ()
        self._rows: list[list[Piece]] = []
        self._views = [View("", console.first_page(self._display), self._display.width)]
        self._current = 0

    @property
    def _display(self) -> Display:
        return Display(self._size[0] - _MARGINS, self._progress, self, on_terminal=True)

    @property
    def _view(self) -> View:
        """The view on show, fitted to the room that it has."""
        view = self._views[self._current]
        width, height = self._size
        view.clip = width >= _WIDE and view.page.details is not None and bool(view.page.lines)
        frame_rows = 5 + len(self._message_rows())
        view.resize(width - _MARGINS - _pane_width(view), height - frame_rows)
        return view

    # What the commands of the full screen call.

    def walk(self, steps: int) -> None:
        if not 0 <= self._current + steps < len(self._views):
            raise GraphdbgError(f"There is no {'later' if steps > 0 else 'earlier'} screen.")
        self._current += steps

    def search(self, pattern: re.Pattern[str] | None) -> None:
        view = self._view
        is_found = view.search(pattern)
        if not is_found and view.unfolded:
            self._follow(view.unfolded)
            is_found = self._view.search(view.pattern)
        if not is_found and view.pattern:
            raise GraphdbgError(f"Nothing here matches {view.pattern.pattern}.")

    def go_to(self, index: Sequence[int]) -> None:
        self._view.go_to(index)

    def set_mouse(self, on: bool | None) -> None:
        if on is not None:
            self.mouse = on
            self._track_mouse(on)
        self.say(f"The mouse is {'on' if self.mouse else 'off'}.")

    # Drawing.

    def render(self, size: Any, focus: bool = False) -> urwid.Canvas:
        self._size = width, height = size
        view = self._view
        messages = self._message_rows()
        top = [self._title(), self._menu(view)]
        body = self._body(view, max(height - 5 - len(messages), 0))
        above = [*top, *body, self._status(view), *messages][: max(height - 2, 0)]
        self._rows = [fitted(row, width) for row in above]
        typing = not self._browsing
        parts = [
            *([cells.painted(self._rows, width)] if self._rows else []),
            self._input.render((width,), focus=typing),
            cells.painted([fitted(self._footer(), width)], width),
        ]
        return urwid.CanvasCombine([(part, None, False) for part in parts[:height]])

    def _title(self) -> list[Piece]:
        bar = _TITLE_BARS.get(self._console.context.stop.reason, "bar-end")
        title = Piece(f" graphdbg  {escaped(self._console.title)}", bar)
        return fitted([title], self._size[0], bar)

    def _menu(self, view: View) -> list[Piece]:
        items = self._console.menu(view.subject())
        keyed = self._size[0] > sum(len(label) + 5 for label, _ in items)
        spans: list[Span] = []
        for number, (label, link) in enumerate(items, 1):
            spans += [Span(f" F{number} " if keyed else " ", "dim")]
            spans += [Span(label, "" if link else "dim", link), Span(" " if keyed else "")]
        return pieces(spans)

    def _body(self, view: View, height: int) -> list[list[Piece]]:
        pane_width = _PANE - 2 if view.clip else 0
        width = max(self._size[0] - _MARGINS - _pane_width(view), 0)
        details = view.details(pane_width) if view.clip else ()
        pane = [row for each in details for row in wrapped(pieces(each), pane_width)]
        shown, thumb = view.visible(self._browsing), view.thumb()
        has_cursor = self._browsing or view.page.details or view.page.grid or view.pattern
        rows = []
        for k in range(height):
            number, content = shown[k] if k < len(shown) else (-1, [])
            starts_line = k == 0 or k >= len(shown) or shown[k - 1][0] != number
            mark = ">" if has_cursor and starts_line and number == view.cursor else " "
            bar = "█" if k in thumb else "│" if thumb or view.clip else " "
            rows.append([Piece(mark, "command"), *fitted(content, width), Piece(bar, "dim")])
            rows[-1] += [Piece(" "), *pane[k]] if k < len(pane) else []
        return rows

    def _status(self, view: View) -> list[Piece]:
        back = ("prev",) if self._current else None
        forward = ("next",) if self._current + 1 < len(self._views) else None
        right = f" {view.position_text()}  mouse {'on' if self.mouse else 'off'} "
        left = [
            Piece(" < " if back else "   ", "bar", back),
            Piece(" > " if forward else "   ", "bar", forward),
            Piece(f" {escaped(shortened(view.label, self._size[0] - len(right) - 7))}", "bar"),
        ]
        return [*fitted(left, max(self._size[0] - len(right), 0), "bar"), Piece(right, "bar")]

    def _message_rows(self) -> list[list[Piece]]:
        lines = self._message
        if candidates := self._input.candidates:
            lines = [line(f"{len(candidates):,}: ", Span("  ".join(candidates[:60]), "name"))]
        rows = [row for each in lines[:20] for row in wrapped(pieces(each), self._size[0])]
        return rows[: max(self._size[1] // 4, 1)]

    def _footer(self) -> list[Piece]:
        row: list[Piece] = []
        for key, meaning in (_BROWSING_KEYS if self._browsing else _TYPING_KEYS).items():
            item = [Piece(" "), Piece(key, "command"), Piece(f" {meaning} ")]
            if sum(len(piece.text) for piece in row + item) <= self._size[0] + 1:
                row += item
        return row

    # Keys and clicks.

    def keypress(self, size: Any, key: str) -> None:
        self._size = size
        self._message = ()
        self._guarded(lambda: self._on_key(key))

    def mouse_event(
        self, size: Any, event: str, button: int, col: int, row: int, focus: bool
    ) -> bool:
        self._size = size
        if event.endswith(("mouse press", "mouse drag")):
            self._guarded(lambda: self._on_mouse(event, button, col, row))
        return True

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except KeyboardInterrupt:
            self._message = [line(Span("Interrupted.", "warning"))]
        except Exception as error:
            self._message = [line(Span(describe(error), "error"))]
        self._invalidate()

    def follow_files(self) -> None:
        def refresh() -> None:
            if self._console.refresh(self._display):
                self._view.redraw()

        self._guarded(refresh)

    def say(self, message: str) -> None:
        self._message = [line(message)] if message else ()
        self._invalidate()

    def interrupt(self) -> bool:
        """Ctrl-C clears what is typed. Returns False if there was nothing to clear."""
        had_text = bool(self._input.edit_text)
        self._input.replace("")
        self._invalidate()
        return had_text

    def _on_key(self, key: str) -> None:
        view, is_empty = self._view, not self._input.edit_text
        if key in ("page up", "page down"):
            view.scroll_pages(-1 if key == "page up" else 1)
        elif key in ("shift up", "shift down"):
            view.scroll(-1 if key == "shift up" else 1)
        elif key == "home" and (is_empty or self._browsing):
            view.home()
        elif key == "end" and (is_empty or self._browsing):
            view.reveal(len(view.lines) - 1)
        elif key == "ctrl n":
            self.say(view.next_bad())
        elif key in ("meta left", "meta right"):
            self.walk(-1 if key == "meta left" else 1)
        elif re.fullmatch(r"f\d+", key):
            self._choose_from_menu(int(key[1:]) - 1)
        elif key == "ctrl d" and is_empty:
            self._finish(None)
        elif not (self._browsing and self._browse(view, key)):
            self._type(view, key)

    def _type(self, view: View, key: str) -> None:
        self._browsing = key == "shift tab" or (key == "tab" and not self._input.edit_text)
        if self._browsing:
            if not view.links():
                view.step_link(1)
        elif key == "enter":
            self._input.candidates = []
            typed = self._input.take()
            self._show(typed.strip(), self._console.execute(typed, self._display))
        else:
            self._input.press(self._size[0], key)

    def _browse(self, view: View, key: str) -> bool:
        """Returns False for a key that belongs to the command line."""
        if key in ("up", "down"):
            view.reveal(view.cursor + (-1 if key == "up" else 1))
        elif key in ("left", "shift tab", "right", "tab"):
            view.step_link(1 if key in ("right", "tab") else -1)
        elif key == "enter":
            for link in view.links()[view.link : view.link + 1]:
                self._follow(link)
        else:
            return False
        return True

    def _choose_from_menu(self, position: int) -> None:
        for label, link in self._console.menu(self._view.subject())[position : position + 1]:
            if link is None:
                raise GraphdbgError(f"{label} needs a tensor or node in view.")
            self._follow(link)

    def _on_mouse(self, event: str, button: int, column: int, row: int) -> None:
        view = self._view
        shown = view.visible()
        in_body = 0 <= row - 2 < len(shown)
        if button in (4, 5):
            view.scroll(-3 if button == 4 else 3)
        elif button != 1 or row >= len(self._rows):
            self._browsing = False
        elif in_body and view.thumb() and column == self._size[0] - 1 - _pane_width(view):
            if share := (row - 2) / max(len(shown) - 1, 1):
                view.reveal(round(share * len(view.lines)), at_top=True)
            else:
                view.home()
        elif event.endswith("mouse press"):
            self._message = ()
            if in_body:
                view.reveal(shown[row - 2][0])
            if link := cells.link_at(self._rows[row], column):
                self._follow(link)

    def _follow(self, link: Link) -> None:
        self._show(syntax.unsplit(link), self._console.follow(link, self._display))

    def _show(self, label: str, answer: Page | Resume) -> None:
        if not isinstance(answer, Page):
            self._finish(answer)
        elif answer.failed:
            self._message = answer.lines
        elif answer.lines or answer.heading:
            earlier = self._views[: self._current + 1][-_KEPT_VIEWS:]
            self._views = [*earlier, View(label, answer, self._display.width)]
            self._current = len(earlier)


def _pane_width(view: View) -> int:
    return _PANE if view.clip else 0
