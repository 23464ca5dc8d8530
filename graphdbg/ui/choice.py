"""Picks the front end that suits the place where the program runs."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import Protocol

from graphdbg.commands.shell.console import PROMPT, Console
from graphdbg.commands.state.resume import Resume
from graphdbg.system.terminal import in_notebook, is_dumb, is_terminal
from graphdbg.ui.piped import piped_commands
from graphdbg.ui.plain import PlainFrontEnd

UI_NAMES = ("auto", "screen", "line", "plain")


class FrontEnd(Protocol):
    def interact(self, console: Console) -> Resume | None:
        """Serves one stop. None means that the input has run out."""


def check_ui(ui: str) -> None:
    if ui not in UI_NAMES:
        raise ValueError(f"ui must be one of {', '.join(UI_NAMES)}, not {ui!r}.")


def choose_front_end(ui: str, commands: Iterable[str] | None = None) -> FrontEnd:
    """A front end that cannot work here gives way to the next simpler one."""
    if commands is not None:
        return PlainFrontEnd(commands)
    if not in_notebook() and not is_terminal(sys.stdin):
        return PlainFrontEnd(piped_commands())
    if ui == "plain" or in_notebook() or is_dumb() or not is_terminal(sys.stdout):
        return PlainFrontEnd(_asked(), echo=False)
    if ui != "line" and os.name == "posix":
        from graphdbg.ui.screen.front_end import ScreenFrontEnd

        return ScreenFrontEnd()
    from graphdbg.ui.line import LineFrontEnd

    return LineFrontEnd()


def _asked() -> Iterator[str]:
    while True:
        try:
            yield input(PROMPT)
        except (EOFError, NotImplementedError):  # the latter from a notebook run without a user
            return
