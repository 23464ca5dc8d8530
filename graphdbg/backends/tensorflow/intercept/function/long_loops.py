"""Bounds what is kept of a loop that takes far more batches than the call ever holds.

When half the room is used and all is still finite, the loop's lists are emptied, and its variables
and carried values are noted in their place. A replay starts there. After a fault the lists fill
the other half, and then stop growing.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, written_by
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.intercept.function.editing import HOST, Editor, after
from graphdbg.backends.tensorflow.intercept.function.taps import Taps
from graphdbg.backends.tensorflow.tensors import is_readable, to_array

MOST_KEPT_BYTES = 1 << 26
"""Of the batches and random numbers of one loop in one call."""
_ITEM_BYTES = 1 << 12
"""Charged for each item besides its own size, since a replay's time grows with their number."""
_UNKNOWN_LENGTH = 32


class CappedTaps(Taps):
    def __init__(
        self,
        program: Program,
        kept: Iterable[str],
        sums: Mapping[str, Collection[str]],
        inverted: Set[str],
        capped: Set[str],
    ) -> None:
        """The `capped` tensors count towards the room."""
        outermost = (x for x in program if x.is_a_loop and x not in program.in_loops)
        inside = ((loop, name) for loop in outermost for x in loop.inside() for name in x.outputs)
        self._spent = {name: f"{loop.name} bytes" for loop, name in inside if name in capped}
        """For each capped tensor, the key of the sum of its loop's bytes."""
        loops = [x for x in program if f"{x.name} bytes" in self._spent.values()]
        counts = [*self._spent.values(), *(each.name for each in loops)]
        super().__init__(program, kept, {**sums, **dict.fromkeys(counts, ())}, inverted)
        self._probed = [self.sums[key] for key in sums]
        self._starts = {x: self._new_cell(tf.variant) for x in loops if _can_restart(program, x)}

    def is_cut_short(self, sums: Mapping[str, float]) -> bool:
        return any(sums.get(key, 0) > MOST_KEPT_BYTES for key in self._spent.values())

    def _clear_all(self, editor: Editor) -> list[str]:
        none = editor.add("OptionalNone", device=HOST)
        starts = [editor.on_cell("Assign", x, tf.variant, none) for x in self._starts.values()]
        return [*super()._clear_all(editor), *starts]

    def _state_of(self, loop: Instruction) -> dict[str, tuple[int, Any]]:
        """By name, the place among the body's arguments and the dtype of what the loop changes."""
        found = {x.name: (k, self._dtype_of(x.outputs[0])) for k, x in loop.carried.items()}
        written, variable_of = written_by([loop]), self._program.variable_of
        for place, handle in enumerate(loop.inputs, -len(loop.inputs)):
            if (name := variable_of.get(handle, "")) in written:
                found[name] = (place, self._dtype_of(f"{name}:0"))
        return found

    def _begin_a_body(self, editor: Editor, owner: Instruction, key: str) -> Sequence[str]:
        if owner not in self._starts or key != "body":
            return ()
        state = self._state_of(owner)
        count, spent = self.sums[owner.name], self.sums[f"{owner.name} bytes"]
        given = {editor.argument(k): tf.resource if k < 0 else x for k, x in state.values()}
        so_far = editor.on_cell("Read", spent, tf.float32)
        is_due = editor.add("Greater", so_far, editor.constant(MOST_KEPT_BYTES / 2), T=tf.float32)
        with editor.when(is_due, given) as due:
            values = {}
            for place, (k, dtype) in enumerate(state.values()):
                value = due.argument(place)
                values[due.add("ReadVariableOp", value, dtype=dtype) if k < 0 else value] = dtype
            probes = [due.on_cell("Read", cell, tf.float32) for cell in self._probed]
            is_finite = due.add("IsFinite", due.probe_floats(values, *probes), T=tf.float32)
            with due.when(is_finite, values) as anew:
                noted, dtypes = (
                    map(anew.argument, range(len(values))),
                    [*values.values(), tf.float32],
                )
                iteration = anew.on_cell("Read", count, tf.float32)
                start = anew.add("OptionalFromValue", *noted, iteration, Toutput_types=dtypes)
                anew.on_cell("Assign", self._starts[owner], tf.variant, start)
                anew.on_cell("Assign", spent, tf.float32, anew.constant(0))
                self._clear(anew, self._lists.keys() & self._tapped(owner.inside()))
        done = editor.last()
        for each in owner.bodies[key].schedule:
            if isinstance(each, Instruction) and written_by([each]):
                editor.node_of(each).input.append(done)
        editor.on_cell("AssignAdd", count, tf.float32, editor.constant(1), done)
        return [done]

    def starts(self) -> dict[Instruction, tuple[int, dict[str, Any]]]:
        """Of each loop that started anew in the last call: the iteration, and the values then."""
        found = {}
        for loop, cell in self._starts.items():
            if tf.raw_ops.OptionalHasValue(optional=(start := self._read(cell))):
                dtypes = [*(dtype for _, dtype in self._state_of(loop).values()), tf.float32]
                *values, count = tf.raw_ops.OptionalGetValue(
                    optional=start, output_types=dtypes, output_shapes=[None] * len(dtypes)
                )
                arrays = (to_array(each) if is_readable(each) else each for each in values)
                found[loop] = int(count), dict(zip(self._state_of(loop), arrays, strict=True))
        return found

    def _trimmed(self, editor: Editor, items: str, value: str, name: str) -> str:
        """Drops each new item once the room is full, so that no list has a gap."""
        if name not in self._spent:
            return items
        dtype, spent = self._dtype_of(name), self.sums[self._spent[name]]
        if dtype == tf.variant:
            cost = editor.constant(_bytes_in_a_batch(self._program.producer(name).op))
        else:
            size = editor.add("Size", value, T=dtype, out_type=tf.int32)
            size = editor.add("Cast", size, SrcT=tf.int32, DstT=tf.float32)
            cost = editor.add("Mul", size, editor.constant(dtype.size or 1), T=tf.float32)
        cost = editor.add("AddV2", cost, editor.constant(_ITEM_BYTES), T=tf.float32)
        editor.on_cell("AssignAdd", spent, tf.float32, cost, after(items))
        so_far = editor.on_cell("Read", spent, tf.float32, editor.last())
        is_over = editor.add("Greater", so_far, editor.constant(MOST_KEPT_BYTES), T=tf.float32)
        excess = editor.add("Cast", is_over, SrcT=tf.bool, DstT=tf.int32)
        length = editor.add("TensorListLength", items, device=HOST)
        length = editor.add("Sub", length, excess, T=tf.int32)
        return editor.add("TensorListResize", items, length, device=HOST)


def _can_restart(program: Program, loop: Instruction) -> bool:
    """False if a fault could lie unseen in a carried list, or the condition takes values."""
    first = (x.inputs[0] for x in loop.carried.values() if x.dtypes == ["variant"])
    has_lists = any("Optional" not in program.producer(name).type for name in first)
    asking = loop.bodies["cond"].instructions() if "cond" in loop.bodies else ()
    return not has_lists and all(x.role not in (OpRole.EXTERNAL, OpRole.WRITE) for x in asking)


def _bytes_in_a_batch(op: Any) -> int:
    """An estimate, for an op that gives its batch wrapped in an optional."""
    has_shapes = "output_shapes" in op.node_def.attr
    shapes = map(tf.TensorShape, op.get_attr("output_shapes") if has_shapes else ())
    dimensions = (shape.as_list() if shape.rank is not None else [None] for shape in shapes)
    return 4 * sum(math.prod(size or _UNKNOWN_LENGTH for size in each) for each in dimensions)
