"""The ops that an eager step has run, and the graph that is made of them."""

from collections.abc import Mapping, Sequence, Set
from functools import lru_cache
from typing import Any, NamedTuple

import tensorflow as tf

from graphdbg.backends.shared import stacks
from graphdbg.backends.shared.callers import DISGUISED
from graphdbg.backends.shared.keras import Layer
from graphdbg.backends.shared.stacks import NotedStack
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.describe import python_function_of
from graphdbg.backends.tensorflow.graph.outline import Outline, op_name
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.model.graph import Frame


class LoggedOp(NamedTuple):
    op: Any
    """Its type, or the function that was called."""
    inputs: Sequence[int]
    """The tensors' serial numbers, as for the outputs."""
    attrs: Sequence[Any]
    outputs: Sequence[int]
    name: str
    stack: NotedStack
    layer: Layer | None
    forward: int | None
    """The number of the event that this one differentiates."""
    replica: int | None

    def uses(self, serials: Set[int]) -> bool:
        return not (serials.isdisjoint(self.inputs) and serials.isdisjoint(self.outputs))

    @property
    def may_write(self) -> bool:
        return may_write(self.op if isinstance(self.op, str) else self.op.name.decode())


@lru_cache(1024)
def may_write(name: str) -> bool:
    """Whether an op of this type, or the function of this name, may write a variable."""
    if private.op_definition(name):
        return bool(op_types.WRITES.match(name))
    nodes = private.function_definition(name).node_def
    called = (f.name for node in nodes for x in node.attr.values() for f in (x.func, *x.list.func))
    return any(map(may_write, filter(None, [*(node.op for node in nodes), *called])))


class StepPlan(Plan):
    def __init__(
        self,
        events: Sequence[LoggedOp],
        values: Mapping[int, Any],
        arguments: Mapping[str, Any],
        results: Mapping[str, Any],
        names: Mapping[int, str],
    ) -> None:
        """`values` are the kept tensors, and `names` those in the program, by serial number."""
        outline = self.outline = self._outline = Outline()
        self.known: dict[str, Any] = {}
        self.outside: dict[str, Any] = {}
        self.variable_names: dict[int, str] = {}
        self._symbols: dict[int, Any] = {}
        self._original_lines = private.original_lines()
        named = (*arguments.values(), *results.values())
        self._values = {**values, **{private.serial_of(each): each for each in named}}
        self._names = names
        for name, tensor in arguments.items():
            self._symbol(private.serial_of(tensor), name)
        ops: list[Any] = []
        last_stateful: list[Any] = []
        for event in events:
            forward = None if event.forward is None else ops[event.forward]
            ops.append(self._op(event, forward, last_stateful))
            if private.is_stateful(ops[-1]):
                last_stateful = [ops[-1]]
        fetched = outline.results(
            (name, self._symbol(private.serial_of(each))) for name, each in results.items()
        )
        super().__init__(outline.program(fetched, ops), [x.name for x in fetched] or ["step"])

    def symbol_of(self, tensor: Any) -> Any:
        """None if the step has not seen the tensor."""
        return self._symbols.get(private.serial_of(tensor))

    def _symbol(self, serial: int, argument: str = "") -> Any:
        if serial not in self._symbols:
            tensor, name = self._values[serial], self._names.get(serial)
            symbol = self._outline.given(argument or name or "tensor", tensor, name, bool(argument))
            self._symbols[serial] = symbol
            if symbol.op.type == "VarHandleOp":
                self.variable_names[serial] = symbol.op.name
            else:
                self.known[symbol.name] = self.outside[symbol.op.name] = tensor
        return self._symbols[serial]

    def _original(self, place: Frame) -> Frame:
        """AutoGraph rewrites the function of a `tf.map_fn`, say, even if it then runs eagerly."""
        original = self._original_lines.get((place.file, place.line))
        return stacks.frame(*original) if original else place

    def _op(self, event: LoggedOp, forward: Any, after: Sequence[Any]) -> Any:
        outline = self._outline
        stack = tuple(self._original(x) for x in event.stack.stack() if x.function != DISGUISED)
        count = len(outline.fed)
        inputs = list(map(self._symbol, event.inputs))
        outline.stacks.update((each.op, stack) for each in outline.fed[count:])
        with private.building(outline.graph, forward, after):
            if isinstance(event.op, str):
                op = private.add_op(event.op, inputs, event.attrs, op_name(event.name))
            else:
                op = private.call_in_graph(event.op, inputs, outline.graph)
        outline.stacks[op] = stack + tuple(filter(None, [python_function_of(op)]))
        if event.replica is not None:
            outline.replicas[op] = event.replica
        outline.layers[op] = event.layer
        for symbol, serial in zip(op.outputs, event.outputs, strict=False):
            is_a_variable = symbol.dtype == tf.resource and serial in self._names
            if op.type != "VarHandleOp" and not is_a_variable:
                self._symbols[serial] = symbol
                if serial in self._values:
                    self.known[symbol.name] = self._values[serial]
        return op
