"""Tells weights and other state from batches. To JAX they are all just arguments."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from graphdbg.backends.jax.graph.instructions import REARRANGING, Cond, Instruction, Value
from graphdbg.model.graph import Kind
from graphdbg.model.ordering import grouped
from graphdbg.model.values import NonFinite

_STATE = re.compile(
    r"(\w*(params?|parameters|variables|state|model)|weights|theta|opt|optimizer)(/|$)"
    r"|.*/(params|batch_stats|kernel|bias)(/|$)"
)
_KEEPING = frozenset(
    ["add", "carry", "clamp", "convert_element_type", "max", "min", "scatter-add", "scan_list",
     "scan_slice", "scan_stack", "select_n", "slice", "sub", "while_result", *REARRANGING]
)  # fmt: skip
_GRADIENTS = re.compile(r"(\w+_)?(grads?|gradients?)(/|$)")
_LEAST_DECAY = 0.5


def is_named_as_state(name: str) -> bool:
    return bool(_STATE.match(name))


def is_named_as_gradients(name: str) -> bool:
    return bool(_GRADIENTS.match(name))


def by_parameter(arguments: Iterable[Instruction]) -> list[list[Instruction]]:
    """The leaves of each of the function's own arguments."""
    own = (each for each in arguments if not each.name.startswith("constant"))
    return list(grouped((each.name.partition("/")[0], each) for each in own).values())


def differentiated(
    arguments: Sequence[Instruction], gradients: Sequence[Instruction]
) -> list[Instruction]:
    """The leaves of the first argument that fits the returned gradients, or else of the first."""
    trees = by_parameter(each for each in arguments if Value(each).holds_floats)
    shapes = Counter(each.avals[0].shape for each in gradients)
    fitting = (x for x in trees if Counter(each.avals[0].shape for each in x) <= shapes)
    return next(fitting, trees[0] if trees else [])


def fed(arguments: Sequence[Instruction]) -> list[Instruction]:
    """The batch. Weights that nothing else gives away come first, and lack the samples' axis."""
    arrays = (x for x in arguments if x.avals[0].shape and not _is_a_random_key(x))
    trees = by_parameter(each for each in arrays if each.kind is Kind.FEED)
    lengths = [{each.avals[0].shape[0] for each in tree} for tree in trees]
    has_weights = any(each.kind is Kind.VARIABLE for each in arguments)
    if not has_weights and trees[1:] and not lengths[0] <= set().union(*lengths[1:]):
        del trees[0]
    return [each for tree in trees for each in tree]


def _is_a_random_key(argument: Instruction) -> bool:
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
