"""Cleans up when SIGTERM or SIGHUP ends the program during a stop.

A Python handler waits for a framework's call to return, so it is installed only where it is
needed: during a stop, and from `wrap` until a stop shows that the main thread will serve them.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from graphdbg.temporary import remove_temporary_folders

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_previous: dict[int, Any] = {}
_actions: list[tuple[Callable[[], object], Callable[[], object]]] = []


def listen() -> None:
    """Does nothing off the main thread, which cannot install a handler."""
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) not in (None, signal.SIG_IGN, _on_signal):
                _previous[number] = signal.signal(number, _on_signal)


def _stop_listening() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) is _on_signal:
                signal.signal(number, _previous[number])


@contextmanager
def before_ending(
    leave: Callable[[], object] = lambda: None, come_back: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """`come_back` is called if the program's own handler lets it live."""
    listen()
    _actions.append((leave, come_back))
    try:
        yield
    finally:
        _actions.pop()
        if not _actions:
            _stop_listening()


def _on_signal(number: int, frame: Any) -> None:
    for leave, _ in _actions:
        with suppress(Exception):  # after a hang-up there is no terminal to restore
            leave()
    if callable(_previous[number]):
        _previous[number](number, frame)
        for _, come_back in _actions:
            come_back()
    else:
        remove_temporary_folders()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


@contextmanager
def finishing_first() -> Iterator[None]:
    """Holds SIGTERM back while a run is judged and dumped, though not at a prompt.

    A launcher ends every process of a job once one has failed, which could be before the one that
    is to blame has written its dump.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []

    def hold_back(number: int, frame: Any) -> None:
        received.append(number)
        if _actions:  # a prompt is open, and has restored the terminal
            raise SystemExit(128 + number)

    previous = signal.signal(signal.SIGTERM, hold_back)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
        if received:
            signal.raise_signal(signal.SIGTERM)
