"""What a replay holds and records. A value that was kept takes the computed one's place."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from graphdbg.backends.outcome import Replaced
from graphdbg.backends.rules.budget import BudgetedBuilder
from graphdbg.backends.rules.reconcile import Agreement, verdict
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.replay.containers import Source
from graphdbg.backends.tensorflow.replay.kept import KeptValues
from graphdbg.backends.tensorflow.tensors import to_array
from graphdbg.model.run import Missing, RunBuilder, TensorRecord
from graphdbg.model.values import Array, count_non_finite


class Absent(NamedTuple):
    """Stands for a value that the replay does not have."""

    reason: str
    stops: bool = False
    """Whether the ops that depend on it do not run at all."""


class Handle(NamedTuple):
    """Stands for a variable, whose value is looked up when it is read."""

    name: str


DEAD = Absent(Missing.UNTAKEN, stops=True)
UNDECIDED = Absent("its condition was not kept", stops=True)
FAILED = Absent("the op failed", stops=True)
NOT_RUN = Absent("did not run", stops=True)
UNINITIALIZED = Absent(Missing.UNINITIALIZED)
_HELD_ANYWAY = (OpRole.VARIABLE, OpRole.CONSTANT, OpRole.FED)


class Ledger:
    def __init__(self, kept: KeptValues, replaced: Replaced | None, keeps_all: bool) -> None:
        self.builder = BudgetedBuilder(keeps_all)
        self.verdicts: dict[str, Agreement] = {}
        """Of each tensor that has both a real value and a computed one."""
        self.values: dict[str, Any] = {}
        """Each tensor's latest value."""
        self.variables: dict[str, Any] = {}
        self._keeps_all = keeps_all
        self._afresh = replaced is not None
        self._program = kept.plan.program
        self._kept = kept
        self._replaced = replaced or {}
        self._latest: dict[str, TensorRecord] = {}
        self._last_writes: dict[str, int] = {}

    def with_state(self, is_redrawn: bool) -> RunBuilder:
        """The records, with the values that the variables were found with after the run."""
        for variable, order in self._last_writes.items():
            real, record = self._kept.after.get(variable), self.builder.records[order]
            if real is None or real is self.builder.values[order]:
                continue
            computed = self.builder.faults(order)
            if record.shape is not None:
                self.verdicts[record.tensor_name] = verdict(count_non_finite(real), computed)
            # Other draws spoil other elements, which would look like a new fault.
            if not (is_redrawn and computed):
                self.builder.fill(order, real)
        return self.builder

    def list_untaken(self, skipped: Mapping[str, Absent]) -> None:
        for each in (x for x in self._program if x.inner):
            reason = skipped.get(each.name, DEAD).reason
            for slot, name in enumerate(each.outputs):
                if name not in self._latest:
                    self.builder.add(each.name, slot, None, dtype=each.dtypes[slot], missing=reason)

    def last_values(self, names: Sequence[str]) -> dict[str, Array]:
        found = {x: self.builder.values[self._latest[x].order] for x in names if x in self._latest}
        return {name: value for name, value in found.items() if value is not None}

    def declare(self, variable: Instruction, unknown: Absent) -> Handle:
        name = variable.name
        if name not in self.variables:
            never_set = name in self._kept.uninitialized
            value = self._kept.before.get(name, UNINITIALIZED if never_set else unknown)
            self.variables[name] = self._replaced.get(variable.outputs[0], [value])[0]
        return Handle(name)

    def read(self, value: Any) -> Any:
        return self.variables[value.name] if isinstance(value, Handle) else value

    def source(self, name: str) -> Source:
        return (name, self._latest[name].iteration) if name in self._latest else None

    def enter(
        self, instruction: Instruction, outputs: Sequence[Any], sources: Sequence[Source] = ()
    ) -> None:
        known, replaced = self._kept.known, self._replaced
        for slot, (name, value) in enumerate(zip(instruction.outputs, outputs, strict=True)):
            source = sources[slot] if slot < len(sources) else None
            if instruction.role is not OpRole.VARIABLE:
                if name in replaced:
                    # The change may make a loop longer. Then its last value serves from there on.
                    execution = self._latest[name].iteration + 1 if name in self._latest else 0
                    execution = min(execution, len(replaced[name]) - 1)
                    value, source = replaced[name][execution], None
                elif name in known and self._prefers_kept(name, value):
                    leaves_a_body = instruction.bodies or instruction.type in ("Exit", "Merge")
                    if leaves_a_body or name in self._kept.suspects:
                        self._compare(name, self.read(value), known[name])
                    value = known[name]
            self.values[name] = value
            if value is not DEAD and value is not UNDECIDED:
                self._record(instruction, slot, value, source)

    def _prefers_kept(self, name: str, computed: Any) -> bool:
        if not self._afresh or name in self._program.fed:
            return True
        return isinstance(computed, Absent) and computed is not FAILED

    def _compare(self, name: str, computed: Any, real: Any) -> None:
        if not (name in self._program.opaque or isinstance(computed, Absent) or computed is None):
            counts = (count_non_finite(to_array(each)) for each in (real, computed))
            self.verdicts[name] = verdict(*counts)

    def note_op(self, instruction: Instruction, first: int) -> None:
        """Tells the budget what went into the records from `first` on."""
        given = {}
        for name in instruction.inputs:
            if record := self._latest.get(name):
                array, value = self.builder.values[record.order], self.values.get(name)
                was_dropped = array is None and record.shape is not None
                is_at_hand = isinstance(value, np.ndarray | tf.Tensor)
                given[record.order] = to_array(value) if was_dropped and is_at_hand else array
        self.builder.note_op(given, range(first, len(self.builder.records)))

    def forget_inputs_of(self, instruction: Instruction) -> None:
        """Drops the inputs that no later op takes, so that only the builder's budget holds them."""
        for name in self._program.last_uses.get(instruction, ()):
            self.values.pop(name, None)

    def enter_write(
        self, instruction: Instruction, outputs: list[Any], new_values: Sequence[Any]
    ) -> None:
        """Each variable's new value is shown as an output of the op, after its real ones."""
        by_reference = any(name in self._program.variable_of for name in instruction.outputs[:1])
        if not by_reference:
            self.enter(instruction, outputs)
        first_slot = 0 if by_reference else len(instruction.outputs)
        pairs = zip(instruction.variables.values(), new_values, strict=True)
        for slot, (variable, value) in enumerate(pairs, first_slot):
            name = f"{instruction.name}:{slot}"
            if not self._afresh:
                value = self._kept.known.get(name, value)
                if variable in self._kept.only_after:
                    value = self._kept.after.get(variable, value)
            self.variables[variable] = value
            if instruction.inner or not self._kept.failed:
                self._last_writes[variable] = len(self.builder.records)
                self._record(instruction, slot, value, variable=variable)
        if by_reference:
            self.values[instruction.outputs[0]] = Handle(instruction.variables[0])

    def _record(
        self,
        instruction: Instruction,
        slot: int,
        value: Any,
        source: Source = None,
        variable: str | None = None,
    ) -> None:
        name = f"{instruction.name}:{slot}"
        value = Absent(Missing.HANDLE) if name in self._program.opaque else self.read(value)
        array, dtype, missing = None, "", None
        if not isinstance(value, Absent):
            array = to_array(value)
        elif variable or instruction.role is OpRole.VARIABLE:
            declared = self._kept.plan.variables.dtype_of(variable or instruction.name)
            dtype, missing = declared.base_dtype.name, value.reason
        else:
            dtype, missing = instruction.dtypes[slot], value.reason
        is_wanted_and_held = self._keeps_all and name in self._kept.known
        is_new = not (source or instruction.role in _HELD_ANYWAY or is_wanted_and_held)
        about = {"dtype": dtype, "missing": missing, "source": source, "variable": variable}
        self._latest[name] = self.builder.add(instruction.name, slot, array, is_new=is_new, **about)
