"""Healthy calls that an adapter has made, and has not yet shown to its observer."""

import threading
from collections.abc import Callable


class Backlogs:
    def __init__(self) -> None:
        self._hand_overs: dict[int, Callable[[], None]] = {}
        self.catching_up: set[threading.Thread] = set()
        """The threads that are being shown a backlog, which may be another thread's."""

    def allow(self, hand_over: Callable[[], None]) -> None:
        self.catch_up()
        self._hand_overs[threading.get_ident()] = hand_over

    def catch_up(self) -> None:
        self._take(threading.get_ident())

    def catch_up_on_all(self) -> None:
        for thread in list(self._hand_overs):
            self._take(thread)

    def _take(self, thread: int) -> None:
        if hand_over := self._hand_overs.pop(thread, None):
            self.catching_up.add(threading.current_thread())
            try:
                hand_over()
            finally:
                self.catching_up.discard(threading.current_thread())
