"""What a run trains on: its loss, its batch, its loss scale, and whether it only accumulates.

Adapters report these as facts on `Run`. Old dumps have none, and an adapter leaves out what it
cannot tell. All guessing for those cases is here, and nowhere else.
"""

import math
import re

from graphdbg.analysis.elements import holds_floats, value_of
from graphdbg.model.graph import Kind
from graphdbg.model.run import Run, TensorRecord

_TOLERANCES = (1e-6, 1e-4, 0.02)
_NO_INPUT = re.compile("mask|label|target")
_ACCUMULATOR = re.compile("gradient_accumulator|acc_grads")
"""Where Keras and Optax add up gradients over the steps that leave the weights alone."""


def loss_of(run: Run, value: float | None = None) -> TensorRecord | None:
    """`value` is the loss that the history has for this run."""
    if run.loss and (records := run.by_name.get(run.graph.aliases.get(run.loss, run.loss))):
        return records[-1]
    if value is None:
        return None
    graph = run.graph
    scalars = (x for x in run.with_values() if x.size == 1 and holds_floats(x))
    made = [x for x in scalars if graph.nodes[x.node_name].kind is Kind.OP]
    made.sort(key=lambda each: each.node_name in graph.backward)
    for tolerance in _TOLERANCES:
        for record in made:
            if math.isclose(number_in(run, record), value, rel_tol=tolerance):
                return record
    # The losses of several micro-batches were added up.
    results = (x for x in made if x.tensor_name in run.fetches)
    return next((x for x in results if x.node_name not in graph.backward), None)


def batch_of(run: Run) -> dict[TensorRecord, int | None]:
    """The tensors of the batch, inputs first, each with its batch axis if that is known."""
    aliases = run.graph.aliases
    reported = ((run.by_name.get(aliases.get(x, x), ()), axis) for x, axis in run.batch.items())
    found = {record: axis for records, axis in reported for record in records}
    if not found:
        found = dict.fromkeys(each for each in run.records if _is_fed(run, each))
    records = [each for each in found if each.shape and max(each.shape[:2]) > 1]
    records.sort(key=lambda each: (bool(_NO_INPUT.search(each.node_name)), each.order))
    return {each: found[each] for each in records}


def loss_scale_of(run: Run) -> float | None:
    """None if the gradients may be scaled, by an unknown factor."""
    if run.loss_scale is not None:
        return run.loss_scale
    if run.skipped:
        return run.skipped.scale
    return None if any(each.dtype == "float16" for each in run.records) else 1.0


def only_accumulates(run: Run) -> bool:
    """Whether the step may leave the weights alone, since it adds its gradients to later ones."""
    if run.micro_batch:
        return run.micro_batch[0] < run.micro_batch[1]
    return any(map(_ACCUMULATOR.search, run.writes))


def number_in(run: Run, record: TensorRecord) -> float:
    """NaN for a record that is no float scalar."""
    value = value_of(run, record) if record.size == 1 and holds_floats(record) else None
    return math.nan if value is None else float(value.real.item())


def _is_fed(run: Run, record: TensorRecord) -> bool:
    node = run.graph.nodes[record.node_name]
    return node.kind is Kind.FEED or run.graph.meaning(node.name).op.name == "load"
