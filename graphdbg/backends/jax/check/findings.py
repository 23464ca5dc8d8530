"""Turns what the checks of one call have seen into suspects and lost updates."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from graphdbg.backends.jax import arrays
from graphdbg.backends.jax.check.hiding_places import Handling, HidingPlace
from graphdbg.backends.jax.check.lookouts import Sighting
from graphdbg.backends.jax.graph.instructions import Value
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.outcome import Role, Suspect, Update
from graphdbg.model.values import Array, NonFinite

GOOD = Update(is_lost=False)
_LOST_TRIAL = Update(is_lost=True, is_trial=True)
_MOST_UPDATES = 64
"""Of a loop that has lost every one. It is more than the session needs to see."""


def suspects_among(
    call: SavedCall, faults: Mapping[int, NonFinite], sightings: Sequence[Sighting]
) -> Sequence[Suspect]:
    """`faults` are those of the results, by their places."""
    if faults or any(each.place.purpose is not Handling.NONE for each in sightings):
        # Whatever else has seen a NaN that the program tests for, the program has dealt with it.
        return [_suspect(call.outline, place, counts) for place, counts in faults.items()]
    names = dict.fromkeys(each.place.op.name for each in sightings)
    return [Suspect(name, Role.HIDING_PLACE) for name in names]


def _suspect(outline: Outline, place: int, counts: NonFinite) -> Suspect:
    result = outline.results[place]
    if written := outline.writes.get(result):
        return Suspect(written.name, Role.STATE, counts)
    if result in outline.left_behind:
        return Suspect(Value(result).name, Role.STATE, counts)
    is_a_gradient = result.inputs[0] in outline.after_gradients and result is not outline.loss
    return Suspect(Value(result).name, Role.GRADIENT if is_a_gradient else Role.RESULT, counts)


def skipped_updates(call: SavedCall, sightings: Sequence[Sighting]) -> list[Update]:
    """Those that the step's own tests of its gradients or its loss have left out."""
    tests = [each for each in sightings if each.place.purpose is Handling.UPDATE]
    if not tests:
        return []
    place = call.outline.loss_scale
    lost = Update(True, None if place is None else float(arrays.own_part(call.arguments()[place])))
    earlier = [] if any(each.is_unbroken.any() for each in tests) else [lost, GOOD]
    return earlier + [lost] * min(max(int(x.in_a_row.max()) for x in tests), _MOST_UPDATES)


def trials_among(
    call: SavedCall, faults: Collection[int], sightings: Sequence[Sighting], may_go_on: bool
) -> list[Sighting]:
    """None count if the call returns a NaN that may be more than a proposal which it rejected."""
    trials = [each for each in sightings if each.place.purpose is Handling.TRIAL]
    if not (trials and faults):
        return trials
    outline, is_all_lost = call.outline, all(each.is_unbroken.all() for each in trials)
    if any(outline.results[k] is outline.loss for k in faults):
        return []
    # Where some got through, the state must be known, so that it is known to be finite.
    return trials if (may_go_on if is_all_lost else outline.writes) else []


class Rejections:
    """Follows each chain of a sampler from call to call. The one that is stuck longest counts."""

    def __init__(self) -> None:
        self.in_a_row: dict[HidingPlace, Array] = {}

    def updates(self, trials: Sequence[Sighting], returns_a_nan: bool) -> list[Update]:
        """Takes each call in turn."""
        earlier, before = self.in_a_row, self._longest()
        self.in_a_row = {
            x.place: x.in_a_row + np.where(x.is_unbroken, earlier.get(x.place, 0), 0)
            for x in trials
        }
        now = self._longest()
        if now > before and any(each.is_unbroken.any() for each in trials):
            return [_LOST_TRIAL] * min(now - before, _MOST_UPDATES)
        excuse = [_LOST_TRIAL] if returns_a_nan else []
        return [*excuse, GOOD, *[_LOST_TRIAL] * min(now, _MOST_UPDATES)] if trials else []

    def _longest(self) -> int:
        return max((int(each.max()) for each in self.in_a_row.values()), default=0)
