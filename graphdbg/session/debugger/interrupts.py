"""Turns Ctrl-C into a request to stop at the prompt."""

import signal
import threading
from typing import Any

from graphdbg.system.notices import notify


class Interrupts:
    """While it listens, a first Ctrl-C only sets `requested`; a second acts as it always would."""

    def __init__(self) -> None:
        self.requested = False
        self._previous: Any = None
        self._listening = False

    def listen(self) -> None:
        self.requested = False
        self._listening = True
        if _on_main_thread() and self._previous is None:
            previous = signal.getsignal(signal.SIGINT)
            if callable(previous):
                self._previous = previous
                signal.signal(signal.SIGINT, self._on_signal)

    def stop(self) -> None:
        self._listening = False
        if _on_main_thread() and self._previous is not None:
            if signal.getsignal(signal.SIGINT) == self._on_signal:
                signal.signal(signal.SIGINT, self._previous)
            self._previous = None

    def _on_signal(self, number: int, frame: Any) -> None:
        if self.requested or not self._listening:
            (self._previous or signal.default_int_handler)(number, frame)
        else:
            self.requested = True
            notify("Stopping after the next whole run. Ctrl-C again interrupts the program.")


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
