"""Runs a session's loops, branches and functions once more, compiled, to see inside them.

That is far quicker than a replay op by op. It works on copies of the variables and with the real
random numbers, and only where the bodies do nothing but compute.
"""

import math
import threading
from collections.abc import Mapping, Sequence, Set
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, instructions_in
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.intercept.function.editing import Editor
from graphdbg.backends.tensorflow.intercept.function.taps import (
    Taps,
    computed_inside,
    telling_inside,
)
from graphdbg.model.ordering import reachable
from graphdbg.model.values import Array

_COMPUTING = (
    OpRole.PURE,
    OpRole.READ,
    OpRole.ROUTE,
    OpRole.CONSTANT,
    OpRole.CARRIED,
    OpRole.CALL,
    OpRole.BRANCH,
    OpRole.LOOP,
)
_KEEP_STATE = ("Print", "Stack", "TensorArray")


def _draws(instruction: Instruction) -> bool:
    return instruction.inner and bool(op_types.DRAWS_FROM_A_SHAPE.match(instruction.type))


def _part_to_run(program: Program, known: Set[str]) -> list[Instruction] | None:
    """The outer ops that have bodies, with what they need and the call has not fetched."""

    def needs(instruction: Instruction) -> list[Instruction]:
        sources = ((name, program.producer(name)) for name in instruction.inputs)
        return [
            x for name, x in sources if x.bodies or not (name in known or x.role is OpRole.VARIABLE)
        ]

    part = reachable((each for each in program if each.bodies and not each.inner), needs)
    written: set[str] = set()
    for outer in (each for each in program if not each.inner):
        for each in instructions_in(part & {outer}):
            is_repeatable = each.role in _COMPUTING and not each.type.startswith(_KEEP_STATE)
            is_early = written.isdisjoint(each.variables.values())
            if each.is_compiled or not (_draws(each) or (is_repeatable and is_early)):
                return None
        if outer.role is OpRole.WRITE:
            written.update(outer.variables.values())
    has_old_forms = any(each.frame or each.conditions or each.type == "Switch" for each in program)
    is_overridden = any(not program.fed.isdisjoint(each.outputs) for each in part)
    return (
        None
        if has_old_forms or is_overridden or not part
        else [each for each in program if each in part]
    )


class Shadow:
    """Either checks the bodies' values, or with `collects` keeps them all."""

    def __init__(self, program: Program, part: Sequence[Instruction], collects: bool) -> None:
        self._program, self._lock = program, threading.Lock()
        own = {name for each in part for name in each.outputs}
        given = {
            name: tensor
            for each in part
            for name, tensor in zip(each.inputs, each.op.inputs, strict=True)
        }
        self._inputs = {name: tensor for name, tensor in given.items() if name not in own}
        self._draws = [each.outputs[0] for each in program if _draws(each)]
        self._kept = (
            [x for x in computed_inside(program) if x not in self._draws] if collects else []
        )
        sums = [() if collects else telling_inside(program)]
        self._taps = Taps(program, self._kept, sums, given=self._draws)
        editor = Editor(private.definition_of([x.op for x in part], list(self._inputs.values())))
        editor.give(self._taps.add_to(editor, list(part)), tf.float32)
        self._name = self._taps.register(editor).encode()
        self._variables: dict[str, Any] = {}

    def all_finite(
        self,
        known: Mapping[str, Array],
        state: Mapping[str, Array],
        draws: Mapping[str, list[Array]],
    ) -> bool:
        with self._lock, private.eager_execution():
            return math.isfinite(self._run(known, state, draws))

    def values(
        self,
        known: Mapping[str, Array],
        state: Mapping[str, Array],
        draws: Mapping[str, list[Array]],
    ) -> dict[str, list[Array]]:
        with self._lock, private.eager_execution():
            self._run(known, state, draws)
            return {name: self._taps.arrays(name) for name in self._kept}

    def _run(
        self,
        known: Mapping[str, Array],
        state: Mapping[str, Array],
        draws: Mapping[str, list[Array]],
    ) -> float:
        for name in self._draws:
            self._taps.give(name, draws[name])
        inputs = []
        for name, tensor in self._inputs.items():
            if tensor.dtype == tf.resource:
                inputs.append(self._copy_of(self._program.variable_of[name], state))
            else:
                inputs.append(tf.constant(known[name], tensor.dtype.base_dtype))
        return float(private.call_function(self._name, inputs, 1)[0].numpy()[0])

    def _copy_of(self, name: str, state: Mapping[str, Array]) -> Any:
        value = tf.constant(state[name])
        if name not in self._variables:
            self._variables[name] = private.scratch_variable(value)
        tf.raw_ops.AssignVariableOp(resource=self._variables[name], value=value)
        return self._variables[name]


def shadow_of(program: Program, known: Set[str], collects: bool) -> Shadow | None:
    """None where the bodies must be replayed op by op."""
    part = _part_to_run(program, known)
    if part is None or any(
        each.type != "VarHandleOp"
        for each in program
        if each.role is OpRole.VARIABLE and _feeds(each, part)
    ):
        return None
    with private.eager_execution():
        return Shadow(program, part, collects)


def _feeds(variable: Instruction, part: Sequence[Instruction]) -> bool:
    return any(variable.outputs[0] in each.inputs for each in part)
