"""Ops that make, reshape, join and choose tensors, each beside its derivative."""

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdbg.mini import dtypes
from graphdbg.mini.dtypes import Array, as_dtype, float32, int32
from graphdbg.mini.graph import Tensor, flatten, name_scope
from graphdbg.mini.op_type import (
    NUMBERS,
    PACK,
    OpType,
    constant,
    convert_to_tensor,
    like_first,
    no_gradient,
    static_sizes,
    static_value,
)
from graphdbg.mini.operand import Operand
from graphdbg.mini.shapes import Dims, TensorShape, along, merge, positive_axes

Name = str | None


def _unfed(shape: TensorShape) -> None:
    raise ValueError(f"you must feed a value for this placeholder (shape {shape})")


def _same(x: Array, **attrs: Any) -> Array:
    return x


def _pass_through(grad: Tensor, *tensors: Tensor, **attrs: Any) -> Tensor:
    return grad


def _declared_shape(*inputs: Tensor, shape: TensorShape) -> Dims:
    if not all(tensor.shape.is_compatible_with(shape) for tensor in inputs):
        raise ValueError(f"the default does not have shape {shape}")
    return shape


def _shape_from_second(x: Tensor, sizes: Tensor) -> Dims:
    return static_sizes(sizes)


_PLACEHOLDER = OpType("Placeholder", "", _unfed, shape=_declared_shape)
_DEFAULT = OpType("PlaceholderWithDefault", "input", _same, _pass_through, _declared_shape)
_IDENTITY = OpType("Identity", "input", _same, _pass_through)
_STOP_GRADIENT = OpType("StopGradient", "input", _same, no_gradient)
_CAST = OpType("Cast", "x", _same, lambda g, out, x: cast(g, x.dtype))  # a run casts every result


def placeholder(dtype: Any, shape: Any = None, name: Name = None) -> Tensor:
    return _PLACEHOLDER(name=name, dtype=as_dtype(dtype), shape=TensorShape(shape))


def placeholder_with_default(input: Any, shape: Any, name: Name = None) -> Tensor:
    return _DEFAULT(input, name=name, shape=TensorShape(shape))


def identity(input: Any, name: Name = None) -> Tensor:
    return _IDENTITY(input, name=name)


def stop_gradient(input: Any, name: Name = None) -> Tensor:
    return _STOP_GRADIENT(input, name=name)


def cast(x: Any, dtype: Any, name: Name = None) -> Tensor:
    if isinstance(x, Operand) and x.dtype is as_dtype(dtype):
        return x.value()
    with name_scope(name, "Cast", [x]) as scope:
        x = convert_to_tensor(x, name="x")
        if (x.dtype is dtypes.string) != (as_dtype(dtype) is dtypes.string):
            raise TypeError(f"cannot cast {x.dtype.name} to {as_dtype(dtype).name}")
        return _CAST(x, name=scope, dtype=dtype)


_SHAPE = OpType("Shape", "input", np.shape, shape=lambda x: [x.shape.rank])
_SIZE = OpType("Size", "input", np.size, shape=lambda x: [])
_RANK = OpType("Rank", "input", np.ndim, shape=lambda x: [])
_RANGE = OpType("Range", "start limit delta", np.arange, None, lambda *bounds: [None], NUMBERS)


def shape(input: Any, name: Name = None, out_type: Any = int32) -> Tensor:
    return _SHAPE(input, name=name, dtype=out_type)


def size(input: Any, name: Name = None, out_type: Any = int32) -> Tensor:
    return _SIZE(input, name=name, dtype=out_type)


def rank(input: Any, name: Name = None) -> Tensor:
    return _RANK(input, name=name, dtype=int32)


def range(
    start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None, name: Name = None
) -> Tensor:
    bounds = [0, start, delta] if limit is None else [start, limit, delta]
    if not any(isinstance(bound, Operand) for bound in bounds):
        bounds = list(dtypes.to_array(bounds))
    return _RANGE(*bounds, name=name or "range", dtype=dtype)


def _sum_to_shape(x: Array, sizes: Array) -> Array:
    padded = [1] * (x.ndim - len(sizes)) + sizes.tolist()
    axes = tuple(axis for axis, length in enumerate(padded) if length != x.shape[axis])
    return np.reshape(x.sum(axes), sizes) if axes else x.reshape(sizes)


_BROADCAST_TO: OpType = OpType(
    "BroadcastTo",
    "input shape:index",
    lambda x, sizes: np.broadcast_to(x, sizes.tolist()),
    lambda g, out, x, sizes: unbroadcast(g, x),
    _shape_from_second,
)
_SUM_TO_SHAPE = OpType(
    "SumToShape",
    "input shape:index",
    _sum_to_shape,
    lambda g, out, x, sizes: broadcast_to(g, shape(x)),
    _shape_from_second,
)
_FILL = OpType(
    "Fill",
    "dims:index value",
    lambda sizes, value: np.full(sizes, value.item(), value.dtype),
    lambda g, out, sizes, value: (None, unbroadcast(g, value)),
    lambda sizes, value: static_sizes(sizes),
)
_ZEROS_LIKE = OpType("ZerosLike", "x", np.zeros_like, no_gradient, like_first)
_ONES_LIKE = OpType("OnesLike", "x", np.ones_like, no_gradient, like_first)


def broadcast_to(input: Any, shape: Any, name: Name = None) -> Tensor:
    return _BROADCAST_TO(input, shape, name=name)


def unbroadcast(grad: Tensor, x: Tensor) -> Tensor:
    """Sum `grad` over the axes along which `x` was broadcast."""
    if x.shape.is_fully_defined() and grad.shape == x.shape:
        return grad
    return _SUM_TO_SHAPE(grad, shape(x), name="Sum")


def fill(dims: Any, value: Any, name: Name = None) -> Tensor:
    return _FILL(dims, value, name=name)


def _filled(value: int, sizes: Any, dtype: Any, name: str) -> Tensor:
    element = np.array(value, as_dtype(dtype).numpy)
    if any(isinstance(part, Operand) for part in flatten([sizes])):
        return fill(sizes, element, name)
    return constant(element, shape=sizes, name=name)


def zeros(shape: Any, dtype: Any = float32, name: Name = None) -> Tensor:
    return _filled(0, shape, dtype, name or "zeros")


def ones(shape: Any, dtype: Any = float32, name: Name = None) -> Tensor:
    return _filled(1, shape, dtype, name or "ones")


def zeros_like(tensor: Any, dtype: Any = None, name: Name = None) -> Tensor:
    return _ZEROS_LIKE(tensor, name=name or "zeros_like", dtype=dtype)


def ones_like(tensor: Any, dtype: Any = None, name: Name = None) -> Tensor:
    return _ONES_LIKE(tensor, name=name or "ones_like", dtype=dtype)


def _reshaped(x: Tensor, sizes: Tensor) -> Dims:
    wanted: list[Any] = static_sizes(sizes)
    if wanted.count(-1) > 1:
        raise ValueError("only one size may be -1")
    if None in wanted or not x.shape.is_fully_defined():
        return [None if length == -1 else length for length in wanted]
    count = math.prod(length or 0 for length in x.shape)
    return list(np.broadcast_to(0, count).reshape(wanted).shape)


def _expanded(x: Tensor, axes: Tensor) -> Dims:
    dims, added = x.shape.as_list(), static_value(axes)
    for axis in sorted(positive_axes(added, len(dims) + added.size)):
        dims.insert(axis, 1)
    return dims


def _squeezed(x: Tensor, axis: tuple[int, ...] | None) -> Dims | None:
    if axis is None:
        return None if None in x.shape else [length for length in x.shape if length != 1]
    dropped = positive_axes(np.array(axis), len(x.shape))
    if any(x.shape[index] not in (1, None) for index in dropped):
        raise ValueError("only an axis of size 1 can be squeezed")
    return [length for index, length in enumerate(x.shape) if index not in dropped]


def _transposed(x: Tensor, perm: tuple[int, ...] | None) -> Dims:
    if perm is not None and sorted(perm) != [*builtins.range(len(x.shape))]:
        raise ValueError(f"{list(perm)} is not a permutation of the axes")
    return x.shape[::-1].as_list() if perm is None else [x.shape[axis] for axis in perm]


def _reshape_back(grad: Tensor, out: Tensor, x: Tensor, *others: Tensor, **attrs: Any) -> Tensor:
    return reshape(grad, shape(x))


_RESHAPE = OpType("Reshape", "tensor shape:index", np.reshape, _reshape_back, _reshaped)
_SQUEEZE = OpType("Squeeze", "input", np.squeeze, _reshape_back, _squeezed)
_EXPAND_DIMS = OpType(
    "ExpandDims",
    "input dim:index",
    lambda x, axes: np.expand_dims(x, axes.tolist()),
    _reshape_back,
    _expanded,
)
_TRANSPOSE = OpType(
    "Transpose",
    "x",
    lambda x, perm: np.transpose(x, perm),
    lambda g, out, x, perm: transpose(g, None if perm is None else np.argsort(perm)),
    _transposed,
)


def reshape(tensor: Any, shape: Any, name: Name = None) -> Tensor:
    return _RESHAPE(tensor, shape, name=name)


def expand_dims(input: Any, axis: Any, name: Name = None) -> Tensor:
    return _EXPAND_DIMS(input, axis, name=name)


def squeeze(input: Any, axis: Any = None, name: Name = None) -> Tensor:
    return _SQUEEZE(input, name=name, axis=None if axis is None else tuple(np.ravel(axis).tolist()))


def transpose(a: Any, perm: Any = None, name: Name = None) -> Tensor:
    order = None if perm is None else tuple(map(int, perm))
    return _TRANSPOSE(a, name=name or "transpose", perm=order)


def _concatenated(*inputs: Tensor) -> Dims:
    shapes = [tensor.shape.as_list() for tensor in inputs[:-1]]
    (axis,) = positive_axes(static_value(inputs[-1]), min(map(len, shapes)))
    lengths: list[Any] = [dims.pop(axis) for dims in shapes]
    others = merge(*shapes)
    return [*others[:axis], None if None in lengths else sum(lengths), *others[axis:]]


def _concat_gradient(grad: Tensor, out: Tensor, *inputs: Tensor) -> list[Tensor]:
    axis = int(static_value(inputs[-1]))
    pieces: list[Tensor] = []
    start: Any = 0
    for tensor in inputs[:-1]:
        stop = start + ((tensor.shape.dims and tensor.shape[axis]) or shape(tensor)[axis])
        pieces.append(grad[along(axis, slice(start, stop))])
        pieces[-1].set_shape(tensor.shape)
        start = stop
    return pieces


_CONCAT = OpType(
    "ConcatV2",
    "values* axis:index",
    lambda *inputs: np.concatenate(inputs[:-1], int(inputs[-1])),
    _concat_gradient,
    _concatenated,
)


def concat(values: Sequence[Any], axis: int, name: Name = None) -> Tensor:
    if not isinstance(values, list | tuple) or not values:
        raise TypeError("concat takes a non-empty list of tensors, then the axis")
    return _CONCAT(*values, axis, name=name or "concat")


def stack(values: Sequence[Any], axis: int = 0, name: Name = None) -> Tensor:
    return PACK(*values, name=name or "stack", axis=axis)


_ONE_HOT = OpType(
    "OneHot",
    "indices:index depth:index",
    lambda indices, depth: indices[..., None] == np.arange(depth),
    shape=lambda indices, depth: [*indices.shape, int(static_value(depth))],
)
_SELECT: OpType = OpType(
    "SelectV2",
    "condition:bool t e",
    np.where,
    lambda g, out, condition, x, y: (
        None,
        unbroadcast(_SELECT(condition, g, 0), x),
        unbroadcast(_SELECT(condition, 0, g), y),
    ),
)


def one_hot(indices: Any, depth: Any, *, dtype: Any = float32, name: Name = None) -> Tensor:
    return _ONE_HOT(indices, depth, name=name or "one_hot", dtype=dtype)


def where_v2(condition: Any, x: Any, y: Any, name: Name = None) -> Tensor:
    """`x` where `condition` holds and `y` elsewhere, all three broadcast together."""
    return _SELECT(condition, x, y, name=name)


def where(condition: Any, x: Any, y: Any, name: Name = None) -> Tensor:
    """Like `where_v2`, except that a vector condition chooses rows, as in TensorFlow 1."""
    with name_scope(name, "Select", [condition, x, y]) as scope:
        condition = convert_to_tensor(condition, dtypes.bool, "condition")
        axes = max((v.shape.rank or 0) if isinstance(v, Operand) else np.ndim(v) for v in (x, y))
        if condition.shape.rank == 1 and axes > 1:
            condition = reshape(condition, [-1] + [1] * (axes - 1))
        return _SELECT(condition, x, y, name=scope)
