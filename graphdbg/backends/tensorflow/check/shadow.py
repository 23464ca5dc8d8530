"""Runs a session's loops, branches and functions once more, compiled, to see inside them.

That is far quicker than a replay op by op. It works on copies of the variables and with the real
random numbers, and only where the bodies do nothing but compute.
"""

import threading
from collections.abc import Set
from typing import Any

import numpy as np
import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.screening import telling
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, instructions_in
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.intercept.function.editing import Editor
from graphdbg.backends.tensorflow.intercept.function.taps import Taps, computed_inside
from graphdbg.backends.tensorflow.replay.kept import KeptValues
from graphdbg.model.ordering import reachable
from graphdbg.model.values import Array

_WITH_EFFECTS = (OpRole.FED, OpRole.VARIABLE, OpRole.WRITE, OpRole.EXTERNAL)
_KEEP_STATE = ("Print", "Stack", "TensorArray")


def _draws(instruction: Instruction) -> bool:
    return instruction.inner and bool(op_types.DRAWS_FROM_A_SHAPE.match(instruction.type))


def _part_to_run(program: Program, known: Set[str]) -> list[Instruction]:
    """The outer ops that have bodies, with what they need and the call has not fetched.

    It is empty where the bodies must be replayed op by op.
    """

    def needs(instruction: Instruction) -> list[Instruction]:
        sources = ((name, program.producer(name)) for name in instruction.inputs)
        return [
            x for name, x in sources if x.bodies or not (name in known or x.type == "VarHandleOp")
        ]

    if any(each.frame or each.conditions or each.type == "Switch" for each in program):
        return []
    part = reachable((each for each in program if each.bodies and not each.inner), needs)
    written: set[str] = set()
    for outer in (each for each in program if not each.inner):
        for each in instructions_in(part & {outer}):
            has_effects = each.role in _WITH_EFFECTS or each.type.startswith(_KEEP_STATE)
            is_late = not written.isdisjoint(each.variables.values())
            is_overridden = not program.fed.isdisjoint(each.outputs)
            if each.is_compiled or is_late or is_overridden or (has_effects and not _draws(each)):
                return []
        written.update(outer.writes.values())
    return [each for each in program if each in part]


class Shadow:
    def __init__(self, program: Program, known: Set[str], screens: bool) -> None:
        """One that `screens` gives only a sum, which is finite if all values in the bodies are."""
        self._program, self._lock, self._name = program, threading.RLock(), ""
        self._variables: dict[str, Any] = {}
        if not (part := _part_to_run(program, known)):
            return
        own = {name for each in part for name in each.outputs}
        pairs = (pair for each in part for pair in zip(each.inputs, each.op.inputs, strict=True))
        self._inputs = {name: tensor for name, tensor in pairs if name not in own}
        self._draws = [each.outputs[0] for each in program if _draws(each)]
        inside = [name for name in computed_inside(program) if name not in self._draws]
        self._kept, summed = ([], telling(program, inside)) if screens else (inside, set())
        with private.eager_execution():
            self._taps = Taps(program, self._kept, {"all": summed}, given=self._draws)
            editor = Editor.of_ops(
                [x.op for x in part], list(self._inputs.values()), self._taps.made
            )
            editor.give(self._taps.add_to(editor, list(part)), tf.float32)
            self._name = editor.register()

    def run(self, kept: KeptValues) -> dict[str, list[Array]] | None:
        """Each execution, by tensor. None if the bodies must be replayed."""
        if not self._name:
            return None
        try:
            with self._lock, private.eager_execution():
                for name in self._draws:
                    self._taps.give(name, kept.executions[name])
                inputs = [self._input(name, x.dtype, kept) for name, x in self._inputs.items()]
                total = np.asarray(private.call_function(self._name, inputs, 1)[0])
                return {name: self._taps.arrays(name) for name in self._kept} or {"all": [total]}
        except (tf.errors.OpError, LookupError):
            self._name = ""
            return None

    def _input(self, name: str, dtype: Any, kept: KeptValues) -> Any:
        if dtype != tf.resource:
            return tf.constant(kept.known[name], dtype.base_dtype)
        value = tf.constant(kept.before[self._program.variable_of[name]])
        if name not in self._variables:
            self._variables[name] = private.scratch_variable(value)
        tf.raw_ops.AssignVariableOp(resource=self._variables[name], value=value)
        return self._variables[name]
