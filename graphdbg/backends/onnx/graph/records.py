"""Keeps what an interpreter shows as the records of a run, within the memory budget."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.outline import Block, Instruction
from graphdbg.backends.onnx.replay.interpreter import Visitor
from graphdbg.backends.onnx.values import readable
from graphdbg.backends.rules.budget import BudgetedBuilder
from graphdbg.model.graph import Kind, node_of
from graphdbg.model.run import Failure, Missing, TensorRecord
from graphdbg.model.values import Array, dtype_name

_UNKNOWN = object()


class Records(Visitor):
    def __init__(self, model: Model, given: Mapping[str, Any], keeps_all: bool) -> None:
        """`given` has copies of what was fed, injected, or used in place of a weight, by tensor."""
        super().__init__()
        self.builder = BudgetedBuilder(keeps_all)
        self.failure: Failure | None = None
        self.results: dict[str, Any] = {}
        """The model's outputs, by tensor, even if the run has no room for them."""
        self.items: dict[str, list[str]] = {}
        """The tensors that hold the items of each ragged sequence."""
        self._model, self._given = model, given
        self._finished: dict[str, Instruction] = {}

    def enter(self, block: Block) -> None:
        for name in block.weights:
            if f"{name}:0" not in self.latest:
                self.add(f"{name}:0", self._model.weights.get(name, _UNKNOWN))

    def add(self, tensor: str, value: Any, sources: Sequence[TensorRecord] = ()) -> None:
        outline, value = self._model.outline, self._given.get(tensor, value)
        if tensor in outline.inner_tensors and not isinstance(value, np.ndarray):
            value = _UNKNOWN  # a sequence that grows in a loop would be copied at each iteration
        if value is not _UNKNOWN:
            value = readable(value)
            if tensor in outline.top.outputs:
                self.results[tensor] = value
        self._add(tensor, value, max(sources, key=self._badness, default=None))

    def leave(self, instruction: Instruction) -> None:
        self._finished[instruction.name] = instruction
        places = (self.latest[each].order for each in instruction.inputs if each in self.latest)
        given = {order: self.builder.values[order] for order in places}
        self.builder.note_op(given, [self.latest[x].order for x in instruction.outputs])

    def mark_what_did_not_run(self) -> None:
        bodies = (body for each in self._finished.values() for body in each.bodies)
        for instruction in (each for body in bodies for each in body.all_instructions()):
            for tensor in instruction.outputs:
                if tensor not in self.latest:
                    self._record(tensor, None, missing=Missing.UNTAKEN)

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
                self._add(tensor, [np.zeros_like(each) for each in value])
            return {name: x.copy() for name, x in zip(self.items[tensor], value, strict=True)}
        if tensor not in self.latest:
            self._add(tensor, _UNKNOWN)
        return {tensor: value.copy()}

    def _add(self, tensor: str, value: Any, source: TensorRecord | None = None) -> None:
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

    def _record(
        self, tensor: str, value: Array | None, source: TensorRecord | None = None, **rest: Any
    ) -> None:
        node, _, slot = tensor.rpartition(":")
        passed = (source.tensor_name, source.iteration) if source else None
        is_new = self._model.outline.graph.nodes[node].kind is Kind.OP
        record = self.builder.add(node, int(slot), value, is_new=is_new, source=passed, **rest)
        self.latest[tensor] = record

    def _badness(self, record: TensorRecord) -> int:
        """A stacked result has one source: its first row with a NaN, or else with an infinity."""
        counts = self.builder.faults(record.order)
        if counts is None:
            return 0
        return 2 if counts.nan else 1
