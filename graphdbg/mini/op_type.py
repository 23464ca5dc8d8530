"""How a row of the op table becomes a node: its arguments, inputs, dtype and static shape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphdbg.mini.graph import Operation, name_scope
from graphdbg.mini.tensor import DType, Shape, Tensor, as_dtype, bool_, flatten, int32, to_array

Rule = Callable[..., Any]
FLOATS, NUMBERS, ANY = "f", "fiu", "fiubO"  # NumPy's dtype kinds
KERNEL_ERRORS = (ArithmeticError, IndexError, TypeError, ValueError)


class OpType:
    """One kind of op. Called with its inputs, then its `options` and a name, it adds a node.

    Plain `inputs` share a dtype; `:index`, `:bool` and `:any` mark others, and `*` a list.
    `compute(*arrays, **attrs)` gives the value; a stateful op gets `(state, op)` first.
    `gradient(upstream, output, *inputs, **attrs)` gives the gradients of the leading inputs.
    """

    def __init__(
        self, kind: str, inputs: str, compute: Rule, gradient: Any = None, **options: Any
    ) -> None:
        self.name, self.inputs, self.compute, self.gradient = kind, inputs, compute, gradient
        self.accepts = options.pop("accepts", ANY)
        self.out = options.pop("out", None)  # the output's dtype, if not that of the plain inputs
        self.stateful = options.pop("stateful", False)
        self.writes = options.pop("writes", 0)  # how many leading inputs are variables it updates
        self.dry_run = options.pop("dry_run", None if self.stateful else compute)
        self.options = options

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.build(*args, **kwargs).outputs[0]

    def build(self, *args: Any, **kwargs: Any) -> Operation:
        labels = [entry.strip("*").partition(":")[0] for entry in self.inputs.split()]
        known = list(dict.fromkeys([*labels, *self.options, "name"]))
        attrs = self.options | dict(zip(known, args, strict=False)) | kwargs
        if len(args) > len(known) or not {*labels} <= attrs.keys() <= {*known}:
            raise TypeError(f"{self.name} takes the arguments ({', '.join(known)})")
        values = [attrs.pop(label) for label in labels]
        name, dtype = attrs.pop("name", None), attrs.pop("dtype", None)
        with name_scope(name, self.options.get("name") or self.name, values) as scope:
            inputs, roles, shared = self._convert(values)
            shape = self._static_shape(scope[:-1], inputs, roles, attrs)
            op = Operation(scope[:-1], self, inputs, attrs)
        dtype = (self.out or shared) if dtype is None else as_dtype(dtype)
        op.outputs = [Tensor(op, dtype, shape)] if dtype else []
        return op

    def _convert(self, values: list[Any]) -> tuple[list[Tensor], list[str], DType | None]:
        slots = []
        for entry, value in zip(self.inputs.split(), values, strict=True):
            label, _, role = entry.strip("*").partition(":")
            if "*" not in entry:
                slots.append((label, role, value))
            elif isinstance(value, list | tuple) and (value or role):
                slots += [(f"{label}_{i}", role, item) for i, item in enumerate(value)]
            else:
                raise TypeError(f"input {label} of {self.name} must be a list of tensors")
        plain = flatten([value for _, role, value in slots if not role])
        shared = next((item.dtype for item in plain if isinstance(item, Tensor)), None)
        inputs = []
        for label, role, value in slots:
            wanted = {"": shared, "bool": bool_}.get(role)
            if role == "index" and not flatten(value):
                wanted = int32
            try:
                tensor = convert_to_tensor(value, wanted, label)
            except TypeError as error:
                raise TypeError(f"input {label} of {self.name}: {error}") from None
            if tensor.dtype.numpy.kind not in {"": self.accepts, "index": "iu"}.get(role, ANY):
                raise TypeError(f"input {label} of {self.name} cannot be {tensor.dtype.name}")
            shared = shared if role else tensor.dtype
            inputs.append(tensor)
        return inputs, [role for _, role, _ in slots], shared

    def _static_shape(self, name: str, inputs: list[Tensor], roles: list[str], attrs: Any) -> Any:
        """Run the op on dummies, at two guesses for the unknown sizes, and keep what agrees."""
        pairs = [(x, role == "index") for x, role in zip(inputs, roles, strict=True)]
        unknown = any(x.shape is None or (index and x.op.type != "Const") for x, index in pairs)
        if unknown or not self.dry_run:
            return None
        exact = all(None not in x.get_shape() for x in inputs)
        shapes = []
        for guess in (1,) if exact else (1, 37):
            arrays = []
            for x, index in pairs:
                sizes = [guess if size is None else size for size in x.get_shape()]
                arrays.append(x.op.attrs["value"] if index else np.ones(sizes, x.dtype.numpy))
            try:
                with np.errstate(all="ignore"):
                    shapes.append(np.shape(self.dry_run(*arrays, **attrs)))
            except KERNEL_ERRORS as error:
                if not exact:
                    return None  # the guess may be at fault, so the run decides
                raise ValueError(f"{name} ({self.name}): {error}; inputs: {inputs}") from None
        if len(shapes[0]) != len(shapes[-1]):
            return None
        return Shape(a if a == b else None for a, b in zip(shapes[0], shapes[-1], strict=True))


_const = OpType("Const", "", lambda value: value, value=None, dtype=None)
_pack = OpType(
    "Pack", "values*", lambda *xs: np.stack(xs), lambda g, _, *xs: [g[i] for i in range(len(xs))]
)


def constant(value: Any, dtype: Any = None, shape: Any = None, name: str | None = None) -> Tensor:
    """A fixed value. With `shape`, one element is repeated and several are reshaped."""
    array = to_array(value, dtype)
    if shape is not None:
        array = np.full(shape, array.item(), array.dtype) if array.size == 1 else array
        array = array.reshape(shape)
    array.flags.writeable = False
    return _const(array, array.dtype, name)


def convert_to_tensor(value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    if not any(isinstance(leaf, Tensor) for leaf in flatten(value)):
        return constant(value, dtype, name=name)
    tensor = value.value() if isinstance(value, Tensor) else _pack(value, name=name or "packed")
    if dtype is not None and tensor.dtype is not (wanted := as_dtype(dtype)):
        raise TypeError(f"{tensor.name} is {tensor.dtype.name}, not {wanted.name}; use cast()")
    return tensor
