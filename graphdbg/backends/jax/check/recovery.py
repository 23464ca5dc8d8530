"""Follows a NaN that a training step has handed to the loop around it.

The loop may drop the step's results, or mend the gradients before it applies them. No test of its
can be heard, but the weights that it gives to the next calls show what it has done. The guard
holds its report meanwhile.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from graphdbg.backends.jax import arrays
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.outcome import Role, Suspect, Update

_PRESUMED_LOST = Update(is_lost=True, owner="the loop", is_presumed=True)


class Recovery:
    """For the calls of one function."""

    def __init__(self) -> None:
        self._arguments: set[int] = set()
        """The checksums of those from which the NaN came. Empty while none is being followed."""
        self._unless_skipped: Sequence[Suspect] = ()
        """Bad results that would leave the weights finite, so that only a skip excuses them."""

    def judge(
        self, call: SavedCall, suspects: Sequence[Suspect], may_be_dropped: bool
    ) -> tuple[Sequence[Suspect], list[Update]]:
        """Takes each call in turn, and gives its suspects and updates."""
        if not (self._arguments or may_be_dropped):
            return suspects, []
        earlier, unless_skipped = self._arguments, self._unless_skipped
        self._arguments, self._unless_skipped = set(), ()
        outline, given = call.outline, call.arguments()
        weights = [given[k] for k in outline.weights]
        if faults := arrays.faults_by_place(weights):
            names = [outline.arguments[k].name for k in outline.weights]
            spoilt = [Suspect(names[k], Role.STATE, counts) for k, counts in faults.items()]
            return ([*suspects, *spoilt] if earlier else suspects), []
        has_moved_on = not earlier.issuperset(_checksums(weights))
        if has_moved_on and unless_skipped:
            return [*suspects, *unless_skipped], []
        if may_be_dropped:
            self._arguments = _checksums(given)
            if all(each.role is Role.RESULT for each in suspects):
                self._unless_skipped = [each._replace(role=Role.STATE) for each in suspects]
            return [each._replace(role=Role.RESULT) for each in suspects], [_PRESUMED_LOST]
        if not (has_moved_on or outline.writes):  # the loop may be adding up gradients
            self._arguments = earlier
            return suspects, []
        return suspects, [_PRESUMED_LOST._replace(is_lost=False)]


def _checksums(values: Iterable[Any]) -> set[int]:
    floats = (arrays.own_part(each) for each in values if arrays.holds_floats(each))
    return {zlib.crc32(each.tobytes()) for each in floats}
