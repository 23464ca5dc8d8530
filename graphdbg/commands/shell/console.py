"""What a front end talks to: it turns lines into pages."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphdbg.commands.shell import completion, headline, syntax
from graphdbg.commands.shell.command import Command, find_command
from graphdbg.commands.shell.redirection import split_redirection, written_to
from graphdbg.commands.shell.shortcuts import shortcut
from graphdbg.commands.shell.usage import command_help
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.display import Display
from graphdbg.commands.state.resume import Resume
from graphdbg.model.errors import GraphdbgError, describe
from graphdbg.text.page import Line, Link, Page, chained, error_page, headed

PROMPT = "graphdbg> "
_PLAIN = Display()

Opening = Callable[[Context], tuple[list[Line], Link | Page]]


class Console:
    """Serves one stop."""

    def __init__(self, context: Context, commands: Sequence[Command], opening: Opening) -> None:
        self.context = context
        self._commands = commands
        self._opening = opening

    @property
    def title(self) -> str:
        return headline.title(self.context)

    def menu(self, subject: str | None) -> list[tuple[str, Link | None]]:
        return headline.menu(self.context, subject)

    def first_page(self, display: Display = _PLAIN) -> Page:
        try:
            preface, rest = self._opening(self._on(display))
        except Exception as error:
            return error_page(describe(error))
        page = rest if isinstance(rest, Page) else self.follow(rest, display)
        assert isinstance(page, Page)
        if not preface:
            return page
        if page.heading:
            return headed(preface, page)
        return replace(page, lines=chained(preface, page.lines))

    def execute(self, typed: str, display: Display = _PLAIN) -> Page | Resume:
        """Carries out a typed line. Nothing that goes wrong in it reaches the program."""
        return _safely(lambda: self._execute(self._on(display), syntax.cleaned(typed)))

    def follow(self, words: Sequence[str], display: Display = _PLAIN) -> Page | Resume:
        """Carries out a link."""
        return _safely(lambda: self._dispatch(self._on(display), words))

    def complete(self, before_cursor: str, display: Display = _PLAIN) -> tuple[int, list[str]]:
        return completion.complete(self._commands, self._on(display), before_cursor)

    def refresh(self, display: Display = _PLAIN) -> bool:
        """Takes in what growing files have gained, and says whether there was any."""
        return self.context.source.refresh(display.progress)

    def _on(self, display: Display) -> Context:
        return replace(self.context, display=display)

    def _execute(self, context: Context, text: str) -> Page | Resume:
        if text.startswith(("/", "@")):
            return shortcut(context, text)
        text, file = split_redirection(text)
        if file is not None:  # a file gets what a pipe would
            context = replace(context, display=replace(context.display, on_terminal=False))
        words = [word.text for word in syntax.split(text)]
        answer = self._dispatch(context, words) if words else Page()
        if file is not None and words and isinstance(answer, Page):
            return written_to(file, answer)
        return answer

    def _dispatch(self, context: Context, words: Sequence[str]) -> Page | Resume:
        command = find_command(self._commands, words[0])
        if list(words[1:]) in (["-h"], ["--help"]):
            return command_help(command, context.display.width)
        respelled = command.respell(context)
        arguments = command.parse([respelled.get(word, word) for word in words[1:]])
        return command.handler(context, arguments)


def _safely(answer: Callable[[], Page | Resume]) -> Page | Resume:
    try:
        return answer()
    except (GraphdbgError, OSError, MemoryError) as error:
        return error_page(describe(error))
    except Exception as error:
        return error_page(f"graphdbg itself failed on this command: {describe(error)}")
