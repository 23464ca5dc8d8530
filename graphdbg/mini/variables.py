"""Variables, and the ops that update them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from graphdbg.mini.arrays import Name, identity
from graphdbg.mini.dtypes import Array
from graphdbg.mini.effects import group
from graphdbg.mini.errors import FailedPreconditionError
from graphdbg.mini.graph import GraphKeys, Operation, Tensor, get_collection, graph_of, name_scope
from graphdbg.mini.op_type import NUMBERS, OpType, convert_to_tensor
from graphdbg.mini.operand import Operand
from graphdbg.mini.session import RunState, Session
from graphdbg.mini.shapes import Dims


def _read(state: RunState, op: Operation) -> Array:
    # A variable first set in this run is readable, so that an initial value may use another.
    value = state.before.get(op.name, state.variables.get(op.name))
    if value is None:
        hint = "run global_variables_initializer() first"
        raise FailedPreconditionError(op, f"attempting to use uninitialized {op.name}; {hint}")
    return value


def _store(state: RunState, op: Operation, *values: Any) -> Array:
    for variable, value in zip(op.updates, values, strict=True):
        tensor = variable.outputs[0]
        if np.shape(value) != tensor.shape.dims:
            raise ValueError(f"{variable.name} has shape {tensor.shape}, not {np.shape(value)}")
        state.variables[variable.name] = np.asarray(value, tensor.dtype.numpy)
    return state.variables[op.updates[0].name]


def _updated_shape(variable: Tensor, *operands: Tensor) -> Dims:
    if not variable.shape.is_compatible_with(operands[-1].shape):
        raise ValueError("the shapes do not match")
    return variable.shape


def update_type(
    type_name: str, signature: str, rule: Callable[..., Sequence[Any]], writes: int = 1
) -> OpType:
    """An op whose `rule` maps its inputs to new values for the first `writes` of them."""

    def compute(state: RunState, op: Operation, *inputs: Array) -> Array:
        # Updates of one variable within a run add up, so each starts from the latest value.
        latest = [state.variables.get(v.name, inputs[i]) for i, v in enumerate(op.updates)]
        return _store(state, op, *rule(*latest, *inputs[writes:]))

    return OpType(
        type_name, signature, compute, None, _updated_shape, NUMBERS, stateful=True, writes=writes
    )


_VARIABLE = OpType("VariableV2", "", _read, shape=lambda: None, stateful=True)
_ASSIGN = OpType(
    "Assign", "ref value", _store, shape=_updated_shape, stateful=True, writes=1, overwrites=True
)
_ASSIGN_ADD = update_type("AssignAdd", "ref value", lambda old, delta: [old + delta])
_ASSIGN_SUB = update_type("AssignSub", "ref value", lambda old, delta: [old - delta])


class Variable(Operand):
    """A value that a session keeps from one run to the next."""

    def __init__(
        self,
        initial_value: Any,
        trainable: bool | None = None,
        *,
        name: Name = None,
        dtype: Any = None,
    ) -> None:
        self.graph = graph = graph_of([initial_value])
        self.trainable = trainable is None or trainable
        with (
            graph.control_dependencies(None),
            name_scope(name, "Variable", [initial_value]) as scope,
        ):
            if callable(initial_value):
                with name_scope("Initializer"):
                    initial_value = initial_value()
            self.initial_value = convert_to_tensor(initial_value, dtype, "initial_value")
            self.dtype, self.shape = self.initial_value.dtype, self.initial_value.shape
            if not self.shape.is_fully_defined():
                raise ValueError(f"variable {scope[:-1]} needs a known shape, not {self.shape}")
            state = _VARIABLE(name=scope, dtype=self.dtype)
            state.set_shape(self.shape)
            self.op, self.name = state.op, state.name
            self.initializer = first = _ASSIGN.build(state, self.initial_value)
            # A run that holds both must set the variable before it reads it.
            self.op.position, first.position = first.position, self.op.position
            self._snapshot = identity(state, "read")
        graph.add_to_collection(GraphKeys.GLOBAL_VARIABLES, self)
        if self.trainable:
            graph.add_to_collection(GraphKeys.TRAINABLE_VARIABLES, self)

    def value(self) -> Tensor:
        """The value at the start of a run; under a control dependency on an update, its result."""
        pending, updates = list(self.graph.scope.control_inputs), []
        while pending:
            op = pending.pop()
            if op.updates[:1] == (self.op,):
                updates.append(op)
            pending += op.control_inputs if op.type == "NoOp" else []
        return max(updates, key=lambda op: op.position).outputs[0] if updates else self._snapshot

    read_value = initialized_value = value

    def eval(self, session: Session | None = None) -> Any:
        return self.op.outputs[0].eval(session=session)

    def assign(self, value: Any, *, name: Name = None) -> Tensor:
        return assign(self, value, name=name)

    def assign_add(self, delta: Any, *, name: Name = None) -> Tensor:
        return assign_add(self, delta, name=name)

    def assign_sub(self, delta: Any, *, name: Name = None) -> Tensor:
        return assign_sub(self, delta, name=name)


def reference(variable: Any) -> Tensor:
    """The tensor through which an op updates `variable`."""
    if not isinstance(variable, Operand) or variable.op.op_type is not _VARIABLE:
        raise TypeError(f"only a variable can be updated, not {variable!r:.80}")
    return variable.op.outputs[0]


def assign(ref: Any, value: Any, *, name: Name = None) -> Tensor:
    return _ASSIGN(reference(ref), value, name=name)


def assign_add(ref: Any, value: Any, *, name: Name = None) -> Tensor:
    return _ASSIGN_ADD(reference(ref), value, name=name)


def assign_sub(ref: Any, value: Any, *, name: Name = None) -> Tensor:
    return _ASSIGN_SUB(reference(ref), value, name=name)


def global_variables(scope: str | None = None) -> list[Variable]:
    return get_collection(GraphKeys.GLOBAL_VARIABLES, scope)


def trainable_variables(scope: str | None = None) -> list[Variable]:
    return get_collection(GraphKeys.TRAINABLE_VARIABLES, scope)


def variables_initializer(var_list: Iterable[Variable], name: str = "init") -> Operation:
    return group([variable.initializer for variable in var_list], name=name)


def global_variables_initializer() -> Operation:
    return variables_initializer(global_variables())
