"""Remembers the infinities that a replay has shown to be intended."""

from collections.abc import Hashable, Sequence

from graphdbg.analysis.nan.masks import masks_are_fixed
from graphdbg.backends.outcome import Suspect
from graphdbg.backends.protocol import Call
from graphdbg.model.run import Run

_MOST_KNOWN = 4096


class Accepted:
    """A replay is slow, so it is left out where the same fixed mask must be all that there is."""

    def __init__(self) -> None:
        self._known: set[Hashable] = set()

    def covers(self, call: Call, program: Hashable, suspects: Sequence[Suspect]) -> bool:
        return bool(self._known) and _key(call, program, suspects) in self._known

    def add(self, call: Call, program: Hashable, suspects: Sequence[Suspect], run: Run) -> bool:
        """Returns whether such a run will be known again."""
        if any(each.counts is None or each.counts.nan for each in suspects):
            return False
        if not masks_are_fixed(run):
            return False
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()
        self._known.add(_key(call, program, suspects))
        return True


def _key(call: Call, program: Hashable, suspects: Sequence[Suspect]) -> Hashable:
    shapes = tuple(each.shape for each in call.feeds().values())
    return program, tuple(call.fetch_names()), shapes, tuple(suspects)
