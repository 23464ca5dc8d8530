"""Copies of a function's bodies that keep some of their values, and check others as they go."""

import itertools
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf

from graphdbg.backends.rules.screening import screening
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.screening import removable
from graphdbg.backends.tensorflow.graph.instructions import (
    Instruction,
    OpRole,
    Schedule,
    instructions_in,
)
from graphdbg.backends.tensorflow.graph.op_types import CALLS
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.intercept.function.editing import (
    HOST,
    STATEFUL_FORMS,
    Editor,
    after,
)
from graphdbg.backends.tensorflow.private import function_definition
from graphdbg.backends.tensorflow.replay.kernels import to_array, view_of
from graphdbg.model.values import Array

_ATTRIBUTES = {"": "f", "then": "then_branch", "else": "else_branch"}
_COMPUTED = (OpRole.PURE, OpRole.READ, OpRole.EXTERNAL, OpRole.ELEMENT)
_numbers = itertools.count()


def can_be_tapped(instruction: Instruction) -> bool:
    """XLA would compile a tap with the rest, and could then fuse differently."""
    is_an_op = instruction.role not in (OpRole.CARRIED, OpRole.CONSTANT) and not instruction.bodies
    return instruction.inner and is_an_op and not instruction.is_compiled


def computed_inside(program: Program) -> list[str]:
    """The tensors with values that the ops of bodies make."""
    ops = (each for each in program if each.role in _COMPUTED and can_be_tapped(each))
    return [name for each in ops for name in each.outputs if name not in program.opaque]


def telling_inside(program: Program) -> set[str]:
    """Those of them of which one is not finite if any is."""
    visible = program.float_tensors.intersection(computed_inside(program))
    dropped = removable(program)
    pure = [x for x in program if x.role is OpRole.PURE and x.outputs and can_be_tapped(x)]

    def in_its_body(user: Instruction) -> list[str]:  # only such an op is sure to run
        return [x if program.producer(x).op.graph is user.op.graph else "" for x in user.inputs]

    ops = [
        (each.meaning, in_its_body(each), each.outputs[0])
        for each in pure
        if each not in dropped and each.op.outputs[0].shape.num_elements()  # known, and not 0
    ]
    covered = screening(ops, visible).covered
    passing = (x for x in pure if not x.meaning.op.makes_faults and covered.isdisjoint(x.inputs))
    return visible - covered - {name for each in passing for name in each.outputs}


class Taps:
    """For one thread, since its variables hold the values of one call at a time."""

    def __init__(
        self,
        program: Program,
        kept: Sequence[str],
        checked: Collection[str] = (),
        given: Sequence[str] = (),
    ) -> None:
        """Each names tensors in bodies. Random numbers that are `given` are not drawn."""
        self._program, self._checked, self._given = program, checked, given
        self._prefix = f"graphdbg_{next(_numbers)}"
        self._lists = {name: f"{self._prefix}_{k}" for k, name in enumerate([*kept, *given])}
        self._functions: list[str] = []
        with tf.device(HOST):
            self._handles = {
                x: private.shared_variable(y, tf.variant) for x, y in self._lists.items()
            }
            self._sum = private.shared_variable(self._prefix, tf.float32)
        weakref.finalize(
            self, private.release, self._functions, [*self._handles.values(), self._sum]
        )

    def add_to(self, editor: Editor, schedule: Schedule) -> str:
        """Taps the outermost function, which clears the taps first. Gives the sum of the checks."""
        if not (self._lists or self._checked):
            return editor.total([])
        handle, zero = editor.variable(self._prefix, tf.float32), editor.constant(0, tf.float32)
        clearing = [editor.add("AssignVariableOp", handle, zero, device=HOST, dtype=tf.float32)]
        unknown = editor.constant(-1, tf.int32)
        for name in (each for each in self._lists if each not in self._given):
            types = {"element_dtype": self.dtype_of(name), "shape_type": tf.int32}
            empty = editor.add("EmptyTensorList", unknown, unknown, device=HOST, **types)
            clearing.append(
                self._assign(editor, editor.variable(self._lists[name], tf.variant), empty)
            )
        cleared = editor.add("NoOp", *map(after, clearing))
        last = self._tap(editor, schedule, [after(cleared)])
        return editor.add(
            "ReadVariableOp", handle, *map(after, [cleared, *last]), device=HOST, dtype=tf.float32
        )

    def register(self, editor: Editor) -> str:
        """Returns the name of the edited copy."""
        name = f"{editor.definition.signature.name}_{self._prefix}_{len(self._functions)}"
        editor.register(name)
        self._functions.append(name)
        return name

    def dtype_of(self, name: str) -> Any:
        return tf.as_dtype(self._program.producer(name).dtypes[int(name.rpartition(":")[2])])

    def give(self, name: str, values: Sequence[Array]) -> None:
        """For the next call, which takes them from the end."""
        stacked = tf.stack(values[::-1]) if values else tf.zeros([0], self.dtype_of(name))
        items = tf.raw_ops.TensorListFromTensor(tensor=stacked, element_shape=-1)
        tf.raw_ops.AssignVariableOp(resource=self._handles[name], value=items)

    def tensors(self, name: str) -> list[Any]:
        """Each execution in the last call."""
        items, dtype = self._read(name), self.dtype_of(name)
        count = int(tf.raw_ops.TensorListLength(input_handle=items))
        get = tf.raw_ops.TensorListGetItem
        return [
            get(input_handle=items, index=k, element_shape=-1, element_dtype=dtype)
            for k in range(count)
        ]

    def arrays(self, name: str) -> list[Array]:
        """The same, far quicker where they have one shape."""
        items = self._read(name)
        if not int(tf.raw_ops.TensorListLength(input_handle=items)):
            return []  # TensorFlow would log its failure to stack them
        try:
            stacked = view_of(
                tf.raw_ops.TensorListStack(
                    input_handle=items,
                    element_shape=-1,
                    element_dtype=self.dtype_of(name),
                )
            )
        except tf.errors.InvalidArgumentError:
            return list(map(to_array, self.tensors(name)))
        return [stacked[k, ...] for k in range(len(stacked))]

    def _read(self, name: str) -> Any:
        return tf.raw_ops.ReadVariableOp(resource=self._handles[name], dtype=tf.variant)

    def _has_taps(self, instructions: Iterable[Instruction]) -> bool:
        names = (name for each in instructions for name in each.outputs)
        return any(name in self._lists or name in self._checked for name in names)

    def _tap(self, editor: Editor, schedule: Schedule, first: Sequence[str]) -> list[str]:
        """The taps wait for `first`. Returns the nodes that add to the sum of the checks."""
        probes, last = [], []
        for instruction in (each for each in schedule if isinstance(each, Instruction)):
            for slot, name in enumerate(instruction.outputs):
                if name in self._given:
                    self._substitute(editor, instruction, name)
                    continue
                if name in self._lists:
                    self._keep(editor, editor.reference(instruction, slot), name, first)
                if name in self._checked:
                    probes.append(
                        editor.probe(editor.reference(instruction, slot), self.dtype_of(name))
                    )
            if instruction.bodies and self._has_taps(_inside(instruction)):
                last.append(self._redirect(editor, instruction, first))
        if probes:
            given = (editor.variable(self._prefix, tf.float32), editor.total(probes), *first)
            last.append(editor.add("AssignAddVariableOp", *given, device=HOST, dtype=tf.float32))
        return last

    def _redirect(self, editor: Editor, owner: Instruction, first: Sequence[str]) -> str:
        node = editor.node_of(owner)
        for key, body in owner.bodies.items():
            if self._has_taps(instructions_in(body.schedule)):
                holder, field = _naming_a_body(node, owner, key)
                inner = Editor(function_definition(getattr(holder, field)))
                self._tap(inner, body.schedule, ())
                if key == "cond":  # the runtime waits only for its result
                    inner.delay_results()
                setattr(holder, field, self.register(inner))
        has_lists = any(name in self._lists for each in _inside(owner) for name in each.outputs)
        if owner.role is OpRole.LOOP and has_lists:  # so that the values stay in order
            node.attr["parallel_iterations"].i = 1
        node.op = STATEFUL_FORMS.get(node.op, node.op)
        node.input.extend(first)
        editor.require(node.name)
        # A dataset's function runs only when that dataset is read.
        for user in self._readers_of(owner)[1:]:
            node = editor.node_of(user)
            editor.require(node.name)
        return str(node.name)

    def _readers_of(self, owner: Instruction) -> list[Instruction]:
        found = [owner]
        while "Dataset" in found[-1].type and found[-1].dtypes[:1] == ["variant"]:
            users = self._program.consumers.get(found[-1].outputs[0], [])
            users = [each for each in users if each.role is not OpRole.ELEMENT]
            if not users:
                break
            found.append(users[0])
        return found

    @staticmethod
    def _assign(editor: Editor, handle: str, items: str) -> str:
        return editor.add("AssignVariableOp", handle, items, device=HOST, dtype=tf.variant)

    def _keep(self, editor: Editor, value: str, name: str, first: Sequence[str]) -> None:
        handle = editor.variable(self._lists[name], tf.variant)
        so_far = editor.add(
            "ReadVariableOp", handle, after(value), *first, device=HOST, dtype=tf.variant
        )
        dtype = self.dtype_of(name)
        longer = editor.add("TensorListPushBack", so_far, value, device=HOST, element_dtype=dtype)
        self._assign(editor, handle, longer)

    def _substitute(self, editor: Editor, draw: Instruction, name: str) -> None:
        node, dtype = editor.node_of(draw), self.dtype_of(name)
        handle = editor.variable(self._lists[name], tf.variant)
        items = editor.add("ReadVariableOp", handle, device=HOST, dtype=tf.variant)
        unknown = editor.constant(-1, tf.int32)
        rest = editor.add("TensorListPopBack", items, unknown, device=HOST, element_dtype=dtype)
        self._assign(editor, handle, rest)
        node.op = "Identity"
        node.input[:] = [f"{rest.partition(':')[0]}:tensor:0"]
        node.attr.clear()
        node.attr["T"].type = dtype.as_datatype_enum


def _naming_a_body(node: Any, owner: Instruction, key: str) -> tuple[Any, str]:
    """The message and the field that hold the name of one of the node's functions."""
    if owner.role is OpRole.CALL and owner.type not in CALLS:  # as the CTC loss calls its own
        return node, "op"
    if key.startswith("branch"):
        return node.attr["branches"].list.func[int(key.removeprefix("branch"))], "name"
    return node.attr["f" if owner.role is OpRole.FOLD else _ATTRIBUTES.get(key, key)].func, "name"


def _inside(owner: Instruction) -> list[Instruction]:
    return [each for body in owner.bodies.values() for each in instructions_in(body.schedule)]
