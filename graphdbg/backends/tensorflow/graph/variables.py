"""How a call uses its variables, and which of them are checked when."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import tensorflow as tf

from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, instructions_in
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.model.ordering import reachable

FULL_CHECK_EVERY = 64
_SMALL_STATE_BYTES = 1 << 18
_SMALL_STATE_COUNT = 48
_SMALL_SLOT_BYTES = 1 << 14
_LARGE_TABLE_BYTES = 1 << 24


@dataclass
class CheckSchedule:
    """When each float variable that a call writes is checked for NaN and infinity."""

    written: tuple[str, ...]
    """All of them. They are checked together once in `FULL_CHECK_EVERY` runs."""
    each_run: tuple[str, ...]
    """Those that are checked for every run: all but large optimizer state and large tables."""
    can_wait: bool
    """Whether `each_run` is best checked at the start of the next run, which must copy those
    variables anyway. That pays when they are many."""
    lookups: tuple[Instruction, ...]
    """The ops that read rows of the large tables. Running them again after the call shows the
    rows that it updated, without a copy of the table."""
    _runs: int = 0

    @property
    def leaves_some(self) -> bool:
        return len(self.each_run) < len(self.written)

    def count_run(self) -> bool:
        """Returns whether this run is due for a check of all."""
        self._runs += 1
        return not self._runs % FULL_CHECK_EVERY


class Variables:
    def __init__(self, program: Program, fetch_names: Iterable[str]) -> None:
        self._program, self._fetch_names = program, tuple(fetch_names)
        self._fetched = {program.variable_of.get(name, "") for name in self._fetch_names} - {""}
        self.declarations = {each.name: each for each in program if each.role is OpRole.VARIABLE}
        self.has_references = any(each.type != "VarHandleOp" for each in self.declarations.values())
        writers = (each for each in program if each.role is OpRole.WRITE)
        self._write_counts = Counter(name for each in writers for name in each.variables.values())
        self.written = tuple(self._write_counts)
        self.written_once = {name for name, count in self._write_counts.items() if count == 1}
        self.any_written_twice = len(self.written_once) < len(self.written)

    @cached_property
    def are_small(self) -> bool:
        return self._are_small(self.declarations)

    def _are_small(self, names: Iterable[str]) -> bool:
        """Whether reading these variables on every run costs next to nothing."""
        sizes = list(map(self.bytes_of, names))
        return len(sizes) <= _SMALL_STATE_COUNT and sum(sizes) <= _SMALL_STATE_BYTES

    def bytes_of(self, name: str) -> int:
        op = self.declarations[name].op
        count = tf.TensorShape(op.get_attr("shape")).num_elements() or 0
        return int(count * op.get_attr("dtype").size)

    @cached_property
    def schedule(self) -> CheckSchedule:
        dtypes = {name: self.declarations[name].op.get_attr("dtype") for name in self.written}
        floats = tuple(name for name, each in dtypes.items() if each.is_floating or each.is_complex)
        costly = set(floats) & self.used - self.needed_to_replay
        costly = set() if self._are_small(costly) else costly
        each_run = tuple(name for name in floats if name not in costly)
        fit_one_buffer = len({dtypes[name] for name in each_run}) == 1
        is_many = len(each_run) > _SMALL_STATE_COUNT
        lookups = (each for each in self._program if _is_plain_lookup(each))
        return CheckSchedule(
            floats,
            each_run,
            can_wait=is_many and fit_one_buffer and self.used.issuperset(each_run),
            lookups=tuple(each for each in lookups if each.variables[0] in costly),
        )

    def _uses(self) -> Iterable[tuple[Instruction, int, str]]:
        """Each op that uses the value of a variable, with the input's position and the variable."""
        variable_of = self._program.variable_of
        for each in self._program:
            hands_on = each.role is OpRole.ROUTE and each.outputs[0] in variable_of
            if hands_on or each.bodies or each.role is OpRole.CARRIED:
                continue
            for position, name in enumerate(each.inputs):
                overwrites = each.type in op_types.OVERWRITES and position == 0
                if name in variable_of and not overwrites:
                    yield each, position, variable_of[name]

    @cached_property
    def used(self) -> set[str]:
        """Those whose value from before the call matters to it."""
        checks = op_types.INITIALIZED_CHECKS
        return self._fetched | {name for user, _, name in self._uses() if user.type not in checks}

    @cached_property
    def are_reset(self) -> bool:
        """Whether the call only gives them new values, as an initializer does."""
        return bool(self.written) and not self.used

    @cached_property
    def needed_to_replay(self) -> set[str]:
        """All that are used, but an optimizer's own state and large tables that are used by row."""
        needed = set()
        for user, position, name in self._uses():
            if user.role is OpRole.WRITE and position > 0 and position in user.variables:
                continue
            by_row = any(word in user.type for word in ("Gather", "Scatter", "Sparse", "Shape"))
            if by_row and not user.inner and self.bytes_of(name) > _LARGE_TABLE_BYTES:
                continue
            needed.add(name)
        return needed & self.used

    @cached_property
    def any_written_in_a_loop(self) -> bool:
        loops = (each for each in self._program if each.role in (OpRole.LOOP, OpRole.FOLD))
        return any(each.role is OpRole.WRITE for each in instructions_in(loops))

    @cached_property
    def large_optimizer_state(self) -> set[str]:
        """Of an optimizer that is spelled out in ops: what serves only to update other variables.

        Each is written once, so its new value can be read afterwards.
        """
        program = self._program
        if self.any_written_in_a_loop:
            return set()

        def sources(each: Instruction) -> list[Instruction]:
            names = [*each.inputs, *(x for body in each.bodies.values() for x in body.results)]
            return [program.producer(x) for x in names if x not in program.variable_of]

        gradients = [each for each in program if each.forward]
        ends = [*gradients, *(program.producer(x) for x in self._fetch_names if ":" in x)]
        needed = {name for each in reachable(ends, sources) for name in each.variables.values()}
        found = {
            name for name in self.written_once - needed if self.bytes_of(name) > _SMALL_SLOT_BYTES
        }
        return found if gradients and not self._are_small(found) else set()

    @cached_property
    def _early_reads(self) -> dict[str, Instruction]:
        """The reads that wait for no update of their variable."""
        reads: dict[str, Instruction] = {}
        written: set[str] = set()
        for each in self._program:
            if each.role is OpRole.WRITE:
                written.update(each.variables.values())
            elif each.type == "ReadVariableOp" and each.variables and not each.inner:
                is_early = each.variables[0] not in written
                if is_early and each.outputs[0] not in self._program.fed:
                    reads[each.name] = each
        return reads

    @cached_property
    def first_reads(self) -> dict[str, str]:
        """For each variable, a tensor of the call that holds its value from before the call."""
        return {each.variables[0]: each.outputs[0] for each in reversed(self._early_reads.values())}

    def repeats_a_read(self, instruction: Instruction) -> bool:
        return (
            instruction.name in self._early_reads
            and self.first_reads[instruction.variables[0]] != instruction.outputs[0]
        )

    @cached_property
    def overwritten_later(self) -> set[str]:
        """Tensors that may share a ref variable's memory. A fetch would show it after the call."""
        shared = set()
        variable_of = self._program.variable_of
        for each in self._program:
            if each.role is OpRole.VARIABLE:
                if each.name in self._write_counts and each.type != "VarHandleOp":
                    shared.add(each.outputs[0])
            elif each.role is OpRole.WRITE:
                if self._write_counts[each.variables[0]] > 1:
                    shared.update(name for name in each.outputs if name in variable_of)
            elif not shared.isdisjoint(each.inputs) and (
                each.role is OpRole.ROUTE or each.type in op_types.VIEWS
            ):
                shared.update(each.outputs)
        return shared


def _is_plain_lookup(instruction: Instruction) -> bool:
    """Whether it reads rows of a variable, and with the row numbers fed would run nothing else."""
    if instruction.type != "ResourceGather" or instruction.role is not OpRole.READ:
        return False
    op, handle = instruction.op, instruction.op.inputs[0].op
    waits = op.control_inputs or handle.control_inputs or instruction.inner
    return handle.type == "VarHandleOp" and not waits and op.graph.is_feedable(op.inputs[1])
