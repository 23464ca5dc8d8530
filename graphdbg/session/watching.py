"""Keeps the history of a session's scalar results and watched tensors."""

import math
import re
import threading
import time
from collections.abc import Mapping

from graphdbg.model.history import History, point_of
from graphdbg.model.values import Array

_SAVE_SECONDS = 10.0


class Watching:
    def __init__(self) -> None:
        self.patterns: list[re.Pattern[str]] = []
        """The prompt changes this list."""
        self.history = History()
        self.is_unsaved = False
        self._lock = threading.Lock()
        self._saved_at = -math.inf

    def take(self, number: int, values: Mapping[str, Array]) -> None:
        with self._lock:
            for name, value in values.items():
                if point := point_of(number, value, exact=False):
                    series = self.history.series(name)
                    # A slower thread's run is late, and must not be taken for a restart.
                    if not series.points or series.points[-1].step < number:
                        series.add(point)
                        self.is_unsaved = True

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._saved_at + _SAVE_SECONDS

    @property
    def was_saved(self) -> bool:
        return self._saved_at > -math.inf

    def mark_saved(self) -> None:
        self.is_unsaved, self._saved_at = False, time.monotonic()
