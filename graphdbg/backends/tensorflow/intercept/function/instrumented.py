"""A copy of a traced function that also gives what a check and a replay need.

All of it is done within the one call, since each further call into the runtime is slow.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from types import MappingProxyType
from typing import Any, NamedTuple

import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, instructions_in
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.intercept.function.editing import Editor, after, calling
from graphdbg.backends.tensorflow.intercept.function.taps import Taps


class Written(NamedTuple):
    """A variable that the function writes."""

    place: int
    """Among the arguments."""
    dtype: Any
    is_used: bool
    """Whether its earlier value matters."""


class Probes(NamedTuple):
    """The tensors whose squares the copy adds up, which shows a NaN or an infinity in them."""

    each: Sequence[str] = ()
    """Each has a sum of its own."""
    inverted: Set[str] = frozenset()
    """Of these the false elements are counted."""
    together: Collection[str] | None = None
    """These share one sum, which is finite only if every tensor of the call is."""


class Extras(NamedTuple):
    """The copy's further results."""

    before: Mapping[str, Any]
    """The earlier values. The runtime copies a variable's memory only when it is written."""
    state_sum: float
    """Finite only if the written variables are."""
    sums: Mapping[str, float] = MappingProxyType({})
    """Of `Probes.each`."""
    sum_of_all: float = math.nan
    is_cut_short: bool = False
    """Whether a loop made more values than could be kept."""


class Instrumented:
    def __init__(
        self,
        program: Program,
        call: Instruction,
        written: Mapping[str, Written],
        kept: Sequence[str],
        probes: Probes,
        capped: Set[str],
    ) -> None:
        self.kept, self.written, self._probes = list(dict.fromkeys(kept)), written, probes
        self.keeps_all = False
        """Whether the taps hold every value, so that no replay is needed."""
        sums = [*([name] for name in probes.each), *filter(None, [probes.together])]
        self.taps = Taps(program, self.kept, sums, probes.inverted, capped=capped)
        self._snapshot = [name for name, each in written.items() if each.is_used]
        self._copy: Any = None
        self.is_a_copy = bool(written or kept or sums)
        """False if the function itself will do."""
        if not self.is_a_copy:
            return
        definition, schedule = (
            private.function_definition(call.op.get_attr("f").name),
            call.bodies[""].schedule,
        )
        is_compiled = private.must_compile(call.op)
        editor = calling(definition) if is_compiled else Editor(definition)
        writers: dict[str, list[Any]] = {name: [] for name in written}
        for each in (x for x in schedule if isinstance(x, Instruction)):
            for name in _variables_written_by(each) & written.keys():
                writers[name].append(
                    editor.definition.node_def[0] if is_compiled else editor.node_of(each)
                )
        sums_of_taps = self.taps.add_to(editor, schedule)
        of_state = [
            x for name in written for x in self._around(editor, written[name], writers[name])
        ]
        editor.give(editor.total(of_state), tf.float32)
        if self.taps.has_sums:
            editor.give(sums_of_taps, tf.float32)
        self._name = self.taps.register(editor)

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

    def call(self, function: Any, call: Callable[[Any], Sequence[Any]]) -> tuple[Any, Extras]:
        """The function's own results, and the further ones. `call` takes what is to be called."""
        if not self.is_a_copy:
            return call(function), Extras({}, 0.0, sum_of_all=self._sum_of_all(()))
        count = len(self._snapshot) + 1 + self.taps.has_sums
        self._copy = self._copy or private.renamed(function, self._name, count)
        outputs = call(self._copy)
        further = outputs[-count:]
        sums = further[-1].numpy().tolist() if self.taps.has_sums else []
        return outputs[:-count] or None, Extras(
            before=dict(zip(self._snapshot, further, strict=False)),
            state_sum=float(further[len(self._snapshot)]),
            sums=dict(zip(self._probes.each, sums, strict=False)),
            sum_of_all=self._sum_of_all(sums),
            is_cut_short=self.taps.is_cut_short(sums),
        )

    def call_for_results(self, function: Any, call: Callable[[Any], Sequence[Any]]) -> Any:
        return self.call(function, call)[0]

    def _sum_of_all(self, sums: Sequence[float]) -> float:
        if self._probes.together is None:
            return math.nan
        return sums[len(self._probes.each)] if self._probes.together else 0.0


def _variables_written_by(instruction: Instruction) -> set[str]:
    writes = (each for each in instructions_in([instruction]) if each.role is OpRole.WRITE)
    return {name for each in writes for name in each.variables.values()}
