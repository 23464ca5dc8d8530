"""Puts captured values into the order of execution."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from graphdbg.backends.rules.budget import BudgetedBuilder
from graphdbg.model.graph import Kind, node_of
from graphdbg.model.run import Missing, TensorRecord
from graphdbg.model.values import Array, dtype_name

if TYPE_CHECKING:
    from graphdbg.backends.onnx.graph.model import Model
    from graphdbg.backends.onnx.graph.outline import Block, Instruction
    from graphdbg.backends.onnx.replay.twin import TwinRun

_UNKNOWN = object()


class Records:
    def __init__(self, model: Model, capture: TwinRun, keeps_all: bool) -> None:
        self.builder = BudgetedBuilder(keeps_all)
        self.latest: dict[str, TensorRecord] = {}
        self.items: dict[str, list[str]] = {}
        """The tensors that hold the items of each ragged sequence."""
        self._model, self._capture = model, capture
        self._pending = {tensor: iter(each) for tensor, each in capture.executions.items()}
        self._untaken: list[Block] = []
        top = model.outline.top
        for name in top.inputs.values():
            self.add(f"{name}:0", capture.given.get(f"{name}:0"))
        self._weights(top)
        for place, instruction in enumerate(top.instructions[: capture.completed]):
            if place in capture.later:
                self._take_portion(place)
            self._instruction(instruction)
        for block in (each for body in self._untaken for each in body.blocks()):
            for tensor in (
                each for instruction in block.instructions for each, _ in instruction.outputs
            ):
                if tensor not in self.latest:
                    self._record(tensor, None, missing=Missing.UNTAKEN)

    def add(self, tensor: str, value: Any, source: TensorRecord | None = None) -> None:
        if isinstance(value, list) and len({each.shape for each in value}) == 1:
            value = np.stack(value)
        if isinstance(value, np.ndarray):
            self._record(tensor, value, source)
        elif isinstance(value, list):
            dtype = dtype_name(value[0].dtype) if value else ""
            self._record(tensor, None, source, dtype=dtype, missing=f"a sequence of {len(value)}")
            self.items[tensor] = []
            node = self._model.outline.graph.nodes[node_of(tensor)]
            taken = [each for key, items in self.items.items() for each in items if key != tensor]
            first = len(node.aliases) + sum(node_of(each) == node.name for each in taken)
            for slot, item in enumerate(value, first):
                self.items[tensor].append(f"{node.name}:{slot}")
                self._record(f"{node.name}:{slot}", item, source)
        else:
            missing = Missing.NOT_KEPT if value is _UNKNOWN else "no tensor: empty or opaque"
            self._record(tensor, None, source, missing=missing)

    def values_of(self, tensor: str) -> list[Array]:
        found = (self.latest.get(each) for each in (tensor, *self.items.get(tensor, ())))
        values = (self.builder.values[record.order] for record in found if record)
        return [each for each in values if each is not None]

    def place_of(self, tensor: str, value: Array | list[Array]) -> dict[str, Array]:
        """A copy of a result of the program's, by the tensors that stand for it or its items."""
        if isinstance(value, list) and len({each.shape for each in value}) == 1:
            value = np.stack(value)
        if isinstance(value, list):
            if len(self.items.get(tensor, ())) != len(value):
                self.add(tensor, [np.zeros_like(each) for each in value])
            return {name: x.copy() for name, x in zip(self.items[tensor], value, strict=True)}
        if tensor not in self.latest:
            self.add(tensor, _UNKNOWN)
        return {tensor: value.copy()}

    def _record(
        self, tensor: str, value: Array | None, source: TensorRecord | None = None, **rest: Any
    ) -> None:
        node, _, slot = tensor.rpartition(":")
        passed = (source.tensor_name, source.iteration) if source else None
        is_new = self._model.outline.graph.nodes[node].kind is Kind.OP
        record = self.builder.add(node, int(slot), value, is_new=is_new, source=passed, **rest)
        self.latest[tensor] = record

    def _next(self, tensor: str) -> Any:
        return next(self._pending[tensor]) if tensor in self._pending else _UNKNOWN

    def _take_portion(self, place: int) -> None:
        """Of the earlier portions, the capture keeps only the model's outputs."""
        executions, outputs = self._capture.executions, self._model.outline.top.outputs
        self._pending = {}
        for tensor in executions.keys() - outputs:
            del executions[tensor]
        executions.update(self._capture.later[place]())
        self._pending = {tensor: iter(each) for tensor, each in executions.items()}

    def _weights(self, block: Block) -> None:
        for name in block.weights:
            if (tensor := f"{name}:0") not in self.latest:
                own = self._model.weights.get(name, _UNKNOWN)
                self.add(tensor, self._capture.given.get(tensor, own))

    def _block(self, block: Block) -> None:
        self._weights(block)
        for instruction in block.instructions:
            self._instruction(instruction)

    def _instruction(self, instruction: Instruction) -> None:
        sources: list[TensorRecord | None] = []
        if instruction.marker in self._pending:
            counts = self._next(instruction.marker).ravel().tolist()
            if len(instruction.bodies) == 2:
                sources = self._branch(instruction, counts[0])
            elif instruction.proto.op_type == "Scan" and self._model.has_batched_scans:
                sources = self._batches(instruction, counts)
            else:
                sources = self._loop(instruction, counts[0], self._initial(instruction))
        passed = {f"{instruction.name}:{slot}": each for slot, each in enumerate(sources)}
        for tensor, _ in instruction.outputs:
            self.add(tensor, self._next(tensor), passed.get(tensor))
        places = (self.latest[each].order for each in instruction.inputs if each in self.latest)
        given = {order: self.builder.values[order] for order in places}
        self.builder.note_op(given, [self.latest[x].order for x, _ in instruction.outputs])

    def _branch(self, instruction: Instruction, condition: int) -> list[TensorRecord | None]:
        taken, other = instruction.bodies if condition else instruction.bodies[::-1]
        self._untaken.append(other)
        self._block(taken)
        return [self.latest.get(each) for each in taken.outputs]

    def _initial(self, instruction: Instruction) -> list[TensorRecord | None]:
        first = _first_carried(instruction)
        last = len(instruction.inputs) - instruction.attribute("num_scan_inputs", 0)
        return [self.latest.get(each) for each in instruction.inputs[first:last]]

    def _batches(self, instruction: Instruction, counts: list[int]) -> list[TensorRecord | None]:
        """Opset 8's Scan starts afresh, from a slice of its state, for each item of a batch."""
        states = len(instruction.bodies[0].inputs) - instruction.attribute("num_scan_inputs")
        items = [self._loop(instruction, count, [None] * states) for count in counts or [0]]
        return [
            max(filter(None, rows), key=self._badness, default=None)
            for rows in zip(*items, strict=True)
        ]

    def _loop(
        self, instruction: Instruction, count: int, carried: list[TensorRecord | None]
    ) -> list[TensorRecord | None]:
        (body,) = instruction.bodies
        first = _first_carried(instruction)
        outputs = body.outputs[1:] if first else body.outputs  # a Loop's first is its condition
        stacked: list[list[TensorRecord | None]] = [[] for _ in outputs[len(carried) :]]
        if not count:
            self._untaken.append(body)
        for _ in range(count):
            sources = dict(enumerate(carried, first))
            for k, name in enumerate(body.inputs.values()):
                self.add(f"{name}:0", self._next(f"{name}:0"), sources.get(k))
            self._block(body)
            results = [self.latest.get(each) for each in outputs]
            carried = results[: len(carried)]
            for rows, row in zip(stacked, results[len(carried) :], strict=True):
                rows.append(row)
        return carried + [max(rows, key=self._badness, default=None) for rows in stacked]

    def _badness(self, record: TensorRecord | None) -> int:
        """A stacked result has one source: its first row with a NaN, or else with an infinity."""
        counts = self.builder.faults(record.order) if record else None
        if counts is None:
            return 0
        return 2 if counts.nan else 1


def _first_carried(instruction: Instruction) -> int:
    """A Loop's first two inputs are its count and its condition."""
    return 2 if instruction.proto.op_type == "Loop" else 0
