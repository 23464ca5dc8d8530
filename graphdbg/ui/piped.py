"""Reads commands from standard input, in the encodings that editors and shells save them in."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from graphdbg.commands.shell import syntax
from graphdbg.system.notices import notify

_UNDECODED = re.compile("[\0\udc80-\udcff]")
_WAY_OUT = "Save the commands as UTF-8, or name their encoding in PYTHONIOENCODING."


def piped_commands() -> Iterator[str]:
    """One line at a time, so that the program can read the rest."""
    stream, pending = sys.stdin, list[str]()

    def next_command() -> str | None:
        while not pending:
            if not (text := _next_line(stream)):
                return None
            pending.extend(filter(_is_decoded, text.rstrip("\r\n").split("\r")))  # a bare CR too
        return pending.pop(0)

    return iter(next_command, None)  # a Ctrl-C would end a generator


def _is_decoded(typed: str) -> bool:
    if not _UNDECODED.search(syntax.cleaned(typed)):
        return True
    shown = typed.encode(errors="surrogateescape").decode(errors="backslashreplace")
    notify(f"`{shown}` is not valid {sys.stdin.encoding}, and is skipped. {_WAY_OUT}")
    return False


def _next_line(stream: Any) -> str:
    # PowerShell saves UTF-16. Python refuses a change once anything has been read.
    with suppress(AttributeError, OSError, ValueError):
        stream.reconfigure(errors="surrogateescape")
        if not (found := json.detect_encoding(stream.buffer.peek(4)[:4])).startswith("utf-8"):
            stream.reconfigure(encoding=found, errors="strict")
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        text = str(stream.readline())
    except UnicodeError:
        notify(f"The rest of the commands are not valid {encoding}, and are not run. {_WAY_OUT}")
        return ""
    except (AttributeError, OSError, ValueError):  # it is closed, or there is none
        return ""
    if not encoding.startswith("utf"):  # UTF-8 is likelier than the locale's encoding
        with suppress(UnicodeError):
            text = text.encode(encoding, "surrogateescape").decode()
    return text
