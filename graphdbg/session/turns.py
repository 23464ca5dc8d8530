"""Numbers the observed calls, and keeps those of different threads apart."""

import threading
import time
from collections.abc import Callable, Mapping

from graphdbg.backends.modes import SKIP, Mode
from graphdbg.backends.protocol import Call, OpenEnded
from graphdbg.backends.shared.keras import Averaging
from graphdbg.model.spike import Spike
from graphdbg.model.values import Array


class Turn:
    """One observed call."""

    __slots__ = ("averaging", "call", "has_stopped", "mode", "number", "spike", "started", "values")

    def __init__(self, number: int, call: Call) -> None:
        self.call = call
        self.number = number
        self.started = time.time()
        self.mode: Mode = SKIP
        self.has_stopped = False
        self.values: Mapping[str, Array] = {}
        """Its scalar results and watched tensors, once they are in the history."""
        self.averaging: Averaging | None = None
        self.spike: Spike | None = None


class Turns:
    def __init__(self) -> None:
        self.count = 0
        self._open: dict[threading.Thread, Turn] = {}
        self._lock = threading.Lock()

    @property
    def any_open(self) -> bool:
        return bool(self._open)

    @property
    def current(self) -> Turn:
        return self._open[threading.current_thread()]

    def open(self, call: Call, observes: Callable[[threading.Thread], bool]) -> Turn | None:
        """None for a thread that is not observed, and for a call within a call."""
        thread = threading.current_thread()
        self.settle()
        with self._lock:
            if self._open:
                self._open = {each: turn for each, turn in self._open.items() if each.is_alive()}
            if thread in self._open or not observes(thread):
                return None
            self.count += 1
            turn = self._open[thread] = Turn(self.count, call)
        return turn

    def skip(self, calls: int) -> range:
        """The numbers of calls that have had no turn."""
        with self._lock:
            self.count += calls
            return range(self.count - calls + 1, self.count + 1)

    def settle(self, error: Exception | None = None) -> None:
        """Ends this thread's turn, if that was only waiting for a sign of its end."""
        turn = self._open.get(threading.current_thread()) if self._open else None
        if turn and isinstance(turn.call, OpenEnded):
            turn.call.give_way(error)

    def close(self) -> None:
        with self._lock:
            del self._open[threading.current_thread()]
