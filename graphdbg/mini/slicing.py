"""`tensor[index]`, with integers, slices, `None`, `...` and scalar tensors."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graphdbg.mini.arrays import shape
from graphdbg.mini.dtypes import Array
from graphdbg.mini.graph import Tensor
from graphdbg.mini.op_type import OpType, static_sizes
from graphdbg.mini.operand import Operand
from graphdbg.mini.shapes import Dims

Index = tuple[Any, ...]
_FROM_INPUT = "input"  # stands in the stored index for a bound that a tensor supplies


def subscript(tensor: Operand, index: Any) -> Tensor:
    bounds: list[Operand] = []

    def stored(bound: Any) -> int | str:
        if isinstance(bound, Operand):
            bounds.append(bound)
            return _FROM_INPUT
        if not isinstance(bound, int | np.integer):
            raise TypeError(f"an index is an integer, slice, None or ..., not {bound!r:.80}")
        return operator.index(bound)

    parts = _map_bounds(stored, index if isinstance(index, tuple) else (index,))
    return _SLICE(tensor, *bounds, name="strided_slice", index=parts)


def _map_bounds(function: Callable[[Any], Any], index: Index) -> Index:
    def visit(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(visit(part.start), visit(part.stop), visit(part.step))
        return part if part is None or part is ... else function(part)

    return tuple(map(visit, index))


def _resolve(index: Index, bounds: tuple[Array, ...]) -> Index:
    supply = iter(bounds)
    return _map_bounds(lambda b: operator.index(next(supply)) if b == _FROM_INPUT else b, index)


def _sliced_shape(tensor: Tensor, *bounds: Tensor, index: Index) -> Dims:
    remaining = tensor.shape.as_list()
    skipped = len(remaining) - sum(part is not None and part is not ... for part in index)
    if skipped < 0 or index.count(...) > 1:
        raise ValueError("too many indices")
    dims: list[int | None] = []
    for part in index:
        if part is None:
            dims.append(1)
        elif part is ...:
            dims, remaining = dims + remaining[:skipped], remaining[skipped:]
        else:
            size = remaining.pop(0)
            if isinstance(part, slice):
                dynamic = _FROM_INPUT in (part.start, part.stop, part.step)
                dims.append(None if size is None or dynamic else len(range(size)[part]))
            elif size is not None and part != _FROM_INPUT and not -size <= part < size:
                raise ValueError(f"index {part} is out of range for size {size}")
    return dims + remaining


def _scatter(sizes: Array, grad: Array, *bounds: Array, index: Index) -> Array:
    result = np.zeros(sizes, grad.dtype)
    result[_resolve(index, bounds)] = grad
    return result


_SLICE = OpType(
    "StridedSlice",
    "input bound:index*",
    lambda x, *bounds, index: x[_resolve(index, bounds)],
    lambda g, out, x, *bounds, index: _SLICE_GRAD(shape(x), g, *bounds, index=index),
    _sliced_shape,
)
_SLICE_GRAD: OpType = OpType(
    "StridedSliceGrad",
    "shape:index dy bound:index*",
    _scatter,
    lambda g, out, sizes, dy, *bounds, index: (None, _SLICE(g, *bounds, index=index)),
    lambda sizes, *others, index: static_sizes(sizes),
)
