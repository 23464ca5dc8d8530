"""Finds where a step could lose a fault on the way to its results.

Decisions and gradient norms are found by the shared rule. This adds the tests by which a step
skips or mends a bad update, and the comparisons that end a loop.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from graphdbg.backends.jax.graph.instructions import (
    REARRANGING,
    Cond,
    Instruction,
    Value,
    While,
    parts_first,
)
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.rules import hidden_nans
from graphdbg.backends.rules.hidden_nans import GraphOp, Hidden
from graphdbg.model.ops import Flow, unknown
from graphdbg.model.ordering import reachable

_ANY_FAULT = Hidden.NAN | Hidden.INFINITY
_KEEPS_THE_SIGN = ("add", "reduce_sum", "sqrt", *REARRANGING)
_KEEPS_TRUE = ("or", "reduce_or", *REARRANGING)
_KEEPS_FALSE = ("and", "reduce_and", *REARRANGING)


class Sign(NamedTuple):
    """A scalar of the step, and the value that it must have had if a fault was hidden."""

    scalar: Value
    value: float | bool


class Handling(Enum):
    """What the program does on purpose with a fault in a hiding place."""

    NONE = auto()
    UPDATE = auto()
    """It leaves out or mends the training update."""
    TRIAL = auto()
    """It rejects a proposal, and keeps what it had."""


class HidingPlace(NamedTuple):
    op: Instruction
    value: Value
    hidden: Hidden
    purpose: Handling = Handling.NONE
    sign: Sign | None = None


def hiding_places(outline: Outline) -> list[HidingPlace]:
    """One for each value."""
    tests = list(filter(None, (_as_a_test(outline, each) for each in outline.inner)))
    trials = _Trials(outline)
    # A loss that is computed at the proposal is no loss of the step's own.
    of_updates = [
        x for x in tests if not (x.value.aval.shape == () and trials.is_one(x.op, x.value))
    ]
    places = {each.value: each for each in _update_tests(outline, of_updates)}
    for each in tests:
        if each.value not in places and trials.is_one(each.op, each.value):
            places[each.value] = HidingPlace(each.op, each.value, Hidden.NAN, Handling.TRIAL)
    shown = reachable(outline.returned, _shown_in)
    for op, value, hidden in _by_the_shared_rule(outline):
        place = HidingPlace(op, value, hidden, sign=_sign_of(outline, value, hidden))
        if op.meaning.op.name == "compare" and trials.is_one(op, value):
            place = place._replace(purpose=Handling.TRIAL, sign=None)
        elif trials.chooses(op) and place.sign and _is_about_the_update(outline, place):
            place = place._replace(purpose=Handling.UPDATE)  # such as a limit on the gradient norm
        elif hidden is Hidden.NAN and _only_passes_on_nans(value, shown):
            continue
        _add(places, place)
    for loop in (each for each in outline.inner if isinstance(each, While)):
        # A NaN can end a loop before it has spread to the loop's results.
        for op, value in ((x, y) for x in loop.comparisons for y in x.inputs):
            if value.instruction.op_type != "literal":
                _add(places, HidingPlace(op, value, Hidden.NAN))
    return list(places.values())


def _add(places: dict[Value, HidingPlace], place: HidingPlace) -> None:
    known = places.setdefault(place.value, place)
    if known.purpose is Handling.NONE and place.purpose is not Handling.NONE:
        places[place.value] = place
    elif known.purpose is Handling.NONE and place.hidden not in known.hidden:
        places[place.value] = known._replace(hidden=_ANY_FAULT, sign=None)


class _Trials:
    """Finds the verdicts on a proposal: they choose between it and an earlier value, unchanged."""

    def __init__(self, outline: Outline) -> None:
        self._choices: list[tuple[set[Value], list[Value]]] = []
        """For each choice: what its verdict is made from, and its proposals."""
        cones: dict[Value, set[Value]] = {}
        for each in outline.inner:
            if each.op_type not in ("select_n", "cond") or each.context.is_in_a_derivative:
                continue
            for verdict, *options in (x.sources for x in each.outputs if x.holds_floats):
                proposals = [x for x in options if not _is_an_earlier_value(x, each)]
                if proposals and len(proposals) < len(options):
                    if verdict not in cones:
                        cones[verdict] = reachable([verdict], _in_this_iteration)
                    self._choices.append((cones[verdict], proposals))

    def chooses(self, op: Instruction) -> bool:
        return any(Value(op) in cone for cone, _ in self._choices)

    def is_one(self, op: Instruction, judged: Value) -> bool:
        proposals = [x for cone, own in self._choices if Value(op) in cone for x in own]
        if not proposals or op.context.is_in_a_derivative:
            return False
        return not reachable([judged], _in_this_iteration).isdisjoint(proposals)


def _is_an_earlier_value(value: Value, choice: Instruction) -> bool:
    """After its loop, a carry is something new."""
    while value.instruction.op_type in REARRANGING and len(value.sources) == 1:
        value = value.sources[0]
    op_type, loop = value.instruction.op_type, value.instruction.context.owner
    return op_type == "argument" or (op_type in ("carry", "scan_slice") and loop in choice.owners)


def _in_this_iteration(value: Value) -> Sequence[Value]:
    return () if value.instruction.op_type == "carry" else value.sources


def _sign_of(outline: Outline, value: Value, hidden: Hidden) -> Sign | None:
    if value.aval.shape or value not in outline.after_gradients or hidden == _ANY_FAULT:
        return None
    return Sign(value, float("nan" if hidden is Hidden.NAN else "inf"))


def _by_the_shared_rule(outline: Outline) -> Iterator[tuple[Instruction, Value, Hidden]]:
    literals = [each for each in outline.constants if each.op_type == "literal"]
    instructions = [*literals, *parts_first(outline.body)]
    ops = [GraphOp("", unknown(0), (), [x], is_backward=True) for x in outline.given_gradients]
    ops += [op for k, each in enumerate(instructions) for op in _graph_ops(str(k), each)]
    results = [each.inputs[0] for each in outline.results]
    shown = reachable(results, lambda x: [x.sources[k] for k in x.instruction.meaning.shown])

    def may_be_a_norm(value: Value) -> bool:
        """That of each row too, unless its infinity would show in a result, as Adafactor's does."""
        is_of_rows = value.instruction.op_type == "reduce_sum" and value not in shown
        return is_of_rows or value.aval.size == 1

    for each in hidden_nans.lookouts(ops, results, _element_of, may_be_a_norm):
        yield instructions[int(each.node)], each.tensor, each.hidden
    # In eager code the sum that made a norm lies in an earlier op.
    divisions = [each for each in outline.inner if each.meaning.op.name == "div"]
    for value in outline.given_gradients:
        if divisions and value.aval.size == 1:
            yield divisions[0], value, Hidden.INFINITY


def _graph_ops(name: str, instruction: Instruction) -> list[GraphOp[Value]]:
    if isinstance(instruction, Cond):
        outputs = instruction.outputs
        return [GraphOp(name, unknown(len(x.sources)), x.sources, [x]) for x in outputs]
    owner = instruction.context.owner
    op = GraphOp(
        name,
        instruction.meaning,
        instruction.inputs,
        instruction.outputs,
        is_backward=instruction.context.is_transposed,
        is_always_finite=instruction.op_type == "literal",
        also_reads=owner.inputs if isinstance(owner, While) else (),
    )
    return [op]


def _element_of(value: Value) -> hidden_nans.Element:
    if value.holds_floats:
        return "float"
    return "bool" if getattr(value.aval, "dtype", None) == "bool" else "integer"


def _update_tests(outline: Outline, every_test: Sequence[HidingPlace]) -> Iterator[HidingPlace]:
    gradients = outline.after_gradients
    if not gradients:
        return
    results = [each.inputs[0] for each in outline.results]
    updates = reachable((x for x in results if x in gradients), lambda each: each.sources)
    by_value: dict[Value, list[HidingPlace]] = {}
    for test in every_test:
        if _is_about_the_update(outline, test):
            by_value.setdefault(test.value, []).append(test)
    for tests in by_value.values():
        # Eager code tests in one op, and acts on the answer in a later one.
        acting = [x for x in tests if Value(x.op) in updates or x.value in outline.given_gradients]
        if acting:
            hidden = _ANY_FAULT if len({x.hidden for x in acting}) > 1 else acting[0].hidden
            signs = (x.sign for x in tests if x.sign and hidden in x.hidden)
            yield acting[0]._replace(hidden=hidden, sign=next(signs, None))


def _as_a_test(outline: Outline, op: Instruction) -> HidingPlace | None:
    """`isfinite(x)`, `x != x`, or a comparison with an infinity."""
    if op.op_type != "is_finite" and op.meaning.op.name != "compare":
        return None
    values = [each for each in op.inputs if not each.instruction.is_a_bad_literal]
    if len(set(values)) != 1 or not values[0].holds_floats:
        return None
    if op.op_type == "is_finite":
        hidden, if_bad = _ANY_FAULT, False
    elif len(values) == 2:
        hidden, if_bad = Hidden.NAN, op.op_type == "ne"
    elif op.op_type in ("eq", "ne"):
        hidden, if_bad = Hidden.INFINITY, op.op_type == "eq"
    else:
        return HidingPlace(op, values[0], _ANY_FAULT, Handling.UPDATE)
    return HidingPlace(op, values[0], hidden, Handling.UPDATE, _flag(outline, Value(op), if_bad))


def _flag(outline: Outline, verdicts: Value, if_bad: bool) -> Sign | None:
    """Follows a test's verdicts to the one truth value into which the program folds them."""
    sign = None
    while True:
        if not verdicts.aval.shape:
            sign = Sign(verdicts, if_bad)
        users = outline.users.get(verdicts, ())
        if len(users) != 1 or verdicts in outline.returned:
            return sign
        verdicts = users[0]
        if verdicts.instruction.op_type == "not":
            if_bad = not if_bad
        elif verdicts.instruction.op_type not in (_KEEPS_TRUE if if_bad else _KEEPS_FALSE):
            return sign


def _is_about_the_update(outline: Outline, test: HidingPlace) -> bool:
    """Whether it tests the gradients or the loss.

    A sampler tests a mixture of both, and a line search tests in a `while`. Those are trials.
    """
    if test.op.context.is_in_a_derivative or any(isinstance(x, While) for x in test.op.owners):
        return False

    def earlier(value: Value) -> Sequence[Value]:
        is_the_end = value.instruction.context.is_in_a_derivative
        return () if is_the_end else [each for each in value.sources if each.holds_floats]

    origins = reachable([test.value], earlier)
    contexts = [x.instruction.context for x in origins]
    of_the_loss = any(x.is_differentiated and not x.is_transposed for x in contexts)
    if any(x.is_transposed for x in contexts) or not origins.isdisjoint(outline.given_gradients):
        return not of_the_loss
    return of_the_loss and not test.value.aval.shape


def _shown_in(value: Value) -> list[Value]:
    if not value.holds_floats or value.instruction.meaning.op.flow is Flow.INDEX:
        return []
    return [each for each in value.sources if each.holds_floats]


def _only_passes_on_nans(value: Value, shown: set[Value]) -> bool:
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
