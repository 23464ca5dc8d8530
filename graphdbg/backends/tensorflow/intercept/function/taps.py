"""Copies of a function's bodies that keep some of their values, and check others as they go.

A tap writes to a *cell*: a variable of graphdbg's own, which holds a list or a sum.
"""

import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, Schedule
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.intercept.function.editing import (
    HOST,
    STATEFUL_FORMS,
    Editor,
    after,
    unique_name,
)
from graphdbg.backends.tensorflow.tensors import to_array, view_of
from graphdbg.model.ordering import grouped
from graphdbg.model.values import Array

_COMPUTED = (OpRole.PURE, OpRole.READ, OpRole.EXTERNAL, OpRole.ELEMENT)


def can_be_tapped(instruction: Instruction) -> bool:
    """XLA would compile a tap with the rest, and could then fuse differently."""
    is_an_op = instruction.role not in (OpRole.CARRIED, OpRole.CONSTANT) and not instruction.bodies
    return instruction.inner and is_an_op and not instruction.is_compiled


def computed_inside(program: Program) -> list[str]:
    """The tensors with values that the ops of bodies make."""
    ops = (each for each in program if each.role in _COMPUTED and can_be_tapped(each))
    return [name for each in ops for name in each.outputs if name not in program.opaque]


class Taps:
    """Its cells hold the values of one call at a time."""

    def __init__(
        self,
        program: Program,
        kept: Iterable[str],
        sums: Mapping[str, Collection[str]],
        inverted: Set[str] = frozenset(),
        given: Sequence[str] = (),
    ) -> None:
        """All these arguments name tensors inside bodies.

        Each execution of the `kept` ones is stored. Each of `sums` is a group whose squares are
        added up; of the `inverted` ones, the false elements are counted. Random numbers that are
        `given` are not drawn. For a variable, what is written to it is summed, and its earlier
        value is kept only if that is not finite.
        """
        self._program, self._inverted, self._given = program, inverted, given
        self.made: list[str] = []
        self._handles: dict[str, Any] = {}
        weakref.finalize(self, private.release, self.made, self._handles.values())
        self._lists = {name: self._new_cell(tf.variant) for name in [*kept, *given]}
        self.sums = {key: self._new_cell(tf.float32) for key in sums}
        self._sums_of = grouped((name, self.sums[key]) for key in sums for name in sums[key])

    def _new_cell(self, dtype: Any) -> str:
        cell = unique_name()
        with tf.device(HOST):
            self._handles[cell] = tf.raw_ops.VarHandleOp(dtype=dtype, shape=(), shared_name=cell)
        return cell

    def _read(self, cell: str) -> Any:
        return tf.raw_ops.ReadVariableOp(resource=self._handles[cell], dtype=tf.variant)

    def _dtype_of(self, name: str) -> Any:
        maker = self._program.producer(name)
        if maker.role is OpRole.VARIABLE:
            return maker.op.get_attr("dtype")
        return tf.as_dtype(self._program.dtype_of(name))

    def give(self, name: str, values: Sequence[Array]) -> None:
        """Stores values for the next call, which takes them from the end of the list."""
        stacked = tf.stack(values[::-1]) if values else tf.zeros([0], self._dtype_of(name))
        items = tf.raw_ops.TensorListFromTensor(tensor=stacked, element_shape=-1)
        tf.raw_ops.AssignVariableOp(resource=self._handles[self._lists[name]], value=items)

    def arrays(self, name: str) -> list[Any]:
        """Each execution in the last call. One that has no array's form stays a tensor."""
        items, dtype = self._read(self._lists[name]), self._dtype_of(name)
        given = {"input_handle": items, "element_shape": -1, "element_dtype": dtype}
        places = range(int(tf.raw_ops.TensorListLength(input_handle=items)))
        is_opaque = name in self._program.opaque
        if len(places) > 1 and not is_opaque:
            with suppress(tf.errors.InvalidArgumentError):  # their shapes differ
                stacked = view_of(tf.raw_ops.TensorListStack(**given))
                return [stacked[k, ...] for k in places]
        tensors = [tf.raw_ops.TensorListGetItem(index=k, **given) for k in places]
        return tensors if is_opaque else list(map(to_array, tensors))

    def add_to(self, editor: Editor, schedule: Schedule) -> str:
        """Taps the outermost function, which clears the cells first. Gives the vector of sums."""
        if not self._handles:
            return ""
        cleared = editor.add("NoOp", *map(after, self._clear_all(editor)))
        last = self._tap(editor, schedule, [after(cleared)])
        done = after(editor.add("NoOp", *map(after, [cleared, *last])))
        sums = [editor.on_cell("Read", cell, tf.float32, done) for cell in self.sums.values()]
        return editor.add("Pack", *sums, device=HOST, T=tf.float32, N=len(sums)) if sums else ""

    def _clear_all(self, editor: Editor) -> list[str]:
        sums = [
            editor.on_cell("Assign", x, tf.float32, editor.constant(0)) for x in self.sums.values()
        ]
        return [*sums, *self._clear(editor, (x for x in self._lists if x not in self._given))]

    def _clear(self, editor: Editor, names: Iterable[str]) -> list[str]:
        unknown, found = editor.constant(-1, tf.int32), []
        for name in names:
            types = {"element_dtype": self._dtype_of(name), "shape_type": tf.int32}
            empty = editor.add("EmptyTensorList", unknown, unknown, device=HOST, **types)
            found.append(editor.on_cell("Assign", self._lists[name], tf.variant, empty))
        return found

    def _tapped(self, instructions: Iterable[Instruction]) -> list[str]:
        names = (x for each in instructions for x in (*each.outputs, *_written(each).values()))
        return [name for name in names if name in self._lists or name in self._sums_of]

    def _tap(self, editor: Editor, schedule: Schedule, first: Sequence[str]) -> list[str]:
        """The taps wait for `first`. Returns the nodes that add to the sums."""
        probes: list[tuple[str, str]] = []
        last = []
        for each in (x for x in schedule if isinstance(x, Instruction)):
            for name in self._tapped([each]):
                if name in self._given:
                    self._substitute(editor, each, name)
                elif name not in each.outputs:
                    probe = self._keep_if_spoilt(editor, each, name, first)
                    probes.append((self._sums_of[name][0], probe))
                else:
                    value = editor.reference(each, each.outputs.index(name))
                    if name in self._lists:
                        self._keep(editor, value, name, first)
                    for cell in self._sums_of.get(name, ()):
                        probes.append((cell, self._probe(editor, value, name)))
            if self._tapped(each.inside()):
                last.append(self._redirect(editor, each, first))
        for cell, terms in grouped(probes).items():
            total = editor.probe_floats({}, *terms)
            last.append(editor.on_cell("AssignAdd", cell, tf.float32, total, *first))
        return last

    def _probe(self, editor: Editor, value: str, name: str) -> str:
        dtype = self._dtype_of(name)
        if name not in self._inverted:
            return editor.probe(value, dtype)
        truth = editor.add("Cast", value, SrcT=dtype, DstT=tf.bool)
        return editor.probe(editor.add("LogicalNot", truth), tf.bool)

    def _redirect(self, editor: Editor, owner: Instruction, first: Sequence[str]) -> str:
        node = editor.node_of(owner)
        for key, body in owner.bodies.items():
            if self._tapped(body.instructions()):
                # With no such attribute the op is named as the function, as in the CTC loss.
                function = op_types.functions_of(node).get(key)
                holder, field = (node, "op") if function is None else (function, "name")
                inner = Editor(private.function_definition(getattr(holder, field)), self.made)
                self._tap(inner, body.schedule, self._begin_a_body(inner, owner, key))
                if key == "cond":  # the runtime waits only for its result
                    inner.delay_results()
                setattr(holder, field, inner.register())
        has_lists = not self._lists.keys().isdisjoint(self._tapped(owner.inside()))
        if owner.role is OpRole.LOOP and has_lists:  # so that the values stay in order
            node.attr["parallel_iterations"].i = 1
        node.op = STATEFUL_FORMS.get(node.op, node.op)
        node.input.extend(first)
        editor.require(node.name)
        # A dataset's function runs only when that dataset is read.
        while "Dataset" in owner.type and owner.dtypes[:1] == ["variant"]:
            users = self._program.users_of(owner.outputs)
            if (reader := next((x for x in users if x.role is not OpRole.ELEMENT), None)) is None:
                break
            owner, node = reader, editor.node_of(reader)
            editor.require(node.name)
        return str(node.name)

    def _begin_a_body(self, editor: Editor, owner: Instruction, key: str) -> Sequence[str]:
        """Returns what the body's taps must wait for."""
        return ()

    def _keep(self, editor: Editor, value: str, name: str, first: Sequence[str]) -> None:
        cell, dtype = self._lists[name], self._dtype_of(name)
        so_far = editor.on_cell("Read", cell, tf.variant, after(value), *first)
        # A list that the cell still held would be copied whole.
        nothing = editor.add("OptionalNone", device=HOST)
        editor.on_cell("Assign", cell, tf.variant, nothing, after(so_far))
        given = (so_far, value, editor.last())
        longer = editor.add("TensorListPushBack", *given, device=HOST, element_dtype=dtype)
        editor.on_cell("Assign", cell, tf.variant, self._trimmed(editor, longer, value, name))

    def _trimmed(self, editor: Editor, items: str, value: str, name: str) -> str:
        """What is stored of a list that has just gained the value."""
        return items

    def _keep_if_spoilt(
        self, editor: Editor, write: Instruction, name: str, first: Sequence[str]
    ) -> str:
        """Holds a variable's earlier value if the write takes a fault. Gives the probe of that."""
        node = editor.node_of(write)
        given = dict(zip(node.input, (each.dtype for each in write.op.inputs), strict=False))
        probe, waits = editor.probe_floats(given), node.input[len(write.inputs) :]
        is_bad = editor.add("LogicalNot", editor.add("IsFinite", probe, T=tf.float32))
        handle = next(node.input[k] for k, each in _written(write).items() if each == name)
        with editor.when(is_bad, {handle: tf.resource}, *waits, *first) as branch:
            value = branch.add("ReadVariableOp", branch.argument(0), dtype=self._dtype_of(name))
            self._keep(branch, value, name, ())
        node.input.append(editor.last())
        return probe

    def _substitute(self, editor: Editor, draw: Instruction, name: str) -> None:
        node, cell, dtype = editor.node_of(draw), self._lists[name], self._dtype_of(name)
        items, unknown = editor.on_cell("Read", cell, tf.variant), editor.constant(-1, tf.int32)
        rest = editor.add("TensorListPopBack", items, unknown, device=HOST, element_dtype=dtype)
        editor.on_cell("Assign", cell, tf.variant, rest)
        node.op, node.input[:] = "Identity", [f"{rest.partition(':')[0]}:tensor:0"]
        node.attr.clear()
        node.attr["T"].type = dtype.as_datatype_enum


def _written(instruction: Instruction) -> dict[int, str]:
    """The tensors that stand for the variables which it updates, by input position."""
    return {k: f"{name}:0" for k, name in instruction.writes.items()}
