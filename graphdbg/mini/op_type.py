"""How an op is defined, and how Python values become its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphdbg.mini import dtypes
from graphdbg.mini.dtypes import Array, DType, as_dtype, to_array
from graphdbg.mini.graph import Operation, Tensor, flatten, get_default_graph, name_scope
from graphdbg.mini.operand import Operand
from graphdbg.mini.shapes import (
    Dims,
    NotStaticError,
    TensorShape,
    along,
    broadcast,
    merge,
    positive_axes,
)

FLOATS, NUMBERS, ANY = "f", "fiu", "fiubO"  # NumPy's dtype kinds


def elementwise(*inputs: Tensor, **attrs: Any) -> Dims:
    return broadcast(*(tensor.shape for tensor in inputs))


def like_first(first: Tensor, *others: Tensor, **attrs: Any) -> Dims:
    return first.shape


def no_gradient(*tensors: Tensor, **attrs: Any) -> tuple[()]:
    return ()


@dataclass(frozen=True)
class OpType:
    """One kind of op. Calling it adds a node to the graph and returns the output.

    `compute(*arrays, **attrs)` gives the value; a stateful op gets `(state, op)` first.
    `gradient(upstream, output, *inputs, **attrs)` gives the gradients of the leading inputs.
    `shape(*inputs, **attrs)` gives the static shape; it is None for an op with no output.
    """

    name: str
    # The names of the inputs. Plain ones share a dtype; `:index`, `:bool` and `:any` mark others.
    # A trailing `*` takes any number.
    signature: str
    compute: Callable[..., Any]
    gradient: Callable[..., Any] | None = None
    shape: Callable[..., Dims | None] | None = elementwise
    accepts: str = ANY
    dtype: DType | None = None  # of the output, where it is not that of the plain inputs
    stateful: bool = False
    writes: int = 0  # how many of the leading inputs are variables that the op updates
    overwrites: bool = False

    def __call__(self, *values: Any, **options: Any) -> Tensor:
        return self.build(*values, **options).outputs[0]

    def build(
        self, *values: Any, name: str | None = None, dtype: Any = None, **attrs: Any
    ) -> Operation:
        with name_scope(name, self.name, values) as prefix:
            inputs, shared = self._convert(values)
            shape = self._static_shape(prefix[:-1], inputs, attrs)
            op = Operation(get_default_graph(), prefix[:-1], self, inputs, attrs)
        if self.shape is not None:
            dtype = (self.dtype or shared) if dtype is None else dtype
            op.outputs.append(Tensor(op, as_dtype(dtype), shape))
        return op

    def _convert(self, values: Sequence[Any]) -> tuple[list[Tensor], DType | None]:
        declared = self.signature.split()
        slots: list[tuple[str, str]] = []
        for entry in declared:
            label, _, role = entry.rstrip("*").partition(":")
            repeats = range(len(values) - len(declared) + 1)
            slots += [(f"{label}_{i}", role) for i in repeats] if "*" in entry else [(label, role)]
        plain = [value for value, (_, role) in zip(values, slots, strict=True) if not role]
        shared = next((item.dtype for item in flatten(plain) if isinstance(item, Operand)), None)
        inputs = []
        for value, (label, role) in zip(values, slots, strict=True):
            wanted = {"": shared, "bool": dtypes.bool}.get(role)
            if role == "index" and isinstance(value, list | tuple | TensorShape) and not len(value):
                wanted = dtypes.int32
            try:
                tensor = convert_to_tensor(value, wanted, label)
            except TypeError as error:
                raise TypeError(f"input {label} of {self.name}: {error}") from None
            if tensor.dtype.numpy.kind not in {"": self.accepts, "index": "iu"}.get(role, ANY):
                raise TypeError(f"input {label} of {self.name} cannot be {tensor.dtype.name}")
            shared = shared if role else tensor.dtype
            inputs.append(tensor)
        return inputs, shared

    def _static_shape(self, name: str, inputs: list[Tensor], attrs: dict[str, Any]) -> TensorShape:
        try:
            return TensorShape(self.shape(*inputs, **attrs) if self.shape else None)
        except NotStaticError:
            return TensorShape(None)
        except ValueError as error:
            given = ", ".join(f"{tensor.name} {tensor.shape}" for tensor in inputs)
            raise ValueError(f"{name} ({self.name}): {error}; inputs: {given or 'none'}") from None


def _pack_shape(*values: Tensor, axis: int) -> Dims:
    dims = merge(*(value.shape for value in values))
    (position,) = positive_axes(np.array(axis), len(dims) + 1)
    return [*dims[:position], len(values), *dims[position:]]


def _pack_gradient(grad: Tensor, out: Tensor, *values: Tensor, axis: int) -> list[Tensor]:
    return [grad[along(axis, position)] for position in range(len(values))]


CONST = OpType("Const", "", lambda value: value, shape=lambda value: value.shape)
PACK = OpType("Pack", "values*", lambda *xs, axis: np.stack(xs, axis), _pack_gradient, _pack_shape)


def constant(value: Any, dtype: Any = None, shape: Any = None, name: str | None = None) -> Tensor:
    """A fixed value. With `shape`, one element is repeated and several are reshaped."""
    array = to_array(value, None if dtype is None else as_dtype(dtype))
    if shape is not None:
        dims: Any = TensorShape(shape).as_list()
        array = np.full(dims, array.ravel()[0], array.dtype) if array.size == 1 else array
        array = array.reshape(dims)
    array.flags.writeable = False
    return CONST(name=name, dtype=array.dtype, value=array)


def convert_to_tensor(value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    if isinstance(value, Operand):
        tensor = value.value()
    elif isinstance(value, list | tuple) and any(isinstance(v, Operand) for v in flatten(value)):
        tensor = PACK(*value, name=name or "packed", axis=0)
    elif isinstance(value, TensorShape):
        return constant(value.as_list(), dtype or dtypes.int32, name=name)
    else:
        return constant(value, dtype, name=name)
    if dtype is not None and tensor.dtype is not as_dtype(dtype):
        expected = as_dtype(dtype).name
        raise TypeError(f"{tensor.name} is {tensor.dtype.name}, not {expected}; use cast()")
    return tensor


def static_value(tensor: Tensor) -> Array:
    if tensor.op.op_type is not CONST:
        raise NotStaticError(f"{tensor.name} is not a constant")
    return np.asarray(tensor.op.attrs["value"])


def static_sizes(sizes: Tensor) -> list[int | None]:
    """What is known, before a run, of a tensor that holds a shape."""
    op = sizes.op
    if op.op_type is CONST:
        return [int(size) for size in static_value(sizes).flat]
    if op.type == "Shape":
        return op.inputs[0].shape.as_list()
    if op.op_type is PACK:
        return [int(static_value(s)) if s.op.op_type is CONST else None for s in op.inputs]
    if sizes.shape.rank != 1 or sizes.shape[0] is None:
        raise NotStaticError(f"the length of {sizes.name} is unknown")
    return [None] * int(sizes.shape[0])
