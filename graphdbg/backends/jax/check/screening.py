"""Chooses the tensors that the compiled checks look at."""

from collections.abc import Iterable, Sequence

from graphdbg.backends.jax.check.probes import Probe, nans, non_finite
from graphdbg.backends.jax.graph.instructions import Cond, Instruction, Value, While
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.rules.screening import screening
from graphdbg.model.graph import Kind
from graphdbg.model.ordering import reachable

_DECIDING = ("argmax", "sort", "choose")
"""These count under any result. A comparison or a cast counts on the way to one without floats."""


def _covered(instructions: Iterable[Instruction], visible: set[Value]) -> set[Value]:
    """A loop may not run at all, so an op vouches only for the tensors of its own body."""
    ops = [
        (x.meaning, x.inputs, Value(x)) for x in instructions if x.apply and Value(x).holds_floats
    ]
    owners = {(y, each.instruction.context.owner) for _, inputs, each in ops for y in inputs}
    foreign = {value for value, owner in owners if value.instruction.context.owner is not owner}
    return screening(ops, visible).covered - foreign


def results_to_check(outline: Outline) -> list[int]:
    """Adam's first moment needs no look, for one, since its faults show in the new weights."""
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


def lookouts(outline: Outline) -> dict[Value, Probe]:
    """Where a NaN could become an answer that looks right, and show in no result."""
    results = [each.inputs[0] for each in outline.results]
    plain = reachable((x for x in results if x.holds_floats), _floats_before)
    answers = reachable((x for x in results if not x.holds_floats), _before)
    needed, varying = reachable(results, _before), _varying(outline)
    found: dict[Value, Probe] = {}
    for each in outline.inner:
        op = each.meaning.op
        counted = needed if op.name in _DECIDING else answers
        if op.decides and any(x in counted and not x.holds_floats for x in each.outputs):
            hidden = (x for x in each.inputs if x in varying and x not in plain)
            found |= dict.fromkeys(hidden, non_finite if op.name == "cast" else nans)
    return found


def _before(value: Value) -> Sequence[Value]:
    instruction = value.instruction
    owner = instruction.context.owner
    if isinstance(instruction, Cond):
        return [instruction.inputs[0], *instruction.choices(value.slot)]
    return [*instruction.inputs, *(owner.inputs if isinstance(owner, While) else ())]


def _floats_before(value: Value) -> list[Value]:
    return [each for each in _before(value) if each.holds_floats]


def _varying(outline: Outline) -> set[Value]:
    """The floats that are computed from floats that the function is given, unlike random ones."""
    users = outline.float_users
    sources = [*outline.arguments, *(x for x in outline.constants if x.op_type == "constant")]
    sources += [each for each in outline.inner if each.kind is Kind.OP and each.constant]
    return reachable(
        (x for each in sources for x in each.outputs if x.holds_floats), lambda x: users.get(x, ())
    )
