"""A line prompt with colour, completion and history, on prompt_toolkit."""

import sys
from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import History
from prompt_toolkit.input import create_input
from prompt_toolkit.output import create_output

from graphdbg.commands.shell.console import PROMPT, Console
from graphdbg.commands.state.resume import Resume
from graphdbg.system.terminal import wants_colour
from graphdbg.text.page import Line, Page, Span, escaped
from graphdbg.text.styles import STYLES
from graphdbg.ui.command_history import CommandHistory
from graphdbg.ui.plain import execute, present_display, write

_COLOURS = {"red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36, "gray": 90}
_BOLD, _REVERSE = 1, 7
_MOST_OPENING_LINES = 40
_MOST_COMPLETIONS = 2000


def ansi(spans: Line, colour: bool) -> str:
    parts = []
    for span in spans:
        style = STYLES[span.style]
        codes = [code for code, is_on in ((_BOLD, style.bold), (_REVERSE, style.reverse)) if is_on]
        codes += [_COLOURS[style.colour]] if colour and style.colour else []
        text = escaped(span.text)
        parts.append(f"\x1b[{';'.join(map(str, codes))}m{text}\x1b[0m" if codes else text)
    return "".join(parts) + "\n"


class _History(History):
    def __init__(self) -> None:
        super().__init__()
        self._history = CommandHistory()

    def load_history_strings(self) -> Iterable[str]:
        return reversed(self._history.entries)

    def store_string(self, string: str) -> None:
        self._history.add(string)


class _Completer(Completer):
    def __init__(self, console: Console) -> None:
        self._console = console

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        start, candidates = self._console.complete(typed)
        return (Completion(each, start - len(typed)) for each in candidates[:_MOST_COMPLETIONS])


class LineFrontEnd:
    def __init__(self) -> None:
        self._history = _History()

    def interact(self, console: Console) -> Resume | None:
        session: PromptSession[str] = PromptSession(
            [("bold", PROMPT)],
            history=self._history,
            completer=_Completer(console),
            complete_while_typing=False,
            enable_history_search=True,
            enable_suspend=True,
            input=create_input(sys.stdin),
            output=create_output(sys.stdout),
        )
        self._show([[Span(f"--- {console.title} ---", "strong")]])
        page = console.first_page(present_display())
        self._show([*page.heading, *page.lines[:_MOST_OPENING_LINES]])
        if (more := len(page.lines) - _MOST_OPENING_LINES) > 0:
            self._show([[Span(f"... and {more:,} more lines; `lt` lists every tensor.", "dim")]])
        while True:
            try:
                # In a thread of its own, it also works inside the program's asyncio loop.
                typed = session.prompt(in_thread=True)
            except EOFError:
                return None
            except KeyboardInterrupt:
                if session.default_buffer.text:
                    continue
                raise
            try:
                answer = execute(console, typed)
                if not isinstance(answer, Page):
                    return answer
                self._show(answer)
            except KeyboardInterrupt:
                self._show([[], [Span("Interrupted.", "warning")]])

    def _show(self, lines: Iterable[Line]) -> None:
        colour = wants_colour()
        write(ansi(each, colour) for each in lines)
