"""A non-finite feed that the forward pass masks out is intended. Its gradient may still leak."""

from collections.abc import Iterator, Sequence

import numpy as np

from graphdbg.analysis.elements import Operation, bad_elements, holds_floats
from graphdbg.analysis.nan.blame.walk import Walk
from graphdbg.analysis.nan.origin import Origin
from graphdbg.model.ops import Flow, Trait
from graphdbg.model.ordering import grouped, reachable
from graphdbg.model.run import Run, TensorRecord


def leak_of(origin: Origin, walk: Walk) -> Origin | None:
    """The gradient op to blame in place of a feed, if the feed harms nothing but gradients."""
    run, graph = origin.run, origin.run.graph
    if not (origin.is_input or graph.meaning(origin.node.name).op.name == "load"):
        return None
    backward = graph.backward
    children = grouped((x, order) for order, parents in walk.parents.items() for x in parents)

    def forward_children(order: int) -> list[int]:
        return [k for k in children.get(order, ()) if run.records[k].node_name not in backward]

    forward = reachable([origin.record.order], forward_children)
    if not forward.isdisjoint(walk.roots):
        return None
    for order in sorted(reachable(forward, lambda order: children.get(order, ())) - forward):
        record = run.records[order]
        if order not in run.non_finite or not graph.nodes[record.node_name].forward:
            continue
        operation = Operation(run, record)
        gradients = [
            k
            for k, each in operation.read()
            if each.node_name in backward and holds_floats(each) and each.order not in walk.parents
        ]
        if _is_masked(operation, gradients, origin.record):
            return Origin(run, record, walk.reaching[order], walk.path_from(order), origin.record)
        # A scalar may be a mere factor of the derivative, such as the 2 of a square.
        if any(each and each.shape for each in map(operation.inputs.__getitem__, gradients)):
            return None
    return None


def _is_masked(operation: Operation, gradients: Sequence[int], feed: TensorRecord) -> bool:
    """What is masked out has a gradient of exactly zero."""
    run, bad = operation.run, bad_elements(operation.run, operation.record)
    for k in gradients:
        value = operation.spread(k) if operation.flow is Flow.ELEMENTWISE else None
        if value is not None and bad is not None:
            if not value[bad].any():
                return True
        elif (value := operation.value(k)) is None or not np.all(value):
            return _is_dropped(run, feed) or _comes_through_a_mask(run, operation.inputs[k])
    return False


def _is_dropped(run: Run, feed: TensorRecord) -> bool:
    """Whether some forward op takes what the feed has spoilt, and leaves the faults out."""
    return any(x.has(Trait.MASKS) and not is_bad for x, is_bad in forward_takers(run, feed))


def forward_takers(run: Run, origin: TensorRecord) -> Iterator[tuple[Operation, bool]]:
    """The forward ops that take what the origin has spoilt, and whether each is spoilt in turn."""
    spoilt = {origin}
    for record in filter(holds_floats, run.records[origin.order + 1 :]):
        operation = Operation(run, record)
        if record.node_name not in run.graph.backward and spoilt.intersection(operation.given):
            spoilt.update([record] if record.order in run.non_finite else [])
            yield operation, record in spoilt


def _comes_through_a_mask(run: Run, gradient: TensorRecord | None) -> bool:
    """Whether a select made the gradient. A run that fetches no loss shows no other mask."""

    def copied_from(record: TensorRecord) -> list[TensorRecord]:
        operation = Operation(run, record)
        is_a_copy = operation.has(Trait.VIEW) or operation.op == "sum"  # undoes a broadcast
        return [each for each in operation.given if is_a_copy and holds_floats(each)]

    earlier = reachable([gradient] if gradient else [], copied_from)
    return any(Operation(run, each).op == "select" for each in earlier)
