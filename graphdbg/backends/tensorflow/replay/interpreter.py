"""Walks a run's instructions in order, and computes the tensors that were not kept.

Nothing here touches the session. Variables are copies, and an external op never runs again.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from graphdbg.backends.outcome import Replaced
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import (
    Instruction,
    OpRole,
    Schedule,
    V1Loop,
    instructions_in,
    written_by,
)
from graphdbg.backends.tensorflow.replay.containers import Source, is_container_op, run_container_op
from graphdbg.backends.tensorflow.replay.kept import KeptValues
from graphdbg.backends.tensorflow.replay.kernels import Kernels
from graphdbg.backends.tensorflow.replay.ledger import (
    DEAD,
    FAILED,
    NOT_RUN,
    UNDECIDED,
    UNINITIALIZED,
    Absent,
    Ledger,
)
from graphdbg.backends.tensorflow.tensors import to_array
from graphdbg.model.run import Missing, RunBuilder
from graphdbg.model.values import Array

MAX_ITERATIONS = 1_000_000


class _Unwind(Exception):
    """Leaves the loops and branches around an op that failed."""


class Replay:
    def __init__(
        self,
        kept: KeptValues,
        compute: bool = True,
        replaced: Replaced | None = None,
        kernels: Kernels | None = None,
        keeps_all: bool = True,
    ) -> None:
        """With `replaced`, even if empty, kept values fill only what cannot be computed."""
        self.ledger = Ledger(kept, replaced, keeps_all)
        self.failures: list[Instruction] = []
        self.redrawn: list[str] = []
        """Random ops whose real draws were not kept."""
        self._program, self._kept, self._compute = kept.plan.program, kept, compute
        self._replaced, self._afresh = replaced, replaced is not None
        self._unknown = Absent(Missing.LOST if kept.failed else Missing.NOT_KEPT)
        self._kernels = kernels or Kernels()
        self._skipped: dict[str, Absent] = {}
        self._executions = {name: iter(values) for name, values in kept.executions.items()}

    def run(self) -> "Replay":
        with private.eager_execution() if self._compute else nullcontext():
            for item in self._program.schedule:
                try:
                    self._schedule([item])
                except _Unwind:
                    for instruction in instructions_in([item]):
                        self._skip(instruction, NOT_RUN)
        if not self._kept.failed:
            self.ledger.list_untaken(self._skipped)
        return self

    def with_state(self) -> RunBuilder:
        return self.ledger.with_state(is_redrawn=bool(self.redrawn))

    def _schedule(self, schedule: Schedule, back_edges: Mapping[str, Any] | None = None) -> None:
        for item in schedule:
            if isinstance(item, V1Loop):
                self._v1_loop(item)
            elif item.type == "Merge":
                self._merge(item, back_edges or {})
            elif not (back_edges and item.type == "Enter"):
                self._instruction(item)
                self.ledger.forget_inputs_of(item)

    def _instruction(self, instruction: Instruction) -> None:
        inputs = [self.ledger.values.get(name, DEAD) for name in instruction.inputs]
        for marker in (*inputs, *map(self._skipped.get, instruction.after)):
            if isinstance(marker, Absent) and marker.stops and instruction.type != "ControlTrigger":
                return self._skip(instruction, NOT_RUN if marker is FAILED else marker)
        self._skipped.pop(instruction.name, None)
        if instruction.bodies:
            return self._with_bodies(instruction, inputs)
        new_values: Sequence[Any] = ()
        sources: list[Source] = []
        try:
            if instruction.role is OpRole.WRITE:
                outputs, new_values = self._write(instruction, inputs)
            elif self._compute and is_container_op(instruction):
                outputs, sources = self._container(instruction, inputs)
            else:
                outputs = self._outputs(instruction, inputs)
        except Exception as error:
            return self._fail(instruction, error)
        first = len(self.ledger.builder.records)
        if instruction.role is OpRole.WRITE:
            self.ledger.enter_write(instruction, outputs, new_values)
        else:
            self.ledger.enter(instruction, outputs, sources)
        return self.ledger.note_op(instruction, first) if self._compute else None

    def _fail(self, instruction: Instruction, error: Exception) -> None:
        refuses_replacement = self._replaced and isinstance(error, tf.errors.InvalidArgumentError)
        if not (self._kept.failed or refuses_replacement):
            reason = Absent(f"could not be recomputed ({type(error).__name__})")
            return self.ledger.enter(instruction, [reason] * len(instruction.outputs))
        self.failures.append(instruction)
        self.ledger.enter(instruction, [FAILED] * len(instruction.outputs))
        self._skipped[instruction.name] = NOT_RUN
        if instruction.inner:
            raise _Unwind
        return None

    def _skip(self, instruction: Instruction, marker: Absent) -> None:
        if not instruction.inner and not self._kept.failed and marker is UNDECIDED:
            return self.ledger.enter(instruction, [self._unknown] * len(instruction.outputs))
        self._skipped[instruction.name] = marker
        self.ledger.values.update(dict.fromkeys(instruction.outputs, marker))
        return None

    def _outputs(self, instruction: Instruction, inputs: list[Any]) -> list[Any]:
        unknown = [self._unknown] * len(instruction.outputs)
        if instruction.role is OpRole.VARIABLE:
            return [self.ledger.declare(instruction, self._unknown)]
        if instruction.role is OpRole.CONSTANT:
            return [self._program.constant(instruction)]
        if instruction.type == "Switch":
            return self._switch(inputs)
        if instruction.role is OpRole.ROUTE or instruction.type == "Print":
            keeps_handle = instruction.outputs[0] in self._program.variable_of
            return [inputs[0] if keeps_handle else self.ledger.read(inputs[0])]
        known = self._kept.known
        is_kept = instruction.outputs and all(name in known for name in instruction.outputs)
        if is_kept and not self._afresh and self._kept.suspects.isdisjoint(instruction.outputs):
            return unknown  # the kept values take their place
        is_external = instruction.role in (OpRole.EXTERNAL, OpRole.ELEMENT)
        is_listed = not self._executions.keys().isdisjoint(instruction.outputs)
        if is_listed and (is_external or not self._afresh):
            listed = (self._executions.get(name, iter(())) for name in instruction.outputs)
            return [next(each, self._unknown) for each in listed]
        values = list(map(self.ledger.read, inputs))
        if instruction.type in op_types.INITIALIZED_CHECKS:
            return [np.array(values[0] is not UNINITIALIZED)]
        if instruction.type == "ReadVariableOp":
            return values[:1]
        if not self._compute and instruction.role is OpRole.PURE:
            return [Absent(Missing.UNUSED)] * len(instruction.outputs)
        if not self._compute or instruction.type == "NoOp" or _any_absent(values):
            return unknown
        if instruction.role is OpRole.READ:
            return self._kernels.run_on_variables(instruction, values)[0]
        may_draw = self._kept.may_redraw if self._kept.failed else instruction.inner
        if is_external and may_draw and op_types.RANDOM.match(instruction.type):
            self.redrawn.append(instruction.name)
        elif instruction.role is not OpRole.PURE:
            return unknown
        return self._kernels.run(instruction, values)

    def _write(
        self, instruction: Instruction, inputs: list[Any]
    ) -> tuple[list[Any], Sequence[Any]]:
        values = list(map(self.ledger.read, inputs))
        outputs = [self._unknown] * len(instruction.outputs)
        if instruction.type in op_types.OVERWRITES:
            return outputs, values[1:]
        if self._compute and not _any_absent(values):
            computed, new_values = self._kernels.run_on_variables(instruction, values)
            return computed or outputs, new_values
        return outputs, [self._unknown] * len(instruction.variables)

    def _container(
        self, instruction: Instruction, inputs: list[Any]
    ) -> tuple[list[Any], list[Source]]:
        values = list(map(self.ledger.read, inputs))
        if _any_absent(values):
            return [self._unknown] * len(instruction.outputs), []
        outputs, source = run_container_op(
            instruction.op, values, list(map(self.ledger.source, instruction.inputs))
        )
        return outputs, [source]

    def _switch(self, inputs: list[Any]) -> list[Any]:
        data, condition = inputs[0], self.ledger.read(inputs[1])
        if isinstance(condition, Absent):
            return [UNDECIDED, UNDECIDED]
        return [DEAD, data] if to_array(condition) else [data, DEAD]

    def _merge(self, instruction: Instruction, back_edges: Mapping[str, Any]) -> None:
        looping = [name for name in instruction.inputs if name in back_edges]
        markers = []
        for position, name in enumerate(instruction.inputs):
            if looping and name not in looping:
                continue
            value = back_edges[name] if looping else self.ledger.values.get(name, DEAD)
            if _stops(value):
                markers.append(value)
                continue
            self._skipped.pop(instruction.name, None)
            return self.ledger.enter(
                instruction, [value, np.array(position, np.int32)], [self.ledger.source(name)]
            )
        return self._skip(instruction, next((each for each in markers if each is not DEAD), DEAD))

    def _v1_loop(self, loop: V1Loop) -> None:
        own = [item for item in loop.schedule if isinstance(item, Instruction)]
        returns = [each.outputs[0] for each in own if each.type == "NextIteration"]
        exits = [instruction for instruction in own if instruction.type == "Exit"]
        body = [item for item in loop.schedule if item not in exits]
        self.ledger.values.update(dict.fromkeys(returns, DEAD))
        back_edges: dict[str, Any] = {}
        for _ in range(MAX_ITERATIONS):
            self._schedule(body, back_edges)
            back_edges = {name: self.ledger.values[name] for name in returns}
            if all(name.rpartition(":")[0] in self._skipped for name in returns):
                break
        self._schedule(list(exits))

    def _with_bodies(self, instruction: Instruction, inputs: list[Any]) -> None:
        results: Sequence[str] | None = None
        if instruction.is_a_loop:
            results = self._loop(instruction)
        elif (key := self._branch(instruction, inputs)) is not None:
            self._schedule(instruction.bodies[key].schedule)
            results = instruction.bodies[key].results
        if results is None:
            self._skipped |= {each.name: UNDECIDED for each in instruction.inside()}
            self.ledger.variables |= dict.fromkeys(written_by([instruction]), self._unknown)
            return self.ledger.enter(instruction, [self._unknown] * len(instruction.outputs))
        outputs = [self.ledger.values[name] for name in results]
        is_a_dataset = instruction.type == "ScanDataset"  # which `describe` links to its body
        return self.ledger.enter(
            instruction, outputs, () if is_a_dataset else [*map(self.ledger.source, results)]
        )

    def _branch(self, instruction: Instruction, inputs: list[Any]) -> str | None:
        if instruction.role is OpRole.CALL:
            return ""
        if isinstance(choice := self.ledger.read(inputs[0]), Absent):
            return None
        choice = to_array(choice)
        if "then" in instruction.bodies:
            return "then" if _truth(choice) else "else"
        last = len(instruction.bodies) - 1
        return f"branch{int(choice) if 0 <= choice <= last else last}"

    def _loop(self, loop: Instruction) -> Sequence[str] | None:
        """The names of its results, or None if the replay cannot tell how long it runs."""
        ledger, carried = self.ledger, loop.carried.values()
        start = self._kept.starts.get(loop, {})
        ledger.variables |= {name: x for name, x in start.items() if name in ledger.variables}
        for number in range(MAX_ITERATIONS):
            names = [each.inputs[1 if number else 0] for each in carried]
            given = [(ledger.read(ledger.values[name]), ledger.source(name)) for name in names]
            if start and not number:
                given = [(start[each.name], None) for each in carried]
            for each, (value, source) in zip(carried, given, strict=True):
                ledger.enter(each, [value], [source])
            if (goes_on := self._goes_on(loop, number)) is None:
                return None
            if not goes_on:
                break
            self._schedule(loop.bodies["body"].schedule)
        else:
            return None
        if loop.type == "ScanDataset":
            return loop.inputs[:1]
        last = {position: each.outputs[0] for position, each in loop.carried.items()}
        return [last.get(k, name) for k, name in enumerate(loop.inputs[: len(loop.outputs)])]

    def _goes_on(self, loop: Instruction, number: int) -> bool | None:
        if loop.role is OpRole.FOLD:
            parts = next(loop.bodies["body"].instructions()).outputs
            elements = self._kept.executions.get(parts[0]) if parts else None
            return None if elements is None else number < len(elements)
        self._schedule(loop.bodies["cond"].schedule)
        answer = self.ledger.values[loop.bodies["cond"].results[0]]
        return None if isinstance(answer, Absent) else _truth(to_array(answer))


def _stops(value: Any) -> bool:
    return isinstance(value, Absent) and value.stops


def _any_absent(values: Sequence[Any]) -> bool:
    return any(isinstance(value, Absent) for value in values)


def _truth(condition: Array) -> bool:
    """TensorFlow's rule: a scalar is true by its value, anything else by having elements."""
    return bool(condition.size if condition.ndim else condition[()])
