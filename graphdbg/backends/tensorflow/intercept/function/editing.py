"""Adds nodes to the definition of a function."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.private import op_definition

HOST = "/device:CPU:0"
STATEFUL_FORMS = {
    "PartitionedCall": "StatefulPartitionedCall", "StatelessWhile": "While", "StatelessIf": "If",
    "StatelessCase": "Case",
}  # fmt: skip


def after(reference: str) -> str:
    """The control input that waits for a node, or for the node of a tensor."""
    return f"^{reference.partition(':')[0]}"


class Editor:
    def __init__(self, definition: Any) -> None:
        self.definition = definition
        self._nodes = {each.name: each for each in definition.node_def}
        self._count = 0

    def register(self, name: str) -> None:
        signature = self.definition.signature
        signature.name, signature.is_stateful = name, True
        private.register_function(self.definition)

    def node_of(self, instruction: Instruction) -> Any:
        """An op that is named as one of the function's arguments or results has gained `_0`."""
        name, op_type = instruction.op.name, instruction.op.type
        forms = next((pair for pair in STATEFUL_FORMS.items() if op_type in pair), (op_type,))
        found = (self._nodes.get(each) for each in (name, f"{name}_0", name.removesuffix("_0")))
        return next(each for each in found if each and each.op in forms)

    def argument(self, place: int) -> str:
        return str(self.definition.signature.input_arg[place].name)

    def reference(self, instruction: Instruction, slot: int) -> str:
        if instruction.role is OpRole.ELEMENT:
            return self.argument(len(instruction.op.get_attr("Tstate")) + slot)
        return list(private.references_to(instruction.op, self.node_of(instruction).name))[slot]

    def add(self, op_type: str, *inputs: str, device: str = "", **attrs: Any) -> str:
        """Returns its first output; or its name, if it has none and is only run for its effect."""
        self._count += 1
        node = self.definition.node_def.add(
            name=f"graphdbg_{self._count}", op=op_type, input=inputs, device=device
        )
        definition = op_definition(op_type)
        for each in definition.attr:
            if each.name in attrs:
                node.attr[each.name].CopyFrom(private.attribute_value(attrs[each.name], each))
            elif each.HasField("default_value"):
                node.attr[each.name].CopyFrom(each.default_value)
        if definition.output_arg:
            return f"{node.name}:{definition.output_arg[0].name}:0"
        self.require(node.name)
        return str(node.name)

    def constant(self, value: Any, dtype: Any) -> str:
        return self.add("Const", value=tf.make_tensor_proto(value, dtype), dtype=dtype)

    def require(self, name: str) -> None:
        if name not in self.definition.control_ret.values():
            self.definition.signature.control_output.append(f"graphdbg_{name}")
            self.definition.control_ret[f"graphdbg_{name}"] = name

    def delay_results(self) -> None:
        """Until all that is required has run."""
        waits = list(map(after, self.definition.control_ret.values()))
        for each in self.definition.signature.output_arg:
            result = self.definition.ret[each.name]
            self.definition.ret[each.name] = self.add("Identity", result, *waits, T=each.type)

    def give(self, reference: str, dtype: Any) -> None:
        """As a further result."""
        outputs = self.definition.signature.output_arg
        name = f"graphdbg_result_{len(outputs)}"
        outputs.add(name=name, type=dtype.as_datatype_enum)
        self.definition.ret[name] = reference

    def variable(self, name: str, dtype: Any) -> str:
        """A scalar that is found by its name, so that no signature has to change."""
        return self.add("VarHandleOp", device=HOST, shared_name=name, dtype=dtype, shape=())

    def probe(self, value: str, dtype: Any) -> str:
        """A float32 scalar that is not finite if the tensor is not. Only a finite one is final."""
        if dtype.is_complex:
            value = self.add("ComplexAbs", value, T=dtype, Tout=dtype.real_dtype)
        if dtype.real_dtype != tf.float32:
            value = self.add("Cast", value, SrcT=dtype.real_dtype, DstT=tf.float32)
        return self.add("L2Loss", value, T=tf.float32)

    def total(self, probes: Sequence[str]) -> str:
        if not probes:
            return self.constant(0, tf.float32)
        return self.add("AddN", *probes, T=tf.float32, N=len(probes))


def calling(definition: Any) -> Editor:
    """A function that only calls this one, and has XLA compile it."""
    outer, signature = type(definition)(), definition.signature
    outer.signature.input_arg.extend(signature.input_arg)
    outer.signature.output_arg.extend(signature.output_arg)
    for place, attrs in definition.arg_attr.items():
        outer.arg_attr[place].CopyFrom(attrs)
    call = outer.node_def.add(name="call", op="StatefulPartitionedCall")
    call.input.extend(each.name for each in signature.input_arg)
    call.attr["f"].func.name, call.attr["_XlaMustCompile"].b = signature.name, True
    for key, arguments in (("Tin", signature.input_arg), ("Tout", signature.output_arg)):
        call.attr[key].list.type.extend([each.type for each in arguments])
    outer.ret.update({x.name: f"call:output:{k}" for k, x in enumerate(signature.output_arg)})
    editor = Editor(outer)
    editor.require("call")
    return editor
