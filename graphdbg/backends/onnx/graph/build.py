"""Makes a run of what the twin gave, and holds it against the program's own results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from graphdbg.backends.onnx.graph.records import Records
from graphdbg.backends.onnx.values import arrays_in, difference, joined
from graphdbg.backends.rules.reconcile import Agreement, reconcile, verdict
from graphdbg.model.run import Failure, Run
from graphdbg.model.values import Array, all_finite, count_non_finite

if TYPE_CHECKING:
    from graphdbg.backends.onnx.graph.model import Model
    from graphdbg.backends.onnx.replay.twin import TwinRun

DOUBTFUL = (
    "The second session does not give the program's results, so its copy of the weights that were "
    "given in memory may be wrong. Keep their buffers unchanged until the session is wrapped."
)
_WHY_IT_DIFFERS = "An optimizer pass, a fused kernel or a random op may be the cause."
_HALF_NOTE = (
    "ONNX Runtime's CPU kernels compute much of float16 in float32, so a float16 tensor can show "
    "an infinity that its consumer never got. Another provider may pass it on."
)


def build_run(
    model: Model,
    capture: TwinRun,
    fetches: Sequence[str],
    results: Mapping[str, Any],
    keeps_all: bool,
) -> Run:
    """`results` are the program's own, by ONNX name. A changed replay has none."""
    graph, records = model.outline.graph, Records(model, capture, keeps_all)
    real, differences = _compared(model, capture, records, results)
    notes = [*capture.notes, *differences]
    if model.random:
        notes.append(
            f"Random ops ({', '.join(model.random[:3])}) draw again in the second session, "
            "so values after them may not be the program's."
        )
    values = records.builder.values
    if not all_finite(each for each in values if each is not None and each.dtype == np.float16):
        notes.append(_HALF_NOTE)
    if model.copies and not model.copies.are_lost and (real or differences):
        notes.append(DOUBTFUL)
    items = [x for name in fetches for x in records.items.get(graph.aliases.get(name, ""), ())]
    inputs = (f"{name}:0" for name in model.outline.top.inputs.values())
    feeds = {tensor: joined(found) for tensor in inputs if (found := records.values_of(tensor))}
    run = records.builder.build(
        graph, [*fetches, *items], feeds, capture.failure, notes, batch=dict.fromkeys(feeds)
    )
    return reconcile(run, real, _WHY_IT_DIFFERS) if real else run


def _compared(
    model: Model, capture: TwinRun, records: Records, results: Mapping[str, Any]
) -> tuple[dict[str, Array], list[str]]:
    """The results that must take the twin's place, and notes on those that only differ."""
    real: dict[str, Array] = {}
    notes = []
    for name, value in results.items():
        if not arrays_in(value):
            continue
        tensor = model.outline.graph.aliases[name]
        twins = capture.executions.get(tensor, [capture.given.get(tensor)])[-1]
        counts = (count_non_finite(joined(arrays_in(each))) for each in (value, twins))
        is_kept = arrays_in(twins) and records.values_of(tensor)
        if not is_kept or verdict(*counts) is not Agreement.AGREES:
            real |= records.place_of(tensor, value)
        elif how := difference(value, twins):
            notes.append(f"{name} differs between the program's session and the second one{how}.")
    return real, notes


def with_failure(run: Run, model: Model, real: Failure | None) -> Run:
    """Puts the program's own failure, or its lack of one, in place of the twin's."""
    twins, notes = run.error, list(run.notes)
    if twins and real:
        real = real._replace(node=twins.node)
        if twins.node and all(x.name != twins.node for x in model.outline.top.instructions):
            notes.append(f"{twins.node} failed inside a body, whose values are lost with the run.")
    elif twins:
        notes.append(f"Only the second session failed, so tensors are absent: {twins.message}")
    elif real:
        notes.append("The second session, whose values are shown, ran without this error.")
    return replace(run, error=real, notes=tuple(notes))
