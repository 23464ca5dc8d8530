"""Chooses the tensors that the compiled checks look at."""

from collections.abc import Iterable

from graphdbg.backends.jax.check.evaluation import Probe
from graphdbg.backends.jax.check.probes import non_finite
from graphdbg.backends.jax.graph.instructions import Instruction, Value
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.rules.screening import screening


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
