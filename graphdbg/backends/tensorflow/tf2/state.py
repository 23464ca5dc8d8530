"""Reads and checks many variables in one call, which costs far less than an op for each."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow.kernels import to_array
from graphdbg.backends.tensorflow.tf2 import private
from graphdbg.backends.tensorflow.tf2.taps import Tapped
from graphdbg.model.values import Array


class _Helper:
    def __init__(self, body: Callable[..., list[Any]], handles: int) -> None:
        specs = [tf.TensorSpec((), tf.resource)] * handles
        self._function = tf.function(body, autograph=False).get_concrete_function(*specs)
        self._outputs = len(self._function.outputs)

    def __call__(self, handles: Sequence[Any]) -> list[Any]:
        return private.call_function(self._function.name, handles, self._outputs)


def _read(handle: Any, dtype: Any) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def _size(value: Any) -> Any:
    value = tf.abs(value) if value.dtype.is_complex else value
    return tf.nn.l2_loss(tf.cast(value, tf.float32))


class Before:
    """Gives the variables' values, and clears the taps. A value is copied only when it changes."""

    def __init__(self, dtypes: Sequence[Any], tapped: Tapped | None) -> None:
        self._own = [tapped.flag, *tapped.lists] if tapped else []

        def body(*handles: Any) -> list[Any]:
            values = list(map(_read, handles, dtypes))
            if tapped:
                flag, *lists = handles[len(dtypes) :]
                with tf.device("CPU:0"):
                    tf.raw_ops.AssignVariableOp(resource=flag, value=0.0)
                    for handle, dtype in zip(lists, tapped.dtypes, strict=True):
                        empty = tf.raw_ops.EmptyTensorList(
                            element_shape=-1, max_num_elements=-1, element_dtype=dtype
                        )
                        tf.raw_ops.AssignVariableOp(resource=handle, value=empty)
            return values

        self._helper = _Helper(body, len(dtypes) + len(self._own)) if dtypes or tapped else None

    def __call__(self, handles: Sequence[Any]) -> list[Any]:
        return self._helper([*handles, *self._own]) if self._helper else []


class After:
    """Gives a number that is finite only if the variables are, the taps' number, and their lists."""

    def __init__(self, dtypes: Sequence[Any], tapped: Tapped | None) -> None:
        self._own = [tapped.flag, *tapped.lists] if tapped else []
        own = [tf.float32, *[tf.variant] * (len(self._own) - 1)]

        def body(*handles: Any) -> list[Any]:
            sizes = [
                _size(_read(handle, dtype)) for handle, dtype in zip(handles, dtypes, strict=False)
            ]
            total = tf.add_n(sizes) if sizes else tf.constant(0.0)
            return [total, *map(_read, handles[len(dtypes) :], own)]

        self._helper = _Helper(body, len(dtypes) + len(self._own)) if dtypes or tapped else None

    def __call__(self, handles: Sequence[Any]) -> tuple[float, float, list[Any]]:
        if self._helper is None:
            return 0.0, 0.0, []
        total, *own = self._helper([*handles, *self._own])
        return float(total), float(own[0]) if own else 0.0, own[1:]


def value_of(handle: Any, dtype: Any) -> Array | None:
    """None for a variable that has none yet."""
    try:
        return to_array(_read(handle, dtype))
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        return None


def items_of(tensor_list: Any, dtype: Any) -> list[Any]:
    count = int(tf.raw_ops.TensorListLength(input_handle=tensor_list))
    get = tf.raw_ops.TensorListGetItem
    return [
        get(input_handle=tensor_list, index=k, element_shape=-1, element_dtype=dtype)
        for k in range(count)
    ]
