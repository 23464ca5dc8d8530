"""Tells whether a run's intended infinities lie at the same places in every run."""

from graphdbg.analysis.elements import Operation, holds_floats
from graphdbg.model.graph import Kind
from graphdbg.model.ops import OTHER, Flow
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Run, TensorRecord


def masks_are_fixed(run: Run) -> bool:
    """Fixed masks have a fixed count of infinities, so an overflow shows as a change in it."""
    operations = (Operation(run, run.records[order]) for order in run.non_finite)
    placing = [
        each
        for operation in operations
        for k, each in operation.read()
        if each.order not in run.non_finite and _places(operation, k)
    ]
    earlier = reachable(placing, lambda each: Operation(run, each).given)
    return not any(_varies(run, each) for each in earlier)


def _places(operation: Operation, k: int) -> bool:
    """Whether a finite input has a say in where the op's infinities are."""
    is_shown = k in operation.meaning.shown
    is_copied = not operation.meaning.op.makes_faults and operation.flow is not Flow.ANY
    return operation.roles[k] in ("condition", OTHER) or not (is_shown or is_copied)


def _varies(run: Run, record: TensorRecord) -> bool:
    operation = Operation(run, record)
    if operation.node.kind is Kind.FEED or record.node_name in run.writes or operation.op == "load":
        return True
    decides = operation.meaning.op.decides and not holds_floats(record)
    return decides and any(map(holds_floats, operation.given))
