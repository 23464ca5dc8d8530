"""Arithmetic, comparisons and reductions, each beside its derivative: `tf.math`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from graphdbg.mini import arrays, dtypes
from graphdbg.mini.arrays import Name, cast, unbroadcast, where_v2
from graphdbg.mini.dtypes import Array
from graphdbg.mini.graph import Tensor, graph_of, name_scope
from graphdbg.mini.op_type import (
    ANY,
    FLOATS,
    NUMBERS,
    OpType,
    convert_to_tensor,
    no_gradient,
    static_value,
)
from graphdbg.mini.operand import Operand
from graphdbg.mini.shapes import Dims, broadcast, merge, positive_axes

Rule = Callable[..., Any]


class Unary(Protocol):
    def __call__(self, x: Any, name: Name = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x: Any, y: Any, name: Name = None) -> Tensor: ...


def unary(
    type_name: str, compute: Rule, gradient: Rule | None, accepts: str = FLOATS, dtype: Any = None
) -> Unary:
    op_type = OpType(type_name, "x", compute, gradient, accepts=accepts, dtype=dtype)
    return lambda x, name=None: op_type(x, name=name)


def binary(
    type_name: str, compute: Rule, partials: Rule | None, accepts: str = NUMBERS, dtype: Any = None
) -> Binary:
    """A broadcasting op. `partials` gives both gradients in the shape of the output."""

    def gradient(grad: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        if partials is None:
            return ()
        dx, dy = partials(grad, out, x, y)
        return (
            dx if y.shape.rank == 0 else unbroadcast(dx, x),
            dy if x.shape.rank == 0 else unbroadcast(dy, y),
        )

    op_type = OpType(type_name, "x y", compute, gradient, accepts=accepts, dtype=dtype)
    return lambda x, y, name=None: op_type(x, y, name=name or type_name.removesuffix("V2"))


def _integer_safe(divide: Rule) -> Rule:
    def compute(x: Array, y: Array) -> Any:
        if y.dtype.kind != "f" and not y.all():
            raise ValueError("integer division by zero")
        return divide(x, y)

    return compute


def _pow_partials(grad: Tensor, out: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    # The exponent has no real derivative at a base of zero or less; log(1) makes it zero there.
    return grad * y * pow(x, y - 1), grad * out * log(where_v2(x > 0, x, 1))


def _route(grad: Tensor, to_first: Tensor) -> tuple[Tensor, Tensor]:
    return where_v2(to_first, grad, 0), where_v2(to_first, 0, grad)


def _opposed(grad: Tensor) -> tuple[Tensor, Tensor]:
    return grad, -grad


add = binary("AddV2", np.add, lambda g, out, x, y: (g, g), NUMBERS + "O")
subtract = binary("Sub", np.subtract, lambda g, out, x, y: _opposed(g))
multiply: Binary = binary("Mul", np.multiply, lambda g, out, x, y: (multiply(g, y), multiply(x, g)))
realdiv: Binary = binary(
    "RealDiv",
    np.divide,
    lambda g, out, x, y: (realdiv(g, y), g * realdiv(realdiv(-x, y), y)),
    FLOATS,
)
_floordiv = binary("FloorDiv", _integer_safe(np.floor_divide), None)
mod = binary("FloorMod", _integer_safe(np.mod), lambda g, out, x, y: (g, g * -(x // y)))
pow = binary("Pow", np.power, _pow_partials)
maximum = binary("Maximum", np.maximum, lambda g, out, x, y: _route(g, x >= y))
minimum = binary("Minimum", np.minimum, lambda g, out, x, y: _route(g, x <= y))
squared_difference = binary(
    "SquaredDifference",
    lambda x, y: np.square(x - y),
    lambda g, out, x, y: _opposed(2 * g * (x - y)),
)

equal = binary("Equal", np.equal, None, ANY, dtypes.bool)
not_equal = binary("NotEqual", np.not_equal, None, ANY, dtypes.bool)
less = binary("Less", np.less, None, dtype=dtypes.bool)
less_equal = binary("LessEqual", np.less_equal, None, dtype=dtypes.bool)
greater = binary("Greater", np.greater, None, dtype=dtypes.bool)
greater_equal = binary("GreaterEqual", np.greater_equal, None, dtype=dtypes.bool)
logical_and = binary("LogicalAnd", np.logical_and, None, "b")
logical_or = binary("LogicalOr", np.logical_or, None, "b")
logical_not = unary("LogicalNot", np.logical_not, None, "b")
is_nan = unary("IsNan", np.isnan, None, dtype=dtypes.bool)
is_inf = unary("IsInf", np.isinf, None, dtype=dtypes.bool)
is_finite = unary("IsFinite", np.isfinite, None, dtype=dtypes.bool)

negative = unary("Neg", np.negative, lambda g, out, x: -g, NUMBERS)
sign = unary("Sign", np.sign, lambda g, out, x: arrays.zeros_like(x), NUMBERS)
abs = unary("Abs", np.abs, lambda g, out, x: g * sign(x), NUMBERS)
square = unary("Square", np.square, lambda g, out, x: multiply(g, multiply(x, 2)), NUMBERS)
floor = unary("Floor", np.floor, no_gradient)
ceil = unary("Ceil", np.ceil, no_gradient)
round = unary("Round", np.round, no_gradient, NUMBERS)
exp = unary("Exp", np.exp, lambda g, out, x: g * out)
log = unary("Log", np.log, lambda g, out, x: g * reciprocal(x))
log1p = unary("Log1p", np.log1p, lambda g, out, x: g * reciprocal(1 + x))
sin: Unary = unary("Sin", np.sin, lambda g, out, x: g * cos(x))
cos: Unary = unary("Cos", np.cos, lambda g, out, x: -g * sin(x))
tan = unary("Tan", np.tan, lambda g, out, x: g * square(reciprocal(cos(x))))
asin = unary("Asin", np.arcsin, lambda g, out, x: g * reciprocal(sqrt(1 - square(x))))
acos = unary("Acos", np.arccos, lambda g, out, x: -g * reciprocal(sqrt(1 - square(x))))
atan = unary("Atan", np.arctan, lambda g, out, x: g * reciprocal(1 + square(x)))

# These derivatives are single nodes that take the forward output and the upstream gradient.
# As in TensorFlow, the first three turn an upstream zero into zero even at a pole.
reciprocal: Unary = unary("Reciprocal", np.reciprocal, lambda g, out, x: _reciprocal_grad(out, g))
_reciprocal_grad: Binary = binary(
    "ReciprocalGrad",
    lambda y, dy: np.where(dy == 0, 0, -dy * y * y),
    lambda g, out, y, dy: (-2 * g * dy * y, _reciprocal_grad(y, g)),
)
sqrt: Unary = unary("Sqrt", np.sqrt, lambda g, out, x: _sqrt_grad(out, g))
_sqrt_grad: Binary = binary(
    "SqrtGrad",
    lambda y, dy: np.where(dy == 0, 0, 0.5 * dy / y),
    lambda g, out, y, dy: (-g * out / y, _sqrt_grad(y, g)),
)
rsqrt = unary("Rsqrt", lambda x: 1 / np.sqrt(x), lambda g, out, x: _rsqrt_grad(out, g))
_rsqrt_grad: Binary = binary(
    "RsqrtGrad",
    lambda y, dy: np.where(dy == 0, 0, -0.5 * dy * y**3),
    lambda g, out, y, dy: (-1.5 * g * dy * square(y), _rsqrt_grad(y, g)),
)
tanh = unary("Tanh", np.tanh, lambda g, out, x: _tanh_grad(out, g))
_tanh_grad: Binary = binary(
    "TanhGrad",
    lambda y, dy: dy * (1 - y * y),
    lambda g, out, y, dy: (-2 * g * dy * y, _tanh_grad(y, g)),
)
sigmoid = unary("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda g, out, x: _sigmoid_grad(out, g))
_sigmoid_grad: Binary = binary(
    "SigmoidGrad",
    lambda y, dy: dy * y * (1 - y),
    lambda g, out, y, dy: (g * dy * (1 - 2 * y), _sigmoid_grad(y, g)),
)


def _pair(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    x = convert_to_tensor(x, y.dtype if isinstance(y, Operand) else None, "x")
    return x, convert_to_tensor(y, x.dtype, "y")


def truediv(x: Any, y: Any, name: Name = None) -> Tensor:
    """`x / y`. Integers are divided as floats wide enough to hold them."""
    with name_scope(name, "truediv", [x, y]) as scope:
        x, y = _pair(x, y)
        if x.dtype.is_integer:
            wide = np.promote_types(x.dtype.numpy, np.float32)
            x, y = cast(x, wide), cast(y, wide)
        return realdiv(x, y, scope)


def floordiv(x: Any, y: Any, name: Name = None) -> Tensor:
    return _floordiv(x, y, name or "floordiv")


def div(x: Any, y: Any, name: Name = None) -> Tensor:
    """Python 2's division: integers are floored."""
    with name_scope(name, "div", [x, y]) as scope:
        x, y = _pair(x, y)
        return (_floordiv if x.dtype.is_integer else realdiv)(x, y, scope)


divide = truediv


def clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any, name: Name = None) -> Tensor:
    with name_scope(name, "clip_by_value", [t, clip_value_min, clip_value_max]) as scope:
        return maximum(minimum(t, clip_value_max), clip_value_min, scope)


_ADD_N = OpType(
    "AddN",
    "inputs*",
    lambda *terms: functools.reduce(np.add, terms),
    lambda g, out, *terms: [g] * len(terms),
    lambda *terms: merge(*(term.shape for term in terms)),
    NUMBERS,
)


def add_n(inputs: Sequence[Any], name: Name = None) -> Tensor:
    if not inputs:
        raise ValueError("add_n needs at least one tensor")
    return _ADD_N(*inputs, name=name)


def _product(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Any:
    if min(a.ndim, b.ndim) < 2:
        raise ValueError("both inputs must be matrices")
    a, b = a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"the inner sizes {a.shape[-1]} and {b.shape[-2]} differ")
    return a @ b


def _product_shape(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Dims:
    left, right = a.shape.as_list(), b.shape.as_list()
    if min(len(left), len(right)) < 2:
        raise ValueError("both inputs must be matrices")
    rows, inner = left[:-3:-1] if transpose_a else left[-2:]
    other_inner, columns = right[:-3:-1] if transpose_b else right[-2:]
    if inner != other_inner and None not in (inner, other_inner):
        raise ValueError(f"the inner sizes {inner} and {other_inner} differ")
    return [*broadcast(left[:-2], right[:-2]), rows, columns]


def _product_gradient(
    g: Tensor, out: Tensor, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool
) -> tuple[Tensor, Tensor]:
    da = matmul(b, g, transpose_b, True) if transpose_a else matmul(g, b, False, not transpose_b)
    db = matmul(g, a, True, transpose_a) if transpose_b else matmul(a, g, not transpose_a, False)
    return (da, db) if out.op.type == "MatMul" else (unbroadcast(da, a), unbroadcast(db, b))


_MATMUL, _BATCH_MATMUL = (
    OpType(type_name, "a b", _product, _product_gradient, _product_shape, NUMBERS)
    for type_name in ("MatMul", "BatchMatMulV2")
)


def matmul(
    a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, *, name: Name = None
) -> Tensor:
    with name_scope(name, "MatMul", [a, b]) as scope:
        a = convert_to_tensor(a, b.dtype if isinstance(b, Operand) else None, "a")
        b = convert_to_tensor(b, a.dtype, "b")
        op_type = _MATMUL if a.shape.rank == b.shape.rank == 2 else _BATCH_MATMUL
        return op_type(a, b, name=scope, transpose_a=transpose_a, transpose_b=transpose_b)


def _reduced_shape(x: Tensor, axes: Tensor, keep_dims: bool = False) -> Dims:
    reduced = positive_axes(static_value(axes), len(x.shape))
    dims = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    return [size for axis, size in enumerate(dims) if keep_dims or axis not in reduced]


def _reduction(
    type_name: str, reduce: Rule, partial: Rule | None, accepts: str = NUMBERS
) -> Callable[..., Tensor]:
    """`partial(upstream, output, x, axes)` gets its first two with the reduced axes kept."""

    def gradient(grad: Tensor, out: Tensor, x: Tensor, axes: Tensor, keep_dims: bool) -> Any:
        assert partial is not None  # boolean reductions are never differentiated

        def restored(reduced: Tensor) -> Tensor:
            broadcasts = keep_dims or out.shape.rank == 0
            return reduced if broadcasts else arrays.expand_dims(reduced, axes)

        return partial(restored(grad), restored(out), x, axes)

    def compute(x: Array, axes: Array, keep_dims: bool) -> Any:
        return reduce(x, axis=tuple(axes.ravel().tolist()), keepdims=keep_dims)

    op_type = OpType(
        type_name, "input reduction_indices:index", compute, gradient, _reduced_shape, accepts
    )

    def function(
        input_tensor: Any,
        axis: Any = None,
        keepdims: bool = False,
        name: Name = None,
        reduction_indices: Any = None,
        keep_dims: bool = False,
    ) -> Tensor:
        axis = reduction_indices if axis is None else axis
        keep_dims = bool(keepdims or keep_dims)
        if axis is not None:
            return op_type(input_tensor, axis, name=name, keep_dims=keep_dims)
        with graph_of([input_tensor]).as_default():
            x = convert_to_tensor(input_tensor)
            result = op_type(x, _all_axes(x), name=name, keep_dims=keep_dims)
        result.set_shape(None if keep_dims else [])
        return result

    return function


def _all_axes(x: Tensor) -> Tensor:
    if x.shape.rank is not None:
        return convert_to_tensor(np.arange(x.shape.rank, dtype=np.int32))
    return arrays.range(arrays.rank(x))


def _mean(x: Array, axis: tuple[int, ...], keepdims: bool) -> Any:
    # np.mean warns about empty input through a channel that np.errstate does not silence.
    total = x.sum(axis, np.promote_types(x.dtype, np.float32), keepdims=keepdims)
    return total / (x.size // max(total.size, 1))


def _extreme(choose: Any, of_nothing: float) -> Rule:
    def reduce(x: Array, **how: Any) -> Any:
        return choose.reduce(x, **how, **({"initial": of_nothing} if x.dtype.kind == "f" else {}))

    return reduce


def _spread(grad: Tensor, out: Tensor, x: Tensor, axes: Tensor) -> Tensor:
    return arrays.broadcast_to(grad, arrays.shape(x))


def _spread_evenly(grad: Tensor, out: Tensor, x: Tensor, axes: Tensor) -> Tensor:
    count = arrays.size(x) // maximum(arrays.size(grad), 1)
    return _spread(grad, out, x, axes) / cast(count, x.dtype)


def _share_among_ties(grad: Tensor, out: Tensor, x: Tensor, axes: Tensor) -> Tensor:
    chosen = cast(equal(out, x), x.dtype)
    return chosen / reduce_sum(chosen, axes, keepdims=True) * grad


def _times_the_others(grad: Tensor, out: Tensor, x: Tensor, axes: Tensor) -> Tensor:
    # Zeros are counted apart, since dividing the product by one of them would give NaN.
    is_zero = cast(equal(x, 0), x.dtype)
    nonzero = x + is_zero
    no_other_zero = equal(reduce_sum(is_zero, axes, keepdims=True), is_zero)
    return grad * where_v2(no_other_zero, reduce_prod(nonzero, axes, keepdims=True) / nonzero, 0)


reduce_sum = _reduction("Sum", np.sum, _spread)
reduce_mean = _reduction("Mean", _mean, _spread_evenly)
reduce_prod = _reduction("Prod", np.prod, _times_the_others)
reduce_max = _reduction("Max", _extreme(np.maximum, -np.inf), _share_among_ties)
reduce_min = _reduction("Min", _extreme(np.minimum, np.inf), _share_among_ties)
reduce_all = _reduction("All", np.all, None, "b")
reduce_any = _reduction("Any", np.any, None, "b")


def _arg_extreme(type_name: str, find: Rule) -> Callable[..., Tensor]:
    op_type = OpType(
        type_name, "input dimension:index", lambda x, axis: find(x, int(axis)), None, _reduced_shape
    )
    return lambda input, axis=None, name=None, dimension=0, output_type=dtypes.int64: op_type(
        input, dimension if axis is None else axis, name=name, dtype=output_type
    )


argmax = _arg_extreme("ArgMax", np.argmax)
argmin = _arg_extreme("ArgMin", np.argmin)
