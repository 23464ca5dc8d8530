"""Copies of a function's bodies that keep some of their values, and check others as they go."""

import itertools
import math
import weakref
from collections.abc import Collection, Iterable, Sequence, Set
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

MOST_KEPT_BYTES = 1 << 26
"""Of the batches and random numbers of one call's loops."""
_ITEM_BYTES = 1 << 12
"""Charged for each item besides its own size, since a long list is slow to add to."""
_UNKNOWN_LENGTH = 32
_SCALAR: dict[str, Any] = {"device": HOST, "dtype": tf.float32}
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
    """The fewest of those tensors that must be checked, to tell that all are finite."""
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
    """Its variables hold the values of one call at a time."""

    def __init__(
        self,
        program: Program,
        kept: Sequence[str],
        sums: Sequence[Collection[str]],
        inverted: Set[str] = frozenset(),
        capped: Set[str] = frozenset(),
        given: Sequence[str] = (),
    ) -> None:
        """Each names tensors in bodies.

        Each of `sums` is a group of tensors whose squares are added up; of the `inverted` ones,
        the false elements are counted. The `capped` ones are kept only until they have filled
        `MOST_KEPT_BYTES`. Random numbers that are `given` are not drawn.
        """
        self._program, self._inverted, self._capped, self._given = program, inverted, capped, given
        self._prefix = f"graphdbg_{next(_numbers)}"
        self._lists = {name: f"{self._prefix}_{k}" for k, name in enumerate([*kept, *given])}
        self._sums = [f"{self._prefix}_sum_{k}" for k in range(len(sums))]
        self._sums_of: dict[str, list[str]] = {}
        for variable, group in zip(self._sums, sums, strict=True):
            for name in group:
                self._sums_of.setdefault(name, []).append(variable)
        self._spent = f"{self._prefix}_spent"
        if capped:
            self._sums.append(self._spent)
        self.has_sums = bool(self._sums)
        self._functions: list[str] = []
        with tf.device(HOST):
            self._handles = {
                x: private.shared_variable(y, tf.variant) for x, y in self._lists.items()
            }
            scalars = [private.shared_variable(name, tf.float32) for name in self._sums]
        weakref.finalize(
            self, private.release, self._functions, [*self._handles.values(), *scalars]
        )

    def add_to(self, editor: Editor, schedule: Schedule) -> str:
        """Taps the outermost function, which clears the taps first. Gives the vector of sums."""
        if not (self._lists or self._sums):
            return ""
        zero, unknown = editor.constant(0, tf.float32), editor.constant(-1, tf.int32)
        handles = [editor.variable(name, tf.float32) for name in self._sums]
        clearing = [editor.add("AssignVariableOp", each, zero, **_SCALAR) for each in handles]
        for name in (each for each in self._lists if each not in self._given):
            types = {"element_dtype": self.dtype_of(name), "shape_type": tf.int32}
            empty = editor.add("EmptyTensorList", unknown, unknown, device=HOST, **types)
            clearing.append(
                self._assign(editor, editor.variable(self._lists[name], tf.variant), empty)
            )
        cleared = editor.add("NoOp", *map(after, clearing))
        last = self._tap(editor, schedule, [after(cleared)])
        done = after(editor.add("NoOp", *map(after, [cleared, *last])))
        sums = [editor.add("ReadVariableOp", each, done, **_SCALAR) for each in handles]
        return editor.add("Pack", *sums, device=HOST, T=tf.float32, N=len(sums)) if sums else ""

    def is_cut_short(self, sums: Sequence[float]) -> bool:
        return bool(self._capped) and sums[-1] > MOST_KEPT_BYTES

    def register(self, editor: Editor) -> str:
        """Returns the name of the edited copy."""
        name = f"{editor.definition.signature.name}_{self._prefix}_{len(self._functions)}"
        editor.register(name)
        self._functions.append(name)
        return name

    def dtype_of(self, name: str) -> Any:
        return tf.as_dtype(self._program.dtype_of(name))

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
        return any(name in self._lists or name in self._sums_of for name in names)

    def _tap(self, editor: Editor, schedule: Schedule, first: Sequence[str]) -> list[str]:
        """The taps wait for `first`. Returns the nodes that add to the sums."""
        probes: dict[str, list[str]] = {}
        last = []
        for instruction in (each for each in schedule if isinstance(each, Instruction)):
            for slot, name in enumerate(instruction.outputs):
                if name in self._given:
                    self._substitute(editor, instruction, name)
                    continue
                if name in self._lists:
                    self._keep(editor, editor.reference(instruction, slot), name, first)
                for variable in self._sums_of.get(name, ()):
                    probe = self._probe(editor, editor.reference(instruction, slot), name)
                    probes.setdefault(variable, []).append(probe)
            if instruction.bodies and self._has_taps(_inside(instruction)):
                last.append(self._redirect(editor, instruction, first))
        for variable, terms in probes.items():
            given = (editor.variable(variable, tf.float32), editor.total(terms), *first)
            last.append(editor.add("AssignAddVariableOp", *given, **_SCALAR))
        return last

    def _probe(self, editor: Editor, value: str, name: str) -> str:
        dtype = self.dtype_of(name)
        if name not in self._inverted:
            return editor.probe(value, dtype)
        truth = editor.add("Cast", value, SrcT=dtype, DstT=tf.bool)
        return editor.probe(editor.add("LogicalNot", truth), tf.bool)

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
        if name in self._capped:
            longer = self._within_the_cap(editor, longer, value, name)
        self._assign(editor, handle, longer)

    def _within_the_cap(self, editor: Editor, items: str, value: str, name: str) -> str:
        """The list without its new item, once the cap is reached. So no list ever has a gap."""
        dtype, spent = self.dtype_of(name), editor.variable(self._spent, tf.float32)
        if dtype == tf.variant:
            cost = editor.constant(_bytes_in_a_batch(self._program.producer(name).op), tf.float32)
        else:
            size = editor.add("Size", value, T=dtype, out_type=tf.int32)
            size = editor.add("Cast", size, SrcT=tf.int32, DstT=tf.float32)
            cost = editor.add(
                "Mul", size, editor.constant(dtype.size or 1, tf.float32), T=tf.float32
            )
        cost = editor.add("AddV2", cost, editor.constant(_ITEM_BYTES, tf.float32), T=tf.float32)
        added = editor.add("AssignAddVariableOp", spent, cost, after(items), **_SCALAR)
        so_far = editor.add("ReadVariableOp", spent, after(added), **_SCALAR)
        cap = editor.constant(MOST_KEPT_BYTES, tf.float32)
        is_over = editor.add("Greater", so_far, cap, T=tf.float32)
        excess = editor.add("Cast", is_over, SrcT=tf.bool, DstT=tf.int32)
        length = editor.add("TensorListLength", items, device=HOST)
        length = editor.add("Sub", length, excess, T=tf.int32)
        return editor.add("TensorListResize", items, length, device=HOST)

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


def _bytes_in_a_batch(op: Any) -> int:
    """An estimate, for an op that gives its batch wrapped in an optional."""
    has_shapes = "output_shapes" in op.node_def.attr
    shapes = map(tf.TensorShape, op.get_attr("output_shapes") if has_shapes else ())
    dimensions = (shape.as_list() if shape.rank is not None else [None] for shape in shapes)
    return 4 * sum(math.prod(size or _UNKNOWN_LENGTH for size in each) for each in dimensions)


def _naming_a_body(node: Any, owner: Instruction, key: str) -> tuple[Any, str]:
    """The message and the field that hold the name of one of the node's functions."""
    if owner.role is OpRole.CALL and owner.type not in CALLS:  # as the CTC loss calls its own
        return node, "op"
    if key.startswith("branch"):
        return node.attr["branches"].list.func[int(key.removeprefix("branch"))], "name"
    return node.attr["f" if owner.role is OpRole.FOLD else _ATTRIBUTES.get(key, key)].func, "name"


def _inside(owner: Instruction) -> list[Instruction]:
    return [each for body in owner.bodies.values() for each in instructions_in(body.schedule)]
