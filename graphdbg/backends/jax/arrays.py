"""Between JAX's arrays and NumPy's."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from graphdbg.backends.jax import private
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.values import Array

_LEAST_VIEWED_BYTES = 1 << 16
"""A view is safe: while it lives, JAX copies a buffer that the program donates."""


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(getattr(value, "dtype", int), jax.dtypes.prng_key))


def is_gone(value: Any) -> bool:
    """Donated, or deleted."""
    return isinstance(value, jax.Array) and value.is_deleted()


def any_gone(values: Sequence[Any]) -> bool:
    are_plain = {private.Array}.issuperset(map(type, values))  # and ten times as quick to ask
    return any(map(private.Array.is_deleted if are_plain else is_gone, values))


def copied(value: Any) -> Any:
    """Of one that a call may donate. It does not wait for the device."""
    return value.copy() if isinstance(value, jax.Array) else value


def is_whole(value: Any) -> bool:
    """Whether this process has all of it."""
    return getattr(value, "is_fully_addressable", True) or value.is_fully_replicated


def on_host(value: Any, dtype: Any = None) -> Any:
    """A key stays one."""
    if not is_whole(value):
        raise GraphdbgError("an array is spread over several processes, so there is no replay")
    if is_key(value):
        data = own_part(jax.random.key_data(value))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    return np.asarray(own_part(value), dtype)


def own_part(value: Any) -> Array:
    """The whole, or else the elements that this process has."""
    is_scalar = type(value) is private.Array and not value.shape
    if is_scalar and jax.config.jax_transfer_guard_device_to_host in (None, "allow"):
        return np.array(value)  # each healthy call reads some, so this must be quick
    with jax.transfer_guard_device_to_host("allow"):
        if is_whole(value):
            view = np.asarray(value)
            is_kept = view.nbytes >= _LEAST_VIEWED_BYTES and isinstance(value, jax.Array)
            return view if is_kept else view.copy()
        return np.concatenate([np.ravel(each.data) for each in value.addressable_shards])


def shown(value: Any) -> Array | None:
    """None for what holds no numbers, such as the gradient of an integer."""
    if is_key(value):
        return np.asarray(jax.random.key_data(value))
    is_plain = isinstance(value, np.ndarray) and value.dtype != jax.dtypes.float0
    return value if is_plain else None


@jax.jit  # type: ignore[untyped-decorator]
def _copies(*values: Any) -> list[Any]:
    return [each.copy() for each in values]


def with_copies(given: Sequence[Any], places: Sequence[int]) -> list[Any]:
    """A loader may refill a NumPy array, so those are copied too."""
    kept = list(given)
    if not {private.Array}.issuperset(map(type, given)):
        kept = [each.copy() if isinstance(each, np.ndarray) else each for each in given]
    if not places:
        return kept
    places = [k for k in places if isinstance(kept[k], jax.Array)]
    for k, copy in zip(places, _copies(*(kept[k] for k in places)) if places else (), strict=True):
        kept[k] = copy
    return kept
