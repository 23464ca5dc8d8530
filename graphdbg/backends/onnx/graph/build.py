"""Makes a run of what the twin gave, and holds it against the program's own results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.records import Records
from graphdbg.backends.onnx.replay.buffers import DOUBTFUL
from graphdbg.backends.onnx.replay.twin import TwinRun
from graphdbg.backends.onnx.values import arrays_in, difference, joined
from graphdbg.backends.rules.reconcile import Verdict, reconcile, verdict
from graphdbg.model.run import Failure, Run
from graphdbg.model.values import Array, all_finite, count_non_finite

_WHY_IT_DIFFERS = "An optimizer pass, a fused kernel or a random op may be the cause."
_HALF_NOTE = (
    "ONNX Runtime's CPU kernels compute much of float16 in float32, so a float16 tensor can show "
    "an infinity that its consumer never got. Another provider may pass it on."
)


def build_run(
    model: Model,
    capture: TwinRun,
    fetches: Sequence[str],
    feeds: Mapping[str, Any],
    replaced: Mapping[str, Array],
    keeps_all: bool,
) -> Run:
    """The twin's run as it is. `feeds` are by ONNX name."""
    fed = _by_tensor(model, feeds)
    records = Records(model, capture, {**fed, **capture.weights, **replaced}, keeps_all)
    return _built(model, capture, records, fetches, fed)


def build_real_run(
    model: Model,
    capture: TwinRun,
    fetches: Sequence[str],
    feeds: Mapping[str, Any],
    results: Mapping[str, Any],
    failure: Failure | None,
    keeps_all: bool,
) -> Run:
    """The run of a call that gave the program these results, or that failure."""
    fed = _by_tensor(model, feeds)
    records = Records(model, capture, {**fed, **capture.weights}, keeps_all)
    real: dict[str, Array] = {}
    notes = []
    for name, value in results.items():
        tensor = model.outline.graph.aliases[name]
        twins = capture.executions.get(tensor, [fed.get(tensor)])[-1]
        if not arrays_in(value):
            continue
        if not arrays_in(twins):
            real |= records.place_of(tensor, value)
            continue
        counts = (count_non_finite(joined(arrays_in(each))) for each in (value, twins))
        if verdict(*counts) is not Verdict.AGREES or records.lacks(tensor):
            real |= records.place_of(tensor, value)
        elif how := difference(value, twins):
            notes.append(f"{name} differs between the program's session and the second one{how}.")
    run = _built(model, capture, records, fetches, fed)
    own_notes = len(run.notes)
    run = reconcile(run, real, _WHY_IT_DIFFERS) if real else run
    if model.copies and not model.copies.are_lost and (notes or len(run.notes) > own_notes):
        notes.append(DOUBTFUL)
    notes += _notes_on_failures(model, capture.failure, failure)
    if failure and capture.failure:
        failure = failure._replace(node=capture.failure.node)
    return replace(run, error=failure, notes=(*run.notes, *notes))


def _by_tensor(model: Model, feeds: Mapping[str, Any]) -> dict[str, Any]:
    aliases = model.outline.graph.aliases
    return {aliases[name]: value for name, value in feeds.items() if name in aliases}


def _built(
    model: Model, capture: TwinRun, records: Records, fetches: Sequence[str], fed: Mapping[str, Any]
) -> Run:
    graph, notes = model.outline.graph, list(capture.notes)
    if model.random:
        notes.append(
            f"Random ops ({', '.join(model.random[:3])}) draw again in the second session, "
            "so values after them may not be the program's."
        )
    values = records.builder.values
    if not all_finite(each for each in values if each is not None and each.dtype == np.float16):
        notes.append(_HALF_NOTE)
    items = [x for name in fetches for x in records.items.get(graph.aliases.get(name, ""), ())]
    feeds = {tensor: joined(found) for tensor in fed if (found := records.values_of(tensor))}
    batch = dict.fromkeys(x for x in feeds if graph.node(x).op_type == "Input")
    return records.builder.build(
        graph, [*fetches, *items], feeds, capture.failure, notes, batch=batch
    )


def _notes_on_failures(model: Model, twins: Failure | None, real: Failure | None) -> list[str]:
    if twins is None:
        return (
            ["The second session, whose values are shown, ran without this error."] if real else []
        )
    if real is None:
        return [f"Only the second session failed, so tensors are absent: {twins.message}"]
    if twins.node and all(each.name != twins.node for each in model.outline.top.instructions):
        return [f"{twins.node} failed inside a body, whose values are lost with the failed run."]
    return []
