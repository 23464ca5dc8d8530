"""What a front end talks to: it turns lines into pages."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphdbg.commands.shell import completion, syntax
from graphdbg.commands.shell.command import Command, find_command
from graphdbg.commands.shell.redirection import split_redirection, written_to
from graphdbg.commands.shell.usage import command_help
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.display import Display
from graphdbg.commands.state.resume import Resume
from graphdbg.commands.state.stop import Reason
from graphdbg.model.errors import GraphdbgError, describe
from graphdbg.text.page import Line, Link, Page, chained, error_page, headed
from graphdbg.text.words import usual_name

PROMPT = "graphdbg> "
_PLAIN = Display()
# The node in view goes after a `--`.
_MENU: dict[str, Link] = {
    "help": ("help",),
    "list_tensors": ("lt",),
    "node_info": ("ni", "-a", "-d", "-t", "--"),
    "print_tensor": ("pt", "--"),
    "list_inputs": ("li", "-c", "-r", "--"),
    "list_outputs": ("lo", "-c", "-r", "--"),
    "run_info": ("ri",),
    "why": ("why",),
}

Opening = Callable[[Context], tuple[list[Line], Link | Page]]


class Console:
    """Serves one stop."""

    def __init__(self, context: Context, commands: Sequence[Command], opening: Opening) -> None:
        self.context = context
        self._commands = commands
        self._opening = opening

    @property
    def title(self) -> str:
        context = self.context
        if not context.source.has_runs:
            return "board"
        if not (context.current or context.stop.upcoming):
            return context.stop.reason.value
        call = context.call
        text = f"{context.stop.reason.value}: run #{call.number}"
        if context.stop.reason is Reason.HIT and context.stop.advance:
            return f"{text}: {context.stop.advance.filter_name}"
        if context.current and context.current.error:
            return f"{text}: {context.current.error.type}"
        more = f" and {len(call.fetches) - 2} more" if len(call.fetches) > 2 else ""
        names, run = call.fetches[:2], context.current
        if run:
            names = [usual_name(run, run.by_name[x][-1]) if x in run.by_name else x for x in names]
        return f"{text}: {', '.join(names)}{more}"

    def opening_with(self, page: Page) -> "Console":
        """A console that opens on this page, for coming back to the same stop."""
        return Console(self.context, self._commands, lambda context: ([], page))

    def menu(self, subject: str | None) -> list[tuple[str, Link | None]]:
        """Labels with their links. An item has none without the node or run that it needs."""
        if not self.context.source.has_runs:
            return [(name, (name,)) for name in ("help", "tags", "graph")]

        def link(label: str, words: Link) -> Link | None:
            if words[-1] == "--":
                return (*words, subject) if subject else None
            return words if self.context.current or label in ("help", "run_info") else None

        return [(label, link(label, words)) for label, words in _MENU.items()]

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
        if "\0" in text:
            raise GraphdbgError("A command cannot hold a NUL character.")
        if text.startswith(("/", "@")):
            return _shortcut(context, text)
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
        respelled = command.after_a_profile if context.current and context.current.timings else {}
        arguments = command.parse([respelled.get(word, word) for word in words[1:]])
        return command.handler(context, arguments)


def _shortcut(context: Context, text: str) -> Page:
    """Carries out a line that starts with / or @."""
    sign, rest = text[0], text[1:]
    if sign == "/":
        context.display.screen_for("Searching").search(syntax.pattern(rest) if rest else None)
        return Page()
    items = syntax.parse_index(rest)
    index = [item for item in items if isinstance(item, int)]
    if not index or len(index) != len(items):
        raise GraphdbgError("Give an element's index, as in @[3, 7].")
    context.display.screen_for("@").go_to(index)
    return Page()


def _safely(answer: Callable[[], Page | Resume]) -> Page | Resume:
    try:
        return answer()
    except (GraphdbgError, OSError, MemoryError) as error:
        return error_page(describe(error))
    except Exception as error:
        return error_page(f"graphdbg itself failed on this command: {describe(error)}")
