"""Random tensors: `tf.random`. Seeded streams repeat, but differ from TensorFlow's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphdbg.mini.arrays import Name
from graphdbg.mini.dtypes import Array, as_dtype, float32
from graphdbg.mini.graph import Operation, Tensor, get_default_graph, name_scope
from graphdbg.mini.math import add
from graphdbg.mini.op_type import OpType, convert_to_tensor, no_gradient, static_sizes
from graphdbg.mini.session import RunState

__all__ = ["normal", "set_random_seed", "set_seed", "truncated_normal", "uniform"]


def set_random_seed(seed: int | None) -> None:
    """Make the random ops added from now on repeat in every new session."""
    get_default_graph().seed = seed


set_seed = set_random_seed


def _source(type_name: str, signature: str, draw: Callable[..., Any]) -> Callable[..., Tensor]:
    def compute(state: RunState, op: Operation, *inputs: Array, seed: Any) -> Any:
        if op not in state.generators:
            state.generators[op] = np.random.default_rng(seed)
        return draw(state.generators[op], op.outputs[0].dtype.numpy, *inputs)

    def shape(sizes: Tensor, *bounds: Tensor, seed: Any) -> list[int | None]:
        return static_sizes(sizes)

    op_type = OpType(type_name, signature, compute, no_gradient, shape, stateful=True)

    def function(*inputs: Any, dtype: Any, seed: int | None, name: Name = None) -> Tensor:
        if "minval" not in signature and not as_dtype(dtype).is_floating:
            raise TypeError(f"{type_name} cannot draw {as_dtype(dtype).name} values")
        graph = get_default_graph()
        seeds = (graph.seed or 0, graph.version if seed is None else seed)
        unseeded = graph.seed is None and seed is None
        entropy = None if unseeded else tuple(int(part) % 2**64 for part in seeds)
        return op_type(*inputs, name=name, dtype=dtype, seed=entropy)

    return function


def _below_one(generator: np.random.Generator, dtype: Any, sizes: Array) -> Any:
    # Rounding to a narrower float could otherwise reach the excluded upper bound.
    return np.minimum(generator.random(sizes), 1 - float(np.finfo(dtype).epsneg))


def _within_two_sigma(generator: np.random.Generator, dtype: Any, sizes: Array) -> Array:
    values = np.asarray(generator.standard_normal(sizes))
    while (outside := np.abs(values) > 2).any():
        values[outside] = generator.standard_normal(outside.sum())
    return values


_normal = _source("RandomStandardNormal", "shape:index", lambda rng, _, n: rng.standard_normal(n))
_truncated = _source("TruncatedNormal", "shape:index", _within_two_sigma)
_uniform = _source("RandomUniform", "shape:index", _below_one)
_integers = _source(
    "RandomUniformInt",
    "shape:index minval maxval",
    lambda rng, dtype, sizes, low, high: rng.integers(low, high, sizes),
)


def _bell(default_name: str, source: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(
        shape: Any,
        mean: Any = 0.0,
        stddev: Any = 1.0,
        dtype: Any = float32,
        seed: int | None = None,
        name: Name = None,
    ) -> Tensor:
        with name_scope(name, default_name, [shape, mean, stddev]) as scope:
            return add(source(shape, dtype=dtype, seed=seed) * stddev, mean, scope)

    return function


normal = _bell("random_normal", _normal)
truncated_normal = _bell("truncated_normal", _truncated)


def uniform(
    shape: Any,
    minval: Any = 0,
    maxval: Any = None,
    dtype: Any = float32,
    seed: int | None = None,
    name: Name = None,
) -> Tensor:
    """Values from `minval` up to but not including `maxval`, which for floats defaults to 1."""
    with name_scope(name, "random_uniform", [shape, minval, maxval]) as scope:
        if as_dtype(dtype).is_integer:
            if maxval is None:
                raise ValueError("random integers need a maxval")
            return _integers(shape, minval, maxval, dtype=dtype, seed=seed, name=scope)
        low = convert_to_tensor(minval, dtype, "min")
        high = convert_to_tensor(1 if maxval is None else maxval, dtype, "max")
        return add(_uniform(shape, dtype=dtype, seed=seed) * (high - low), low, scope)
