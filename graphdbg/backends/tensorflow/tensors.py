"""TensorFlow's values as NumPy arrays, and the faults in them."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.model.values import Array, NonFinite, all_finite, as_array, count_non_finite

_Key = TypeVar("_Key")


def to_array(value: Any) -> Array:
    """A fetched or eager value as an array. A quantized one becomes its integers."""
    if type(value) is not np.ndarray:
        value = as_array(value.numpy() if private.is_eager_tensor(value) else value)
    if value.dtype.names:
        return value[value.dtype.names[0]]  # type: ignore[no-any-return]
    return value  # type: ignore[no-any-return]


def is_on_the_host(value: Any) -> bool:
    return not isinstance(value, tf.Tensor) or "CPU" in value.backing_device


def view_of(tensor: Any) -> Array:
    """As `to_array`, for reading only. `numpy()` would copy it."""
    is_plain = isinstance(tensor, tf.Tensor) and tensor.dtype in (tf.float32, tf.float64)
    has_a_buffer = is_plain and is_on_the_host(tensor)
    return np.asarray(memoryview(tensor)) if has_a_buffer else to_array(tensor)


def faults_among(values: Iterable[tuple[_Key, Any]]) -> dict[_Key, NonFinite]:
    """Those on a GPU are fetched only if one sum over them all is not finite."""
    found, remote = {}, {}
    for key, each in (x for x in values if x[1] is not None and is_readable(x[1])):
        if not is_on_the_host(each) and each.dtype.is_floating:
            remote[key] = each
        elif counts := count_non_finite(view_of(each)):
            found[key] = counts
    sums = [tf.cast(tf.reduce_sum(each * 0), tf.float32) for each in remote.values()]
    if sums and not math.isfinite(tf.add_n(sums)):
        found |= {k: counts for k, x in remote.items() if (counts := count_non_finite(to_array(x)))}
    return found


def value_of(handle: Any, dtype: Any) -> Any:
    """Of an eager variable, as a tensor. None if it has none yet."""
    try:
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        return None


def is_readable(tensor: Any) -> bool:
    return tensor.dtype not in (tf.resource, tf.variant)


def arrays_of(tensors: Iterable[Any]) -> Iterable[Array]:
    return (to_array(x) for x in tensors if private.is_eager_tensor(x) and is_readable(x))


def are_finite(tensors: Iterable[Any]) -> bool:
    """Passes over whatever is no eager tensor, such as the None of a missing gradient."""
    return all_finite(arrays_of(tensors))


def scalars_among(tensors: Iterable[tuple[str, Any]]) -> dict[str, Array]:
    return {k: to_array(x) for k, x in tensors if is_readable(x) and x.shape.num_elements() == 1}
