"""Gathers a replay's records, within a budget of memory."""

from collections import deque
from collections.abc import Iterable

from graphdbg.model.run import Missing, RunBuilder, TensorRecord
from graphdbg.model.values import Array, NonFinite, Summary, count_non_finite, summarize

MOST_BYTES = 1 << 30
"""Of computed values. Past it, only those near the start of a fault are kept."""
RECENT_BYTES = 1 << 28
_ALWAYS_KEPT_BYTES = 1 << 11
_MOST_STORIES = 4


class Recording(RunBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.counted: dict[int, NonFinite] = {}
        self.summaries: dict[int, Summary] = {}
        self._room = MOST_BYTES
        self._recent: deque[tuple[int, Array]] = deque()
        self._recent_bytes = self._stories = 0

    def count(self, record: TensorRecord, value: Array) -> None:
        if counts := count_non_finite(value):
            self.counted[record.order] = counts

    def charge(self, record: TensorRecord, value: Array) -> None:
        """For a value that takes memory of its own."""
        self._room -= value.nbytes
        if self._room >= 0 or value.nbytes <= _ALWAYS_KEPT_BYTES:
            return
        self._recent.append((record.order, value))
        self._recent_bytes += value.nbytes
        while self._recent_bytes > RECENT_BYTES and len(self._recent) > 1:
            order, oldest = self._recent.popleft()
            self._recent_bytes -= oldest.nbytes
            self.summaries[order], self.values[order] = summarize(oldest), None
            self.records[order] = self.records[order]._replace(missing=Missing.NOT_KEPT)

    def keep_story(self, given: Iterable[tuple[TensorRecord, Array]]) -> None:
        """A fault has just begun: keeps what its op was given, and the values made before it."""
        for record, value in given:
            self.fill(record.order, value)
            self.summaries.pop(record.order, None)
        if self._recent and self._stories < _MOST_STORIES:
            self._stories += 1
            self._recent.clear()
            self._recent_bytes = 0
