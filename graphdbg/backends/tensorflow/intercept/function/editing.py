"""Adds nodes to the definition of a function."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole

HOST = "/device:CPU:0"
STATEFUL_FORMS = {
    "PartitionedCall": "StatefulPartitionedCall", "StatelessWhile": "While", "StatelessIf": "If",
    "StatelessCase": "Case",
}  # fmt: skip
_numbers = itertools.count()


def unique_name() -> str:
    return f"graphdbg_{next(_numbers)}"


def after(reference: str) -> str:
    """The control input that waits for a node, or for the node of a tensor."""
    return f"^{reference.partition(':')[0]}"


class Editor:
    """A tensor goes by its reference, which is how a function's definition spells it."""

    def __init__(self, definition: Any, made: list[str]) -> None:
        """`made` gathers the names of the functions that are registered."""
        self.definition, self.made = definition, made
        self._nodes = {each.name: each for each in definition.node_def}

    @classmethod
    def taking(cls, dtypes: Sequence[Any], made: list[str]) -> Self:
        """An editor of a new function with arguments of these types."""
        definition = private.FunctionDef()
        for dtype in map(tf.as_dtype, dtypes):
            definition.signature.input_arg.add(name=unique_name(), type=dtype.as_datatype_enum)
        return cls(definition, made)

    @classmethod
    def of_ops(cls, ops: Sequence[Any], inputs: Sequence[Any], made: list[str]) -> Self:
        """An editor of a new function with some ops of a graph, without their control inputs."""
        editor = cls.taking([each.dtype.base_dtype for each in inputs], made)
        names = {each.name: editor.argument(place) for place, each in enumerate(inputs)}
        for op in ops:
            names |= zip((x.name for x in op.outputs), _references(op, op.name), strict=True)
            node = editor._nodes[op.name] = editor.definition.node_def.add()
            node.CopyFrom(op.node_def)
            node.input[:], node.device = [names[each.name] for each in op.inputs], ""
            node.attr.pop("_class", None)
        return editor

    @classmethod
    def compiling(cls, definition: Any, made: list[str]) -> Self:
        """An editor of a new function that only calls this one, and has XLA compile it."""
        signature = definition.signature
        given, results = (
            [x.type for x in xs] for xs in (signature.input_arg, signature.output_arg)
        )
        editor = cls.taking(given, made)
        for place, attrs in definition.arg_attr.items():
            editor.definition.arg_attr[place].CopyFrom(attrs)
        arguments = map(editor.argument, range(len(given)))
        editor.add("StatefulPartitionedCall", *arguments, Tin=given, Tout=results, f=signature.name)
        call = editor.definition.node_def[0]
        call.attr["_XlaMustCompile"].b = True
        for slot, dtype in enumerate(results):
            editor.give(f"{call.name}:output:{slot}", tf.as_dtype(dtype))
        editor.require(call.name)
        return editor

    def register(self) -> str:
        """Returns the name of the edited copy."""
        signature = self.definition.signature
        signature.name, signature.is_stateful = f"{signature.name}_{unique_name()}", True
        private.register_function(self.definition)
        self.made.append(signature.name)
        return str(signature.name)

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
        return list(_references(instruction.op, self.node_of(instruction).name))[slot]

    def add(self, op_type: str, *inputs: str, device: str = "", **attrs: Any) -> str:
        """Returns its first output; or its name, if it has none and is only run for its effect."""
        nodes, definition = self.definition.node_def, private.op_definition(op_type)
        node = nodes.add(name=unique_name(), op=op_type, input=inputs, device=device)
        for each in definition.attr:
            if each.name in attrs:
                node.attr[each.name].CopyFrom(private.attribute_value(attrs[each.name], each))
            elif each.HasField("default_value"):
                node.attr[each.name].CopyFrom(each.default_value)
        if definition.output_arg:
            return f"{node.name}:{definition.output_arg[0].name}:0"
        self.require(node.name)
        return str(node.name)

    @contextmanager
    def when(self, condition: str, given: dict[str, Any], *waits: str) -> Iterator["Editor"]:
        """Gives the editor of a branch, whose arguments are `given`, by reference and dtype.

        After the block, `self.last()` waits for the branch.
        """
        dtypes = list(given.values())
        branch, nothing = self.taking(dtypes, self.made), self.taking(dtypes, self.made)
        yield branch
        names = {"then_branch": branch.register(), "else_branch": nothing.register()}
        self.add("If", condition, *given, *waits, Tcond=tf.bool, Tin=dtypes, Tout=[], **names)
        node = self.definition.node_def[-1]
        node.attr["_lower_using_switch_merge"].b = True  # so that it may span devices
        self.require(node.name)

    def last(self) -> str:
        """The control input that waits for the node that was added last."""
        return after(self.definition.node_def[-1].name)

    def constant(self, value: Any, dtype: Any = tf.float32) -> str:
        return self.add("Const", value=tf.make_tensor_proto(value, dtype), dtype=dtype)

    def require(self, name: str) -> None:
        if name not in self.definition.control_ret.values():
            self.definition.signature.control_output.append(f"graphdbg_{name}")
            self.definition.control_ret[f"graphdbg_{name}"] = name

    def delay_results(self) -> None:
        """Makes the results wait for every op that the function must run."""
        waits = list(map(after, self.definition.control_ret.values()))
        for each in self.definition.signature.output_arg:
            result = self.definition.ret[each.name]
            self.definition.ret[each.name] = self.add("Identity", result, *waits, T=each.type)

    def give(self, reference: str, dtype: Any) -> None:
        """Adds a tensor to the function's results."""
        name = unique_name()
        self.definition.signature.output_arg.add(name=name, type=dtype.as_datatype_enum)
        self.definition.ret[name] = reference

    def on_cell(self, op_type: str, cell: str, dtype: Any, *inputs: str) -> str:
        """Reads or writes a scalar that is found by its name, so that no signature changes."""
        handle = self.add("VarHandleOp", device=HOST, shared_name=cell, dtype=dtype, shape=())
        return self.add(f"{op_type}VariableOp", handle, *inputs, device=HOST, dtype=dtype)

    def probe(self, value: str, dtype: Any) -> str:
        """A float32 scalar that is not finite if the tensor is not. Only a finite one is final."""
        if dtype.is_complex:
            value = self.add("ComplexAbs", value, T=dtype, Tout=dtype.real_dtype)
        if dtype.real_dtype != tf.float32:
            value = self.add("Cast", value, SrcT=dtype.real_dtype, DstT=tf.float32)
        return self.add("L2Loss", value, T=tf.float32)

    def probe_floats(self, values: dict[str, Any], *probes: str) -> str:
        """The total of the probes, and of those of the floats among the values, by their dtypes."""
        floats = [
            (x, dtype) for x, dtype in values.items() if dtype.is_floating or dtype.is_complex
        ]
        terms = [*probes, *itertools.starmap(self.probe, floats)]
        return self.add("AddN", *terms, T=tf.float32, N=len(terms)) if terms else self.constant(0)


def _references(op: Any, node_name: str) -> Iterator[str]:
    for argument in op.op_def.output_arg:
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
        yield from (f"{node_name}:{argument.name}:{k}" for k in range(count))
