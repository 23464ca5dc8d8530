"""Follows a NaN that a call has handed to the loop around it.

The loop may drop the step's results, or mend the gradients before it applies them. A sampler may
reject the proposal. No test of the loop's can be heard, but the weights that it gives to the next
calls show what it has done. The guard holds its report meanwhile.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.graph import state
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.outcome import Role, Suspect, Update
from graphdbg.backends.shared.stacks import is_in_a_line_search

_GOOD = Update(is_lost=False, owner="the loop")


def is_a_score(outline: Outline) -> bool:
    """Whether it makes one number of one argument, as for a sampler or a line search."""
    is_one_number = [private.is_one_number(*each.avals) for each in outline.results] == [True]
    return is_one_number and len(state.by_parameter(outline.arguments)) == 1


class Recovery:
    """For the calls of one function."""

    def __init__(self) -> None:
        self._arguments: set[int] = set()
        """The checksums of those from which the NaN came. Empty while none is being followed."""
        self._unless_skipped: Sequence[Suspect] = ()
        """Bad results that would leave the weights finite, so that only a skip excuses them."""
        self.has_recovered = False

    def judge(
        self, call: SavedCall, suspects: Sequence[Suspect], may_be_dropped: bool
    ) -> tuple[Sequence[Suspect], list[Update]]:
        """Takes each call in turn, and gives its suspects and updates."""
        if not (self._arguments or may_be_dropped):
            return suspects, []
        earlier, unless_skipped = self._arguments, self._unless_skipped
        self._arguments, self._unless_skipped = set(), ()
        outline, given = call.outline, call.arguments()
        places = outline.weights if outline.has_gradients else range(len(given))
        weights = [given[k] for k in places]
        is_searching = is_in_a_line_search()  # which may make its next try of the NaN itself
        if (faults := arrays.faults_by_place(weights)) and not (earlier and is_searching):
            names = [outline.arguments[k].name for k in places]
            spoilt = [Suspect(names[k], Role.STATE, counts) for k, counts in faults.items()]
            return ([*suspects, *spoilt] if earlier else suspects), []
        has_moved_on = not earlier.issuperset(_checksums(weights))
        if has_moved_on and unless_skipped:
            return [*suspects, *unless_skipped], []
        is_trial = not outline.has_gradients or is_searching
        if may_be_dropped:
            self._arguments = _checksums(given)
            if not is_trial and all(each.role is Role.RESULT for each in suspects):
                self._unless_skipped = [each._replace(role=Role.STATE) for each in suspects]
            # A score may be a validation loss for all that is known, so its first NaN is told.
            is_routine = is_trial and self.has_recovered
            lost = _GOOD._replace(
                is_lost=True, is_trial=is_routine or is_searching, is_presumed=not is_routine
            )
            return [each._replace(role=Role.RESULT) for each in suspects], [lost]
        if not (has_moved_on or outline.writes or is_trial):  # the loop may be adding up gradients
            self._arguments = earlier
            return suspects, []
        self.has_recovered = True
        return suspects, [_GOOD]


def _checksums(values: Iterable[Any]) -> set[int]:
    floats = (arrays.own_part(each) for each in values if arrays.holds_floats(each))
    return {zlib.crc32(each.tobytes()) for each in floats}
