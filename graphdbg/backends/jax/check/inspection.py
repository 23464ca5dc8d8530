"""Turns what the checks of one call have found into suspects and lost updates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from graphdbg.backends.jax import arrays
from graphdbg.backends.jax.check.hiding_places import Handling, HidingPlace
from graphdbg.backends.jax.check.lookouts import Sighting
from graphdbg.backends.jax.graph.instructions import Value
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.outcome import Role, Suspect, Update
from graphdbg.model.values import NonFinite

_MOST_UPDATES = 64
"""Of a loop that has lost every one. It is more than the session needs to see."""


class Inspection(NamedTuple):
    suspects: Sequence[Suspect] = ()
    updates: Sequence[Update] = ()
    tested: Sequence[Value] = ()
    """The values in which the program has itself found a fault."""


def inspection_of(
    outline: Outline,
    faults: Mapping[int, NonFinite],
    sightings: Mapping[HidingPlace, Sighting],
    arguments: Callable[[], Sequence[Any]],
) -> Inspection:
    """`faults` are those of the results, by their places."""
    if sightings:
        outline.name_instructions()
    suspects = [_suspect(outline, k, counts) for k, counts in faults.items()]
    handled = {x: y for x, y in sightings.items() if x.purpose is not Handling.NONE and y.is_known}
    if not handled:
        names = dict.fromkeys(each.op.name for each in sightings if not suspects)
        return Inspection([*suspects, *(Suspect(x, Role.HIDING_PLACE) for x in names)])
    # Whatever else has seen this NaN, the program has dealt with it.
    tests = [y for x, y in handled.items() if x.purpose is Handling.UPDATE]
    if tests:
        place = outline.loss_scale
        scale = None if place is None else float(arrays.own_part(arguments()[place]))
        lost, count = Update(True, scale), max(x.in_some for x in tests)
        has_recovered = count < max(x.executions for x in tests)
    else:
        # Of many chains side by side, one or another rejects a proposal in every step.
        lost, count = Update(True, is_trial=True), max(x.in_all for x in handled.values())
        has_recovered = count < max(x.executions for x in handled.values())
    if not has_recovered:
        updates = [lost] * min(int(count), _MOST_UPDATES)
    else:
        updates = [lost, Update(False)] if tests else [Update(False)]
    if not tests and suspects and outline.writes and not any(x.is_lost for x in updates):
        # A sampler may return what it has rejected, beside a state that is known to be finite.
        updates = [lost, Update(False)]
    return Inspection(suspects, updates, [each.value for each in handled])


def _suspect(outline: Outline, place: int, counts: NonFinite) -> Suspect:
    result = outline.results[place]
    if written := outline.writes.get(result):
        return Suspect(written.name, Role.STATE, counts)
    if result in outline.left_behind:
        return Suspect(Value(result).name, Role.STATE, counts)
    is_a_gradient = result.inputs[0] in outline.after_gradients and result is not outline.loss
    return Suspect(Value(result).name, Role.GRADIENT if is_a_gradient else Role.RESULT, counts)


def spoils_state(outline: Outline, faults: Mapping[int, NonFinite]) -> bool:
    """Where no state is known, any result may be it."""
    if not outline.writes:
        return bool(faults)
    return any(_suspect(outline, k, counts).role is Role.STATE for k, counts in faults.items())
