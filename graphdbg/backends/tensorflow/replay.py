"""Walks a run's instructions in order and records each tensor: as it was kept, or else recomputed.

Nothing here touches the session. Variables are copies, and an external op never runs again.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from graphdbg.backends.protocol import Replaced
from graphdbg.backends.tensorflow import op_types, private
from graphdbg.backends.tensorflow.containers import Source, is_container_op, run_container_op
from graphdbg.backends.tensorflow.evidence import Evidence
from graphdbg.backends.tensorflow.instructions import (
    Instruction,
    Role,
    Schedule,
    V1Loop,
    instructions_in,
)
from graphdbg.backends.tensorflow.kernels import Kernels, to_array
from graphdbg.backends.tensorflow.program import Program
from graphdbg.model.run import Missing, RunBuilder
from graphdbg.model.values import Array, is_finite

MAX_ITERATIONS = 1_000_000
UNDECIDED = "its condition was not kept"


class _Absent(NamedTuple):
    reason: str
    stops: bool = False
    """Whether the ops that depend on it do not run at all."""


class _Variable(NamedTuple):
    name: str


_DEAD = _Absent(Missing.UNTAKEN, stops=True)
_UNDECIDED = _Absent(UNDECIDED, stops=True)
_FAILED = _Absent("the op failed", stops=True)
_NOT_RUN = _Absent("did not run", stops=True)
_UNINITIALIZED = _Absent(Missing.UNINITIALIZED)


class _Unwind(Exception):
    """Leaves the loops and branches around an op that failed."""


class Replay:
    def __init__(
        self,
        program: Program,
        evidence: Evidence,
        compute: bool,
        replaced: Replaced | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        """With `replaced`, even if empty, kept values fill only what cannot be computed."""
        self.unreproduced: list[str] = []
        self.builder = RunBuilder()
        self.failures: list[Instruction] = []
        self.redrawn: list[str] = []
        """Random ops whose real draws were not kept."""
        self._program = program
        self._evidence = evidence
        self._compute = compute
        self._replaced = replaced or {}
        self._afresh = replaced is not None
        self._unknown = _Absent(Missing.LOST if evidence.failed else Missing.NOT_KEPT)
        self._kernels = kernels or Kernels()
        self._values: dict[str, Any] = {}
        self._state: dict[str, Any] = {}
        self._skipped: dict[str, _Absent] = {}
        self._latest: dict[str, int] = {}
        self._tape: dict[str, Iterator[Array]] = {k: iter(v) for k, v in evidence.tape.items()}
        self._last_writes: dict[str, int] = {}

    def run(self) -> "Replay":
        with private.eager_execution() if self._compute else nullcontext():
            for item in self._program.schedule:
                try:
                    self._schedule([item])
                except _Unwind:
                    for instruction in instructions_in([item]):
                        self._skip(instruction, _NOT_RUN)
        if not self._evidence.failed:
            self._list_untaken()
        return self

    def with_state(self) -> RunBuilder:
        """The records, with the values that the variables were found with after the run."""
        for variable, order in self._last_writes.items():
            if variable in self._evidence.after:
                real, record = self._evidence.after[variable], self.builder.records[order]
                computed = self.builder.values[order]
                self._compare(record.tensor_name, computed, real)
                if self.redrawn and computed is not None and not is_finite(computed):
                    continue  # other draws spoil other elements, which would look like a new fault
                self.builder.fill(order, real)
        return self.builder

    def _list_untaken(self) -> None:
        for instruction in self._program:
            if instruction.inner:
                reason = self._skipped.get(instruction.name, _DEAD).reason
                for slot, name in enumerate(instruction.outputs):
                    if name not in self._latest:
                        self.builder.add(
                            instruction.name,
                            slot,
                            None,
                            dtype=instruction.dtypes[slot],
                            missing=reason,
                        )

    def _schedule(self, schedule: Schedule, back_edges: Mapping[str, Any] | None = None) -> None:
        for item in schedule:
            if isinstance(item, V1Loop):
                self._v1_loop(item)
            elif item.type == "Merge":
                self._merge(item, back_edges or {})
            elif not (back_edges and item.type == "Enter"):
                self._instruction(item)

    def _instruction(self, instruction: Instruction) -> None:
        inputs = [self._values.get(name, _DEAD) for name in instruction.inputs]
        for marker in (*inputs, *map(self._skipped.get, instruction.after)):
            if (
                isinstance(marker, _Absent)
                and marker.stops
                and instruction.type != "ControlTrigger"
            ):
                return self._skip(instruction, _NOT_RUN if marker is _FAILED else marker)
        self._skipped.pop(instruction.name, None)
        if instruction.bodies:
            return self._with_bodies(instruction, inputs)
        new_values: Sequence[Any] = ()
        sources: list[Source] = []
        try:
            if instruction.role is Role.WRITE:
                outputs, new_values = self._write(instruction, inputs)
            elif (
                self._compute
                and instruction.role is Role.PURE
                and is_container_op(instruction.type)
            ):
                outputs, sources = self._container(instruction, inputs)
            else:
                outputs = self._outputs(instruction, inputs)
        except Exception as error:
            return self._fail(instruction, error)
        if instruction.role is Role.WRITE:
            return self._emit_write(instruction, outputs, new_values)
        return self._emit(instruction, outputs, sources)

    def _fail(self, instruction: Instruction, error: Exception) -> None:
        refuses_replacement = self._replaced and isinstance(error, tf.errors.InvalidArgumentError)
        if not (self._evidence.failed or refuses_replacement):
            reason = _Absent(f"could not be recomputed ({type(error).__name__})")
            return self._emit(instruction, [reason] * len(instruction.outputs))
        self.failures.append(instruction)
        self._emit(instruction, [_FAILED] * len(instruction.outputs))
        self._skipped[instruction.name] = _NOT_RUN
        if instruction.inner:
            raise _Unwind
        return None

    def _skip(self, instruction: Instruction, marker: _Absent) -> None:
        if not instruction.inner and not self._evidence.failed and marker is _UNDECIDED:
            return self._emit(instruction, [self._unknown] * len(instruction.outputs))
        self._skipped[instruction.name] = marker
        self._values.update(dict.fromkeys(instruction.outputs, marker))
        return None

    def _outputs(self, instruction: Instruction, inputs: list[Any]) -> list[Any]:
        unknown = [self._unknown] * len(instruction.outputs)
        if instruction.role is Role.VARIABLE:
            return [self._declare(instruction)]
        if instruction.role is Role.CONSTANT:
            return [self._program.constant(instruction)]
        if instruction.type == "Switch":
            return self._switch(inputs)
        if instruction.role is Role.ROUTE or instruction.type == "Print":
            keeps_handle = instruction.outputs[0] in self._program.variable_of
            return [inputs[0] if keeps_handle else self._read(inputs[0])]
        known = self._evidence.known
        is_kept = instruction.outputs and all(name in known for name in instruction.outputs)
        if is_kept and not self._afresh and self._evidence.suspects.isdisjoint(instruction.outputs):
            return unknown  # the kept values take their place
        is_taped = not self._afresh and any(name in self._tape for name in instruction.outputs)
        if is_taped or instruction.role in (Role.EXTERNAL, Role.ELEMENT):
            return self._external(instruction, inputs)
        values = list(map(self._read, inputs))
        if instruction.type in op_types.INITIALIZED_CHECKS:
            return [np.array(values[0] is not _UNINITIALIZED)]
        if instruction.type == "ReadVariableOp":
            return values[:1]
        runnable = (
            self._compute
            and instruction.role in (Role.PURE, Role.READ)
            and instruction.type != "NoOp"
        )
        if not self._compute and instruction.role is Role.PURE:
            return [_Absent(Missing.UNUSED)] * len(instruction.outputs)
        if not runnable or _any_absent(values):
            return unknown
        if instruction.role is Role.READ:
            return self._kernels.run_on_variables(instruction, values)[0]
        return self._kernels.run(instruction, values)

    def _declare(self, instruction: Instruction) -> _Variable:
        if instruction.name not in self._state:
            never_set = instruction.name in self._evidence.uninitialized
            value = self._evidence.before.get(
                instruction.name, _UNINITIALIZED if never_set else self._unknown
            )
            self._state[instruction.name] = self._replaced.get(instruction.outputs[0], [value])[0]
        return _Variable(instruction.name)

    def _read(self, value: Any) -> Any:
        return self._state[value.name] if isinstance(value, _Variable) else value

    def _external(self, instruction: Instruction, inputs: list[Any]) -> list[Any]:
        if any(name in self._tape for name in instruction.outputs):
            return [
                next(self._tape.get(name, iter(())), self._unknown) for name in instruction.outputs
            ]
        values = list(map(self._read, inputs))
        may_draw = self._evidence.may_redraw if self._evidence.failed else instruction.inner
        redraw = may_draw and op_types.RANDOM.match(instruction.type)
        if redraw and self._compute and not _any_absent(values):
            self.redrawn.append(instruction.name)
            return self._kernels.run(instruction, values)
        return [self._unknown] * len(instruction.outputs)

    def _write(
        self, instruction: Instruction, inputs: list[Any]
    ) -> tuple[list[Any], Sequence[Any]]:
        values = list(map(self._read, inputs))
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
        values = list(map(self._read, inputs))
        if _any_absent(values):
            return [self._unknown] * len(instruction.outputs), []
        outputs, source = run_container_op(
            instruction.op, values, list(map(self._source, instruction.inputs))
        )
        return outputs, [source]

    def _switch(self, inputs: list[Any]) -> list[Any]:
        data, condition = inputs[0], self._read(inputs[1])
        if isinstance(condition, _Absent):
            return [_UNDECIDED, _UNDECIDED]
        return [_DEAD, data] if to_array(condition) else [data, _DEAD]

    def _merge(self, instruction: Instruction, back_edges: Mapping[str, Any]) -> None:
        looping = [name for name in instruction.inputs if name in back_edges]
        markers = []
        for position, name in enumerate(instruction.inputs):
            if looping and name not in looping:
                continue
            value = back_edges[name] if looping else self._values.get(name, _DEAD)
            if _stops(value):
                markers.append(value)
                continue
            self._skipped.pop(instruction.name, None)
            return self._emit(
                instruction, [value, np.array(position, np.int32)], [self._source(name)]
            )
        return self._skip(instruction, next((each for each in markers if each is not _DEAD), _DEAD))

    def _v1_loop(self, loop: V1Loop) -> None:
        own = [item for item in loop.schedule if isinstance(item, Instruction)]
        returns = [
            instruction.outputs[0] for instruction in own if instruction.type == "NextIteration"
        ]
        exits = [instruction for instruction in own if instruction.type == "Exit"]
        body = [item for item in loop.schedule if item not in exits]
        self._values.update(dict.fromkeys(returns, _DEAD))
        back_edges: dict[str, Any] = {}
        for _ in range(MAX_ITERATIONS):
            self._schedule(body, back_edges)
            back_edges = {name: self._values[name] for name in returns}
            if all(name.rpartition(":")[0] in self._skipped for name in returns):
                break
        self._schedule(list(exits))

    def _with_bodies(self, instruction: Instruction, inputs: list[Any]) -> None:
        results: Sequence[str] | None = None
        if instruction.role is Role.LOOP:
            results = self._v2_loop(instruction)
        elif instruction.role is Role.FOLD:
            results = self._fold(instruction)
        elif (key := self._branch(instruction, inputs)) is not None:
            self._schedule(instruction.bodies[key].schedule)
            results = instruction.bodies[key].results
        if results is None:
            for inner in instructions_in([instruction]):
                self._skipped[inner.name] = _UNDECIDED
                if inner.role is Role.WRITE:
                    self._state.update(dict.fromkeys(inner.variables.values(), self._unknown))
            del self._skipped[instruction.name]
            return self._emit(instruction, [self._unknown] * len(instruction.outputs))
        outputs = [self._values[name] for name in results]
        is_a_dataset = instruction.type == "ScanDataset"  # which `describe` links to its body
        return self._emit(
            instruction, outputs, () if is_a_dataset else [*map(self._source, results)]
        )

    def _branch(self, instruction: Instruction, inputs: list[Any]) -> str | None:
        if instruction.role is Role.CALL:
            return ""
        if isinstance(choice := self._read(inputs[0]), _Absent):
            return None
        choice = to_array(choice)
        if "then" in instruction.bodies:
            return "then" if _truth(choice) else "else"
        last = len(instruction.bodies) - 1
        return f"branch{int(choice) if 0 <= choice <= last else last}"

    def _v2_loop(self, instruction: Instruction) -> Sequence[str] | None:
        condition, body = instruction.bodies["cond"], instruction.bodies["body"]
        names = instruction.inputs
        for _ in range(MAX_ITERATIONS):
            given = [(self._read(self._values[name]), self._source(name)) for name in names]
            for position, carried in instruction.carried.items():
                self._emit(carried, [given[position][0]], [given[position][1]])
            self._schedule(condition.schedule)
            go_on = self._values[condition.results[0]]
            if isinstance(go_on, _Absent):
                return None
            if not _truth(to_array(go_on)):
                return [
                    instruction.carried[position].outputs[0]
                    if position in instruction.carried
                    else name
                    for position, name in enumerate(instruction.inputs)
                ]
            self._schedule(body.schedule)
            names = body.results
        return None

    def _fold(self, instruction: Instruction) -> Sequence[str] | None:
        body = instruction.bodies["body"]
        element = next(instructions_in(body.schedule))
        names = [each.inputs[0] for each in instruction.carried.values()]
        if not element.outputs or element.outputs[0] not in self._evidence.tape:
            return None
        for _ in self._evidence.tape[element.outputs[0]]:
            given = [(self._values[name], self._source(name)) for name in names]
            for carried, (value, source) in zip(instruction.carried.values(), given, strict=True):
                self._emit(carried, [value], [source])
            self._schedule(body.schedule)
            names = body.results[: len(names)]
        return names if instruction.type == "ReduceDataset" else instruction.inputs[:1]

    def _source(self, name: str) -> Source:
        return (name, self._latest[name]) if name in self._latest else None

    def _emit(
        self, instruction: Instruction, outputs: Sequence[Any], sources: Sequence[Source] = ()
    ) -> None:
        known, replaced = self._evidence.known, self._replaced
        for slot, (name, value) in enumerate(zip(instruction.outputs, outputs, strict=True)):
            source = sources[slot] if slot < len(sources) else None
            if instruction.role is not Role.VARIABLE:
                if name in replaced:
                    # The change may make a loop longer. Then its last value serves from there on.
                    execution = min(self._latest.get(name, -1) + 1, len(replaced[name]) - 1)
                    value, source = replaced[name][execution], None
                elif name in known and self._prefers_kept(name, value):
                    if (
                        instruction.bodies
                        or instruction.type in ("Exit", "Merge")
                        or name in self._evidence.suspects
                    ):
                        self._compare(name, self._read(value), known[name])
                    value = known[name]
            self._values[name] = value
            if value is not _DEAD and value is not _UNDECIDED:
                self._record(instruction, slot, value, source)

    def _prefers_kept(self, name: str, computed: Any) -> bool:
        if not self._afresh or name in self._program.fed:
            return True
        return isinstance(computed, _Absent) and computed is not _FAILED

    def _compare(self, name: str, computed: Any, real: Array) -> None:
        if name in self._program.opaque or isinstance(computed, _Absent) or computed is None:
            return
        if not is_finite(to_array(real)) and is_finite(to_array(computed)):
            self.unreproduced.append(name)

    def _emit_write(
        self, instruction: Instruction, outputs: list[Any], new_values: Sequence[Any]
    ) -> None:
        """Each variable's new value is shown as an output of the op, after its real ones."""
        by_reference = (
            bool(instruction.outputs) and instruction.outputs[0] in self._program.variable_of
        )
        if not by_reference:
            self._emit(instruction, outputs)
        first_slot = 0 if by_reference else len(instruction.outputs)
        pairs = zip(instruction.variables.values(), new_values, strict=True)
        for slot, (variable, value) in enumerate(pairs, first_slot):
            name = f"{instruction.name}:{slot}"
            if not self._afresh:
                value = self._evidence.known.get(name, value)
                if variable in self._evidence.only_after:
                    value = self._evidence.after.get(variable, value)
            self._state[variable] = value
            if instruction.inner or not self._evidence.failed:
                self._last_writes[variable] = len(self.builder.records)
                self._record(instruction, slot, value, variable=variable)
        if by_reference:
            self._values[instruction.outputs[0]] = _Variable(instruction.variables[0])

    def _record(
        self,
        instruction: Instruction,
        slot: int,
        value: Any,
        source: Source = None,
        variable: str | None = None,
    ) -> None:
        name = f"{instruction.name}:{slot}"
        value = _Absent(Missing.HANDLE) if name in self._program.opaque else self._read(value)
        array, dtype, missing = None, "", None
        if not isinstance(value, _Absent):
            array = to_array(value)
        elif variable or instruction.role is Role.VARIABLE:
            declaration = self._program.by_name[variable or instruction.name].op
            dtype, missing = declaration.get_attr("dtype").base_dtype.name, value.reason
        else:
            dtype, missing = instruction.dtypes[slot], value.reason
        record = self.builder.add(
            instruction.name,
            slot,
            array,
            dtype=dtype,
            missing=missing,
            source=source,
            variable=variable,
        )
        self._latest[name] = record.iteration


def _stops(value: Any) -> bool:
    return isinstance(value, _Absent) and value.stops


def _any_absent(values: Sequence[Any]) -> bool:
    return any(isinstance(value, _Absent) for value in values)


def _truth(condition: Array) -> bool:
    """As TensorFlow has it: a scalar by its value, anything else by having elements."""
    return bool(condition.size if condition.ndim else condition[()])
