"""Reuses a run's records for the runs after it, which spares a walk over thousands of ops."""

from collections.abc import Sequence

from graphdbg.model.run import RunBuilder
from graphdbg.model.values import Array


class Layout:
    """Which kept array each record shows. Valid only where nothing was recomputed."""

    def __init__(self, builder: RunBuilder, kept: Sequence[Array]) -> None:
        self._records = list(builder.records)
        self._shapes = [array.shape for array in kept]
        places = {id(array): place for place, array in enumerate(kept)}
        # Constants, and None for what has no value, are the same in every run.
        self._fixed = [value for value in builder.values if id(value) not in places]
        places |= {id(value): place for place, value in enumerate(self._fixed, len(kept))}
        self._places = [places[id(value)] for value in builder.values]

    def filled(self, kept: Sequence[Array]) -> RunBuilder | None:
        """None if the arrays have other shapes this time."""
        if [array.shape for array in kept] != self._shapes:
            return None
        builder = RunBuilder()
        builder.records = self._records
        builder.values = list(map([*kept, *self._fixed].__getitem__, self._places))
        return builder
