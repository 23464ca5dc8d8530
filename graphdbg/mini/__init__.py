"""A small graph engine on NumPy, shaped like TensorFlow 1: `import graphdbg.mini as tf`."""

# mypy: implicit-reexport
# ruff: noqa: F401, I001
# fmt: off
from types import SimpleNamespace
from typing import Any

from graphdbg.mini import errors, nn, ops as math, summary, train
from graphdbg.mini.graph import (
    Graph, Operation, control_dependencies, get_default_graph, get_default_session, name_scope,
    reset_default_graph,
)
from graphdbg.mini.op_type import constant, convert_to_tensor
from graphdbg.mini.ops import (
    arg_max, arg_min, argmin,
    abs, acos, add, add_n, argmax, cast, clip_by_value, concat, cos, divide, divide as div, equal,
    exp, expand_dims, greater, greater_equal, identity, is_finite, is_inf, is_nan, less, less_equal,
    log, log1p, logical_and, logical_not, logical_or, matmul, maximum, minimum, multiply, negative,
    not_equal, one_hot, ones, ones_like, placeholder, pow, reciprocal, reduce_all, reduce_max,
    reduce_mean, reduce_min, reduce_sum, reshape, round, rsqrt, shape, sigmoid, sign, sin, size,
    sqrt, square, squeeze, stop_gradient, subtract, tanh, transpose, where, zeros, zeros_like,
)
from graphdbg.mini.session import ConfigProto, GPUOptions, InteractiveSession, RunOptions, Session
from graphdbg.mini.stateful import (
    AUTO_REUSE, Assert, Print, Variable, assign, assign_add, assign_sub, constant_initializer,
    get_variable, global_variables, global_variables_initializer, group, no_op, random_normal,
    random_normal_initializer, random_uniform, set_random_seed, trainable_variables,
    truncated_normal, truncated_normal_initializer, variable_scope, zeros_initializer,
)
from graphdbg.mini.tensor import (
    Tensor, bool_ as bool, float32, float64, int16, int32, int64, string, uint8,
)
from graphdbg.mini.train import gradients
# fmt: on

random = SimpleNamespace(
    normal=random_normal, uniform=random_uniform, truncated_normal=truncated_normal
)


def disable_eager_execution() -> None:
    """Does nothing: this engine only builds graphs."""


disable_v2_behavior = disable_eager_execution


def __getattr__(name: str) -> Any:
    if name == "Summary":  # on first use, as it needs the tensorboard package
        return summary.Summary
    raise errors.missing(__name__, name)
