"""Tells that a whole run is finite, with a look at fewer tensors than a capture takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import TensorProto

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.replay.interpreter import Interpreter, Visitor
from graphdbg.backends.onnx.replay.segment import Query
from graphdbg.backends.onnx.values import arrays_in, readable
from graphdbg.backends.rules.screening import screening
from graphdbg.model.values import is_finite, is_inexact


class Screener:
    def __init__(self, original: Any, model: Model) -> None:
        self._interpreter = Interpreter(original, model, _query(model))

    def passes(self, feeds: Mapping[str, Any], options: Any) -> bool:
        look = _Look(self._interpreter.query)
        try:
            self._interpreter.run(feeds, options, look)
        except Exception:
            return False  # a capture will tell what failed
        return look.is_clean and not look.notes


class _Look(Visitor):
    is_clean = True

    def __init__(self, query: Query) -> None:
        super().__init__()
        self._sized = query.sized

    def add(self, tensor: str, value: Any, sources: Sequence[Any] = ()) -> None:
        if tensor in self._sized:
            self.is_clean &= bool(value)
            return
        # A fault cannot show in a tensor that has no elements.
        for array in arrays_in(readable(value)):
            self.is_clean &= is_finite(array) if array.size else not is_inexact(array.dtype)


def _query(model: Model) -> Query:
    """Leaves out the tensors whose NaN or infinity would show in a later one."""
    if _uses_float16(model):  # which overflows only where it is an output
        return Query()
    graph, instructions = model.outline.graph, model.outline.top.instructions
    ops = [
        (graph.meaning(each.name), graph.nodes[each.name].inputs, f"{each.name}:0")
        for each in instructions
    ]
    outputs = {tensor for each in instructions for tensor in each.outputs}
    covered, sized = screening(ops, outputs)
    return Query(model.outline.names.keys() - (covered - sized), sized & covered & outputs)


def _uses_float16(model: Model) -> bool:
    outline = model.outline
    types = {*outline.elements.values()}
    for instruction in outline.top.instructions:
        types.update((instruction.attribute("to"), instruction.attribute("dtype")))
        types.update(each.t.data_type for each in instruction.proto.attribute)
    return TensorProto.FLOAT16 in types
