"""Finds a loss scaler in a step, such as Flax's DynamicScale, and counts the updates it skips."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from graphdbg.backends.jax.graph.instructions import Cond, Value
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.shared.scaling import Streak
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Skipped

_CHOOSING = ("cond", "select_n")
_PASSING = ("carry", "convert_element_type", "max", "min", "select_n")


@dataclass
class Scaler:
    argument: int
    result: int
    """The places of its scale."""
    tested: list[Value]
    """The gradients whose finiteness it tests."""
    of_gradients: set[int]
    """The places of the results, such as a logged norm, that a skipped step leaves non-finite."""
    _streak: Streak = field(default_factory=Streak)

    def follow(self, before: float, after: float) -> Skipped | None:
        """Takes the scales of each call in turn."""
        return self._streak.skipped(before, [not after < before])


def scaler_in(outline: Outline) -> Scaler | None:
    """A step with one tests its gradients, and chooses among multiples of a `scale`."""
    tests = [each for each in outline.inner if each.op_type == "is_finite"]
    scales = {
        Value(each): k
        for k, each in enumerate(outline.arguments)
        if each.name.endswith("scale") and _is_a_number(Value(each))
    }
    if not (tests and scales and outline.has_gradients):
        return None
    after_gradients = _after_gradients(outline)
    tested = [each.inputs[0] for each in tests if each.inputs[0] in after_gradients]
    values = [each.inputs[0] for each in outline.results]
    of_gradients = {
        k
        for k, each in enumerate(outline.results)
        if values[k] in after_gradients and each not in outline.writes and each is not outline.loss
    }
    for k, value in enumerate(values if tested else ()):
        earlier = reachable([value], _multiple_of) if _is_a_number(value) else set()
        if any(each.instruction.op_type in _CHOOSING for each in earlier):
            for scale in earlier & scales.keys():
                return Scaler(scales[scale], k, tested, of_gradients)
    return None


def _is_a_number(value: Value) -> bool:
    return value.holds_floats and not value.aval.shape


def _multiple_of(value: Value) -> Sequence[Value]:
    instruction = value.instruction
    if isinstance(instruction, Cond):
        return instruction.choices(value.slot)
    has_a_literal = any(each.instruction.op_type == "literal" for each in instruction.inputs)
    is_a_multiple = instruction.op_type in ("div", "mul") and has_a_literal
    passes = is_a_multiple or instruction.op_type in _PASSING
    return [each for each in instruction.inputs if passes and each.holds_floats]


def _after_gradients(outline: Outline) -> set[Value]:
    users = outline.float_users
    gradients = (x for each in outline.inner if each.context.is_transposed for x in each.outputs)
    return reachable(gradients, lambda each: users.get(each, ()))
