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
    stream = sys.stdin
    if stream is None:
        return
    _detect_encoding(stream)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    while text := _next_line(stream, encoding):
        if not encoding.startswith("utf"):  # UTF-8 is likelier than the locale's encoding
            with suppress(UnicodeError):
                text = text.encode(encoding, "surrogateescape").decode()
        for typed in text.rstrip("\r\n").split("\r"):  # a bare CR ends a line too
            if _UNDECODED.search(syntax.cleaned(typed)):
                shown = typed.encode(errors="surrogateescape").decode(errors="backslashreplace")
                notify(f"`{shown}` is not valid {encoding}, and is skipped. {_WAY_OUT}")
            else:
                yield typed


def _detect_encoding(stream: Any) -> None:
    """PowerShell saves UTF-16. Python refuses this once the program has begun to read."""
    with suppress(AttributeError, OSError, ValueError):
        stream.reconfigure(errors="surrogateescape")
        encoding = json.detect_encoding(stream.buffer.peek(4)[:4])
        if not encoding.startswith("utf-8"):
            stream.reconfigure(encoding=encoding, errors="strict")


def _next_line(stream: Any, encoding: str) -> str:
    try:
        return str(stream.readline())
    except UnicodeError:
        notify(f"The rest of the commands are not valid {encoding}, and are not run. {_WAY_OUT}")
    except (OSError, ValueError):  # it is closed
        pass
    return ""
