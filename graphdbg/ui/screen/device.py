"""urwid's screen, made to read the terminal's replies before it lets the terminal go."""

import os
import select
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from urwid.display.raw import Screen

_ASK_STATUS, _STATUS = "\x1b[5n", b"\x1b[0n"
_ASKING_SECONDS = 3.0
_PATIENCE_SECONDS = 1.0


class TidyScreen(Screen):
    """urwid queries the terminal as it starts. A reply still on its way would go to the shell."""

    _asking_until = 0.0
    _reader: threading.Thread | None = None
    _answers = True

    def start(self, *args: Any, **kwargs: Any) -> Any:
        if not self.started:
            self._asking_until = time.monotonic() + _ASKING_SECONDS
            self._reader = threading.current_thread()
        return super().start(*args, **kwargs)

    def stop(self) -> None:
        may_be_asking, self._asking_until = time.monotonic() < self._asking_until, 0.0
        try:
            if self.started and may_be_asking and self._reader is threading.current_thread():
                with suppress(OSError, ValueError):  # the terminal may have hung up
                    self._await_replies(sys.stdin.fileno())
        finally:
            super().stop()

    def _await_replies(self, descriptor: int) -> None:
        """A terminal answers in order, so the reply to one more query is the last."""
        if not TidyScreen._answers or os.tcgetpgrp(descriptor) != os.getpgrp():
            return
        self.write(_ASK_STATUS)
        self.flush()
        deadline, received = time.monotonic() + _PATIENCE_SECONDS, b""
        while _STATUS not in received:
            left = deadline - time.monotonic()
            is_ready = left > 0 and select.select([descriptor], [], [], left)[0]
            if not is_ready or not (more := os.read(descriptor, 4096)):
                TidyScreen._answers = False  # so that later stops do not wait in vain
                return
            received += more
