"""Ops that are run for their effect: grouping, printing and checking."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdbg.mini.arrays import Name
from graphdbg.mini.dtypes import Array
from graphdbg.mini.errors import InvalidArgumentError
from graphdbg.mini.graph import Operation, Tensor, flatten, graph_of, name_scope
from graphdbg.mini.op_type import FLOATS, OpType, like_first
from graphdbg.mini.session import RunState


def _summary(array: Array, limit: int) -> str:
    shown = array.ravel() if limit < 0 else array.ravel()[:limit]
    words = [item.decode(errors="replace") if type(item) is bytes else str(item) for item in shown]
    return f"[{' '.join(words)}{'...' if len(shown) < array.size else ''}]"


def _print(
    state: RunState,
    op: Operation,
    value: Array,
    *data: Array,
    message: str,
    first_n: int,
    summarize: int,
) -> Array:
    state.print_counts[op] += 1
    if first_n < 0 or state.print_counts[op] <= first_n:
        print(message + "".join(_summary(array, summarize) for array in data), file=sys.stderr)
    return value


def _assert(state: RunState, op: Operation, condition: Array, *data: Array, summarize: int) -> None:
    if condition.size != 1:
        raise ValueError("the condition must be a scalar; use reduce_all()")
    if not condition:
        details = " ".join(_summary(array, summarize) for array in data)
        raise InvalidArgumentError(op, f"assertion failed: {details}")


def _check_numerics(value: Array, message: str) -> Array:
    found = [word for word, test in (("Inf", np.isinf), ("NaN", np.isnan)) if test(value).any()]
    if found:
        raise ValueError(f"{message}: the tensor has {' and '.join(found)} values")
    return value


_NO_OP = OpType("NoOp", "", lambda: None, shape=None)
_PRINT = OpType(
    "Print", "input data:any*", _print, lambda g, *tensors, **attrs: g, like_first, stateful=True
)
_ASSERT = OpType("Assert", "condition:bool data:any*", _assert, shape=None, stateful=True)
_CHECK_NUMERICS = OpType(
    "CheckNumerics",
    "tensor",
    _check_numerics,
    lambda g, out, x, message: check_numerics(g, f"gradient of {message}"),
    accepts=FLOATS,
)


def no_op(name: Name = None) -> Operation:
    return _NO_OP.build(name=name)


def group(*inputs: Any, name: Name = None) -> Operation:
    """An op that runs all of `inputs` and has no value."""
    with graph_of(inputs).as_default() as graph, graph.control_dependencies(flatten(inputs)):
        return no_op(name or "group_deps")


def Print(
    input_: Any,
    data: Sequence[Any],
    message: str | None = None,
    first_n: int | None = None,
    summarize: int | None = None,
    name: Name = None,
) -> Tensor:
    """`input_` unchanged. Each time it runs, `data` is written to standard error."""
    first_n, summarize = -1 if first_n is None else first_n, 3 if summarize is None else summarize
    message = message or ""
    return _PRINT(input_, *data, name=name, message=message, first_n=first_n, summarize=summarize)


def Assert(
    condition: Any, data: Sequence[Any], summarize: int | None = None, name: Name = None
) -> Operation:
    """An op that fails, showing `data`, when `condition` is false."""
    with name_scope(name, "Assert", [condition, data]):
        return _ASSERT.build(condition, *data, summarize=3 if summarize is None else summarize)


def check_numerics(tensor: Any, message: str, name: Name = None) -> Tensor:
    """`tensor` unchanged. The run fails if it holds a NaN or an infinity."""
    return _CHECK_NUMERICS(tensor, name=name, message=message)
