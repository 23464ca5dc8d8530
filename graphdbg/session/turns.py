"""Numbers the observed calls, and keeps those of different threads apart."""

import threading
import time
from collections.abc import Callable

from graphdbg.backends.modes import SKIP, Mode


class Turn:
    """One observed call."""

    __slots__ = ("mode", "number", "started")

    def __init__(self, number: int) -> None:
        self.number = number
        self.started = time.time()
        self.mode: Mode = SKIP


class Turns:
    def __init__(self) -> None:
        self.count = 0
        self._open: dict[int, Turn] = {}
        self._lock = threading.Lock()

    @property
    def any_open(self) -> bool:
        return bool(self._open)

    @property
    def current(self) -> Turn:
        return self._open[threading.get_ident()]

    def open(self, observes: Callable[[threading.Thread], bool]) -> Turn | None:
        """None for a thread that is not observed, and for a call within a call."""
        thread = threading.get_ident()
        with self._lock:
            if thread in self._open or not observes(threading.current_thread()):
                return None
            self.count += 1
            turn = self._open[thread] = Turn(self.count)
        return turn

    def close(self) -> None:
        del self._open[threading.get_ident()]
