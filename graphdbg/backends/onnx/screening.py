"""Which tensors need no look, to tell that a whole run is finite."""

from collections.abc import Mapping

from onnx import TensorProto, numpy_helper

from graphdbg.backends.onnx.model import Model
from graphdbg.backends.onnx.rewrite import Plan
from graphdbg.model.values import is_finite

_MOVES = frozenset(["Concat", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"])
_GATHER_FAULTS = {"MatMul": 2, "ReduceMean": 1, "ReduceSum": 1}
"""These can also make a full output of an empty input, in which an earlier fault was lost."""
_KEEP_FAULTS = {
    **dict.fromkeys(["Add", "Sub", "Mul"], 2),
    **dict.fromkeys(["Div", "Neg", "Abs", "Sqrt", "Log", "Identity"], 1),
    **dict.fromkeys(["Reshape", "Transpose", "Unsqueeze"], 1),
    **_GATHER_FAULTS,
}
"""How many of an op's first inputs are finite whenever its output is finite and not empty."""


def screening_plan(model: Model) -> Plan:
    """Hides the tensors whose NaN or infinity would show in a later one."""
    if model.random or _uses_float16(model):
        # A random draw could not be shown again, and float16 overflows only where it is an output.
        return Plan()
    hidden = _inputs_of(model, _KEEP_FAULTS) | _surely_finite(model)
    return Plan(hidden=hidden, sized=_inputs_of(model, _GATHER_FAULTS))


def _surely_finite(model: Model) -> set[str]:
    """Shapes, finite constants, and what is only put together from them. They are a great many."""
    found = {""}
    for instruction in model.outline.top.instructions:
        op_type = "" if instruction.proto.domain else instruction.proto.op_type
        if op_type == "Constant" and (value := instruction.attribute("value")) is not None:
            is_safe = bool(value.raw_data) and is_finite(numpy_helper.to_array(value))
        else:
            is_safe = op_type == "Shape" or (
                op_type in _MOVES and found.issuperset(instruction.inputs)
            )
        found.update(tensor for tensor, _ in instruction.outputs if is_safe)
    return found - {""}


def _inputs_of(model: Model, counts: Mapping[str, int]) -> frozenset[str]:
    instructions = (
        instruction
        for instruction in model.outline.top.instructions
        if not instruction.proto.domain
    )
    return frozenset(
        tensor
        for instruction in instructions
        for tensor in instruction.inputs[: counts.get(instruction.proto.op_type, 0)]
    )


def _uses_float16(model: Model) -> bool:
    outline = model.outline
    types = {*outline.elements.values()}
    types.update(each.data_type for each in outline.top.weights.values() if each)
    for instruction in outline.top.instructions:
        types.update((instruction.attribute("to"), instruction.attribute("dtype")))
        types.update(each.t.data_type for each in instruction.proto.attribute)
    return TensorProto.FLOAT16 in types
