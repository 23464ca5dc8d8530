"""Copies of a function that keep some of their inner values, and check the rest as they go.

What is kept goes into variables that each body finds by name, so no signature changes.
"""

import itertools
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow.private import function_definition, op_definition
from graphdbg.backends.tensorflow.program import Instruction, Program, Role, instructions_in
from graphdbg.backends.tensorflow.tf2 import private

_HOST = "/device:CPU:0"
_STATEFUL_FORMS = {
    "PartitionedCall": "StatefulPartitionedCall", "StatelessWhile": "While", "StatelessIf": "If",
    "StatelessCase": "Case",
}  # fmt: skip
_ATTRIBUTES = {"": "f", "then": "then_branch", "else": "else_branch"}
_numbers = itertools.count()


class Tapped:
    """For one thread, since its variables hold the values of one call at a time."""

    def __init__(
        self, program: Program, call: Instruction, kept: Sequence[str], checked: Collection[str]
    ) -> None:
        """`kept` and `checked` name tensors inside the call."""
        self._program, self._checked = program, checked
        self._prefix = f"graphdbg_{next(_numbers)}"
        self._kept = {name: f"{self._prefix}_{k}" for k, name in enumerate(kept)}
        self._made: list[str] = []
        self.dtypes = [_dtype_of(program, name) for name in kept]
        with tf.device(_HOST):
            self.lists = [private.shared_variable(x, tf.variant) for x in self._kept.values()]
            self.flag = private.shared_variable(self._prefix, tf.float32)
        weakref.finalize(self, private.release, self._made, [*self.lists, self.flag])
        self.name = self._copy(call, "", call.op.get_attr("f").name)

    def _copy(self, owner: Instruction, key: str, name: str) -> str:
        """Returns the name of the body's copy, or its own if it needs none."""
        own = [each for each in owner.bodies[key].schedule if isinstance(each, Instruction)]
        if not any(map(self._is_tapped, instructions_in(own))):
            return name
        editor = _Editor(function_definition(name))
        probes = []
        for instruction in own:
            for tensor in instruction.outputs:
                if tensor in self._kept:
                    editor.keep(instruction, tensor, self._kept[tensor], self._program)
                if tensor in self._checked:
                    probes.append(editor.probe(instruction, tensor, self._program))
            if any(map(self._is_tapped, instructions_in([instruction]))) and instruction.bodies:
                self._redirect(instruction, editor)
        editor.add_up(probes, self._prefix)
        self._made.append(f"{name}_{self._prefix}_{len(self._made)}")
        private.register_function(editor.finished(self._made[-1]))
        return self._made[-1]

    def _is_tapped(self, instruction: Instruction) -> bool:
        return any(each in self._kept or each in self._checked for each in instruction.outputs)

    def _redirect(self, instruction: Instruction, editor: "_Editor") -> None:
        node, is_changed = editor.node_of(instruction), False
        for key in instruction.bodies:
            if key.startswith("branch"):
                function = node.attr["branches"].list.func[int(key.removeprefix("branch"))]
            else:
                is_a_fold = instruction.role is Role.FOLD
                function = node.attr["f" if is_a_fold else _ATTRIBUTES.get(key, key)].func
            name = self._copy(instruction, key, function.name)
            function.name, is_changed = name, is_changed or name != function.name
        inside = [x for body in instruction.bodies.values() for x in instructions_in(body.schedule)]
        is_kept = any(name in self._kept for each in inside for name in each.outputs)
        if instruction.role is Role.LOOP and is_kept:  # so that the values are kept in order
            node.attr["parallel_iterations"].i = 1
        if is_changed:
            node.op = _STATEFUL_FORMS.get(node.op, node.op)
            editor.require(node.name)


def can_be_tapped(instruction: Instruction) -> bool:
    """XLA would compile a tap with the rest, and could then fuse differently."""
    return (
        instruction.inner and not instruction.is_compiled and instruction.role is not Role.CARRIED
    )


def _dtype_of(program: Program, name: str) -> Any:
    return tf.as_dtype(program.producer(name).dtypes[int(name.rpartition(":")[2])])


class _Editor:
    def __init__(self, definition: Any) -> None:
        self._definition = definition
        self._nodes: Mapping[str, Any] = {each.name: each for each in definition.node_def}
        self._count = 0

    def finished(self, name: str) -> Any:
        signature = self._definition.signature
        signature.name, signature.is_stateful = name, True
        return self._definition

    def node_of(self, instruction: Instruction) -> Any:
        """An op that is named as one of the function's arguments or results has gained `_0`."""
        name = instruction.op.name
        found = (self._nodes.get(each) for each in (name, f"{name}_0", name.removesuffix("_0")))
        return next(each for each in found if each and each.op in _forms_of(instruction.op.type))

    def _reference(self, instruction: Instruction, tensor: str) -> str:
        slot = int(tensor.rpartition(":")[2])
        if instruction.role is Role.ELEMENT:
            first = len(instruction.op.get_attr("Tstate"))
            return str(self._definition.signature.input_arg[first + slot].name)
        outputs = list(_outputs_of(instruction.op))
        return f"{self.node_of(instruction).name}:{outputs[slot]}"

    def _add(self, op_type: str, *inputs: str, device: str = "", **attrs: Any) -> str:
        self._count += 1
        node = self._definition.node_def.add(
            name=f"graphdbg_{self._count}", op=op_type, input=inputs, device=device
        )
        definition = op_definition(op_type)
        for each in definition.attr:
            if each.name in attrs:
                node.attr[each.name].CopyFrom(private.attribute_value(attrs[each.name], each))
            elif each.HasField("default_value"):
                node.attr[each.name].CopyFrom(each.default_value)
        if not definition.output_arg:
            self.require(node.name)
            return ""
        return f"{node.name}:{definition.output_arg[0].name}:0"

    def require(self, name: str) -> None:
        if name not in self._definition.control_ret.values():
            self._definition.signature.control_output.append(f"graphdbg_{name}")
            self._definition.control_ret[f"graphdbg_{name}"] = name

    def _variable(self, name: str, dtype: Any) -> str:
        return self._add("VarHandleOp", device=_HOST, shared_name=name, dtype=dtype, shape=())

    def keep(self, instruction: Instruction, tensor: str, variable: str, program: Program) -> None:
        value, handle = self._reference(instruction, tensor), self._variable(variable, tf.variant)
        # After the value, so that the last iteration's write is seen.
        after = f"^{value.partition(':')[0]}"
        so_far = self._add("ReadVariableOp", handle, after, device=_HOST, dtype=tf.variant)
        dtype = _dtype_of(program, tensor)
        longer = self._add("TensorListPushBack", so_far, value, device=_HOST, element_dtype=dtype)
        self._add("AssignVariableOp", handle, longer, device=_HOST, dtype=tf.variant)

    def probe(self, instruction: Instruction, tensor: str, program: Program) -> str:
        """A float32 scalar that is not finite if the tensor is not."""
        value, dtype = self._reference(instruction, tensor), _dtype_of(program, tensor)
        if dtype.is_complex:
            value, dtype = (
                self._add("ComplexAbs", value, T=dtype, Tout=dtype.real_dtype),
                dtype.real_dtype,
            )
        if dtype != tf.float32:
            value = self._add("Cast", value, SrcT=dtype, DstT=tf.float32)
        return self._add("L2Loss", value, T=tf.float32)

    def add_up(self, probes: Sequence[str], variable: str) -> None:
        if probes:
            total = self._add("AddN", *probes, T=tf.float32, N=len(probes))
            handle = self._variable(variable, tf.float32)
            self._add("AssignAddVariableOp", handle, total, device=_HOST, dtype=tf.float32)


def _forms_of(op_type: str) -> tuple[str, ...]:
    """The graph and its definition may differ in this, and an edit may have made them differ."""
    pairs = (pair for pair in _STATEFUL_FORMS.items() if op_type in pair)
    return next(pairs, (op_type,))


def _outputs_of(op: Any) -> Iterator[str]:
    """As a function's definition names them."""
    for argument in op.op_def.output_arg:
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
        yield from (f"{argument.name}:{k}" for k in range(count))
