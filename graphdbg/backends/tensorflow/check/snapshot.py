"""A copy of many variables in one buffer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphdbg.model.values import Array, is_finite


class Snapshot:
    """One copy and one scan cost less than holding each variable, which the update then copies."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        """The values must share a dtype."""
        self._shapes = {name: value.shape for name, value in values.items()}
        self._buffer = np.concatenate(list(values.values()) or [np.zeros(0)], axis=None)
        self.is_finite = is_finite(self._buffer)

    def unpacked(self) -> dict[str, Array]:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()], dtype=int)
        pieces = zip(self._shapes.items(), np.split(self._buffer, ends), strict=False)
        return {name: piece.reshape(shape) for (name, shape), piece in pieces}
