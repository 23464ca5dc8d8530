"""Chooses the tensors that the compiled checks look at."""

from collections.abc import Iterable, Sequence

from graphdbg.backends.jax.check.evaluation import Probe
from graphdbg.backends.jax.check.probes import non_finite
from graphdbg.backends.jax.graph.instructions import REARRANGING, Instruction, Value
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.rules.screening import screening
from graphdbg.model.ops import Flow
from graphdbg.model.ordering import reachable

_KEEPS_THE_SIGN = ("add", "reduce_sum", "sqrt", *REARRANGING)


def _covered(instructions: Iterable[Instruction], visible: set[Value]) -> set[Value]:
    """A loop may not run at all, so an op vouches only for the tensors of its own body."""
    ops = [
        (x.meaning, x.inputs, Value(x)) for x in instructions if x.apply and Value(x).holds_floats
    ]
    owners = {(y, each.instruction.context.owner) for _, inputs, each in ops for y in inputs}
    foreign = {value for value, owner in owners if value.instruction.context.owner is not owner}
    return screening(ops, visible).covered - foreign


def results_to_check(outline: Outline) -> list[int]:
    """Leaves out those whose faults show in others, as Adam's first moment's do in the weights."""
    values = [each.inputs[0] for each in outline.results]
    covered = _covered(outline.body, set(values))
    return [k for k, value in enumerate(values) if value.holds_floats and value not in covered]


def telling(outline: Outline) -> dict[Value, Probe]:
    """If these are finite, so is every tensor that a replay would record."""
    given = [*outline.arguments, *outline.constants]
    every = {x for each in (*given, *outline.inner) for x in each.outputs if x.holds_floats}
    every -= {
        x for x in every if x.instruction.is_a_bad_literal or x.instruction.op_type == "scan_list"
    }
    covered, doubtful = _covered(outline.inner, every), set[Value]()
    for each in (*given, *outline.inner):
        inputs = [x.instruction for x in each.inputs]
        is_new = each.meaning.op.makes_faults and each.op_type != "literal"
        is_new = is_new or any(x.is_a_bad_literal for x in inputs)
        if is_new or any(each.inputs[k] in doubtful for k in each.meaning.shown):
            doubtful.update(each.outputs)
    return dict.fromkeys((every & doubtful) - covered, non_finite)


def shown_in_results(outline: Outline) -> set[Value]:
    return reachable(outline.returned, _shown_in)


def _shown_in(value: Value) -> list[Value]:
    if not value.holds_floats or value.instruction.meaning.op.flow is Flow.INDEX:
        return []
    return [each for each in value.sources if each.holds_floats]


def only_passes_on_nans(value: Value, shown: set[Value]) -> bool:
    """Whether a NaN in it can only have come from a value that shows in the results anyway.

    JAX spells out a norm or a softmax, whose parts could each make a NaN of other inputs.
    """
    earlier = reachable([value], lambda each: () if each in shown else _nan_sources(each) or ())
    return all(each in shown or _nan_sources(each) is not None for each in earlier)


def _nan_sources(value: Value) -> list[Value] | None:
    """Those without whose fault it holds no NaN. None if its op can make one."""
    instruction, floats = value.instruction, [x for x in value.sources if x.holds_floats]
    if instruction.op_type == "literal":
        return []
    if not instruction.apply:
        return None
    if not instruction.meaning.op.makes_faults or _is_not_negative(value):
        return floats
    if instruction.op_type == "div" and floats[0].instruction.op_type == "exp":
        shifted = floats[0].sources[0]
        if shifted.instruction.op_type == "sub" and _is_a_fold(floats[1], "reduce_sum", floats[0]):
            logits, largest = shifted.sources
            return [logits] if _is_a_fold(largest, "reduce_max", logits) else None
    return None


def _is_not_negative(value: Value) -> bool:
    def terms(each: Value) -> Sequence[Value]:
        return each.sources if each.instruction.op_type in _KEEPS_THE_SIGN else ()

    def is_a_size(each: Value) -> bool:
        if each.instruction.op_type == "literal":
            return bool(each.instruction.constant >= 0)
        is_a_product = each.instruction.op_type == "mul" and len(set(each.sources)) == 1
        return is_a_product or each.instruction.meaning.op.name in ("abs", "square")

    return all(terms(x) or is_a_size(x) for x in reachable([value], terms))


def _is_a_fold(value: Value, op_type: str, of: Value) -> bool:
    while value.instruction.op_type in (*REARRANGING, "max"):
        value = value.sources[-1]
    return value.instruction.op_type == op_type and value.sources[0] == of
