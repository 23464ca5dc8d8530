"""Which tensors need no look, to tell that a whole run is finite."""

from onnx import TensorProto

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.replay.rewrite import Exposure
from graphdbg.backends.rules.screening import screening


def screening_plan(model: Model) -> Exposure:
    """Hides the tensors whose NaN or infinity would show in a later one."""
    if model.random or _uses_float16(model):
        # A random draw could not be shown again, and float16 overflows only where it is an output.
        return Exposure()
    graph, instructions = model.outline.graph, model.outline.top.instructions
    ops = [
        (graph.meaning(each.name), graph.nodes[each.name].inputs, f"{each.name}:0")
        for each in instructions
    ]
    outputs = {tensor for each in instructions for tensor, _ in each.outputs}
    covered, sized = screening(ops, outputs)
    return Exposure(hidden=frozenset(covered), sized=frozenset(sized & covered))


def _uses_float16(model: Model) -> bool:
    outline = model.outline
    types = {*outline.elements.values()}
    for instruction in outline.top.instructions:
        types.update((instruction.attribute("to"), instruction.attribute("dtype")))
        types.update(each.t.data_type for each in instruction.proto.attribute)
    return TensorProto.FLOAT16 in types
