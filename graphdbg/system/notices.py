"""Messages and progress, beside the program's own output."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from graphdbg.system.terminal import is_dumb, is_terminal
from graphdbg.text.page import escaped

_MOST_PROBLEMS = 5
_REDRAW_SECONDS = 0.2
_QUIET_SECONDS = 1.0
_LOG_SECONDS = 10.0


def _to_standard_error(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def notify(message: str) -> None:
    _to_standard_error("graphdbg: " + "\n".join(map(escaped, message.split("\n"))) + "\n")


def first_problems(problems: Iterable[str]) -> list[str]:
    """The first few that differ, and a count of the rest."""
    distinct = list(dict.fromkeys(problems))
    if (more := len(distinct) - _MOST_PROBLEMS) > 0:
        return [*distinct[:_MOST_PROBLEMS], f"And {more:,} more like these."]
    return distinct


class Progress:
    """A line that is rewritten in place on a terminal, and now and then repeated in a log."""

    def __init__(self) -> None:
        self._in_place = is_terminal(sys.stderr) and not is_dumb()
        self._interval = _REDRAW_SECONDS if self._in_place else _LOG_SECONDS
        self._due = time.monotonic() + self._interval
        self._visible = False
        self._hooked: list[Any] = []

    def update(self, message: str) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + self._interval
        if not self._in_place:
            notify(message)
            return
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        self.hide()
        _to_standard_error(f"{escaped(f'graphdbg: {message}')[: width - 1]}\r")
        self._visible = True
        for stream in (sys.stdout, sys.stderr):
            self._hide_before_next_write(stream)

    def _hide_before_next_write(self, stream: Any) -> None:
        """Otherwise what the program prints would mix with the line."""
        if is_terminal(stream) and "write" not in getattr(stream, "__dict__", ["write"]):

            def write(text: str) -> Any:
                self.hide()
                return type(stream).write(stream, text)

            stream.write = write
            self._hooked.append(stream)

    def __enter__(self) -> Callable[[str], None]:
        return self.update

    def __exit__(self, *exception: object) -> None:
        self.hide()

    def hide(self) -> None:
        hooked, self._hooked = self._hooked, []
        for stream in hooked:
            vars(stream).pop("write", None)
        if self._visible:
            self._visible = False
            _to_standard_error("\x1b[K")


@contextmanager
def ticking(message: str) -> Iterator[Callable[[str], None]]:
    """Shows that work goes on, once it has taken a while. The work may say more as it goes."""
    started, finished = time.monotonic(), threading.Event()
    latest = [message]

    def tick() -> None:
        finished.wait(_QUIET_SECONDS)
        with Progress() as update:
            while not finished.wait(_REDRAW_SECONDS):
                update(f"{latest[0]} ({time.monotonic() - started:.0f} s)")

    def say(news: str) -> None:
        latest[0] = news

    ticker = threading.Thread(target=tick, name="graphdbg-progress", daemon=True)
    with suppress(RuntimeError):  # some Pythons start no thread at exit
        ticker.start()
    try:
        yield say
    finally:
        finished.set()
        if ticker.is_alive():
            ticker.join()
