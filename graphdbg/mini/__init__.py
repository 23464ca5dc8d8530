"""A small graph engine on NumPy, shaped like TensorFlow 1: `import graphdbg.mini as tf`.

It has no control flow, convolutions, summaries or checkpoints. `__all__` is the whole contract.
"""

# The names are packed by topic, where the formatter would give each a line of its own.
# ruff: noqa: I001, RUF022
# fmt: off
from graphdbg.mini import errors, math, nn, random, train
from graphdbg.mini.arrays import (
    broadcast_to, cast, concat, expand_dims, fill, identity, one_hot, ones, ones_like, placeholder,
    placeholder_with_default, range, rank, reshape, shape, size, squeeze, stack, stop_gradient,
    transpose, where, where_v2, zeros, zeros_like,
)
from graphdbg.mini.autodiff import gradients
from graphdbg.mini.dtypes import (
    DType, as_dtype, bool, float16, float32, float64, int8, int16, int32, int64, string, uint8,
)
from graphdbg.mini.effects import Assert, Print, check_numerics, group, no_op
from graphdbg.mini.errors import OpError
from graphdbg.mini.graph import (
    Graph, GraphKeys, Operation, Tensor, add_to_collection, control_dependencies, device,
    get_collection, get_default_graph, get_default_session, name_scope, reset_default_graph,
)
from graphdbg.mini.initializers import (
    constant_initializer, glorot_normal_initializer, glorot_uniform_initializer, ones_initializer,
    random_normal_initializer, random_uniform_initializer, truncated_normal_initializer,
    zeros_initializer,
)
from graphdbg.mini.math import (
    abs, acos, add, add_n, argmax, argmin, asin, atan, ceil, clip_by_value, cos, div, divide, equal,
    exp, floor, floordiv, greater, greater_equal, is_finite, is_inf, is_nan, less, less_equal, log,
    log1p, logical_and, logical_not, logical_or, matmul, maximum, minimum, mod, multiply, negative,
    not_equal, pow, realdiv, reciprocal, reduce_all, reduce_any, reduce_max, reduce_mean,
    reduce_min, reduce_prod, reduce_sum, round, rsqrt, sigmoid, sign, sin, sqrt, square,
    squared_difference, subtract, tan, tanh, truediv,
)
from graphdbg.mini.op_type import constant, convert_to_tensor
from graphdbg.mini.random import set_random_seed, truncated_normal
from graphdbg.mini.session import InteractiveSession, RunOptions, Session
from graphdbg.mini.shapes import TensorShape
from graphdbg.mini.sharing import AUTO_REUSE, get_variable, get_variable_scope, variable_scope
from graphdbg.mini.variables import (
    Variable, assign, assign_add, assign_sub, global_variables, global_variables_initializer,
    trainable_variables, variables_initializer,
)

__all__ = [
    # Namespaces
    "errors", "math", "nn", "random", "train",
    # Graphs and sessions
    "Graph", "GraphKeys", "Operation", "Tensor", "add_to_collection", "control_dependencies",
    "device", "get_collection", "get_default_graph", "get_default_session", "name_scope",
    "reset_default_graph", "InteractiveSession", "RunOptions", "Session", "OpError",
    "disable_eager_execution", "disable_v2_behavior",
    # Types
    "DType", "as_dtype", "bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64",
    "string", "uint8", "TensorShape",
    # Making and shaping tensors
    "constant", "convert_to_tensor", "broadcast_to", "cast", "concat", "expand_dims", "fill",
    "identity", "one_hot", "ones", "ones_like", "placeholder", "placeholder_with_default", "range",
    "rank", "reshape", "shape", "size", "squeeze", "stack", "stop_gradient", "transpose", "where",
    "where_v2", "zeros", "zeros_like",
    # Arithmetic
    "abs", "acos", "add", "add_n", "argmax", "argmin", "asin", "atan", "ceil", "clip_by_value",
    "cos", "div", "divide", "equal", "exp", "floor", "floordiv", "greater", "greater_equal",
    "is_finite", "is_inf", "is_nan", "less", "less_equal", "log", "log1p", "logical_and",
    "logical_not", "logical_or", "matmul", "maximum", "minimum", "mod", "multiply", "negative",
    "not_equal", "pow", "realdiv", "reciprocal", "reduce_all", "reduce_any", "reduce_max",
    "reduce_mean", "reduce_min", "reduce_prod", "reduce_sum", "round", "rsqrt", "sigmoid", "sign",
    "sin", "sqrt", "square", "squared_difference", "subtract", "tan", "tanh", "truediv",
    "gradients",
    # Random tensors
    "random_normal", "random_uniform", "set_random_seed", "truncated_normal",
    # Effects
    "Assert", "Print", "check_numerics", "group", "no_op",
    # Variables
    "Variable", "assign", "assign_add", "assign_sub", "global_variables",
    "global_variables_initializer", "trainable_variables", "variables_initializer", "AUTO_REUSE",
    "get_variable", "get_variable_scope", "variable_scope", "constant_initializer",
    "glorot_normal_initializer", "glorot_uniform_initializer", "ones_initializer",
    "random_normal_initializer", "random_uniform_initializer", "truncated_normal_initializer",
    "zeros_initializer", "initialize_all_variables",
]
# fmt: on

random_normal, random_uniform = random.normal, random.uniform
initialize_all_variables = global_variables_initializer


def disable_eager_execution() -> None:
    """Does nothing: this engine only builds graphs."""


def disable_v2_behavior() -> None:
    """Does nothing: this engine only behaves like TensorFlow 1."""
