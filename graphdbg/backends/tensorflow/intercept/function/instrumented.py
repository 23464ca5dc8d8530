"""A copy of a traced function that also gives what a check and a replay need.

All of it is in the one call, since a further call costs a tenth of a small step.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, instructions_in
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.intercept.function.editing import Editor, after, calling
from graphdbg.backends.tensorflow.intercept.function.taps import Taps
from graphdbg.backends.tensorflow.private import function_definition, must_compile


class Written(NamedTuple):
    """A variable that the function writes."""

    place: int
    """Among the arguments."""
    dtype: Any
    is_used: bool
    """Whether its earlier value matters."""


class Extras(NamedTuple):
    before: dict[str, Any]
    """The earlier values. The runtime copies a variable's memory only when it is written."""
    state_size: float
    """Finite only if the written variables are."""
    inner_size: float = 0.0
    """Likewise for the checked tensors."""


class Instrumented:
    def __init__(
        self,
        program: Program,
        call: Instruction,
        written: Mapping[str, Written],
        kept: Sequence[str],
        checked: Collection[str],
    ) -> None:
        self.taps = Taps(program, kept, checked)
        self.kept, self.written = kept, written
        self._snapshot = [name for name, each in written.items() if each.is_used]
        self._size_count = 2 if checked else 1
        self.name: str | None = None
        """None if the function itself will do."""
        self.copy: Any = None
        """The object by which it is called."""
        if not (written or kept or checked):
            return
        definition, schedule = (
            function_definition(call.op.get_attr("f").name),
            call.bodies[""].schedule,
        )
        is_compiled = must_compile(call.op)
        editor = calling(definition) if is_compiled else Editor(definition)
        writers: dict[str, list[Any]] = {name: [] for name in written}
        for each in (x for x in schedule if isinstance(x, Instruction)):
            for name in _variables_written_by(each) & written.keys():
                writers[name].append(
                    editor.definition.node_def[0] if is_compiled else editor.node_of(each)
                )
        inner_size = self.taps.add_to(editor, schedule)
        sizes = [
            size
            for name, each in written.items()
            for size in self._around(editor, each, writers[name])
        ]
        editor.give(editor.total(sizes), tf.float32)
        if checked:
            editor.give(inner_size, tf.float32)
        self.name = self.taps.register(editor)

    @staticmethod
    def _around(editor: Editor, variable: Written, writers: Sequence[Any]) -> list[str]:
        """Reads the variable before its writes, and gives its probe after them."""
        handle, dtype = editor.argument(variable.place), variable.dtype
        if variable.is_used:
            before = editor.add("ReadVariableOp", handle, dtype=dtype)
            editor.give(before, dtype)
            for node in writers:
                node.input.append(after(before))
        if not (dtype.is_floating or dtype.is_complex):
            return []
        # A dataset's function runs later than its own node, so then all effects are waited for.
        is_lazy = any("Dataset" in node.op for node in writers)
        names = editor.definition.control_ret.values() if is_lazy else (x.name for x in writers)
        value = editor.add("ReadVariableOp", handle, *map(after, dict.fromkeys(names)), dtype=dtype)
        return [editor.probe(value, dtype)]

    @property
    def extra_count(self) -> int:
        return len(self._snapshot) + self._size_count if self.name else 0

    def extras(self, tensors: Sequence[Any]) -> Extras:
        if self.name is None:
            return Extras({}, 0.0)
        sizes = (each.numpy() for each in tensors[len(self._snapshot) :])
        return Extras(dict(zip(self._snapshot, tensors, strict=False)), *sizes)


def _variables_written_by(instruction: Instruction) -> set[str]:
    writes = (each for each in instructions_in([instruction]) if each.role is OpRole.WRITE)
    return {name for each in writes for name in each.variables.values()}
