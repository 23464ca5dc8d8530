"""Looks at the tensors in which a fault could hide from a call's results.

A session gives only its declared outputs. So unless those tensors are feeds, each call is made once
more, on a session that has only the nodes that lead to them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.outline import Block, element_name
from graphdbg.backends.onnx.replay.exposed import ExposedSession
from graphdbg.backends.onnx.replay.options import CallOptions, entries_only
from graphdbg.backends.onnx.replay.rewrite import Exposure
from graphdbg.backends.onnx.values import arrays_in, readable
from graphdbg.backends.outcome import Role, Suspect
from graphdbg.backends.rules.hidden_nans import (
    Element,
    GraphOp,
    Hidden,
    Lookout,
    element_of_dtype,
    lookouts,
)
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Kind, Node, node_of
from graphdbg.model.values import count_non_finite, is_finite

_LARGEST_LITERAL = 4096  # elements; a larger constant is taken for a weight, and is not read


class Lookouts:
    def __init__(self, session: Any, model: Model, found: Sequence[Lookout[str]]) -> None:
        self._found = found
        self._types = {each.name: each.type for each in session.get_inputs()}
        wanted = {each.tensor for each in found}
        inputs = model.outline.top.inputs.items()
        self._fed = {f"{node}:0": name for name, node in inputs if f"{node}:0" in wanted}
        nodes = {tensor: model.outline.graph.node(tensor) for tensor in wanted}
        weights = {x: y.name for x, y in nodes.items() if y.op_type == "Initializer"}
        # A weight never changes, so it is kept only if it holds a fault.
        arrays = {tensor: model.weights.get(name) for tensor, name in weights.items()}
        self._bad_weights = {
            x: [y] for x, y in arrays.items() if y is not None and not is_finite(y)
        }
        self._exposed = None
        self._unseen: list[str] = []
        if inner := frozenset(wanted - self._fed.keys() - weights.keys()):
            level = session.get_session_options().graph_optimization_level
            self._exposed = ExposedSession(session, model, Exposure(only=inner), level)
            self._unseen = sorted(
                {x.node for x in found if x.tensor in inner - self._exposed.tensors}
            )

    def raise_once_if_incomplete(self) -> None:
        unseen, self._unseen = self._unseen, []
        if unseen:
            raise GraphdbgError(
                f"a NaN could hide in {', '.join(unseen[:3])}, whose input is of a type that "
                "cannot be inferred or read"
            )

    def suspects(self, feeds: Mapping[str, Any], call: CallOptions) -> list[Suspect]:
        values: dict[str, list[Any]] = self._bad_weights | {
            tensor: [readable(feeds.get(name), self._types[name])]
            for tensor, name in self._fed.items()
        }
        if self._exposed and self._exposed.tensors:
            options = call.given if call.takes_adapters else entries_only(call.given)
            values |= self._exposed.run(feeds, options)
        nodes = (each.node for each in self._found if _sees(each, values.get(each.tensor, ())))
        return [Suspect(node, Role.HIDING_PLACE) for node in dict.fromkeys(nodes)]


def _sees(lookout: Lookout[str], executions: Sequence[Any]) -> bool:
    arrays = (array for each in executions for array in arrays_in(each))
    return any(lookout.hidden.is_in(count_non_finite(each)) for each in arrays)


def lookouts_in(model: Model, results: Sequence[str]) -> list[Lookout[str]]:
    """The model need not have the data of its large weights."""
    graph, element_of = model.outline.graph, _Elements(model).of
    tensors = [graph.aliases[name] for name in results]
    found = lookouts(list(_ops_of(model)), tensors, element_of, lambda tensor: False)
    # With no float result any op may hide a NaN, and a look at the feeds costs little.
    if all(element_of(each) != "float" for each in tensors):
        feeds = model.outline.top.inputs.values()
        found += [
            Lookout(x, f"{x}:0", Hidden.NAN) for x in feeds if element_of(f"{x}:0") == "float"
        ]
    return found


def _ops_of(model: Model) -> Iterator[GraphOp[str]]:
    graph, blocks = model.outline.graph, list(model.outline.top.blocks())
    instructions = {each.name: each for block in blocks for each in block.instructions}
    literals = {name for block in blocks for name in _finite_literals(block)}
    carried: dict[str, str] = {}
    for each in instructions.values():
        if len(each.bodies) == 1:
            inputs, outputs = list(each.bodies[0].inputs.values()), each.bodies[0].outputs
            scanned = each.attribute("num_scan_inputs")
            # A Loop's body is given its iteration first, and a Scan's its slices last.
            carried |= zip(inputs[:-scanned] if scanned else inputs[1:], outputs, strict=False)
    for name, node in graph.nodes.items():
        made = instructions[name].outputs if name in instructions else [(f"{name}:0", "")]
        yield GraphOp(
            name,
            graph.meaning(name),
            node.inputs,
            [tensor for tensor, _ in made],
            is_always_finite=name in literals or node.op_type.startswith("Random"),
            also_reads=[carried[name]] if name in carried else [],
        )


def _finite_literals(block: Block) -> Iterator[str]:
    fed = {each.name for each in block.proto.input}
    tensors = {name: each for name, each in block.weights.items() if each and each.name not in fed}
    for each in block.instructions:
        if each.proto.op_type == "Constant":
            tensors[each.name] = each.attribute("value")
    for name, tensor in tensors.items():
        if tensor is None:  # it is given as plain numbers
            yield name
        elif tensor.data_location != TensorProto.EXTERNAL:
            is_small = math.prod(tensor.dims) <= _LARGEST_LITERAL
            if (
                is_small
                and tensor.data_type != TensorProto.STRING
                and is_finite(numpy_helper.to_array(tensor))
            ):
                yield name


class _Elements:
    """What each tensor holds. One whose type cannot be inferred is taken to hold floats."""

    def __init__(self, model: Model) -> None:
        self._graph = model.outline.graph
        self._types = dict(model.outline.elements)
        for block in model.outline.top.blocks():
            self._types |= {f"{x}:0": y.data_type for x, y in block.weights.items() if y}
        with suppress(Exception):
            inferred = onnx.shape_inference.infer_shapes(_weightless(model.proto))
            for info in inferred.graph.value_info:
                if element := info.type.tensor_type.elem_type:
                    self._types[self._graph.aliases[info.name]] = element

    def of(self, tensor: str) -> Element:
        node = self._graph.nodes[node_of(tensor)]
        if number := self._types.get(tensor) or _cast_to(node):
            return element_of_dtype(element_name(number).replace("double", "float"))
        op = self._graph.meaning(node.name).op.name
        if op in ("compare", "is_bad", "both"):
            return "bool"
        is_an_index = op in ("argmax", "shape") or (op == "sort" and tensor.endswith(":1"))
        is_quantized = node.op_type.endswith("QuantizeLinear") and not tensor.endswith(":1")
        return "integer" if is_an_index or is_quantized else "float"


def _cast_to(node: Node) -> int | None:
    to = node.attrs.get("to") if node.op_type == "Cast" and node.kind is Kind.OP else None
    return to if isinstance(to, int) else None


def _weightless(model: Any) -> Any:
    """Inference copies the whole model, and needs only the types of its weights."""
    graph, declared = model.graph, {each.name for each in model.graph.input}
    weights = (each for each in graph.initializer if each.name not in declared)
    inputs = [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in weights]
    light = helper.make_graph(graph.node, "types", [*graph.input, *inputs], [])
    return helper.make_model(light, opset_imports=model.opset_import, ir_version=model.ir_version)
