"""Makes a run of what the twin gave, and holds it against the program's own results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.records import Records
from graphdbg.backends.onnx.values import arrays_in, difference, joined
from graphdbg.backends.rules.reconcile import Agreement, reconcile, verdict
from graphdbg.model.run import Failure, Run
from graphdbg.model.values import Array, all_finite, count_non_finite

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
    model: Model, records: Records, fetches: Sequence[str], results: Mapping[str, Any]
) -> Run:
    """`results` are the program's own, by ONNX name. A changed replay has none."""
    graph = model.outline.graph
    real, differences = _compared(model, records, results)
    notes = [*dict.fromkeys(records.notes), *differences]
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
        graph, [*fetches, *items], feeds, records.failure, notes, batch=dict.fromkeys(feeds)
    )
    return reconcile(run, real, _WHY_IT_DIFFERS) if real else run


def _compared(
    model: Model, records: Records, results: Mapping[str, Any]
) -> tuple[dict[str, Array], list[str]]:
    """The results that must take the twin's place, and notes on those that only differ."""
    real: dict[str, Array] = {}
    notes = []
    for name, value in results.items():
        if not arrays_in(value):
            continue
        tensor = model.outline.graph.aliases[name]
        twins = records.results.get(tensor)
        counts = (count_non_finite(joined(arrays_in(each))) for each in (value, twins))
        is_kept = arrays_in(twins) and records.values_of(tensor)
        if not is_kept or verdict(*counts) is not Agreement.AGREES:
            real |= records.place_of(tensor, value)
        elif how := difference(value, twins):
            notes.append(f"{name} differs between the program's session and the second one{how}.")
    return real, notes


def with_failure(run: Run, real: Failure | None) -> Run:
    """Puts the program's own failure, or its lack of one, in place of the twin's."""
    twins, notes = run.error, list(run.notes)
    if twins and real:
        real = real._replace(node=twins.node)
    elif twins:
        notes.append(f"Only the second session failed, so tensors are absent: {twins.message}")
    elif real:
        notes.append("The second session, whose values are shown, ran without this error.")
    return replace(run, error=real, notes=tuple(notes))
