"""Which tensors need no look, to tell that a whole run is finite."""

from onnx import TensorProto, numpy_helper

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.replay.rewrite import Exposure
from graphdbg.backends.rules.screening import screening
from graphdbg.model.graph import Kind
from graphdbg.model.ops import UNREAD
from graphdbg.model.values import is_finite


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
    hidden = covered | _surely_finite(model)
    return Exposure(hidden=frozenset(hidden), sized=frozenset(sized & covered))


def _surely_finite(model: Model) -> set[str]:
    """Shapes, finite constants, and what is only put together from them. They are a great many."""
    graph = model.outline.graph
    found: set[str] = set()
    for each in model.outline.top.instructions:
        node, meaning = graph.nodes[each.name], graph.meaning(each.name)
        if node.kind is Kind.CONSTANT and (value := each.attribute("value")) is not None:
            is_safe = bool(value.raw_data) and is_finite(numpy_helper.to_array(value))
        else:
            pairs = zip(node.inputs, meaning.roles, strict=True)
            read = (name for name, role in pairs if role != UNREAD)
            is_safe = not meaning.op.makes_faults and found.issuperset(read)
        found.update(tensor for tensor, _ in each.outputs if is_safe)
    return found


def _uses_float16(model: Model) -> bool:
    outline = model.outline
    types = {*outline.elements.values()}
    for instruction in outline.top.instructions:
        types.update((instruction.attribute("to"), instruction.attribute("dtype")))
        types.update(each.t.data_type for each in instruction.proto.attribute)
    return TensorProto.FLOAT16 in types
