"""A copy of a model that gives every value as an output.

A value inside a body cannot be an output. So each execution is appended to that value's journal, a
sequence that is passed through the enclosing If and Loop nodes. Where the opset is too old for
that, a journal is two flat tensors: the elements, and each execution's rank and shape.
"""

import itertools
import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.outline import Block, Instruction, element_name, read_by
from graphdbg.backends.onnx.values import is_native, is_small_float
from graphdbg.model.graph import node_of
from graphdbg.model.values import Array

_SEQUENCE_OPSET = 14  # the first in which If, Loop and Identity all pass sequences on
_SHAPES = ":shapes"
_Journals = dict[str, str]
"""The ONNX name of each tensor's journal, as it stands."""


@dataclass(frozen=True)
class Exposure:
    stop: int | None = None
    """How many of the top-level instructions to keep."""
    with_bodies: bool = True
    replaced: Mapping[str, Array] = field(default_factory=dict)
    hidden: frozenset[str] = frozenset()
    """Top-level tensors that are not wanted."""
    sized: frozenset[str] = frozenset()
    """Top-level tensors that give their number of elements in place of their value."""
    only: frozenset[str] | None = None
    """If given, only these nodes' values are wanted. Nodes that lead to none are left out."""

    def wants(self, tensor: str) -> bool:
        return tensor not in self.hidden and (self.only is None or node_of(tensor) in self.only)


class Rewrite:
    def __init__(self, model: Model, plan: Exposure, exotic: Mapping[str, str]) -> None:
        """`exotic` has the element types of the top-level tensors that `run` cannot return."""
        self._plan = plan
        self._elements = dict(model.outline.elements)
        self._is_flat = model.opset < _SEQUENCE_OPSET
        self._has_batched_scans = model.has_batched_scans
        self._numbers = itertools.count()
        self.outputs: dict[str, str] = {}
        """ONNX names, by tensor."""
        self.journaled: set[str] = set()
        self.widened: dict[str, str] = {}
        """The true element types of the tensors that come out as float."""
        nodes: list[Any] = []
        top = model.outline.top
        for instruction in _needed(top.instructions[: plan.stop], plan.only):
            journals = {
                tensor: self._empty_journal(nodes, tensor)
                for body in self._opened(instruction)
                for tensor in self._journaled_in(body)
            }
            marker = self._emit(instruction, nodes, journals)
            if marker and plan.wants(instruction.marker):
                self.outputs[instruction.marker] = marker
            self.journaled.update(journals)
            self.outputs |= journals
            for tensor, value in instruction.outputs:
                if tensor in plan.sized:
                    self.outputs[tensor] = self._add(nodes, "Size", value)
                elif not plan.wants(tensor):
                    continue
                elif tensor not in exotic:
                    self.outputs[tensor] = value
                elif is_small_float(exotic[tensor]):
                    self.widened[tensor] = exotic[tensor]
                    self.outputs[tensor] = self._add(nodes, "Cast", value, to=TensorProto.FLOAT)
        declared = {each.name: each for each in top.proto.output}
        outputs = [declared.get(n) or onnx.ValueInfoProto(name=n) for n in self.outputs.values()]
        self.proto = onnx.ModelProto(
            ir_version=model.proto.ir_version,
            opset_import=model.proto.opset_import,
            functions=model.proto.functions,
        )
        self._fill(self.proto.graph, top, nodes, _formal(top), outputs)

    def _opened(self, instruction: Instruction) -> list[Block]:
        """Its bodies, if any value is wanted of them."""
        if not self._plan.with_bodies:
            return []
        is_wanted = self._plan.only is None or any(map(self._journaled_in, instruction.bodies))
        return instruction.bodies if is_wanted else []

    def _fresh(self) -> str:
        return f"graphdbg.{next(self._numbers)}"

    def _add(self, nodes: list[Any], op_type: str, *inputs: str, **attributes: Any) -> str:
        output = self._fresh()
        nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def _constant(self, nodes: list[Any], value: Array) -> str:
        return self._add(nodes, "Constant", value=numpy_helper.from_array(value))

    def _integer(self, nodes: list[Any], value: int | list[int]) -> str:
        return self._constant(nodes, np.array(value, np.int64))

    def _inject(self, nodes: list[Any], name: str, value: Array) -> None:
        """Through an Identity, since `add_initializer` would override a constant of that name."""
        nodes.append(helper.make_node("Identity", [self._constant(nodes, value)], [name]))

    def _fill(
        self, graph: Any, block: Block, nodes: Any, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> Any:
        graph.name = block.proto.name or "graph"
        graph.input.extend(inputs)
        graph.output.extend(outputs)
        graph.sparse_initializer.extend(block.proto.sparse_initializer)
        made = {name for node in nodes for name in node.output} - {each.name for each in outputs}
        graph.value_info.extend(each for each in block.proto.value_info if each.name in made)
        injected: list[Any] = []
        for name, tensor in block.weights.items():
            if (value := self._plan.replaced.get(f"{name}:0")) is not None:
                self._inject(injected, tensor.name, value)
            elif tensor is not None:
                graph.initializer.append(tensor)
        graph.node.extend([*injected, *nodes])
        weights = {each.name for each in graph.initializer}
        weights.update(each.values.name for each in graph.sparse_initializer)
        graph.input.extend(each for each in block.proto.input if each.name in weights)
        return graph

    def _journaled_in(self, body: Block) -> list[str]:
        tensors = []
        for block in body.blocks():
            tensors += [f"{name}:0" for name in block.inputs.values()]
            for instruction in block.instructions:
                tensors += [tensor for tensor, _ in instruction.outputs]
                if instruction.bodies:
                    self._elements[instruction.marker] = TensorProto.INT64
                    tensors.append(instruction.marker)
        tensors = list(filter(self._plan.wants, tensors))
        names = {tensor: element_name(self._elements.get(tensor, 0)) for tensor in tensors}
        self.widened |= {tensor: name for tensor, name in names.items() if is_small_float(name)}
        kept = [each for each in tensors if is_native(names[each]) or each in self.widened]
        return kept + [each + _SHAPES for each in kept if self._is_flat]

    def _journal_type(self, tensor: str) -> int:
        if tensor.endswith(_SHAPES):
            return int(TensorProto.INT64)
        return int(TensorProto.FLOAT) if tensor in self.widened else self._elements[tensor]

    def _journal_infos(self, journals: _Journals) -> list[Any]:
        make = helper.make_tensor_sequence_value_info
        if self._is_flat:
            make = helper.make_tensor_value_info
        return [make(name, self._journal_type(tensor), None) for tensor, name in journals.items()]

    def _empty_journal(self, nodes: list[Any], tensor: str) -> str:
        element = self._journal_type(tensor)
        if self._is_flat:
            return self._add(nodes, "Constant", value=TensorProto(data_type=element, dims=[0]))
        return self._add(nodes, "SequenceEmpty", dtype=element)

    def _append(self, nodes: list[Any], journals: _Journals, tensor: str, value: str) -> None:
        if tensor in self.widened:
            value = self._add(nodes, "Cast", value, to=TensorProto.FLOAT)
        if not self._is_flat:
            journals[tensor] = self._add(nodes, "SequenceInsert", journals[tensor], value)
            return
        flat = self._add(nodes, "Reshape", value, self._integer(nodes, [-1]))
        shape = self._add(nodes, "Shape", value)
        rank = self._add(nodes, "Shape", shape)
        for key, items in ((tensor, [flat]), (tensor + _SHAPES, [rank, shape])):
            journals[key] = self._add(nodes, "Concat", journals[key], *items, axis=0)

    def _emit(self, instruction: Instruction, nodes: list[Any], journals: _Journals) -> str:
        """Adds the node, moves its bodies' journals on, and gives the name of its marker if any."""
        node = onnx.NodeProto()
        node.CopyFrom(instruction.proto)
        for slot, value in enumerate(node.output):
            if (new := self._plan.replaced.get(f"{instruction.name}:{slot}")) is not None:
                node.output[slot] = self._fresh()
                self._inject(nodes, value, new)
        marker = ""
        if self._opened(instruction):
            own = {
                each: journals[each]
                for body in instruction.bodies
                for each in self._journaled_in(body)
            }
            after = {tensor: self._fresh() for tensor in own}
            open_up = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[node.op_type]
            if node.op_type == "Scan" and self._has_batched_scans:
                open_up = self._batched_scan
            marker = open_up(instruction, node, nodes, own, after)
            journals.update(after)
        nodes.append(node)
        return marker

    def _body(self, block: Block, nodes: list[Any], before: _Journals) -> list[Any]:
        """Adds the body's nodes, and gives the outputs that carry the journals out."""
        journals = dict(before)

        def note(tensor: str, value: str) -> None:
            if tensor in journals:
                self._append(nodes, journals, tensor, value)

        for value, name in block.inputs.items():
            note(f"{name}:0", value)
        for instruction in block.instructions:
            marker = self._emit(instruction, nodes, journals)
            for tensor, value in [*instruction.outputs, (instruction.marker, marker)]:
                note(tensor, value)
        for tensor, name in before.items():
            if journals[tensor] == name:
                journals[tensor] = self._add(nodes, "Identity", name)
        return self._journal_infos(journals)

    def _if(
        self,
        instruction: Instruction,
        node: Any,
        nodes: list[Any],
        journals: _Journals,
        after: _Journals,
    ) -> str:
        del node.attribute[:]
        for key, block in zip(("then_branch", "else_branch"), instruction.bodies, strict=True):
            inner: list[Any] = []
            outputs = [*block.proto.output, *self._body(block, inner, journals)]
            branch = self._fill(onnx.GraphProto(), block, inner, [], outputs)
            node.attribute.append(helper.make_attribute(key, branch))
        node.output.extend(after.values())
        return self._add(nodes, "Cast", node.input[0], to=TensorProto.INT64)

    def _loop(
        self,
        instruction: Instruction,
        node: Any,
        nodes: list[Any],
        journals: _Journals,
        after: _Journals,
    ) -> str:
        (block,) = instruction.bodies
        carried = len(block.inputs) - 2
        inner: list[Any] = []
        entering = {tensor: self._fresh() for tensor in journals}
        count, total = self._fresh(), self._fresh()
        counted = self._add(inner, "Add", count, self._integer(inner, 1))
        inputs = [*_formal(block), _scalar(count), *self._journal_infos(entering)]
        outputs = list(block.proto.output)
        outputs[carried + 1 : carried + 1] = [_scalar(counted), *self._body(block, inner, entering)]
        del node.attribute[:]
        body = self._fill(onnx.GraphProto(), block, inner, inputs, outputs)
        node.attribute.append(helper.make_attribute("body", body))
        node.input.extend([""] * (2 - len(node.input)))
        node.input.extend([self._integer(nodes, 0), *journals.values()])
        results = list(node.output)
        node.output[:] = [*results[:carried], total, *after.values(), *results[carried:]]
        return total

    def _scan(
        self,
        instruction: Instruction,
        node: Any,
        nodes: list[Any],
        journals: _Journals,
        after: _Journals,
    ) -> str:
        """A Scan cannot carry a sequence, so a Loop beside it runs the body again."""
        (block,) = instruction.bodies
        scanned = instruction.attribute("num_scan_inputs")
        carried = len(node.input) - scanned
        axes = instruction.attribute("scan_input_axes", [0] * scanned)
        directions = instruction.attribute("scan_input_directions", [0] * scanned)
        shape = self._add(nodes, "Shape", node.input[carried])
        total = self._add(nodes, "Gather", shape, self._integer(nodes, axes[0]))
        self._steps(block, nodes, total, list(node.input), axes, directions, journals, after)
        return total

    def _batched_scan(
        self,
        instruction: Instruction,
        node: Any,
        nodes: list[Any],
        journals: _Journals,
        after: _Journals,
    ) -> str:
        """Opset 8's Scan, as a Loop over the batch. Its marker has the length of each item."""
        (block,) = instruction.bodies
        scanned = instruction.attribute("num_scan_inputs")
        directions = instruction.attribute("directions", [0] * scanned)
        lengths, *operands = node.input
        shape = self._add(nodes, "Shape", operands[-1])
        batch, size, longest = (
            self._add(nodes, "Gather", shape, self._integer(nodes, k)) for k in (0, [0], [1])
        )
        lengths = lengths or self._add(nodes, "Expand", longest, size)
        inner: list[Any] = []
        item = self._fresh()
        total, *slices = (self._add(inner, "Gather", each, item) for each in (lengths, *operands))
        entering, leaving = ({tensor: self._fresh() for tensor in journals} for _ in range(2))
        self._steps(block, inner, total, slices, [0] * scanned, directions, entering, leaving)
        inputs, outputs = self._counting(inner, item)
        inputs += self._journal_infos(entering)
        body = helper.make_graph(inner, "batch", inputs, outputs + self._journal_infos(leaving))
        nodes.append(
            helper.make_node("Loop", [batch, "", *journals.values()], [*after.values()], body=body)
        )
        return str(lengths)

    def _steps(
        self,
        block: Block,
        nodes: list[Any],
        total: str,
        operands: Sequence[str],
        axes: Sequence[int],
        directions: Sequence[int],
        journals: _Journals,
        after: _Journals,
    ) -> None:
        """Adds a Loop that runs a Scan's body on the first `total` slices."""
        carried, formal = len(operands) - len(axes), _formal(block)
        last = self._add(nodes, "Sub", total, self._integer(nodes, 1))
        inner: list[Any] = []
        index = self._fresh()
        backwards = self._add(inner, "Sub", last, index)
        for k, info in enumerate(formal[carried:]):
            taken = [operands[carried + k], backwards if directions[k] else index]
            inner.append(helper.make_node("Gather", taken, [info.name], axis=axes[k]))
        entering = {tensor: self._fresh() for tensor in journals}
        inputs, outputs = self._counting(inner, index)
        inputs += [*formal[:carried], *self._journal_infos(entering)]
        outputs += [*block.proto.output[:carried], *self._body(block, inner, entering)]
        nodes.append(
            helper.make_node(
                "Loop",
                [total, "", *operands[:carried], *journals.values()],
                [*(self._fresh() for _ in range(carried)), *after.values()],
                body=self._fill(onnx.GraphProto(), block, inner, inputs, outputs),
            )
        )

    def _counting(self, nodes: list[Any], index: str) -> tuple[list[Any], list[Any]]:
        """The first inputs and outputs of the body of a Loop that only counts."""
        going = self._fresh()
        still = self._add(nodes, "Identity", going)
        inputs = [_scalar(index), _scalar(going, TensorProto.BOOL)]
        return inputs, [_scalar(still, TensorProto.BOOL)]


def _needed(instructions: Sequence[Instruction], wanted: Set[str] | None) -> Sequence[Instruction]:
    if wanted is None:
        return instructions
    needed, read = [], set[str]()
    for each in reversed(instructions):
        if not (wanted.isdisjoint(each.nodes()) and read.isdisjoint(each.proto.output)):
            needed.append(each)
            read |= read_by(each.proto)
    return needed[::-1]


def unpack_flat_journals(found: dict[str, Any]) -> None:
    """Makes each a list of executions, as a sequence is."""
    for key in [each for each in found if each.endswith(_SHAPES)]:
        tensor, numbers = key.removesuffix(_SHAPES), iter(found.pop(key).tolist())
        shapes = [tuple(itertools.islice(numbers, rank)) for rank in numbers]
        pieces = np.split(found[tensor], list(itertools.accumulate(map(math.prod, shapes))))
        found[tensor] = list(map(np.reshape, pieces, shapes))


def _formal(block: Block) -> list[Any]:
    """Its inputs, less the weights that older models list among them."""
    return [each for each in block.proto.input if each.name in block.inputs]


def _scalar(name: str, element_type: int = TensorProto.INT64) -> Any:
    return helper.make_tensor_value_info(name, element_type, [])
