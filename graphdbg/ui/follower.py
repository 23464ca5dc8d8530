"""Takes the place of the prompt in a distributed job's other processes."""

from collections.abc import Iterable

from graphdbg.commands.handlers.running import EXIT, RUN
from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.console import Console
from graphdbg.commands.state.resume import Advance, Resume
from graphdbg.commands.state.stop import Reason
from graphdbg.text.page import Page

_MOVES = frozenset([*RUN.names.split(), *EXIT.names.split(), "watch"])


class Follower:
    """Moves as prepared commands say, showing nothing. Without any, it dumps its first fault."""

    def __init__(self, commands: Iterable[str] | None) -> None:
        self._commands = None if commands is None else iter(commands)

    def interact(self, console: Console) -> Resume | None:
        if self._commands is None:
            is_start = console.context.stop.reason is Reason.START
            return Advance(None, filter_name="harmful_inf_or_nan") if is_start else None
        for typed in self._commands:
            if syntax.cleaned(typed).partition(" ")[0] in _MOVES:
                answer = console.execute(typed)
                if not isinstance(answer, Page):
                    return answer
        return None
