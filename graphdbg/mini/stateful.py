"""Ops with state or effects: variables, random numbers, Print and Assert."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from graphdbg.mini.errors import FailedPreconditionError, InvalidArgumentError
from graphdbg.mini.graph import Operation, control_dependencies, get_default_graph, name_scope
from graphdbg.mini.op_type import OpType, Rule, constant, convert_to_tensor
from graphdbg.mini.ops import Name, add, identity
from graphdbg.mini.session import RunState
from graphdbg.mini.tensor import Array, Tensor, as_dtype, flatten, float32

AUTO_REUSE = "auto_reuse"
no_op = OpType("NoOp", "", lambda: None).build


def group(*inputs: Any, name: Name = None) -> Operation:
    with name_scope(name, "group_deps", inputs) as scope, control_dependencies(flatten(inputs)):
        return no_op(scope)


def _first(value: Any, *others: Any, **attrs: Any) -> Any:
    return value


def _summary(array: Array, limit: int) -> str:
    shown = array.ravel() if limit < 0 else array.ravel()[:limit]
    words = [item.decode(errors="replace") if type(item) is bytes else str(item) for item in shown]
    return f"[{' '.join(words)}{'...' if len(shown) < array.size else ''}]"


def _print(state: RunState, op: Operation, value: Array, *data: Array, **attrs: Any) -> Array:
    state.memory[op] = count = state.memory.get(op, 0) + 1
    if attrs["first_n"] < 0 or count <= attrs["first_n"]:
        details = "".join(_summary(array, attrs["summarize"]) for array in data)
        print(attrs["message"] + details, file=sys.stderr)
    return value


def _assert(state: RunState, op: Operation, condition: Array, *data: Array, summarize: int) -> None:
    if not condition:
        details = " ".join(_summary(array, summarize) for array in data)
        raise InvalidArgumentError(op, f"assertion failed: {details}")


_PRINTING = {"message": "", "first_n": -1, "summarize": 3}
Print = OpType(
    "Print", "input_ data:any*", _print, _first, stateful=True, dry_run=_first, **_PRINTING
)
Assert = OpType("Assert", "condition:bool data:any*", _assert, summarize=3, stateful=True).build


def set_random_seed(seed: int | None) -> None:
    """Make later random ops repeat in every new session. The streams are not TensorFlow's."""
    get_default_graph().seed = seed


def _within_two_sigma(generator: np.random.Generator, sizes: Array, dtype: Any) -> Array:
    values = np.asarray(generator.standard_normal(sizes))
    while (outside := np.abs(values) > 2).any():
        values[outside] = generator.standard_normal(outside.sum())
    return values


_DRAWS: dict[str, Rule] = {
    "RandomUniform": np.random.Generator.random,
    "RandomStandardNormal": np.random.Generator.standard_normal,
    "TruncatedNormal": _within_two_sigma,
}


def _random(kind: str, shape: Any, dtype: Any = float32, seed: int | None = None) -> Tensor:
    def compute(state: RunState, op: Operation, sizes: Array) -> Any:
        if op not in state.memory:
            state.memory[op] = np.random.default_rng(entropy)
        return _DRAWS[kind](state.memory[op], sizes, dtype=out.numpy)

    graph, out = get_default_graph(), as_dtype(dtype)
    if not out.is_floating:
        raise TypeError(f"{kind} cannot draw {out.name} values")
    seeds = (graph.seed or 0, graph.version if seed is None else seed)
    entropy = None if graph.seed is None and seed is None else [int(s) % 2**64 for s in seeds]
    return OpType(kind, "shape:index", compute, out=out, stateful=True, dry_run=np.empty)(shape)


def _bell(kind: str, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, **how: Any) -> Tensor:
    with name_scope(how.pop("name"), kind, [shape, mean, stddev]) as scope:
        return add(_random(kind, shape, **how) * stddev, mean, scope)


random_normal = partial(_bell, "RandomStandardNormal", name="random_normal")
truncated_normal = partial(_bell, "TruncatedNormal", name="truncated_normal")


def random_uniform(shape: Any, minval: Any = 0, maxval: Any = 1, **how: Any) -> Tensor:
    with name_scope(how.pop("name", None), "random_uniform", [shape, minval, maxval]) as scope:
        return add(_random("RandomUniform", shape, **how) * (maxval - minval), minval, scope)


def _read(state: RunState, op: Operation) -> Array:
    # A variable first set in this run is readable, so that an initial value may use another.
    value = state.before.get(op.name, state.variables.get(op.name))
    if value is None:
        raise FailedPreconditionError(op, f"uninitialized {op.name}; run its initializer first")
    return value


def updater(kind: str, inputs: str, rule: Rule, writes: int = 1) -> Rule:
    """An op whose `rule` maps its inputs to new values for the first `writes` of them."""

    def compute(state: RunState, op: Operation, *arrays: Array) -> Array:
        # Updates of one variable within a run add up, so each starts from the latest value.
        latest = [state.variables.get(variable.name) for variable in op.updates]
        operands = arrays[writes - len(op.inputs) :]
        if operands[-1].shape != (shape := op.inputs[0].shape):
            raise ValueError(f"{op.updates[0].name} has shape {shape}, not {operands[-1].shape}")
        for variable, value in zip(op.updates, rule(*latest, *operands), strict=True):
            state.variables[variable.name] = np.asarray(value, operands[-1].dtype)
        return state.variables[op.updates[0].name]

    op_type = OpType(kind, inputs, compute, stateful=True, writes=writes, dry_run=_first)

    def function(*args: Any, name: Name = None) -> Tensor:
        if not all(isinstance(x, Tensor) and x.op.type == "VariableV2" for x in args[:writes]):
            raise TypeError(f"only a variable can be updated, not {args[0]!r:.80}")
        return op_type(*(x.op.outputs[0] for x in args[:writes]), *args[writes:], name=name)

    return function


_variable = OpType("VariableV2", "", _read, dtype=None, stateful=True)
assign = updater("Assign", "ref value", lambda old, new: [new])
assign_add = updater("AssignAdd", "ref value", lambda old, delta: [old + delta])
assign_sub = updater("AssignSub", "ref value", lambda old, delta: [old - delta])


class Variable(Tensor):
    """A value that a session keeps from one run to the next."""

    assign, assign_add, assign_sub = assign, assign_add, assign_sub

    def __init__(
        self, initial_value: Any, trainable: bool = True, *, name: Name = None, dtype: Any = None
    ) -> None:
        with name_scope(name, "Variable", initial_value) as scope, control_dependencies(None):
            initial_value = initial_value() if callable(initial_value) else initial_value
            initial = convert_to_tensor(initial_value, dtype, "initial_value")
            if initial.shape is None or None in initial.shape:
                raise ValueError(f"variable {scope[:-1]} needs a known shape, not {initial.shape}")
            state = _variable(initial.dtype, scope)
            state.shape = initial.shape
            super().__init__(state.op, state.dtype, state.shape)
            self.initializer = first = assign(state, initial).op
            # A run that holds both must set the variable before it reads it.
            self.op.position, first.position = first.position, self.op.position
            self._snapshot = identity(state, "read")
        self.trainable = trainable
        self.graph.variables.append(self)

    def value(self) -> Tensor:
        """The value at the start of a run; under a control dependency on an update, its result."""
        pending, updates = list(self.graph.scope.control_inputs), []
        while pending:
            op = pending.pop()
            updates += [op] if op.updates[:1] == (self.op,) else []
            pending += op.control_inputs if op.type == "NoOp" else []
        return max(updates, key=lambda op: op.position).outputs[0] if updates else self._snapshot


def global_variables(scope: str = "") -> list[Variable]:
    return [each for each in get_default_graph().variables if re.match(scope, each.name)]


def trainable_variables(scope: str = "") -> list[Variable]:
    return [each for each in global_variables(scope) if each.trainable]


def global_variables_initializer() -> Operation:
    return group([variable.initializer for variable in global_variables()], name="init")


def constant_initializer(value: Any = 0) -> Rule:
    return lambda shape, dtype: constant(value, dtype, shape)


zeros_initializer = partial(constant_initializer, 0)


def _bell_initializer(draw: Rule, mean: float = 0.0, stddev: float = 1.0, seed: Any = None) -> Rule:
    return lambda shape, dtype: draw(shape, mean, stddev, dtype=dtype, seed=seed)


random_normal_initializer = partial(_bell_initializer, random_normal)
truncated_normal_initializer = partial(_bell_initializer, truncated_normal)


def _glorot_uniform(shape: Any, dtype: Any) -> Tensor:
    fan_in, fan_out = (2 * (shape or [1]))[-2:]
    limit = math.sqrt(6 / max(math.prod(shape[:-2]) * (fan_in + fan_out), 1))
    return random_uniform(shape, -limit, limit, dtype=dtype)


@contextmanager
def variable_scope(name: str, *, reuse: bool | str | None = None) -> Iterator[None]:
    """Prefix the names of variables, and open a name scope. Inner scopes inherit `reuse`."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"variable_scope takes a name, not {name!r:.80}")
    scope = get_default_graph().scope
    prefix = f"{scope.variable_prefix}{name}/"
    with name_scope(name), scope.override(variable_prefix=prefix, reuse=reuse or scope.reuse):
        yield


def get_variable(
    name: str, shape: Any = None, dtype: Any = None, initializer: Any = None, **options: bool
) -> Any:
    """Make the variable of this name in the current scope or, under `reuse`, find it."""
    graph = get_default_graph()
    name, reuse = graph.scope.variable_prefix + name, graph.scope.reuse
    shape = None if shape is None else flatten(shape)
    if (found := graph.shared_variables.get(name)) is not None:
        if not reuse:
            raise ValueError(f"variable {name} already exists; set reuse=True to share it")
        if not found.fits(shape):
            raise ValueError(f"variable {name} has shape {found.shape}, not {tuple(shape)}")
        return found
    if reuse and reuse != AUTO_REUSE:
        raise ValueError(f"variable {name} does not exist; set reuse=AUTO_REUSE to make it")
    if initializer is None or callable(initializer):
        if shape is None or None in shape:
            raise ValueError(f"variable {name} needs a known shape, not {shape}")
        recipe = initializer() if initializer is zeros_initializer else initializer
        initializer = partial(recipe or _glorot_uniform, shape, dtype or float32)
    with name_scope(None):
        graph.shared_variables[name] = Variable(initializer, name=name, dtype=dtype, **options)
    return graph.shared_variables[name]
