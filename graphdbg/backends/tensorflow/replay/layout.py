"""Reuses a recorded run's records for the runs after it, which spares a walk over every op."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from graphdbg.backends.tensorflow.replay.interpreter import Replay
from graphdbg.backends.tensorflow.replay.kept import KeptValues
from graphdbg.backends.tensorflow.replay.ledger import UNDECIDED
from graphdbg.model.run import RunBuilder
from graphdbg.model.values import Array


class _Layout:
    """Which kept array each record shows."""

    def __init__(self, builder: RunBuilder, kept: Sequence[Array], sizes: object) -> None:
        self.sizes, self._records = sizes, list(builder.records)
        places = {id(array): place for place, array in enumerate(kept)}
        # Constants, and None for what has no value, are the same in every run.
        self._fixed = [value for value in builder.values if id(value) not in places]
        places |= {id(value): place for place, value in enumerate(self._fixed, len(kept))}
        self._places = [places[id(value)] for value in builder.values]

    def filled(self, kept: Sequence[Array]) -> RunBuilder:
        builder = RunBuilder()
        builder.records = self._records
        builder.values = list(map([*kept, *self._fixed].__getitem__, self._places))
        return builder


_layouts: WeakKeyDictionary[object, _Layout] = WeakKeyDictionary()


def laid_out(kept: KeptValues) -> RunBuilder | None:
    """None unless every value of the call was kept."""
    if kept.layout is None or kept.failed:
        return None
    groups = [kept.known.values(), kept.before.values(), kept.after.values()]
    values = (value for group in (*groups, *kept.executions.values()) for value in group)
    arrays = [each for each in values if type(each) is np.ndarray]
    sizes = [each.shape for each in arrays], list(map(len, kept.executions.values()))
    layout = None if kept.uninitialized else _layouts.get(kept.layout)
    if layout and layout.sizes == sizes:
        return layout.filled(arrays)
    builder = Replay(kept, compute=False).run().with_state()
    if kept.executions and any(each.missing == UNDECIDED.reason for each in builder.records):
        return None
    # One array under two names, such as a value fed twice, would hide which is which.
    is_distinct = len(set(map(id, kept.known.values()))) == len(kept.known)
    # The counts of executions show the way that a call took, but not inside a loop.
    is_straight = all(x.type.endswith("Call") for x in kept.plan.program.in_loops if x.bodies)
    if is_distinct and is_straight and not kept.uninitialized:
        _layouts[kept.layout] = _Layout(builder, arrays, sizes)
    return builder
