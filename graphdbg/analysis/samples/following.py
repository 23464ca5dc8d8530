"""Follows many elements of a tensor back at once, to their places in an earlier tensor."""

from collections import deque
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.elements import Operation, can_be_followed, holds_floats, value_of
from graphdbg.model.graph import Kind
from graphdbg.model.ops import MOVES, OTHER, Flow, Shape, Trait
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array

_MOST_SEARCHED = 4000
_MOST_WAYS = 8
"""Beyond these limits the elements' places are not known, and no sample is named."""
_Edge = tuple[TensorRecord, int]
"""A record, and one of its inputs."""


class Spans(NamedTuple):
    """For each of some elements, the first and the last element of `record` that it is made of."""

    record: TensorRecord
    ends: Array
    """Flat places, in two rows."""

    @classmethod
    def of_elements(cls, record: TensorRecord, places: Array) -> "Spans":
        return cls(record, np.stack([places, places]))

    def along(self, axis: int) -> Array | None:
        """Each element's index on an axis. None if any is made of several along it."""
        first, last = np.unravel_index(self.ends, self.record.shape or ())[axis]
        return np.asarray(first) if np.array_equal(first, last) else None


def followed_back(run: Run, start: Spans, targets: Container[TensorRecord]) -> Spans | None:
    """Follows the elements back to the nearest of the targets that all of them lead to."""
    closed: set[_Edge] = set()
    for _ in range(_MOST_WAYS):
        way = _shortest_way(run, start.record, targets, closed)
        if way is None:
            return None
        spans = start
        for record, k in way:
            if (earlier := _one_op_back(Operation(run, record), k, spans)) is None:
                closed.add((record, k))
                break
            spans = earlier
        else:
            return spans
    return None


def _shortest_way(
    run: Run, start: TensorRecord, targets: Container[TensorRecord], closed: set[_Edge]
) -> list[_Edge] | None:
    came_from: dict[TensorRecord, _Edge | None] = {start: None}
    pending = deque([start])
    while pending and len(came_from) <= _MOST_SEARCHED:
        record = pending.popleft()
        if record in targets:
            way = []
            while edge := came_from[record]:
                way.append(edge)
                record = edge[0]
            return way[::-1]
        operation = Operation(run, record)
        for k, given in operation.read():
            is_open = given not in came_from and (record, k) not in closed
            if is_open and given.shape and _keeps_places(operation, k, given):
                came_from[given] = (record, k)
                pending.append(given)
    return None


def _keeps_places(operation: Operation, k: int, given: TensorRecord) -> bool:
    """Whether the op may tell where in this input an element comes from."""
    made, shape = operation.record.shape or (), given.shape or ()
    if operation.record.source:
        return shape == made
    if operation.flow is Flow.ANY:
        return _is_a_layer(operation) and shape[:1] == made[:1]
    if operation.roles[k] == OTHER:
        is_a_lookup = operation.flow is Flow.INDEX and given.dtype != "bool"
        return is_a_lookup and made[: len(shape)] == shape
    if operation.flow in (Flow.ELEMENTWISE, Flow.SELECT):  # what all rows share is no sample's
        return operation.lined_up(k)[:1] == made[:1]
    return operation.roles[k] != "bias"


def _is_a_layer(operation: Operation) -> bool:
    """An op of unknown flow, such as a convolution, is taken to leave each sample in its place.

    That is not so for one that moves elements about, or that is told by indices what to take.
    """
    if operation.has(Trait.MASKS) or operation.op == "collective":
        return False
    if operation.op != "unknown":
        return True
    nodes, made = operation.run.graph.nodes, operation.record.shape or ()
    indices = (x for x in operation.given if x.shape and "int" in x.dtype)
    # Labels have a part for each sample, and a constant may be a setting, such as a kernel's size.
    return holds_floats(operation.record) and all(
        nodes[x.node_name].kind is Kind.CONSTANT or (x.shape == made and len(made) == 1)
        for x in indices
    )


def _one_op_back(operation: Operation, k: int, spans: Spans) -> Spans | None:
    given = operation.inputs[k]
    assert given is not None
    if operation.record.source or operation.flow is Flow.RESHAPE:
        return Spans(given, spans.ends) if given.size == operation.record.size else None
    if operation.flow in MOVES and operation.roles[k] != OTHER:
        places = operation.places(k) if can_be_followed(given) else None
        ends = None if places is None else places.reshape(-1)[spans.ends]
        return None if ends is None or (ends < 0).any() else Spans(given, ends)
    if operation.op == "unknown" and _only_reorders(operation, k):
        return None
    shape, made = given.shape or (), operation.record.shape or ()
    if (axes := _kept_axes(operation, k, shape, made)) is None:
        return None
    index = np.unravel_index(spans.ends, made or (1,))
    whole = [np.broadcast_to([[0], [size - 1]], spans.ends.shape) for size in shape]
    index = tuple(whole[y] if x is None else index[x] for y, x in enumerate(axes))
    return Spans(given, np.asarray(np.ravel_multi_index(index, shape)))


def _only_reorders(operation: Operation, k: int) -> bool:
    given, made = operation.value(k), value_of(operation.run, operation.record)
    if given is None or made is None or given.size != made.size or np.array_equal(given, made):
        return False
    return np.array_equal(np.sort(given, None), np.sort(made, None), equal_nan=True)


def _kept_axes(operation: Operation, k: int, shape: Shape, made: Shape) -> list[int | None] | None:
    """Where the flow does not tell, the leading axes that keep their sizes are taken to stay."""
    role, rank = operation.roles[k], len(shape)
    is_by_a_vector = operation.flow is Flow.MATRIX_PRODUCT and (role, rank) == ("a", 2)
    if operation.flow is Flow.ANY or role == OTHER or (is_by_a_vector and made == shape[:1]):
        shared = next((x for x in range(rank) if made[x : x + 1] != shape[x : x + 1]), rank)
        return [axis if axis < shared else None for axis in range(rank)]
    return operation.kept_axes(k)
