"""What to fetch and what to read beforehand, worked out once for each kind of call."""

from collections import Counter
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import tensorflow as tf

from graphdbg.backends.protocol import Mode, Request
from graphdbg.backends.shared.ordering import reachable
from graphdbg.backends.tensorflow import op_types
from graphdbg.backends.tensorflow.describe import describe
from graphdbg.backends.tensorflow.layout import Layout
from graphdbg.backends.tensorflow.program import Instruction, Program, Role
from graphdbg.model.graph import Graph, node_of
from graphdbg.model.run import EVERYTHING
from graphdbg.model.values import all_finite

FULL_CHECK_EVERY = 64
_NOT_COMPUTED = (Role.VARIABLE, Role.FED, Role.CONSTANT)
_SMALL_STATE_BYTES = 1 << 18
_SMALL_STATE_COUNT = 48
_LARGE_TABLE_BYTES = 1 << 24


@dataclass
class Watched:
    places: dict[str, int] = field(default_factory=dict)
    """Among the fetched."""
    variables: tuple[str, ...] = ()
    replayed: tuple[str, ...] = ()


@dataclass(eq=False)
class Kept:
    """How one way of capturing gets its values."""

    fetched: tuple[str, ...]
    read_before: tuple[str, ...]
    """Variables."""
    seen_in_reads: dict[str, str]
    """Variables whose value a fetched read gives at no further cost."""
    taped: tuple[Instruction, ...]
    compute: bool
    """Whether some wanted values must be recomputed."""
    floats: list[int]
    """Places in `fetched`."""
    telling: list[int]
    """Those of `floats` of which one is non-finite if any is."""
    layout: Layout | None = None
    watched: Watched = field(default_factory=Watched)
    packed: tuple[str, ...] = ()
    """Variables to copy into one buffer before the run."""


@dataclass
class StateChecks:
    """Which of the variables that a call writes are looked at, and when."""

    every: tuple[str, ...]
    main: tuple[str, ...]
    """Looked at for each run. The others wait for a full check."""
    can_defer: bool
    """They are many, and the copy that the next run needs anyway will show them."""
    lookups: tuple[Instruction, ...]
    """The reads of the large tables among the others. Made again, they show the rows updated."""
    _runs: int = 0

    def is_full_check_due(self) -> bool:
        self._runs += 1
        return not self._runs % FULL_CHECK_EVERY


class Plan:
    def __init__(self, program: Program, fetch_names: Iterable[str]) -> None:
        self.program = program
        self.fetch_names = tuple(fetch_names)
        self.has_bodies = any(instruction.inner for instruction in program)
        self.variables = {
            instruction.name: instruction
            for instruction in program
            if instruction.role is Role.VARIABLE
        }
        self.has_ref_variables = any(s.type != "VarHandleOp" for s in self.variables.values())
        writers = [instruction for instruction in program if instruction.role is Role.WRITE]
        self._write_counts = Counter(name for each in writers for name in each.variables.values())
        self.written = tuple(self._write_counts)
        self._kept: dict[object, Kept] = {}

    @cached_property
    def graph(self) -> Graph:
        return describe(self.program)

    @cached_property
    def state_is_small(self) -> bool:
        return self.is_small(self.variables)

    def is_small(self, variables: Iterable[str]) -> bool:
        """Whether reading these variables on every run costs next to nothing."""
        sizes = [self.variable_bytes(name) for name in variables]
        return len(sizes) <= _SMALL_STATE_COUNT and sum(sizes) <= _SMALL_STATE_BYTES

    @cached_property
    def checks(self) -> StateChecks:
        dtypes = {name: self.variables[name].op.get_attr("dtype") for name in self.written}
        floats = tuple(
            name for name, dtype in dtypes.items() if dtype.is_floating or dtype.is_complex
        )
        # An optimizer's own state, and large tables of which only rows are used.
        rest = set(floats) & self._variables_in_use - self._variables_to_replay
        main = floats if self.is_small(rest) else tuple(name for name in floats if name not in rest)
        alike = len({dtypes[name] for name in main}) == 1 and self._variables_in_use >= set(main)
        can_defer = alike and len(main) > _SMALL_STATE_COUNT
        lookups = tuple(
            instruction
            for instruction in self.program
            if _is_plain_lookup(instruction) and instruction.variables[0] in rest
        )
        return StateChecks(floats, main, can_defer, () if main is floats else lookups)

    def variable_bytes(self, name: str) -> int:
        op = self.variables[name].op
        count = tf.TensorShape(op.get_attr("shape")).num_elements() or 0
        return int(count * op.get_attr("dtype").size)

    @cached_property
    def constants_are_finite(self) -> bool:
        values = (
            self.program.constant(instruction)
            for instruction in self.program
            if instruction.role is Role.CONSTANT
        )
        return all_finite(value for value in values if isinstance(value, np.ndarray))

    @cached_property
    def float_tensors(self) -> set[str]:
        return {
            name
            for instruction in self.program
            for name, dtype in zip(instruction.outputs, instruction.dtypes, strict=True)
            if "float" in dtype or "complex" in dtype
        }

    def for_request(self, request: Request) -> Kept:
        if request not in self._kept:
            watched = [
                (instruction, name)
                for instruction in (self.program if request.watch else ())
                for name in instruction.outputs
                if request.watches(instruction.name, name) and name not in self.program.opaque
            ]
            variables = tuple(
                instruction.name for instruction, _ in watched if instruction.role is Role.VARIABLE
            )
            others = [
                (instruction, name)
                for instruction, name in watched
                if instruction.role not in _NOT_COMPUTED
            ]
            replayed = tuple(name for instruction, name in others if instruction.inner)
            if request.mode is not Mode.SKIP:
                kept = self._for_mode(request)
            elif replayed:
                kept = self._for_mode(Request(Mode.GUARD))
            else:
                kept = Kept((), (), {}, (), False, [], [])
            fetched = [
                name
                for instruction, name in others
                if not (
                    instruction.inner or name in self._overwritten_later or name in self.program.fed
                )
            ]
            kept.fetched = tuple(dict.fromkeys([*kept.fetched, *fetched]))
            kept.read_before = tuple(dict.fromkeys([*kept.read_before, *variables]))
            kept.watched = Watched(
                {name: kept.fetched.index(name) for name in fetched}, variables, replayed
            )
            self._kept[request] = kept
        return self._kept[request]

    def _for_mode(self, request: Request) -> Kept:
        def wanted(instruction: Instruction, slot: int) -> bool:
            if request.mode is Mode.GUARD:  # cheaper than a read of its own before the run
                is_first = instruction.outputs[slot] == self._first_reads.get(
                    instruction.variables.get(0, "")
                )
                return is_first and not self.checks.can_defer
            return request.selection.keeps(
                instruction.name, instruction.op.type, instruction.dtypes[slot]
            )

        kept = self._decide(
            wanted,
            every_variable=request.thorough or self.state_is_small,
            tape=lambda instruction: instruction.inner or request.thorough,
            lean=request.mode is Mode.SCREEN and request.selection == EVERYTHING,
            skip_unused=not request.thorough and not self.state_is_small,
        )
        if request.mode is Mode.GUARD:
            rows = dict.fromkeys(instruction.inputs[1] for instruction in self.checks.lookups)
            kept.fetched += tuple(rows.keys() - self.program.fed - set(kept.fetched))
            kept.compute = True
            if self.checks.can_defer:
                kept.packed = self.checks.main
                kept.read_before = tuple(
                    name for name in kept.read_before if name not in kept.packed
                )
        return kept

    def _decide(
        self,
        wanted: Callable[[Instruction, int], bool],
        every_variable: bool,
        tape: Callable[[Instruction], bool],
        lean: bool,
        skip_unused: bool,
    ) -> Kept:
        """`lean` leaves out what can be recomputed exactly, should the run prove of interest."""
        needed = self._variables_in_use if every_variable else self._variables_to_replay
        unrepeatable = self._unrepeatable(needed)
        at_hand: set[str] = set()
        fetched = []
        compute = self.has_bodies or any(count > 1 for count in self._write_counts.values())
        for instruction in self.program:
            for slot, name in enumerate(instruction.outputs):
                if instruction.role in (Role.FED, Role.CONSTANT) or name in self.program.fed:
                    at_hand.add(name)
                elif (
                    instruction.inner
                    or name in self.program.opaque
                    or instruction.role is Role.VARIABLE
                ):
                    continue
                elif name in self._overwritten_later:
                    compute |= instruction.role is not Role.ROUTE and wanted(instruction, slot)
                elif instruction.type == "Identity" and instruction.inputs[0] in at_hand:
                    at_hand.add(name)
                elif skip_unused and instruction in self.unused_gradients:
                    continue
                elif lean and instruction not in unrepeatable and self._is_derivable(instruction):
                    compute = True
                elif wanted(instruction, slot) or instruction in unrepeatable:
                    fetched.append(name)
                    at_hand.add(name)
        seen = {name: read for name, read in self._first_reads.items() if read in at_hand}
        taped = [
            instruction
            for instruction in self.program
            if instruction.role is Role.EXTERNAL and tape(instruction)
        ]
        floats = {name: k for k, name in enumerate(fetched) if name in self.float_tensors}
        return Kept(
            fetched=tuple(fetched),
            read_before=tuple(name for name in self.variables if name in needed - seen.keys()),
            seen_in_reads=seen,
            taped=tuple(
                instruction
                for instruction in taped
                if set(instruction.outputs) - self.program.opaque
            ),
            compute=compute,
            floats=list(floats.values()),
            telling=[floats[name] for name in self._telling(floats.keys())],
        )

    @cached_property
    def unused_gradients(self) -> set[Instruction]:
        """Gradients that are only waited for, such as a feed's. The runtime prunes them."""
        program = self.program
        asked_for = {name.partition(":")[0] for name in self.fetch_names}
        roots = [
            instruction
            for instruction in program
            if instruction.role is not Role.PURE
            or not instruction.forward
            or instruction.name in asked_for
        ]
        used = reachable(
            roots, lambda instruction: [program.by_name[node_of(n)] for n in instruction.inputs]
        )
        return {instruction for instruction in program if instruction not in used}

    def external_after(self, tensors: Set[str]) -> list[Instruction]:
        """The instructions that depend on these tensors, and whose results a replay cannot renew."""
        consumers: dict[str, list[Instruction]] = {}
        for instruction in self.program:
            results = [name for body in instruction.bodies.values() for name in body.results]
            for name in [*instruction.inputs, *results]:
                consumers.setdefault(name, []).append(instruction)

        def users(names: Iterable[str]) -> list[Instruction]:
            return [instruction for name in names for instruction in consumers.get(name, ())]

        after = reachable(users(tensors), lambda instruction: users(instruction.outputs))
        return [
            instruction
            for instruction in self.program
            if instruction in after
            and instruction.role is Role.EXTERNAL
            and not op_types.RANDOM.match(instruction.type)  # these take only a shape
            and self.float_tensors.intersection(instruction.outputs)
        ]

    def _is_derivable(self, instruction: Instruction) -> bool:
        if instruction.type == "ReadVariableOp" and instruction.variables:
            variable = instruction.variables[0]
            is_repeat = (
                self._first_reads.get(variable, instruction.outputs[0]) != instruction.outputs[0]
            )
            return is_repeat and instruction.name in self._early_reads
        return instruction.type in op_types.EXACT

    def _telling(self, fetched: Set[str]) -> list[str]:
        """The fetched tensors whose faults would not show in another one further on."""
        shown_later: set[str] = set()
        for instruction in reversed(list(self.program)):
            if (
                instruction.type not in op_types.SPREADING
                or instruction.outputs[0] in self.program.fed
            ):
                continue
            if instruction.outputs[0] in fetched or instruction.outputs[0] in shown_later:
                producers = (
                    self.program.by_name[node_of(name)].type for name in instruction.inputs
                )
                if instruction.type != "MatMul" or {"Const", "Fill", "ZerosLike"}.isdisjoint(
                    producers
                ):
                    shown_later.update(instruction.inputs)
        return [name for name in fetched if name not in shown_later]

    def _uses(self) -> Iterable[tuple[Instruction, int, str]]:
        """Each place where the value of a variable is used."""
        variable_of = self.program.variable_of
        for instruction in self.program:
            hands_on = instruction.role is Role.ROUTE and instruction.outputs[0] in variable_of
            if hands_on or instruction.bodies or instruction.role is Role.CARRIED:
                continue
            for position, name in enumerate(instruction.inputs):
                overwrites = instruction.type in op_types.OVERWRITES and position == 0
                if name in variable_of and not overwrites:
                    yield instruction, position, variable_of[name]

    @cached_property
    def _variables_in_use(self) -> set[str]:
        fetched = {self.program.variable_of.get(name, "") for name in self.fetch_names} - {""}
        checks = op_types.INITIALIZED_CHECKS
        return fetched | {
            name for instruction, _, name in self._uses() if instruction.type not in checks
        }

    @cached_property
    def _variables_to_replay(self) -> set[str]:
        """All but an optimizer's own state, and large tables of which only rows are used."""
        needed = set()
        for instruction, position, name in self._uses():
            if (
                instruction.role is Role.WRITE
                and position > 0
                and position in instruction.variables
            ):
                continue
            rows_only = any(
                word in instruction.type for word in ("Gather", "Scatter", "Sparse", "Shape")
            )
            if (
                rows_only
                and not instruction.inner
                and self.variable_bytes(name) > _LARGE_TABLE_BYTES
            ):
                continue
            needed.add(name)
        return needed & self._variables_in_use

    @cached_property
    def _early_reads(self) -> dict[str, Instruction]:
        """The reads that wait for no update of their variable."""
        reads: dict[str, Instruction] = {}
        written: set[str] = set()
        for instruction in self.program:
            if instruction.role is Role.WRITE:
                written.update(instruction.variables.values())
            elif (
                instruction.type == "ReadVariableOp"
                and instruction.variables
                and not instruction.inner
            ):
                is_early = instruction.variables[0] not in written
                if is_early and instruction.outputs[0] not in self.program.fed:
                    reads[instruction.name] = instruction
        return reads

    @cached_property
    def _first_reads(self) -> dict[str, str]:
        return {
            instruction.variables[0]: instruction.outputs[0]
            for instruction in reversed(self._early_reads.values())
        }

    @cached_property
    def _overwritten_later(self) -> set[str]:
        """Tensors that share a ref variable's memory. A fetch would show the value after it."""
        shared = set()
        variable_of = self.program.variable_of
        for instruction in self.program:
            if instruction.role is Role.VARIABLE:
                if instruction.name in self._write_counts and instruction.type != "VarHandleOp":
                    shared.add(instruction.outputs[0])
            elif instruction.role is Role.WRITE:
                if self._write_counts[instruction.variables[0]] > 1:
                    shared.update(name for name in instruction.outputs if name in variable_of)
            elif instruction.role is Role.ROUTE or instruction.type in op_types.VIEWS:
                shared.update(() if shared.isdisjoint(instruction.inputs) else instruction.outputs)
        return shared

    def _unrepeatable(self, snapshot: set[str]) -> set[Instruction]:
        """Instructions that a replay cannot recompute, given the variables in `snapshot`."""
        program = self.program
        found = {
            instruction
            for instruction in program
            if (instruction.role is Role.EXTERNAL and instruction.outputs)
            or (instruction.role is Role.READ and instruction.variables[0] not in snapshot)
        }
        consumers: dict[Instruction, list[Instruction]] = {}
        for instruction in program:
            results = [name for body in instruction.bodies.values() for name in body.results]
            for name in [*instruction.inputs, *results]:
                producer = program.by_name[node_of(name)]
                if producer.inner or name in program.opaque:  # else its value is fetched
                    consumers.setdefault(producer, []).append(instruction)
        return reachable(found, lambda instruction: consumers.get(instruction, ()))


def _is_plain_lookup(instruction: Instruction) -> bool:
    """Whether it reads rows of a variable, and with the row numbers fed would run nothing else."""
    if (
        instruction.type != "ResourceGather"
        or instruction.role is not Role.READ
        or instruction.inner
    ):
        return False
    op, handle = instruction.op, instruction.op.inputs[0].op
    waits = op.control_inputs or handle.control_inputs
    return handle.type == "VarHandleOp" and not waits and op.graph.is_feedable(op.inputs[1])
