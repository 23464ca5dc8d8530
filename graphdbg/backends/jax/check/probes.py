"""Tells on the device whether arrays are finite."""

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.graph.instructions import holds_floats

_MANY_ELEMENTS = 1 << 15
_TINY = 2.0**-40
"""So that no sum of finite values overflows."""


def non_finite(values: Sequence[Any]) -> Any:
    """A number that is finite only if all of them are.

    Small arrays of one type are added up first, since one fused loop is quicker than many sums.
    """
    groups: dict[Hashable, list[Any]] = {}
    for k, each in enumerate(values):
        groups.setdefault(jax.typeof(each) if each.size < _MANY_ELEMENTS else k, []).append(each)
    return sum(map(_non_finite, groups.values()), jnp.float32(0))


def _non_finite(group: list[Any]) -> Any:
    first = group[0]
    is_whole = not jax.typeof(first).sharding.mesh.explicit_axes
    if first.size >= _MANY_ELEMENTS and first.ndim > 1 and first.dtype == jnp.float32 and is_whole:
        # On a CPU, a product with a vector takes half the time of a sum.
        return (first @ jnp.full(first.shape[-1], _TINY, first.dtype)).sum()
    return reduce(lax.add, (each * 0 for each in group)).sum().real.astype(jnp.float32)


@jax.jit  # type: ignore[untyped-decorator]
def are_finite(*values: Any) -> Any:
    """A truth value on the device."""
    return jnp.isfinite(non_finite(values))


def holds_a_fault(value: Any) -> bool:
    """It waits for the device."""
    if not holds_floats(private.type_of(value)):
        return False
    if not (isinstance(value, jax.Array) and private.is_on_own_devices(value)):
        return not arrays.is_finite(value)
    with private.apart_from_options(private.has_x64() or value.dtype in ("float64", "complex128")):
        return not arrays.own_part(are_finite(value))
