"""Finds the sample in the batch that an element belongs to."""

from collections import deque
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.elements import Operation, can_be_followed
from graphdbg.model.graph import Kind
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array

_MOST_SEARCHED = 4000  # tensors; the sample is a hint, and not worth a wait


class Sample(NamedTuple):
    number: int
    """Along the first axis of the batch."""
    batch: str


def sample_of(run: Run, record: TensorRecord, index: tuple[int, ...]) -> Sample | None:
    """None unless the element leads back to one row of a feed."""
    if not index or not can_be_followed(record):
        return None
    mask: Array | None = np.zeros(record.shape or (), bool)
    assert mask is not None
    mask[index] = True
    for k in _way_to_a_batch(run, record) or ():
        operation = Operation(run, record)
        given = operation.inputs[k]
        assert given
        exact = operation.sources(k, mask)
        mask, record = _same_rows(mask, given) if exact is None else exact, given
        if mask is None:
            return None
    if not _is_a_batch(run, record):
        return None
    rows = np.flatnonzero(mask.reshape(len(mask), -1).any(1))
    # The way is often shortest to a mask, but people think of the batch as its tokens or images.
    alike = (x for x in run.records if x.shape and x.shape[0] == len(mask) and _is_a_batch(run, x))
    name = next(alike).node_name if "mask" in record.node_name else record.node_name
    return Sample(int(rows[0]), name) if len(rows) == 1 else None


def _same_rows(mask: Array, given: TensorRecord) -> Array | None:
    """An op with no known flow, such as a convolution, is taken to keep its samples apart."""
    shape = given.shape or ()
    if not (mask.ndim and shape[:1] == mask.shape[:1] and can_be_followed(given)):
        return None
    rows = mask.reshape(len(mask), -1).any(1)
    return np.broadcast_to(rows.reshape(-1, *[1] * (len(shape) - 1)), shape)


def batches_of(run: Run) -> list[TensorRecord]:
    """The tensors from outside that have rows, masks last."""
    return sorted(
        (x for x in run.records if _is_a_batch(run, x)), key=lambda x: "mask" in x.node_name
    )


def _is_a_batch(run: Run, record: TensorRecord) -> bool:
    if not record.shape or record.shape[0] < 2:
        return False
    node = run.graph.nodes[record.node_name]
    return node.kind is Kind.FEED or run.graph.meaning(node.name).op.name == "load"


def _way_to_a_batch(run: Run, start: TensorRecord) -> list[int] | None:
    """The shortest, as the input to take at each op. A scalar has lost its samples."""
    came_from: dict[int, tuple[TensorRecord, int] | None] = {start.order: None}
    pending = deque([start])
    while pending and len(came_from) <= _MOST_SEARCHED:
        record = pending.popleft()
        if _is_a_batch(run, record):
            way = []
            while step := came_from[record.order]:
                record = step[0]
                way.append(step[1])
            return way[::-1]
        for k, given in Operation(run, record).read():
            if given.shape and given.order not in came_from:
                came_from[given.order] = (record, k)
                pending.append(given)
    return None
