"""Looks at the tensors in which a fault could hide from a call's results.

A session gives only its declared outputs. So unless those tensors are feeds or weights, each call
is made once more, with only the nodes that lead to them. That must not double the job's memory:
each tensor comes out as one number, and the large weights stay on disk.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import onnxruntime
from onnx import TensorProto, numpy_helper

from graphdbg.backends.onnx.check.weights import mapped_weights, portions_of
from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.outline import Block, Instruction, Outline, element_name
from graphdbg.backends.onnx.graph.source import ModelSource
from graphdbg.backends.onnx.replay.interpreter import Interpreter, Visitor
from graphdbg.backends.onnx.replay.options import CallOptions
from graphdbg.backends.onnx.replay.overrides import Overrides
from graphdbg.backends.onnx.replay.segment import Query
from graphdbg.backends.onnx.values import arrays_in, readable
from graphdbg.backends.outcome import Role, Suspect
from graphdbg.backends.rules.disk_copy import DiskCopy
from graphdbg.backends.rules.hidden_nans import (
    Element,
    GraphOp,
    Hidden,
    Lookout,
    element_of_dtype,
    lookouts,
)
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.values import Array, count_non_finite, is_finite, release_pages

_LARGEST_LITERAL = 4096  # elements; a larger constant is taken for a weight, and is not read


class Lookouts:
    def __init__(
        self,
        session: Any,
        model: Model,
        source: ModelSource,
        found: Sequence[Lookout[str]],
        say_once: Callable[[str, str], None],
    ) -> None:
        self._found = found
        outline, tensors = model.outline, frozenset(each.tensor for each in found)
        is_all_fed = all(outline.graph.node(each).op_type == "Input" for each in tensors)
        self._overrides = Overrides(session, model)
        copy = DiskCopy(say_once)
        mapped = {} if is_all_fed else mapped_weights(model, source, self._overrides.shared(), copy)
        self.feeds_weights = bool(mapped)
        settings = {
            "graph_optimization_level": session.get_session_options().graph_optimization_level,
            # In the model's order and with no arena, each tensor is freed once it is summed.
            "execution_order": onnxruntime.ExecutionOrder.PRIORITY_BASED,
            "enable_cpu_mem_arena": False,
            "enable_mem_pattern": False,
        }
        self._portions = portions_of(model, mapped)
        cuts = self._portions.keys()
        query = Query(tensors, summed=tensors, replaced=mapped, cuts=cuts, settings=settings)
        self._interpreter = Interpreter(session, model, query)
        self._in_weights = _Faults({})
        for tensor in tensors & outline.initializers.keys():
            weight = mapped[tensor] if tensor in mapped else self._interpreter.weight(tensor, None)
            self._in_weights.add(tensor, weight)

    def suspects(self, feeds: Mapping[str, Any], call: CallOptions) -> list[Suspect]:
        faults = _Faults(self._portions)
        adapted, options = self._overrides.adapted(call)
        self._interpreter.run({**feeds, **adapted}, options, faults)
        if faults.notes:
            raise GraphdbgError(faults.notes[0])
        seen = self._in_weights.seen | faults.seen
        nodes = (x.node for x in self._found if x.hidden & seen.get(x.tensor, Hidden.NOTHING))
        return [Suspect(node, Role.HIDING_PLACE) for node in dict.fromkeys(nodes)]


class _Faults(Visitor):
    def __init__(self, portions: Mapping[str, Sequence[Array]]) -> None:
        super().__init__()
        self._portions = portions
        self.seen: dict[str, Hidden] = {}

    def leave(self, instruction: Instruction) -> None:
        for weight in self._portions.get(instruction.name, ()):
            release_pages(weight)

    def add(self, tensor: str, value: Any, sources: Sequence[Any] = ()) -> None:
        for counts in filter(None, map(count_non_finite, arrays_in(readable(value)))):
            # In a sum, a NaN would cover an infinity. But whatever hides the one hides a NaN too.
            kind = Hidden.NAN if counts.nan else Hidden.INFINITY
            self.seen[tensor] = self.seen.get(tensor, kind) | kind


def lookouts_in(model: Model, results: Sequence[str]) -> list[Lookout[str]]:
    """The model need not have the data of its large weights."""
    graph, element_of = model.outline.graph, partial(_element_of, model.outline)
    tensors = [graph.aliases[name] for name in results]
    found = lookouts(list(_ops_of(model)), tensors, element_of, lambda tensor: False)
    # With no float result any op may hide a NaN, and a look at the feeds costs little.
    if all(element_of(each) != "float" for each in tensors):
        feeds = (x for x in model.outline.top.inputs.values() if element_of(f"{x}:0") == "float")
        found += [Lookout(each, f"{each}:0", Hidden.NAN) for each in feeds]
    return found


def _ops_of(model: Model) -> Iterator[GraphOp[str]]:
    graph, top = model.outline.graph, model.outline.top
    instructions = {each.name: each for each in top.all_instructions()}
    literals = {name for block in top.blocks() for name in _finite_literals(block)}
    carried: dict[str, str] = {}
    for each in instructions.values():
        if len(each.bodies) == 1:
            inputs, outputs = list(each.bodies[0].inputs.values()), each.bodies[0].outputs
            scanned = each.attribute("num_scan_inputs")
            # A Loop's body is given its iteration first, and a Scan's its slices last.
            carried |= zip(inputs[:-scanned] if scanned else inputs[1:], outputs, strict=False)
    for name, node in graph.nodes.items():
        yield GraphOp(
            name,
            graph.meaning(name),
            node.inputs,
            list(instructions[name].outputs) if name in instructions else [f"{name}:0"],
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
            is_numeric = tensor.data_type != TensorProto.STRING
            if is_small and is_numeric and is_finite(numpy_helper.to_array(tensor)):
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
