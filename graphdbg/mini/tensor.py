"""Symbolic values: their element types, static shapes and Python operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from graphdbg import mini  # used late, because the ops are themselves written with operators
from graphdbg.mini.errors import no_such_member

Array = NDArray[Any]


class DType:
    """An element type. Strings are held as `bytes` in object arrays."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.numpy: np.dtype[Any] = np.dtype(object if name == "string" else name)
        self.is_floating = self.numpy.kind == "f"


_NAMES = ("float32", "float64", "int16", "int32", "int64", "uint8", "bool", "string")
_DTYPES = {name: DType(name) for name in _NAMES}
float32, float64, int16, int32, int64, uint8, bool_, string = _DTYPES.values()


def as_dtype(spec: Any) -> DType:
    if isinstance(spec, DType):
        return spec
    if spec is float or (isinstance(spec, str) and spec == "float"):
        return float32
    name = "string" if np.dtype(spec).kind in "OSU" else np.dtype(spec).name
    if name not in _DTYPES:
        raise TypeError(f"unsupported dtype {name}; choose from {', '.join(_DTYPES)}")
    return _DTYPES[name]


def to_array(value: Any, dtype: Any = None, *, lossy: bool = False) -> Array:
    """A fresh array of `value`. Only a `lossy` conversion turns floats into integers."""
    array = np.asarray(value)
    wanted = as_dtype(array.dtype if dtype is None else dtype)
    if wanted is string:
        items = [x.encode() if isinstance(x, str) else x for x in np.array(value, object).flat]
        if not all(isinstance(item, bytes) for item in items):
            raise TypeError(f"cannot make a tensor of {value!r:.80}")
        return np.array(items, object).reshape(array.shape)
    if dtype is None and not isinstance(value, np.ndarray | np.generic):
        fits_int32 = wanted is int64 and (array == array.astype(np.int32)).all()
        wanted = float32 if wanted is float64 else int32 if fits_int32 else wanted
    sources = "biuf" if lossy or wanted.is_floating else "b" if wanted is bool_ else "biu"
    if array.size and array.dtype.kind not in sources:
        raise TypeError(f"expected {wanted.name} values, got {value!r:.80}")
    with np.errstate(all="ignore"):
        return array.astype(wanted.numpy)


def flatten(nest: Any) -> list[Any]:
    """The leaves of nested lists, tuples and mappings, in order."""
    if not isinstance(nest, list | tuple | Mapping):
        return [nest]
    items = nest.values() if isinstance(nest, Mapping) else nest
    return [leaf for item in items for leaf in flatten(item)]


class Shape(tuple[int | None, ...]):
    """The sizes known before a run, with None for the others."""

    def as_list(self) -> list[int | None]:
        return list(self)


def _operator(function: str, name: str | None = None) -> tuple[Callable[..., Tensor], ...]:
    return (
        lambda *operands: getattr(mini, function)(*operands, name=name),
        lambda *operands: getattr(mini, function)(*reversed(operands), name=name),
    )


class Tensor:
    """The output of an op. `==` compares identity, so that it can be a key of a feed_dict."""

    __array_ufunc__ = None  # an array on the left then defers to the reflected operator
    __add__, __radd__ = _operator("add", "add")
    __sub__, __rsub__ = _operator("subtract", "sub")
    __mul__, __rmul__ = _operator("multiply", "mul")
    __truediv__, __rtruediv__ = _operator("divide")
    __pow__, __rpow__ = _operator("pow", "pow")
    __matmul__, __rmatmul__ = _operator("matmul", "matmul")
    __and__, __rand__ = _operator("logical_and", "and")
    __or__, __ror__ = _operator("logical_or", "or")
    __lt__, __le__ = _operator("less")[0], _operator("less_equal")[0]
    __gt__, __ge__ = _operator("greater")[0], _operator("greater_equal")[0]
    __neg__, __abs__, __invert__ = (_operator(f)[0] for f in ("negative", "abs", "logical_not"))
    __iter__ = None  # or Python would iterate through __getitem__ without end
    __getattr__ = no_such_member

    def __init__(self, op: mini.Operation, dtype: DType, shape: Shape | None) -> None:
        self.op, self.graph, self.name = op, op.graph, f"{op.name}:0"
        self.dtype, self.shape = dtype, shape  # no shape: not even the rank is known

    def value(self) -> Tensor:
        """The tensor that an op reads when it is given this."""
        return self

    def eval(self, feed_dict: Any = None, session: Any = None) -> Any:
        return mini.graph.session_or_default(session).run(self, feed_dict)

    def get_shape(self) -> Shape:
        if self.shape is None:
            raise ValueError(f"the shape of {self.name} is known only in a run; use shape()")
        return self.shape

    def fits(self, shape: tuple[int | None, ...] | None) -> bool:
        if self.shape is None or shape is None:
            return True
        pairs = zip(self.shape, shape, strict=True)
        return len(self.shape) == len(shape) and all(a == b or None in (a, b) for a, b in pairs)

    def __getitem__(self, index: Any) -> Tensor:
        return mini.ops.subscript(self, index if isinstance(index, tuple) else (index,))

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self.name} has no truth value until it is run; use where() to choose")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.name} has no value until it is run, so it cannot be an array")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} shape={self.shape} dtype={self.dtype.name}>"
