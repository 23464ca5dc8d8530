"""An ONNX graph as blocks of uniquely named instructions, and as graphdbg's own graph."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import onnx

from graphdbg.backends.onnx.graph.stacks import ExporterStacks
from graphdbg.backends.onnx.ops import TRANSLATION
from graphdbg.backends.shared.names import UniqueNames
from graphdbg.model.attributes import plain
from graphdbg.model.graph import Graph, Kind, Node, Schema
from graphdbg.model.ordering import in_dependency_order

_BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}
_BATCHED_SCAN_OPSET = 8
_LITERALS = frozenset(["Constant", "ConstantOfShape"])


@dataclass
class Instruction:
    name: str
    proto: Any
    inputs: list[str]
    """Tensor names, with "" for an input that is left out."""
    reads: list[str]
    """The tensors that it takes, also those that its bodies take from outside."""
    is_a_batched_scan: bool
    bodies: list["Block"] = field(default_factory=list)

    @cached_property
    def outputs(self) -> dict[str, str]:
        """The ONNX name of each tensor that it makes."""
        return {f"{self.name}:{k}": each for k, each in enumerate(self.proto.output) if each}

    def inner_tensors(self) -> Iterator[str]:
        """The inputs, the weights and the results of the nodes in its bodies."""
        for block in (each for body in self.bodies for each in body.blocks()):
            yield from (f"{name}:0" for name in (*block.inputs.values(), *block.weights))
            yield from (tensor for each in block.instructions for tensor in each.outputs)

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (each for each in self.proto.attribute if each.name == name)
        return next(map(onnx.helper.get_attribute_value, found), default)


@dataclass(eq=False)
class Block:
    proto: Any
    inputs: dict[str, str] = field(default_factory=dict)
    """Node names, by ONNX name."""
    weights: dict[str, Any] = field(default_factory=dict)
    """Initializers, by node name."""
    instructions: list[Instruction] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    def all_instructions(self) -> Iterator[Instruction]:
        """Its instructions, and those in their bodies."""
        return (each for block in self.blocks() for each in block.instructions)

    def all_weights(self) -> dict[str, Any]:
        """Its dense weights, and those in its instructions' bodies."""
        return {k: x for block in self.blocks() for k, x in block.weights.items() if x}

    def blocks(self) -> Iterator["Block"]:
        yield self
        for instruction in self.instructions:
            for body in instruction.bodies:
                yield from body.blocks()


def _domain(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def subgraphs(node: Any) -> list[Any]:
    return [each.g for each in node.attribute if each.HasField("g")]


class Outline:
    """Renames the model's nodes in place, so that the runtime's errors use the same names."""

    def __init__(self, model: Any) -> None:
        self._versions = {_domain(each): each.version for each in model.opset_import}
        self._stacks = ExporterStacks()
        self._nodes: list[Node] = []
        self._names = UniqueNames()
        self._aliased = {name for node in model.graph.node for name in node.output}
        self.elements: dict[str, int] = {}
        """The ONNX element type of each tensor for which the model states one."""
        self.types: dict[str, Any] = {}
        self.names: dict[str, str] = {}
        """The ONNX name of each tensor."""
        self.initializers: dict[str, Any] = {}
        self.top = self._block(model.graph, "", ChainMap(), None, [])
        self.inner_tensors = {x for each in self.top.instructions for x in each.inner_tensors()}
        self.graph = Graph(self._nodes, self._stacks.sources(), TRANSLATION)
        self.feeds = {self.graph.aliases[each.name] for each in model.graph.input}
        """The tensors that can be fed, which may include weights."""

    def _aliases(self, prefix: str, names: Any) -> tuple[str, ...]:
        """Bodies may reuse a name, which then stays with its first owner."""
        aliases = tuple("" if prefix and name in self._aliased else name for name in names)
        self._aliased.update(aliases)
        return aliases

    def _block(
        self, graph: Any, prefix: str, outer: ChainMap[str, str], owner: Any, given: list[str]
    ) -> Block:
        block, visible = Block(graph), outer.new_child()
        weights = {each.name: each for each in graph.initializer}
        weights |= {each.values.name: each for each in graph.sparse_initializer}

        def declare(value: str, op_type: str, kind: Kind, inputs: tuple[str, ...] = ()) -> str:
            name = self._names.take(prefix + value.removeprefix("/" if prefix else ""))
            visible[value], self.names[f"{name}:0"] = f"{name}:0", value
            aliases = self._aliases(prefix, [value])
            self._nodes.append(Node(name, op_type, inputs, kind=kind, aliases=aliases))
            return name

        for k, value in enumerate(each.name for each in graph.input):
            if value in weights:
                continue
            if owner is None:
                block.inputs[value] = declare(value, "Input", Kind.FEED)
            else:
                first = tuple(filter(None, given[k : k + 1]))
                block.inputs[value] = declare(value, f"{owner.op_type}Input", Kind.OP, first)
        for value, tensor in weights.items():
            name = declare(value, "Initializer", Kind.CONSTANT)
            self.initializers[f"{name}:0"] = tensor
            block.weights[name] = tensor if isinstance(tensor, onnx.TensorProto) else None
            if block.weights[name]:
                self.elements[f"{name}:0"] = tensor.data_type
        for node in _in_order(list(graph.node)):
            block.instructions.append(self._instruction(node, prefix, visible))
        block.outputs = [visible.get(each.name, "") for each in graph.output]
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.name in visible and info.type.WhichOneof("value"):
                self.types.setdefault(visible[info.name], info.type)
                if element := info.type.tensor_type.elem_type:
                    self.elements[visible[info.name]] = element
        return block

    def _instruction(self, node: Any, prefix: str, visible: ChainMap[str, str]) -> Instruction:
        domain = _domain(node)
        version = self._versions.get(domain, 0)
        own = node.name or next(filter(None, node.output), node.op_type)
        name = node.name = self._names.take(prefix + own.removeprefix("/" if prefix else ""))
        operands = [visible.get(each, "") for each in node.input]
        is_batched = node.op_type == "Scan" and version == _BATCHED_SCAN_OPSET
        if is_batched:  # with its lengths last, its inputs match those of its body
            operands.append(operands.pop(0))
        reads = [visible[each] for each in _read_by(node) if each in visible]
        instruction = Instruction(name, node, operands, reads, is_batched)
        body_keys = () if domain else _BODIES.get(node.op_type, ())
        for key in body_keys:
            inner = f"{name}/" if key == "body" else f"{name}/{key.removesuffix('_branch')}/"
            body = self._block(instruction.attribute(key), inner, visible, node, instruction.inputs)
            instruction.bodies.append(body)
        visible.update({value: tensor for tensor, value in instruction.outputs.items()})
        self.names.update(instruction.outputs)
        metadata = {each.key: each.value for each in getattr(node, "metadata_props", ())}
        given = {each.name: _attribute(each) for each in node.attribute}
        attrs = _defaults(node.op_type, version, domain) | given
        if metadata.get("namespace"):
            attrs["scope"] = metadata["namespace"]
        results = [each for body in instruction.bodies for each in body.outputs]
        inputs = {k: each for k, each in enumerate(instruction.inputs + results) if each}
        self._nodes.append(
            Node(
                name,
                node.op_type,
                tuple(inputs.values()),
                kind=Kind.CONSTANT if node.op_type in _LITERALS and not domain else Kind.OP,
                attrs=attrs,
                stack=self._stacks.stack(metadata, node.doc_string),
                aliases=self._aliases(prefix, node.output),
                schema=Schema(domain, version, tuple(inputs)),
            )
        )
        return instruction


@cache
def _defaults(op_type: str, version: int, domain: str) -> dict[str, Any]:
    """The values that the op's schema gives to attributes that are left out."""
    try:
        attributes = onnx.defs.get_schema(op_type, version, domain).attributes
    except onnx.defs.SchemaError:
        return {}
    given = ((name, each.default_value) for name, each in attributes.items())
    return {name: _attribute(value) for name, value in given if value.type}


def _in_order(nodes: list[Any]) -> list[Any]:
    """ONNX Runtime loads nodes in any order."""
    makers = {name: k for k, node in enumerate(nodes) for name in node.output if name}

    def needs(k: int) -> list[int]:
        return [makers[name] for name in _read_by(nodes[k]) if name in makers]

    return [nodes[k] for k in in_dependency_order(range(len(nodes)), needs)]


def _read_by(node: Any) -> set[str]:
    """The ONNX names of its inputs, and of what its bodies take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for each in graph.node for name in each.output)
        names |= {each.name for each in graph.output}.union(*map(_read_by, graph.node)) - own
    return names


def _attribute(attribute: Any) -> Any:
    return plain(onnx.helper.get_attribute_value(attribute), _in_words)


def _in_words(value: Any) -> str:
    if isinstance(value, onnx.TensorProto):
        return f"{element_name(value.data_type)} {tuple(value.dims)}"
    if isinstance(value, onnx.GraphProto):
        return f"a graph of {len(value.node)} nodes"
    return type(value).__name__


def element_name(element_type: int) -> str:
    return str(onnx.TensorProto.DataType.Name(element_type)).lower()
