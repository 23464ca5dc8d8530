"""Looks at the tensors in which a fault could hide from a call's results.

A session gives only its declared outputs. So unless those tensors are feeds, each call is made once
more, on a session that has only the nodes that lead to them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from onnx import TensorProto, numpy_helper

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.outline import Block, Outline, element_name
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
from graphdbg.model.graph import node_of
from graphdbg.model.values import count_non_finite, is_finite

_LARGEST_LITERAL = 4096  # elements; a larger constant is taken for a weight, and is not read


class Lookouts:
    def __init__(self, session: Any, model: Model, found: Sequence[Lookout[str]]) -> None:
        self._found = found
        self._types = {each.name: each.type for each in session.get_inputs()}
        self._fed: dict[str, str] = {}
        self._bad_weights: dict[str, list[Any]] = {}
        inner = set()
        for tensor in {each.tensor for each in found}:
            node = model.outline.graph.node(tensor)
            if node.op_type == "Input":
                self._fed[tensor] = node.aliases[0]
            elif node.op_type != "Initializer":
                inner.add(tensor)
            elif node.name in model.weights and not is_finite(model.weights[node.name]):
                self._bad_weights[tensor] = [model.weights[node.name]]
        level = session.get_session_options().graph_optimization_level
        plan = Exposure(only=frozenset(map(node_of, inner)))
        self._exposed = ExposedSession(session, model, plan, level) if inner else None
        unseen = inner - self._exposed.tensors if self._exposed else inner
        self._unseen = sorted({each.node for each in found if each.tensor in unseen})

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
    graph, element_of = model.outline.graph, partial(_element_of, model.outline)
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


def _element_of(outline: Outline, tensor: str) -> Element:
    node = outline.graph.node(tensor)
    cast_to = node.attrs.get("to") if node.op_type == "Cast" else None
    if number := outline.elements.get(tensor, cast_to):
        return element_of_dtype(element_name(number).replace("double", "float"))
    # No type can be inferred past one of the runtime's own ops. What may hold floats is taken to.
    op = outline.graph.meaning(node.name).op.name
    if op in ("compare", "is_bad", "both"):
        return "bool"
    is_an_index = op in ("argmax", "shape") or (op == "sort" and tensor.endswith(":1"))
    is_quantized = node.op_type.endswith("QuantizeLinear") and not tensor.endswith(":1")
    return "integer" if is_an_index or is_quantized else "float"
