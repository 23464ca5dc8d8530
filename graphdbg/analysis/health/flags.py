"""What is wrong with a module, in words. docs/health.md has the thresholds."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from graphdbg.analysis.elements import Operation, holds_floats
from graphdbg.analysis.health import measures
from graphdbg.analysis.health.weights import Weight
from graphdbg.model.notes import IDLE_OPTIMIZER
from graphdbg.model.run import Run, TensorRecord

_ACTIVATIONS = ("clamp", "bounded", "elementwise")
_FEWEST_ELEMENTS = 8
_DEAD_SHARE = 0.995
_DEAD_GAIN = 1e-6
_SATURATED_SHARE = 0.9
_VANISHING = 1e-5
_EXPLODING = 1e4
_EXPLODING_AGAINST_THE_WEIGHT = 1e3
_ACCUMULATOR = re.compile("gradient_accumulator|acc_grads")
"""Where Keras and Optax add up gradients over the steps that leave the weights alone."""


class Flag(NamedTuple):
    scope: str
    word: str
    text: str
    tensor: str
    """What to look at, by a name that `pt` takes."""


def unexpected(found: Sequence[Flag], adapters: Sequence[tuple[Weight, Weight]]) -> list[Flag]:
    """Without the zeros from which LoRA's adapters are meant to start."""
    expected = {("missing gradient", f"{first.name}.grad") for first, _ in adapters}
    expected |= {("dead", f"{second.user}:0") for _, second in adapters}
    return [each for each in found if (each.word, each.tensor) not in expected]


def _place(run: Run, record: TensorRecord) -> str:
    return run.graph.scope(record.node_name) or record.node_name


def _own_name(run: Run, node: str) -> str:
    """Its op type, with any number that tells it from others, as the gates of an LSTM have."""
    op_type, last = run.graph.nodes[node].op_type, node.rpartition("/")[2]
    return last if last.startswith(op_type) else op_type


def of_activations(
    run: Run,
    forward: Sequence[str],
    outputs: Mapping[TensorRecord, measures.Activation | None],
    weights: Sequence[Weight],
) -> Iterator[Flag]:
    varying, graph = set(forward), run.graph
    last_layer = run.by_name.get(f"{weights[-1].user}:0") if weights else None
    dead = [x for x, found in outputs.items() if found and found.zeros == 1 and _is_large(x)]
    for name in forward:
        meaning = graph.meaning(name)
        record = run.by_name.get(f"{name}:0", [None])[-1]
        if meaning.op.name not in _ACTIVATIONS or not record or not _is_large(record):
            continue
        # A confident output and a loss that is met are no faults.
        if last_layer and record.order > last_layer[-1].order:
            continue
        if _is_dead(run, record):
            dead.append(record)
        elif 1 in (limits := meaning.settings.get("saturates", ())):
            value = measures.value_if_kept(run, record)
            share = 0.0 if value is None else measures.saturated_share(value, limits)
            if share > _SATURATED_SHARE:
                text = f"{share:.0%} of the outputs of its {_own_name(run, name)} are at a limit"
                yield Flag(_place(run, record), "saturated", text, record.tensor_name)
    for record in sorted({_first_zero(run, each, varying) for each in dead}):
        found = measures.activation(run, record)
        extent = "all" if found is None or found.zeros == 1 else "nearly all"
        text = f"the output of its {_own_name(run, record.node_name)} is {extent} zeros"
        yield Flag(_place(run, record), "dead", text, record.tensor_name)


def _is_large(record: TensorRecord) -> bool:
    return holds_floats(record) and (record.size or 0) >= _FEWEST_ELEMENTS


def _is_dead(run: Run, record: TensorRecord) -> bool:
    """A smooth activation gives tiny numbers where a ReLU gives zeros."""
    made = measures.activation(run, record)
    if made is None or made.zeros >= _DEAD_SHARE:
        return made is not None
    source = Operation(run, record).operand("x") if made.rms < 1e-3 else None
    given = source and measures.activation(run, source)
    return bool(given and made.rms < _DEAD_GAIN * given.rms)


def _first_zero(run: Run, record: TensorRecord, varying: set[str]) -> TensorRecord:
    """Zeros pass through many layers, of which only the first is to blame."""
    while True:
        given = (x for _, x in Operation(run, record).read() if x.node_name in varying)
        zeros = (x for x in filter(_is_large, given) if _is_dead(run, x))
        if (earlier := next(zeros, None)) is None:
            return record
        record = earlier


def total(norms: Sequence[float | None]) -> float | None:
    known = [each for each in norms if each is not None]
    return math.hypot(*known) if known else None


def of_weights(run: Run, weights: Sequence[Weight]) -> Iterator[Flag]:
    """A module's weights count together, since a bias may have no effect, and so no gradient."""
    by_scope: dict[str, list[Weight]] = {}
    for each in weights:
        by_scope.setdefault(each.scope, []).append(each)
    gradients = {scope: total([x.gradient for x in own]) for scope, own in by_scope.items()}
    last = next((x for x in reversed(gradients.values()) if x and math.isfinite(x)), None)
    is_scaled = any(each.dtype == "float16" for each in run.records)
    for scope, own in by_scope.items():
        size = math.inf if is_scaled else total([each.norm for each in own]) or 0.0
        if found := _about_a_gradient(gradients[scope], last, size):
            largest = max(own, key=lambda each: each.gradient or 0)
            yield Flag(scope, *found, f"{largest.name}.grad")
        yield from _about_missing_gradients(run, own)
    yield from _about_updates(run, weights)


def _about_a_gradient(
    norm: float | None, last: float | None, size: float
) -> tuple[str, str] | None:
    """It is held against that of the last layer, which a loss scale changes alike."""
    if norm is None:
        return None
    if not math.isfinite(norm):
        return "exploding gradient", "it holds a NaN or an infinity, which `why` explains"
    if not norm:
        return "missing gradient", "it is zero in every element"
    if last and norm < _VANISHING * last:
        return "vanishing gradient", f"its norm is {norm:.2g}, and the last layer's is {last:.2g}"
    if last and norm > _EXPLODING * last:
        return "exploding gradient", f"its norm is {norm:.2g}, and the last layer's is {last:.2g}"
    if norm > _EXPLODING_AGAINST_THE_WEIGHT * max(size, 1):
        return "exploding gradient", f"its norm is {norm:.2g}, and the weights' is {size:.2g}"
    return None


def _about_missing_gradients(run: Run, own: Sequence[Weight]) -> Iterator[Flag]:
    graph = run.graph
    for each in own if graph.gradient_nodes else ():
        is_meant_to_learn = each.is_written if each.is_trainable is None else each.is_trainable
        # A sparse gradient has no tensor of the weight's shape, but its op has a gradient.
        if is_meant_to_learn and not (each.has_gradient or each.is_differentiated):
            text = f"no gradient reaches {each.name}, as after a detach"
            yield Flag(each.scope, "missing gradient", text, each.name)
            return


def _about_updates(run: Run, weights: Sequence[Weight]) -> Iterator[Flag]:
    learning = [each for each in weights if each.gradient and math.isfinite(each.gradient)]
    if run.skipped or not learning:
        return
    if not any(each.is_written for each in learning):
        if run.has_note(IDLE_OPTIMIZER):
            text = (
                "the optimizer stepped with no gradients. Does it hold another model's weights, "
                "or does zero_grad come between backward and step?"
            )
            yield Flag("", "not updated", text, learning[0].name)
        return
    stuck = [each for each in learning if not each.is_written or each.update == 0]
    if len(stuck) == len(learning) and any(map(_ACCUMULATOR.search, run.writes)):
        return
    if len(stuck) == len(learning) > 1:
        yield Flag(
            "", "not updated", "no weight has changed: is the learning rate 0?", stuck[0].name
        )
        return
    largest: dict[str, float] = {}
    for each in learning:
        largest[each.scope] = max(largest.get(each.scope, 0), each.gradient or 0)
    for each in stuck:
        if (each.gradient or 0) >= _VANISHING * largest[each.scope]:
            largest[each.scope] = math.inf  # one flag for a module
            why = (
                "its update is zero, or lost in rounding"
                if each.is_written
                else "no optimizer writes it"
            )
            yield Flag(
                each.scope, "not updated", f"{each.name} has a gradient, but {why}", each.name
            )
