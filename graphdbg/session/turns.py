"""Numbers the observed calls, and keeps those of different threads apart."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from graphdbg.backends.needs import NOTHING, Needs
from graphdbg.backends.protocol import Averaging, Call, OpenEnded
from graphdbg.model.spike import Spike
from graphdbg.model.values import Array
from graphdbg.session.process.handover import Search
from graphdbg.session.streaks import Streak


@dataclass(slots=True, eq=False)
class Turn:
    """What an observer knows of one call."""

    number: int
    call: Call
    started: float = field(default_factory=time.time)
    needs: Needs = NOTHING
    has_stopped: bool = False
    """A fault in it has been acted on."""
    values: Mapping[str, Array] = field(default_factory=dict)
    """Its scalar results and watched tensors."""
    averaging: Averaging | None = None
    spike: Spike | None = None
    streak: Streak | None = None
    """The lost updates in a row, if this call has lost one."""
    requests: Sequence[Search] = ()
    """Of each `graphdbg attach` that wants this call."""


class Turns:
    def __init__(self) -> None:
        self.count = 0
        self._open: dict[threading.Thread, Turn] = {}
        self._lock = threading.RLock()  # from Python 3.14 on, a Ctrl-C can leave a lock held

    @property
    def any_open(self) -> bool:
        return bool(self._open)

    @property
    def current(self) -> Turn:
        return self._open[threading.current_thread()]

    def open(self, call: Call, observes: Callable[[threading.Thread], bool]) -> Turn | None:
        """None for a thread that is not observed, and for a call within a call."""
        thread = threading.current_thread()
        self.give_way()
        with self._lock:
            for ended in [each for each in list(self._open) if not each.is_alive()]:
                del self._open[ended]
            if thread in self._open or not observes(thread):
                return None
            self.count += 1
            turn = self._open[thread] = Turn(self.count, call)
        return turn

    def skip(self) -> None:
        with self._lock:
            self.count += 1

    def give_way(self, error: Exception | None = None) -> None:
        """Ends this thread's turn, if that was only waiting for a sign of its end."""
        turn = self._open.get(threading.current_thread()) if self._open else None
        if turn and isinstance(turn.call, OpenEnded):
            turn.call.give_way(error)

    def close(self, call: Call) -> None:
        thread = threading.current_thread()
        if (turn := self._open.get(thread)) and turn.call is call:
            del self._open[thread]
