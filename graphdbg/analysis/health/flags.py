"""What is wrong with a module, in words. docs/health.md has the thresholds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from graphdbg.analysis.elements import Operation, holds_floats, value_if_kept
from graphdbg.analysis.health import measures
from graphdbg.analysis.health.learning import Stuck, facts_of, why_stuck
from graphdbg.analysis.health.measures import Weight
from graphdbg.analysis.nan.finding import Finding
from graphdbg.analysis.training import loss_of, loss_scale_of, only_accumulates
from graphdbg.model.graph import node_of
from graphdbg.model.notes import IDLE_OPTIMIZER
from graphdbg.model.ops import Trait
from graphdbg.model.ordering import grouped, reachable
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Magnitude

_FEWEST_ELEMENTS = 8
_DEAD_SHARE = 0.995
_DEAD_GAIN = 1e-6
_SATURATED_SHARE = 0.9
_VANISHING = 1e-5
_EXPLODING = 1e4
_EXPLODING_AGAINST_THE_WEIGHT = 1e3
_WHY_NOT_UPDATED = {
    Stuck.NO_OPTIMIZER: "no optimizer writes it",
    Stuck.ROUNDED: "its update is zero, or lost in rounding",
    Stuck.HELD: "its update is zero, or lost in rounding",
}


class FlagCode(Enum):
    """The kinds of flag, each with the words by which it is shown."""

    NOT_FINITE = "NaN or infinity"
    DEAD = "dead"
    SATURATED = "saturated"
    VANISHING = "vanishing gradient"
    EXPLODING = "exploding gradient"
    SPOILT = "non-finite gradient"
    MISSING = "missing gradient"
    NOT_UPDATED = "not updated"


class HealthFlag(NamedTuple):
    scope: str
    code: FlagCode
    text: str
    tensor: str
    """What to look at, by a name that `pt` takes."""


def of_faults(run: Run, findings: Sequence[Finding]) -> Iterator[HealthFlag]:
    """Flags each fault where it began, and a non-finite loss that no fault explains."""
    for finding in findings:
        record = finding.origin.record
        word = run.non_finite[record.order].word
        text = f"{word} begins at {record.node_name}: {finding.cause.text}. `why` says more"
        yield HealthFlag(
            run.graph.scope(record.node_name), FlagCode.NOT_FINITE, text, record.tensor_name
        )
    loss = loss_of(run)
    if not findings and loss and loss.order in run.non_finite:
        text = f"the loss is {run.non_finite[loss.order].word}"
        yield HealthFlag("", FlagCode.NOT_FINITE, text, loss.tensor_name)


def without_fresh_zeros(
    run: Run, found: Sequence[HealthFlag], weights: Sequence[Weight], forward: set[str]
) -> list[HealthFlag]:
    """Leaves out what follows from a layer that starts at zero, and is about to leave it.

    That is by design in a LoRA adapter, a gated residual branch or a policy's head. The layer's
    output is zero, and so is the gradient of all that reaches the loss only by way of it.
    """
    graph = run.graph

    def is_zero(name: str) -> bool:
        records = run.by_name.get(f"{name}:0", ())
        return any((x := measures.activation(run, each)) and x.zeros == 1 for each in records[-1:])

    def users(name: str) -> list[str]:
        return [each for each in graph.recipients(name) if each in forward]

    def inputs(name: str) -> list[str]:
        return [each for each in map(node_of, graph.nodes[name].inputs) if each in forward]

    fresh = [x.user for x in weights if x.norm == 0 and x.gradient and is_zero(x.user)]
    fresh = [name for name in fresh if not any(map(is_zero, inputs(name)))]
    zeros = reachable(fresh, lambda name: filter(is_zero, users(name)))
    # A sum passes its gradient on, whatever its other terms are.
    takers = (x for name in zeros for x in users(name) if not graph.meaning(x).op.has(Trait.ADDS))
    starved = reachable([*zeros, *takers], inputs)
    expected = {(FlagCode.DEAD, f"{name}:0") for name in zeros}
    expected |= {(FlagCode.MISSING, f"{x.name}.grad") for x in weights if x.user in starved}
    return [each for each in found if (each.code, each.tensor) not in expected]


def _place(run: Run, record: TensorRecord) -> str:
    return run.graph.scope(record.node_name) or record.node_name


def _own_name(run: Run, node: str) -> str:
    """Its op type, with any number that tells it from others, as the gates of an LSTM have."""
    op_type, last = run.graph.nodes[node].op_type, node.rpartition("/")[2]
    return last if last.startswith(op_type) else op_type


def of_activations(
    run: Run,
    forward: Sequence[str],
    outputs: Mapping[TensorRecord, Magnitude | None],
    weights: Sequence[Weight],
) -> Iterator[HealthFlag]:
    varying, graph = set(forward), run.graph
    last_layer = run.by_name.get(f"{weights[-1].user}:0") if weights else None
    dead = [x for x, found in outputs.items() if found and found.zeros == 1 and _is_large(x)]
    for name in forward:
        meaning = graph.meaning(name)
        record = run.by_name.get(f"{name}:0", [None])[-1]
        if not meaning.op.has(Trait.ACTIVATES) or not record or not _is_large(record):
            continue
        # A confident output and a loss that is met are no faults.
        if last_layer and record.order > last_layer[-1].order:
            continue
        if _is_dead(run, record):
            dead.append(record)
        elif 1 in (limits := meaning.settings.get("saturates", ())):
            value = value_if_kept(run, record)
            share = 0.0 if value is None else measures.saturated_share(value, limits)
            if share > _SATURATED_SHARE:
                text = f"{share:.0%} of the outputs of its {_own_name(run, name)} are at a limit"
                yield HealthFlag(_place(run, record), FlagCode.SATURATED, text, record.tensor_name)
    for record in sorted({_first_zero(run, each, varying) for each in dead}):
        found = measures.activation(run, record)
        extent = "all" if found is None or found.zeros == 1 else "nearly all"
        text = f"the output of its {_own_name(run, record.node_name)} is {extent} zeros"
        yield HealthFlag(_place(run, record), FlagCode.DEAD, text, record.tensor_name)


def _is_large(record: TensorRecord) -> bool:
    return holds_floats(record) and (record.size or 0) >= _FEWEST_ELEMENTS


def _is_dead(run: Run, record: TensorRecord) -> bool:
    """Whether it is nearly all zeros, or tiny beside its input, as a dead GELU is."""
    made = measures.activation(run, record)
    if made is None or made.zeros >= _DEAD_SHARE:
        return made is not None
    source = Operation(run, record).operand("x") if made.rms < 1e-3 else None
    given = source and measures.activation(run, source)
    return bool(given and made.rms < _DEAD_GAIN * given.rms)


def _first_zero(run: Run, record: TensorRecord, varying: set[str]) -> TensorRecord:
    """Goes back to the first layer that gives zeros, since later ones only pass them on."""
    while True:
        given = (x for x in Operation(run, record).given if x.node_name in varying)
        zeros = (x for x in filter(_is_large, given) if _is_dead(run, x))
        if (earlier := next(zeros, None)) is None:
            return record
        record = earlier


def total(norms: Sequence[float | None]) -> float | None:
    known = [each for each in norms if each is not None]
    return math.hypot(*known) if known else None


def of_weights(run: Run, weights: Sequence[Weight], has_overflowed: bool) -> Iterator[HealthFlag]:
    """Judges a module's weights together, since a healthy bias may have a zero gradient."""
    by_scope = grouped((each.scope, each) for each in weights)
    gradients = {scope: total([x.gradient for x in own]) for scope, own in by_scope.items()}
    last = next((x for x in reversed(gradients.values()) if x and math.isfinite(x)), None)
    is_unscaled = loss_scale_of(run) is not None
    for scope, own in by_scope.items():
        size = (total([each.norm for each in own]) or 0.0) if is_unscaled else math.inf
        if found := _about_a_gradient(gradients[scope], last, size, has_overflowed):
            largest = max(own, key=lambda each: each.gradient or 0)
            yield HealthFlag(scope, *found, f"{largest.name}.grad")
        yield from _about_missing_gradients(run, own)
    yield from _about_updates(run, weights)


def _about_a_gradient(
    norm: float | None, last: float | None, size: float, has_overflowed: bool
) -> tuple[FlagCode, str] | None:
    """Compares its norm with the last layer's, and with the `size` of its weights."""
    if norm is None:
        return None
    if not math.isfinite(norm):
        code = FlagCode.EXPLODING if has_overflowed else FlagCode.SPOILT
        return code, "it holds a NaN or an infinity, which `why` explains"
    if not norm:
        return FlagCode.MISSING, "it is zero in every element"
    if last and not _VANISHING * last <= norm <= _EXPLODING * last:
        code = FlagCode.VANISHING if norm < last else FlagCode.EXPLODING
        return code, f"its norm is {norm:.2g}, and the last layer's is {last:.2g}"
    if norm > _EXPLODING_AGAINST_THE_WEIGHT * max(size, 1):
        return FlagCode.EXPLODING, f"its norm is {norm:.2g}, and the weights' is {size:.2g}"
    return None


def _about_missing_gradients(run: Run, own: Sequence[Weight]) -> Iterator[HealthFlag]:
    if not run.graph.gradient_nodes:
        return
    for each in own:
        is_meant_to_learn = each.is_written if each.is_trainable is None else each.is_trainable
        if is_meant_to_learn and not each.is_reached:
            text = f"no gradient reaches {each.name}, as after a detach"
            yield HealthFlag(each.scope, FlagCode.MISSING, text, each.name)
            return


def _about_updates(run: Run, weights: Sequence[Weight]) -> Iterator[HealthFlag]:
    learning = [each for each in weights if each.gradient and math.isfinite(each.gradient)]
    if run.skipped or not learning:
        return
    if not any(each.is_written for each in learning):
        if run.has_note(IDLE_OPTIMIZER):
            text = (
                "the optimizer stepped with no gradients. Does it hold another model's weights, "
                "or does zero_grad come between backward and step?"
            )
            yield HealthFlag("", FlagCode.NOT_UPDATED, text, learning[0].name)
        return
    stuck = [each for each in learning if not each.is_written or each.update == 0]
    if len(stuck) == len(learning) and only_accumulates(run):
        return
    if len(stuck) == len(learning) > 1:
        text = "no weight has changed: is the learning rate 0?"
        yield HealthFlag("", FlagCode.NOT_UPDATED, text, stuck[0].name)
        return
    facts = [facts_of(run, each) for each in stuck]
    reasons = why_stuck(facts, [facts_of(run, each) for each in learning])
    found = (x for x in stuck if reasons.get(x.name) in _WHY_NOT_UPDATED)
    for scope, (first, *_) in grouped((each.scope, each) for each in found).items():
        text = f"{first.name} has a gradient, but {_WHY_NOT_UPDATED[reasons[first.name]]}"
        yield HealthFlag(scope, FlagCode.NOT_UPDATED, text, first.name)
