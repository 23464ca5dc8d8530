"""Tells weights and other state from batches. To JAX they are all just arguments."""

import re
from collections import deque
from collections.abc import Sequence

from graphdbg.backends.jax.graph.instructions import Cond, Instruction, Value
from graphdbg.model.values import NonFinite

_STATE = re.compile(
    r"(\w*(params?|parameters|variables|state|model)|weights|theta|opt|optimizer)(/|$)"
    r"|.*/(params|batch_stats|kernel|bias)(/|$)"
)
_KEEPING = frozenset(
    ["add", "carry", "clamp", "concatenate", "convert_element_type", "max", "min", "scatter-add",
     "scan_list", "scan_slice", "scan_stack", "select_n", "slice", "sub", "while_result"]
)  # fmt: skip
_GRADIENTS = re.compile(r"(\w+_)?(grads?|gradients?)(/|$)")
_LEAST_DECAY = 0.5


def is_named_as_state(name: str) -> bool:
    return bool(_STATE.match(name))


def is_named_as_gradients(name: str) -> bool:
    return bool(_GRADIENTS.match(name))


def is_a_random_key(argument: Instruction) -> bool:
    """Of the old kind too, which is a pair of unsigned integers."""
    aval = argument.avals[0]
    return str(aval.dtype).startswith("key<") or (
        aval.dtype == "uint32" and aval.shape[-1:] == (2,)
    )


def updated_by(result: Value, arguments: set[Instruction]) -> Instruction | None:
    """The nearest of the arguments to which the result only adds, perhaps after a decay."""
    pending, seen = deque([result]), {result}
    while pending:
        value = pending.popleft()
        is_alike = (value.aval.shape, value.aval.dtype) == (result.aval.shape, result.aval.dtype)
        if value.instruction in arguments and is_alike and value != result:
            return value.instruction
        earlier = [each for each in _kept_from(value) if each not in seen]
        pending.extend(earlier)
        seen.update(earlier)
    return None


def _kept_from(value: Value) -> Sequence[Value]:
    instruction = value.instruction
    if instruction.context.is_transposed:
        return ()
    if isinstance(instruction, Cond):
        return instruction.choices(value.slot)
    if instruction.op_type == "mul":
        first, second = instruction.inputs
        return [x for x, factor in ((first, second), (second, first)) if _is_a_decay(factor)]
    return instruction.inputs if instruction.op_type in _KEEPING else ()


def _is_a_decay(factor: Value) -> bool:
    if factor.instruction.op_type != "literal":
        return not factor.aval.shape
    return bool(_LEAST_DECAY <= abs(factor.instruction.constant) <= 1)


def is_a_start_value(users: Sequence[Instruction], counts: NonFinite) -> bool:
    """Whether an argument's infinities only say "nothing yet", as those of a running minimum do.

    That also holds for one that the step hands back untouched.
    """
    op_types = {each.op_type for each in users}
    if counts.total == counts.positive_inf:
        return op_types <= {"min", "scatter-min"}
    if counts.total == counts.negative_inf:
        return op_types <= {"max", "scatter-max"}
    return not counts.nan and not op_types
