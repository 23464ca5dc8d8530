"""Reuses a recorded run's records for the runs after it, which spares a walk over every op."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from graphdbg.backends.tensorflow.graph.instructions import OpRole, instructions_in
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.replay.interpreter import Replay
from graphdbg.backends.tensorflow.replay.ledger import UNDECIDED, KeptValues
from graphdbg.model.run import RunBuilder
from graphdbg.model.values import Array

_LOOPS = (OpRole.LOOP, OpRole.FOLD)


class _Layout:
    """Which kept array each record shows."""

    def __init__(self, builder: RunBuilder, kept: Sequence[Array], counts: list[int]) -> None:
        """`counts` tell how often each op in a body ran."""
        self._counts = counts
        self._records = list(builder.records)
        self._shapes = [array.shape for array in kept]
        places = {id(array): place for place, array in enumerate(kept)}
        # Constants, and None for what has no value, are the same in every run.
        self._fixed = [value for value in builder.values if id(value) not in places]
        places |= {id(value): place for place, value in enumerate(self._fixed, len(kept))}
        self._places = [places[id(value)] for value in builder.values]

    def filled(self, kept: Sequence[Array], counts: list[int]) -> RunBuilder | None:
        """None if the arrays have other shapes this time."""
        if counts != self._counts or [array.shape for array in kept] != self._shapes:
            return None
        builder = RunBuilder()
        builder.records = self._records
        builder.values = list(map([*kept, *self._fixed].__getitem__, self._places))
        return builder


_layouts: WeakKeyDictionary[object, _Layout] = WeakKeyDictionary()


def laid_out(key: object, program: Program, kept: KeptValues) -> RunBuilder | None:
    """For a call of which every value was kept; None if that turns out not to be so.

    `key` is an object that stands for the way in which the call was made.
    """
    groups = [kept.known.values(), kept.before.values(), kept.after.values()]
    values = (value for group in (*groups, *kept.executions.values()) for value in group)
    arrays = [each for each in values if type(each) is np.ndarray]
    counts = list(map(len, kept.executions.values()))
    layout = None if kept.uninitialized else _layouts.get(key)
    if builder := layout and layout.filled(arrays, counts):
        return builder
    builder = Replay(program, kept, compute=False).run().with_state()
    if kept.executions and any(each.missing == UNDECIDED.reason for each in builder.records):
        return None
    # One array under two names, such as a value fed twice, would hide which is which.
    is_distinct = len(set(map(id, kept.known.values()))) == len(kept.known)
    if is_distinct and _is_straight(program) and not kept.uninitialized:
        _layouts[key] = _Layout(builder, arrays, counts)
    return builder


def _is_straight(program: Program) -> bool:
    """Whether the counts show the way that a call took: inside a loop, they would not."""
    bodies = (body for each in program if each.role in _LOOPS for body in each.bodies.values())
    inside = (each for body in bodies for each in instructions_in(body.schedule))
    return not any(each.role in (OpRole.BRANCH, *_LOOPS) for each in inside)
