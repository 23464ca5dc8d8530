"""Makes a run from a capture, and says where it parts from the program's own results."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.records import Records
from graphdbg.backends.onnx.replay.buffers import ADVICE
from graphdbg.backends.onnx.replay.twin import Twin, TwinRun
from graphdbg.backends.onnx.values import arrays_in, joined
from graphdbg.model.run import Failure, Run
from graphdbg.model.values import Array, all_finite, is_finite, is_inexact, widened

_HALF_NOTE = (
    "ONNX Runtime's CPU kernels compute much of float16 in float32, so a float16 tensor can show "
    "an infinity that its consumer never got. Another provider may pass it on."
)
_COPIES_NOTE = (
    "The instrumented session does not give the program's results, so its copy of the weights "
    f"that were given in memory may be wrong. {ADVICE}"
)


def try_copied_weights(twin: Twin, capture: TwinRun, results: Mapping[str, Any]) -> None:
    """Warns at once, since wrong weights could hide a fault, and then no run would be shown."""
    twin.is_untried = False
    if _COPIES_NOTE in build_run(twin.model, capture, (), {}, results).notes:
        warnings.warn(f"graphdbg: {_COPIES_NOTE}", RuntimeWarning, stacklevel=1)


def build_run(
    model: Model,
    capture: TwinRun,
    fetches: Sequence[str],
    feeds: Mapping[str, Any],
    results: Mapping[str, Any],
    error: BaseException | None = None,
    replaced: Mapping[str, Array] | None = None,
) -> Run:
    """`feeds` and `results` are the program's own, by ONNX name."""
    graph = model.outline.graph
    fed = {graph.aliases[name]: value for name, value in feeds.items() if name in graph.aliases}
    records = Records(model, capture, {**fed, **capture.weights, **(replaced or {})})
    notes, unreproduced = list(capture.notes), []
    for name, real in results.items():
        tensor = graph.aliases[name]
        shown = _values(records, tensor)
        if not (own := arrays_in(real)):
            continue
        if not all_finite(own) and all_finite(shown):
            notes.append(
                f"{name} is not finite in the program's session, though the instrumented one does "
                "not show that. An optimizer pass, a fused kernel or a random op may be the "
                f"cause. {name} is the program's value; the other tensors are not."
            )
            records.overrule(tensor, real)
            unreproduced += [tensor, *records.items.get(tensor, ())]
        elif not shown:
            records.overrule(tensor, real)
        elif note := _disagreement(name, joined(own), joined(shown)):
            notes.append(note)
    if model.copies and not model.copies.are_lost and len(notes) > len(capture.notes):
        notes.append(_COPIES_NOTE)
    if model.random:
        notes.append(
            f"Random ops ({', '.join(model.random[:3])}) draw again in the instrumented session, "
            "so values after them may not be the program's."
        )
    values = records.builder.values
    if not all_finite(each for each in values if each is not None and each.dtype == np.float16):
        notes.append(_HALF_NOTE)
    failure = _failure(model, capture, error, notes) if replaced is None else capture.failure
    items = [
        each for name in fetches for each in records.items.get(graph.aliases.get(name, ""), ())
    ]
    arrays = {tensor: joined(found) for tensor in fed if (found := _values(records, tensor))}
    run = records.builder.build(graph, [*fetches, *items], arrays, failure, notes)
    run.unreproduced = tuple(unreproduced)
    return run


def _values(records: Records, tensor: str) -> list[Array]:
    found = (records.latest.get(each) for each in (tensor, *records.items.get(tensor, ())))
    values = (records.builder.values[record.order] for record in found if record)
    return [each for each in values if each is not None]


def parts_from(capture: TwinRun, model: Model, results: Mapping[str, Any]) -> list[str]:
    """The results that the instrumented session does not give."""
    made = {name: capture.executions.get(model.outline.graph.aliases[name]) for name in results}
    return [name for name, each in made.items() if each and differ(results[name], each[-1])]


def differ(real: Any, shown: Any) -> bool:
    left, right = arrays_in(real), arrays_in(shown)
    return bool(left and right and _disagreement("", joined(left), joined(right)))


def _disagreement(name: str, real: Array, shown: Array) -> str | None:
    if is_finite(real) and not is_finite(shown):
        return (
            f"{name} is finite in the program's session but not in the instrumented one, whose "
            "values are shown. An optimizer pass or float32 arithmetic may be hiding the fault."
        )
    differs = f"{name} differs between the program's session and the instrumented one"
    if real.size != shown.size:
        return f"{differs}, in shape."
    tolerance = 1e-4 if real.itemsize >= 4 else 1e-2
    is_rounded = is_inexact(real.dtype)
    real, shown = widened(real).ravel(), widened(shown).ravel()
    if not is_rounded:
        return None if np.array_equal(real, shown) else f"{differs}."
    finite = np.isfinite(real)
    if not np.array_equal(finite, np.isfinite(shown)):
        return f"{differs}, in which elements are finite."
    with np.errstate(over="ignore"):
        gap = np.abs(real[finite] - shown[finite]).max(initial=0)
    is_close = gap <= tolerance * np.abs(real[finite]).max(initial=0)
    return None if is_close else f"{differs}, by up to {gap:.3g}."


def _failure(
    model: Model, capture: TwinRun, error: BaseException | None, notes: list[str]
) -> Failure | None:
    again = capture.failure
    if error is None:
        if again:
            notes.append(
                f"Only the instrumented run failed, so tensors are absent: {again.message}"
            )
        return None
    node = again.node if again else None
    if again is None:
        notes.append("The instrumented session, whose values are shown, ran without this error.")
    elif node and all(instruction.name != node for instruction in model.outline.top.instructions):
        notes.append(f"{node} failed inside a body, whose values are lost with the failed run.")
    return Failure(type(error).__name__, str(error).strip(), node)
