"""How a call uses its variables."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, written_by
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.model.ordering import reachable

FULL_CHECK_EVERY = 64
MANY_VARIABLES = 48
MOST_COPIED_BYTES = 1 << 27
"""Of the weights' earlier values. That is less than 100 MB and a tenth of TensorFlow's own size."""
_SMALL_STATE_BYTES = 1 << 18
_SMALL_SLOT_BYTES = 1 << 14
_LARGE_TABLE_BYTES = 1 << 24


class Variables:
    def __init__(self, program: Program, fetch_names: Iterable[str]) -> None:
        self._program, self._fetch_names = program, tuple(fetch_names)
        self._fetched = {program.variable_of.get(name, "") for name in self._fetch_names} - {""}
        self.declarations = {each.name: each for each in program if each.role is OpRole.VARIABLE}
        self._dtypes = {name: x.op.get_attr("dtype") for name, x in self.declarations.items()}
        self.has_references = any(each.type != "VarHandleOp" for each in self.declarations.values())
        self._write_counts = Counter(name for each in program for name in each.writes.values())
        self.written = tuple(self._write_counts)
        self.written_once = {name for name, count in self._write_counts.items() if count == 1}
        self.any_written_twice = len(self.written_once) < len(self.written)

    def are_small(self, names: Iterable[str]) -> bool:
        """Whether reading these variables on every run costs next to nothing."""
        sizes = list(map(self.bytes_of, names))
        return len(sizes) <= MANY_VARIABLES and sum(sizes) <= _SMALL_STATE_BYTES

    @cached_property
    def are_all_small(self) -> bool:
        return self.are_small(self.declarations)

    def dtype_of(self, name: str) -> Any:
        return self._dtypes[name]

    def shape_of(self, name: str) -> Any:
        return tf.TensorShape(self.declarations[name].op.get_attr("shape"))

    def bytes_of(self, name: str) -> int:
        return int((self.shape_of(name).num_elements() or 0) * self.dtype_of(name).size)

    def too_large(self, names: Sequence[str], may_go: Container[str] | None = None) -> list[str]:
        """The largest of these, or of those that `may_go`, without which a copy of them fits."""
        found, left = [], sum(map(self.bytes_of, names))
        for name in sorted(names, key=self.bytes_of, reverse=True):
            is_plain = self.dtype_of(name).is_floating or self.dtype_of(name).is_integer
            if left > MOST_COPIED_BYTES and is_plain and (may_go is None or name in may_go):
                found.append(name)
                left -= self.bytes_of(name)
        return found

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
        """The variables whose value from before the call matters to it."""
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
        return bool(written_by(each for each in self._program if each.is_a_loop))

    @cached_property
    def large_optimizer_state(self) -> set[str]:
        """Of an optimizer that is spelled out in ops: what serves only to update other variables.

        Each is written once, so its new value can be read afterwards.
        """
        program = self._program
        if self.any_written_in_a_loop:
            return set()

        def sources(each: Instruction) -> list[Instruction]:
            names = [*each.inputs, *each.body_results]
            return [program.producer(x) for x in names if x not in program.variable_of]

        gradients = [each for each in program if each.forward]
        ends = [*gradients, *(program.producer(x) for x in self._fetch_names if ":" in x)]
        needed = {name for each in reachable(ends, sources) for name in each.variables.values()}
        found = {
            name for name in self.written_once - needed if self.bytes_of(name) > _SMALL_SLOT_BYTES
        }
        return found if gradients and not self.are_small(found) else set()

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
