"""Python's operators, shared by tensors and variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from graphdbg.mini.dtypes import DType
    from graphdbg.mini.graph import Graph, Operation, Tensor
    from graphdbg.mini.shapes import TensorShape

    Operator = Callable[[Any, Any], Tensor]


def _call(function: str, *operands: Any, name: str | None = None) -> Tensor:
    # Looked up late, because the ops are themselves written with these operators.
    result: Tensor = getattr(import_module("graphdbg.mini"), function)(*operands, name=name)
    return result


def _binary(function: str, name: str | None = None) -> tuple[Operator, Operator]:
    return (
        lambda self, other: _call(function, self, other, name=name),
        lambda self, other: _call(function, other, self, name=name),
    )


class Operand:
    """A symbolic value. `==` compares identity, so that it can be a key of a feed_dict."""

    name: str
    op: Operation
    graph: Graph
    dtype: DType
    shape: TensorShape

    __array_ufunc__ = None  # an array on the left then defers to the reflected operator
    __add__, __radd__ = _binary("add", "add")
    __sub__, __rsub__ = _binary("subtract", "sub")
    __mul__, __rmul__ = _binary("multiply", "mul")
    __truediv__, __rtruediv__ = _binary("truediv")
    __floordiv__, __rfloordiv__ = _binary("floordiv")
    __mod__, __rmod__ = _binary("mod", "mod")
    __pow__, __rpow__ = _binary("pow", "pow")
    __matmul__, __rmatmul__ = _binary("matmul", "matmul")
    __and__, __rand__ = _binary("logical_and", "and")
    __or__, __ror__ = _binary("logical_or", "or")
    __lt__, __le__ = _binary("less")[0], _binary("less_equal")[0]
    __gt__, __ge__ = _binary("greater")[0], _binary("greater_equal")[0]

    def value(self) -> Tensor:
        """The tensor that an op reads when it is given this."""
        raise NotImplementedError

    def get_shape(self) -> TensorShape:
        return self.shape

    def __neg__(self) -> Tensor:
        return _call("negative", self)

    def __abs__(self) -> Tensor:
        return _call("abs", self)

    def __invert__(self) -> Tensor:
        return _call("logical_not", self)

    def __getitem__(self, index: Any) -> Tensor:
        from graphdbg.mini.slicing import subscript

        return subscript(self, index)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape.dims or self.shape[0] is None:
            raise TypeError(f"cannot iterate over {self.name}, whose shape is {self.shape}")
        return (self[row] for row in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self.name} has no truth value until it is run; use where() to choose")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.name} has no value until it is run, so it cannot be an array")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} shape={self.shape} dtype={self.dtype.name}>"
