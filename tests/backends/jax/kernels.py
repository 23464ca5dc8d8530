import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from graphdbg.backends.registry import stand_in_for
from tests.backends.kernels import MATRIX, Kernel

CUBE, SQUARE = (2, 3, 4), (3, 3)
MASK = np.arange(12).reshape(MATRIX) % 3 == 0
WITHOUT_FLOAT_INPUTS = ["and"]
UNARY = """
    abs acos asin asinh atan atanh cbrt ceil cos cosh digamma erf erf_inv erfc exp exp2 expm1 floor
    is_finite lgamma log log1p logistic neg round rsqrt sign sin sinh sqrt square tan tanh
"""
BINARY = "add atan2 div eq ge gt le lt max min mul ne pow rem sub"


def op(name, shapes, *fixed, low=0.2, **keywords):
    def build(*inputs):
        return getattr(lax, name)(*inputs, *fixed, **keywords)

    return Kernel(name, build, tuple(shapes), {"low": low})


def product(left, right, contracted, batch=((), ())):
    return op("dot_general", [left, right], (contracted, batch))


def used_twice(x):
    return jax.vjp(lambda each: (each, each), x)[1]((x, x))


def never_looping(x):
    limit = jnp.zeros(())
    return lax.while_loop(lambda _: limit > 1, jnp.sin, x)


KERNELS = [
    *(op(name, [MATRIX]) for name in UNARY.split()),
    *(op(name, [MATRIX, MATRIX]) for name in BINARY.split()),
    *(op(name, [MATRIX, ()]) for name in ("add", "mul")),
    op("mul", [MATRIX, (3, 1)]),
    op("acosh", [MATRIX], low=1.2),
    op("reduce_precision", [MATRIX], 5, 10),
    Kernel("clamp", lambda x: lax.clamp(0.3, x, 0.6)),
    op("convert_element_type", [MATRIX], jnp.float16),
    op("convert_element_type", [MATRIX], jnp.int32),
    *(op("integer_pow", [MATRIX], exponent) for exponent in (-2, 0, 2, 3)),
    Kernel("add_any", used_twice),
    *(op(f"reduce_{name}", [CUBE], (1,)) for name in ("sum", "prod", "max", "min")),
    op("reduce_sum", [CUBE], (0, 2)),
    *(op(name, [MATRIX], axis=1) for name in ("cumsum", "cumprod", "cumlogsumexp")),
    *(op(name, [MATRIX], 1, jnp.int32) for name in ("argmax", "argmin")),
    op("sort", [MATRIX], dimension=0),
    op("top_k", [MATRIX], 2),
    product(MATRIX, (4, 2), ((1,), (0,))),
    product(MATRIX, (3, 2), ((0,), (0,))),
    product(MATRIX, (2, 4), ((1,), (1,))),
    product(CUBE, (4, 2), ((2,), (0,))),
    product(CUBE, (2, 5, 4), ((2,), (2,)), ((0,), (0,))),
    product(CUBE, (3, 2), ((1,), (0,))),
    product(MATRIX, (4,), ((1,), (0,))),
    op("broadcast_in_dim", [MATRIX], (2, 3, 4, 2), (1, 2)),
    op("broadcast_in_dim", [MATRIX], (3, 1, 4), (0, 2)),
    op("broadcast_in_dim", [MATRIX], (3, 2, 4), (0, 2)),
    op("broadcast_in_dim", [()], (2,), ()),
    Kernel("select_n", lambda x, y: lax.select(MASK, x, y), (MATRIX, MATRIX)),
    Kernel("select_n", lambda *cases: lax.select_n(np.int32(MASK) * 2, *cases), (MATRIX,) * 3),
    op("reshape", [MATRIX], (2, 6)),
    op("reshape", [MATRIX], (2, 6), (1, 0)),
    op("squeeze", [(3, 1, 4)], (1,)),
    op("transpose", [CUBE], (2, 0, 1)),
    Kernel("concatenate", lambda *parts: lax.concatenate(parts, 1), (MATRIX, SQUARE)),
    Kernel("stack", lambda *parts: jnp.stack(parts, 1), (MATRIX, MATRIX)),
    op("slice", [MATRIX], (0, 1), (3, 4), (2, 1)),
    op("rev", [MATRIX], (1,)),
    op("split", [MATRIX], (1, 3), 1),
    Kernel("unstack", lambda x: jnp.unstack(x, axis=1)),
    op("dynamic_slice", [MATRIX], (1, 9), (2, 2)),
    op("dynamic_update_slice", [MATRIX, (2, 2)], (0, 9)),
    Kernel("gather", lambda x: x[np.array([2, 0])]),
    Kernel("gather", lambda x: x[:, np.array([[3, 0], [7, 2]])], (CUBE,)),
    Kernel("gather", lambda x: jnp.take(x, np.array([3, 0]), axis=1)),
    Kernel("gather", lambda x: jnp.take_along_axis(x, np.array([[0], [2], [3]]), 1)),
    op("pad", [MATRIX, ()], ((1, 0, 0), (-1, 0, 1))),
    Kernel("scatter-max", lambda x, y: x.at[np.array([0, 2])].max(y), (MATRIX, (2, 4))),
    Kernel("scatter-min", lambda x, y: x.at[np.array([0, 2])].min(y), (MATRIX, (2, 4))),
    Kernel("scatter", lambda x, y: x.at[np.array([0, 2])].set(y), (MATRIX, (2, 4))),
    Kernel("tile", lambda x: lax.tile(x, (2, 1))),
    Kernel("result", lambda x: x),
    Kernel("while_result", never_looping),
    Kernel("scan_slice", lambda x: lax.scan(lambda total, row: (total + row, None), x[0], x)[0]),
]


def prepare(kernel, observer):
    stand_in = stand_in_for(jax.jit(lambda *inputs: kernel.build(*inputs)), observer)
    return lambda arrays: stand_in(*arrays)
