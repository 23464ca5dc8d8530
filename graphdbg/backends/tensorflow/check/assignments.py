"""Tells whether a value that is assigned outside any step would spoil its variable.

To assign -inf is to make a mask. To assign nothing but +inf is to reset a best score, if that
infinity was written in the program and not computed.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.tensors import to_array
from graphdbg.model.values import count_non_finite, is_finite

_MOST_NOTED = 4096
_NEAR = 8
"""So many tensors after an infinite constant, one may be made of it, as in `inf * tf.ones(3)`."""


class Assignments:
    def __init__(self) -> None:
        self._first = private.new_serial()
        self._infinities: list[int] = []
        """The serial numbers of the first infinite constants, and of the latest."""

    def note_constant(self, given: Any, made: Any) -> None:
        while isinstance(given, list | tuple) and given:
            given = given[0]
        first = given.flat[0] if isinstance(given, np.ndarray) and given.size else given
        is_infinite = isinstance(first, float | np.floating) and first == math.inf
        if is_infinite and private.is_eager_tensor(made):
            self._infinities[_MOST_NOTED:] = [private.serial_of(made)]

    def would_spoil(self, variable: Any, value: Any, overwrites: bool) -> bool:
        if isinstance(value, float | np.floating | np.ndarray):
            is_a_marker = value is np.nan or value is math.nan
            counts = None if is_a_marker else count_non_finite(np.asarray(value))
            return bool(counts and counts.nan)
        if not (private.is_eager_tensor(value) and value.dtype.is_floating):
            return False
        if math.isfinite(tf.reduce_sum(value)) or not (counts := count_non_finite(to_array(value))):
            return False
        if counts.nan or not overwrites or counts.positive_inf < value.shape.num_elements():
            return bool(counts.nan or counts.positive_inf or not overwrites)
        serial = private.serial_of(value)
        is_written = serial < self._first or any(0 <= serial - x <= _NEAR for x in self._infinities)
        return not is_written and is_finite(to_array(variable.read_value()))
