"""Finds the argument that is a step's loss scale, as in Flax's DynamicScale."""

from collections.abc import Collection, Mapping, Sequence

from graphdbg.backends.jax.graph.instructions import Instruction, Value
from graphdbg.model.ordering import reachable

_PASSING = ("broadcast_in_dim", "convert_element_type", "integer_pow", "reshape")


def place_of_scale(
    arguments: Sequence[Instruction],
    users: Mapping[Value, Sequence[Value]],
    after_gradients: Collection[Value],
) -> int | None:
    """It is a number whose name ends in `scale`, and by which the gradients are divided."""

    def derived(value: Value) -> list[Value]:
        made = users.get(value, ())
        return [x for x in made if x.instruction.op_type in _PASSING or _is_a_reciprocal(x)]

    for place, argument in enumerate(arguments):
        scale = Value(argument)
        if argument.name.endswith("scale") and scale.holds_floats and not scale.aval.shape:
            uses = (x for each in reachable([scale], derived) for x in users.get(each, ()))
            if any(_unscales(each.instruction, after_gradients) for each in uses):
                return place
    return None


def _is_a_reciprocal(value: Value) -> bool:
    instruction = value.instruction
    return instruction.op_type == "div" and instruction.inputs[0].instruction.op_type == "literal"


def _unscales(instruction: Instruction, after_gradients: Collection[Value]) -> bool:
    if instruction.context.is_in_a_derivative or instruction.op_type not in ("div", "mul"):
        return False
    return any(each in after_gradients for each in instruction.inputs)
