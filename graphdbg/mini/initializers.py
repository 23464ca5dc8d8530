"""Recipes for the first value of a variable. Each is called with a shape and a dtype."""

import math
from collections.abc import Callable
from typing import Any

from graphdbg.mini import random
from graphdbg.mini.arrays import ones, zeros
from graphdbg.mini.graph import Tensor
from graphdbg.mini.op_type import constant

Initializer = Callable[..., Tensor]
_TRUNCATED_STDDEV = 0.8796256610342398  # of a standard normal cut off at two sigma


def zeros_initializer() -> Initializer:
    return zeros


def ones_initializer() -> Initializer:
    return ones


def constant_initializer(value: Any = 0) -> Initializer:
    return lambda shape, dtype: constant(value, dtype, shape)


def random_normal_initializer(mean: Any = 0.0, stddev: Any = 1.0, seed: Any = None) -> Initializer:
    return lambda shape, dtype: random.normal(shape, mean, stddev, dtype, seed)


def truncated_normal_initializer(
    mean: Any = 0.0, stddev: Any = 1.0, seed: Any = None
) -> Initializer:
    return lambda shape, dtype: random.truncated_normal(shape, mean, stddev, dtype, seed)


def random_uniform_initializer(
    minval: Any = 0, maxval: Any = None, seed: Any = None
) -> Initializer:
    return lambda shape, dtype: random.uniform(shape, minval, maxval, dtype, seed)


def _glorot_stddev(shape: list[int]) -> float:
    *window, fan_in, fan_out = shape if len(shape) > 1 else 2 * (shape or [1])
    return math.sqrt(2 / max(math.prod(window) * (fan_in + fan_out), 1))


def glorot_uniform_initializer(seed: Any = None) -> Initializer:
    def initialize(shape: list[int], dtype: Any) -> Tensor:
        limit = math.sqrt(3) * _glorot_stddev(shape)
        return random.uniform(shape, -limit, limit, dtype, seed)

    return initialize


def glorot_normal_initializer(seed: Any = None) -> Initializer:
    return lambda shape, dtype: random.truncated_normal(
        shape, 0.0, _glorot_stddev(shape) / _TRUNCATED_STDDEV, dtype, seed
    )
