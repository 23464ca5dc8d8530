"""Plain text, for pipes and prepared commands."""

import os
import shutil
import sys
from collections.abc import Iterable
from dataclasses import replace

from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.console import PROMPT, Console
from graphdbg.commands.state.display import Display
from graphdbg.commands.state.resume import Resume
from graphdbg.system.notices import ticking
from graphdbg.system.terminal import is_terminal
from graphdbg.text.page import Page, escaped, plain

_IN_ASCII = str.maketrans("─│┤┬└·░▒▓█▁▂▃▄▅▆▇…", "-|+++..:*#_..-==#~")
_IN_ASCII |= dict.fromkeys(range(0x2800, 0x2900), ord("*"))  # Braille


def write(texts: Iterable[str]) -> None:
    """Writes to standard output, whatever its encoding, and even if its reader has left."""
    stream = sys.stdout
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        for text in texts:
            if encoding.lower() not in ("utf-8", "utf8"):
                text = text.translate(_IN_ASCII)
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        # Otherwise Python complains again when it flushes at exit.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def show(page: Page) -> None:
    write(plain(each) + "\n" for each in page)


def present_display() -> Display:
    width = shutil.get_terminal_size((100, 24)).columns
    return Display(width, on_terminal=is_terminal(sys.stdout))


def execute(console: Console, typed: str) -> Page | Resume:
    """For the front ends that print: at the terminal's present width, showing progress."""
    with ticking("Working") as progress:
        return console.execute(typed, replace(present_display(), progress=progress))


class PlainFrontEnd:
    def __init__(self, commands: Iterable[str], echo: bool = True) -> None:
        """Without `echo`, whatever gives the commands also shows the prompt."""
        self._commands = iter(commands)
        self._echo = echo

    def interact(self, console: Console) -> Resume | None:
        write([f"--- {escaped(console.title)} ---\n"])
        show(console.first_page(present_display()))
        for typed in self._commands:
            if not (text := syntax.cleaned(typed)):
                continue
            if self._echo:
                write([f"{PROMPT}{escaped(text)}\n"])
            answer = execute(console, text)
            if not isinstance(answer, Page):
                return answer
            show(answer)
        return None
