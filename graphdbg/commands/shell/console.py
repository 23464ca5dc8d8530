"""What a front end talks to: it turns lines into pages."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphdbg.commands.handlers import browsing, opening
from graphdbg.commands.handlers.helping import command_help, find_command
from graphdbg.commands.registry import COMMANDS
from graphdbg.commands.shell import completion, syntax
from graphdbg.commands.shell.redirection import split_redirection, written_to
from graphdbg.commands.state.context import Context, Resume
from graphdbg.model.errors import GraphdbgError, describe
from graphdbg.text.page import Link, Page, chained, error_page

PROMPT = "graphdbg> "


class Console:
    def __init__(self, context: Context) -> None:
        self.context = context
        context.commands = COMMANDS

    @property
    def title(self) -> str:
        return opening.title(self.context)

    def first_page(self) -> Page:
        try:
            preface, rest = opening.opening(self.context)
        except Exception as error:
            return error_page(describe(error))
        page = rest if isinstance(rest, Page) else self.follow(rest)
        assert isinstance(page, Page)
        if not preface:
            return page
        if page.heading:
            return replace(page, heading=[*preface, *page.heading])
        return replace(page, lines=chained(preface, page.lines))

    def execute(self, typed: str) -> Page | Resume:
        """Carries out a typed line. Nothing that goes wrong in it reaches the program."""
        return _safely(lambda: self._execute(syntax.cleaned(typed)))

    def follow(self, words: Sequence[str]) -> Page | Resume:
        """Carries out a link."""
        return _safely(lambda: self._dispatch(words))

    def _execute(self, text: str) -> Page | Resume:
        if text.startswith(("/", "@")):
            return browsing.shortcut(self.context, text)
        text, file = split_redirection(text)
        words = [word.text for word in syntax.split(text)]
        answer = self._dispatch(words) if words else Page()
        if file is not None and words and isinstance(answer, Page):
            return written_to(file, answer)
        return answer

    def _dispatch(self, words: Sequence[str]) -> Page | Resume:
        command = find_command(self.context, words[0])
        if list(words[1:]) in (["-h"], ["--help"]):
            return command_help(command, self.context.width)
        respelled = command.respell(self.context)
        arguments = command.parse([respelled.get(word, word) for word in words[1:]])
        return command.handler(self.context, arguments)

    def menu(self, subject: str | None) -> list[tuple[str, Link | None]]:
        return browsing.menu(self.context, subject)

    def complete(self, before_cursor: str) -> tuple[int, list[str]]:
        return completion.complete(self.context, before_cursor)


def _safely(answer: Callable[[], Page | Resume]) -> Page | Resume:
    try:
        return answer()
    except (GraphdbgError, OSError, MemoryError) as error:
        return error_page(describe(error))
    except Exception as error:
        return error_page(f"graphdbg itself failed on this command: {describe(error)}")
