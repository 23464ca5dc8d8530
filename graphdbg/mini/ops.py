"""The table of pure ops, each beside its derivative. `g` is the upstream gradient."""

from functools import partial, reduce
from typing import Any

import numpy as np

from graphdbg.mini.errors import missing
from graphdbg.mini.graph import name_scope
from graphdbg.mini.op_type import FLOATS, NUMBERS, OpType, Rule, constant, convert_to_tensor
from graphdbg.mini.tensor import Array, Shape, Tensor, as_dtype, bool_, flatten, float32, int32

Name = str | None


def unary(name: str, compute: Rule, gradient: Rule | None, accepts: str = FLOATS) -> OpType:
    return OpType(name, "x", compute, gradient, accepts=accepts)


def _binary(name: str, compute: Rule, partials: Rule, accepts: str = NUMBERS) -> OpType:
    """A broadcasting op. `partials` gives both gradients in the shape of the output."""

    def gradient(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        sides = zip(partials(g, out, x, y), (x, y), (y, x), strict=False)
        return [d if other.shape == () else _sum_to(d, shape(own)) for d, own, other in sides]

    label = {"AddV2": "Add", "RealDiv": "truediv"}.get(name)
    return OpType(name, "x y", compute, gradient, accepts=accepts, name=label)


def _unfed(shape: Shape | None) -> None:
    raise ValueError(f"you must feed a value for this placeholder (shape {shape})")


def _sum_to_shape(x: Array, sizes: Array) -> Any:
    padded = [1] * (x.ndim - len(sizes)) + sizes.tolist()
    axes = tuple(axis for axis, length in enumerate(padded) if length != x.shape[axis])
    return np.reshape(x.sum(axes) if axes else x, sizes)


def _select(condition: Array, x: Array, y: Array) -> Array:
    if condition.ndim == 1:  # a vector chooses rows, as in TensorFlow 1
        condition = condition.reshape(len(condition), *[1] * (max(x.ndim, y.ndim) - 1))
    return np.where(condition, x, y)


def _route(g: Tensor, to_first: Tensor) -> tuple[Tensor, Tensor]:
    return where(to_first, g, 0), where(to_first, 0, g)


def _where_gradient(g: Tensor, out: Tensor, condition: Tensor, *choices: Tensor) -> list[Any]:
    return [None, *map(_sum_to, _route(g, condition), map(shape, choices))]


def _pow_partials(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    # The exponent has no real derivative at a base of zero or less; log(1) makes it zero there.
    return g * y * pow(x, y - 1), g * out * log(where(x > 0, x, 1))


def _product(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Any:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("both inputs must be matrices")
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"the inner sizes {a.shape[1]} and {b.shape[0]} differ")
    return a @ b


def _product_gradient(g: Tensor, out: Tensor, a: Tensor, b: Tensor, **flags: bool) -> Any:
    flip_a, flip_b = flags["transpose_a"], flags["transpose_b"]
    da = matmul(b, g, flip_b, True) if flip_a else matmul(g, b, False, not flip_b)
    return da, matmul(g, a, True, flip_a) if flip_b else matmul(a, g, not flip_a, False)


equal = OpType("Equal", "x y", np.equal, out=bool_)
not_equal = OpType("NotEqual", "x y", np.not_equal, out=bool_)
less = OpType("Less", "x y", np.less, out=bool_)
less_equal = OpType("LessEqual", "x y", np.less_equal, out=bool_)
greater = OpType("Greater", "x y", np.greater, out=bool_)
greater_equal = OpType("GreaterEqual", "x y", np.greater_equal, out=bool_)
is_nan = OpType("IsNan", "x", np.isnan, accepts=FLOATS, out=bool_)
is_finite = OpType("IsFinite", "x", np.isfinite, accepts=FLOATS, out=bool_)
is_inf = OpType("IsInf", "x", np.isinf, accepts=FLOATS, out=bool_)
logical_and = OpType("LogicalAnd", "x y", np.logical_and, accepts="b")
logical_or = OpType("LogicalOr", "x y", np.logical_or, accepts="b")
logical_not = OpType("LogicalNot", "x", np.logical_not, accepts="b")
where = OpType("Select", "condition:bool x y", _select, _where_gradient)

add = _binary("AddV2", np.add, lambda g, out, x, y: (g, g), NUMBERS + "O")
subtract = _binary("Sub", np.subtract, lambda g, out, x, y: (g, -g))
multiply = _binary("Mul", np.multiply, lambda g, out, x, y: (g * y, x * g))
divide = _binary("RealDiv", np.divide, lambda g, out, x, y: (g / y, g * (-x / y / y)), FLOATS)
pow = _binary("Pow", np.power, _pow_partials)
maximum = _binary("Maximum", np.maximum, lambda g, out, x, y: _route(g, x >= y))
minimum = _binary("Minimum", np.minimum, lambda g, out, x, y: _route(g, x <= y))
add_n = OpType("AddN", "inputs*", lambda *xs: reduce(np.add, xs), lambda g, _, *xs: [g] * len(xs))
matmul = OpType("MatMul", "a b", _product, _product_gradient, transpose_a=False, transpose_b=False)

zeros_like = OpType("ZerosLike", "x", np.zeros_like, lambda *_: (), dtype=None, name="zeros_like")
ones_like = OpType("OnesLike", "x", np.ones_like, lambda *_: (), dtype=None, name="ones_like")
negative = unary("Neg", np.negative, lambda g, out, x: -g, NUMBERS)
sign = unary("Sign", np.sign, lambda g, out, x: zeros_like(x), NUMBERS)
abs = unary("Abs", np.abs, lambda g, out, x: g * sign(x), NUMBERS)
square = unary("Square", np.square, lambda g, out, x: g * (x * 2), NUMBERS)
# As in TensorFlow, these two turn an upstream zero into zero even at a pole.
sqrt = unary("Sqrt", np.sqrt, lambda g, out, x: where(equal(g, 0), g, 0.5 * g / out))
reciprocal = unary("Reciprocal", np.reciprocal, lambda g, y, x: where(equal(g, 0), g, -g * y * y))
exp = unary("Exp", np.exp, lambda g, out, x: g * out)
log = unary("Log", np.log, lambda g, out, x: g * reciprocal(x))
log1p = unary("Log1p", np.log1p, lambda g, out, x: g * reciprocal(1 + x))
rsqrt = unary(
    "Rsqrt", lambda x: 1 / np.sqrt(x), lambda g, y, x: where(equal(g, 0), g, -g * y**3 / 2)
)
sin = unary("Sin", np.sin, lambda g, out, x: g * cos(x))
cos: OpType = unary("Cos", np.cos, lambda g, out, x: -g * sin(x))
acos = unary("Acos", np.arccos, lambda g, out, x: -g * reciprocal(sqrt(1 - x * x)))
round = unary("Round", np.rint, lambda *_: ())
tanh = unary("Tanh", np.tanh, lambda g, out, x: g * (1 - out * out))
sigmoid = unary("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda g, out, x: g * out * (1 - out))

identity = OpType("Identity", "input", np.asarray, lambda g, out, x: g)
stop_gradient = OpType("StopGradient", "input", np.asarray, lambda *_: ())
# A run casts every result to its tensor's dtype, so Cast has nothing left to do.
_cast = OpType("Cast", "x", np.asarray, lambda g, out, x: cast(g, x.dtype), dtype=None)
_placeholder = OpType("Placeholder", "", _unfed, dry_run=None, dtype=None, shape=None)
shape = OpType("Shape", "input", np.shape, out=int32)
size = OpType("Size", "input", np.size, out=int32)
_rank = OpType("Rank", "input", np.ndim, out=int32)
_range = OpType("Range", "start:index limit:index delta:index", np.arange, out=int32)
_fill = OpType("Fill", "dims:index value", np.full)


def placeholder(dtype: Any, shape: Any = None, name: Name = None) -> Tensor:
    sizes = None if shape is None else Shape(flatten(shape))
    if not all(n is None or (isinstance(n, int | np.integer) and n >= 0) for n in sizes or ()):
        raise ValueError(f"each size in a shape is None or a whole number from 0 up, not {shape}")
    tensor = _placeholder(as_dtype(dtype), sizes, name)
    tensor.shape = sizes
    return tensor


def _filled(value: int, shape: Any, dtype: Any = float32, *, name: str) -> Tensor:
    if any(isinstance(part, Tensor) for part in flatten(shape)):
        return _fill(shape, np.array(value, as_dtype(dtype).numpy), name)
    return constant(bool(value), dtype, shape, name)


zeros, ones = partial(_filled, 0, name="zeros"), partial(_filled, 1, name="ones")


def cast(x: Any, dtype: Any, name: Name = None) -> Tensor:
    unchanged = isinstance(x, Tensor) and x.dtype is as_dtype(dtype)
    return convert_to_tensor(x) if unchanged else _cast(x, dtype, name)


def clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any, name: Name = None) -> Tensor:
    with name_scope(name, "clip_by_value", [t, clip_value_min, clip_value_max]) as scope:
        return maximum(minimum(t, clip_value_max), clip_value_min, scope)


def _unshape(g: Tensor, out: Tensor, x: Tensor, *others: Tensor, **attrs: Any) -> Tensor:
    return reshape(g, shape(x))


def _unpermute(g: Tensor, out: Tensor, x: Tensor, perm: Any) -> Tensor:
    return transpose(g, None if perm is None else np.argsort(np.mod(perm, len(perm))))


def _join(*inputs: Array) -> Array:
    return np.concatenate(inputs[:-1], int(inputs[-1]))


def _concat_piece(g: Array, axis: Array, *shapes: Array, piece: int) -> Array:
    return np.split(g, np.cumsum([sizes[axis] for sizes in shapes]), int(axis))[piece]


def _split(g: Tensor, out: Tensor, *inputs: Tensor) -> list[Tensor]:
    shapes = [shape(x) for x in inputs[:-1]]
    return [_concat_grad(g, inputs[-1], shapes, piece) for piece in range(len(shapes))]


def _scatter(sizes: Array, g: Array, index: Any) -> Array:
    result = np.zeros(sizes, g.dtype)
    result[index] = g
    return result


def _unslice(g: Tensor, out: Tensor, x: Tensor, index: Any) -> Tensor:
    return _slice_grad(shape(x), g, index)


def subscript(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    for part in index:
        bounds = (part.start, part.stop, part.step) if isinstance(part, slice) else (part,)
        if part is not ... and not all(isinstance(n, int | np.integer | None) for n in bounds):
            raise TypeError(f"an index is an integer, slice, None or ..., not {part!r:.80}")
    return _slice(x, index, "strided_slice")


reshape = OpType("Reshape", "tensor shape:index", np.reshape, _unshape)
expand_dims = OpType(
    "ExpandDims", "input axis:index", lambda x, axis: np.expand_dims(x, axis.tolist()), _unshape
)
squeeze = OpType(
    "Squeeze", "x", lambda x, axis: x.squeeze(axis and tuple(flatten(axis))), _unshape, axis=None
)
transpose = OpType(
    "Transpose", "a", lambda x, perm: x.transpose(perm), _unpermute, perm=None, name="transpose"
)
concat = OpType("ConcatV2", "values* axis:index", _join, _split, name="concat")
_concat_grad = OpType("ConcatGrad", "g axis:index shapes:index*", _concat_piece, piece=0)
_slice_grad = OpType("StridedSliceGrad", "shape:index dy", _scatter, index=())
_slice = OpType("StridedSlice", "x", lambda x, index: x[index], _unslice, index=())
_sum_to = OpType("SumToShape", "input shape:index", _sum_to_shape, name="Sum")
_broadcast_to = OpType("BroadcastTo", "input shape:index", np.broadcast_to)


def _reduction(kind: str, fold: Rule, spread: Any, accepts: str = NUMBERS) -> Rule:
    """`spread(g, out, x, axes)` is the gradient; its `g` and `out` keep the reduced axes."""

    def compute(x: Array, axes: Array, keep_dims: bool) -> Any:
        return fold(x, axis=tuple(axes.flat), keepdims=keep_dims)

    def gradient(g: Tensor, out: Tensor, x: Tensor, axes: Tensor, keep_dims: bool) -> Any:
        kept = [t if keep_dims or out.shape == () else expand_dims(t, axes) for t in (g, out)]
        return spread(*kept, x, axes)

    inputs = "input reduction_indices:index"
    op_type = OpType(kind, inputs, compute, gradient, accepts=accepts, keep_dims=False)

    def function(
        x: Any, axis: Any = None, keepdims: bool = False, name: Name = None, **old: Any
    ) -> Tensor:
        axis, keepdims = old.pop("reduction_indices", axis), old.pop("keep_dims", keepdims)
        if axis is not None:
            return op_type(x, axis, keepdims, name, **old)
        x = convert_to_tensor(x)
        with x.graph.as_default():
            axes = _range(0, _rank(x), 1) if x.shape is None else np.arange(len(x.shape), dtype="i")
            result = op_type(x, convert_to_tensor(axes), keepdims, name, **old)
        result.shape = result.shape if keepdims else Shape()
        return result

    return function


def _mean(x: Array, **how: Any) -> Any:
    # np.mean warns about empty input through a channel that np.errstate does not silence.
    total = x.sum(dtype=np.promote_types(x.dtype, np.float32), **how)
    return total / (x.size // max(total.size, 1))


def _spread_evenly(g: Tensor, out: Tensor, x: Tensor, axes: Tensor) -> Tensor:
    return _broadcast_to(g, shape(x)) / (cast(size(x), x.dtype) / cast(size(g), x.dtype))


def _share_among_ties(g: Tensor, out: Tensor, x: Tensor, axes: Tensor) -> Any:
    chosen = cast(equal(out, x), x.dtype)
    return chosen / reduce_sum(chosen, axes, keepdims=True) * g


reduce_sum = _reduction("Sum", np.sum, lambda g, out, x, axes: _broadcast_to(g, shape(x)))
reduce_mean = _reduction("Mean", _mean, _spread_evenly)
reduce_max = _reduction("Max", np.max, _share_among_ties)
reduce_min = _reduction("Min", np.min, _share_among_ties)
reduce_all = _reduction("All", np.all, None, "b")
one_hot = OpType(
    "OneHot",
    "indices:index depth:index",
    lambda k, n: k[..., None] == np.arange(n),
    out=float32,
    name="one_hot",
)
argmax = OpType("ArgMax", "input axis:index", np.argmax, axis=0, out=as_dtype("int64"))
argmin = OpType("ArgMin", "input axis:index", np.argmin, axis=0, out=as_dtype("int64"))


def arg_max(input: Any, dimension: Any, *, name: Name = None) -> Tensor:
    return argmax(input, dimension, name=name)


def arg_min(input: Any, dimension: Any, *, name: Name = None) -> Tensor:
    return argmin(input, dimension, name=name)


def __getattr__(name: str) -> Any:
    raise missing(__name__, name)
