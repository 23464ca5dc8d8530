"""Finds the weights that stay the same from run to run, so that a root holds each once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphdbg.model.graph import Graph, Kind
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, dtype_name, dtype_named
from graphdbg.store import layout
from graphdbg.store.shards import SMALL_BYTES, SharedPlace, shared_digest, shared_header

_KINDS = (Kind.VARIABLE, Kind.CONSTANT)
_COMPARED_BYTES = 1 << 18


class Weight(NamedTuple):
    place: SharedPlace
    file: str
    """Its path in the root."""
    content: tuple[bytes, memoryview]


class _ByContent:
    """Finds the weight that has an array's bytes. An adapter may give each view as a copy."""

    def __init__(self) -> None:
        self.sizes: set[int] = set()
        self._weights: dict[tuple[int, bytes], tuple[Array, Weight]] = {}

    def add(self, data: Array, weight: Weight) -> None:
        self.sizes.add(data.size)
        self._weights[_sample(data)] = (data, weight)

    def find(self, data: Array) -> Weight | None:
        if not (known := self._weights.get(_sample(data))):
            return None
        other, weight = known
        pieces = (slice(k, k + _COMPARED_BYTES) for k in range(0, data.size, _COMPARED_BYTES))
        is_same = data.ctypes.data == other.ctypes.data or all(
            np.array_equal(data[piece], other[piece]) for piece in pieces
        )
        return weight if is_same else None


def _sample(data: Array) -> tuple[int, bytes]:
    """Its size and some 64 of its bytes. Arrays that differ in these need no closer look."""
    return data.size, data[:: data.size // 64 | 1].tobytes()


class Weights:
    """A weight is shared unless it has changed since the last run that had it."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, int], tuple[object, str | None]] = {}
        """Each weight's last sample, and its digest if it was hashed."""
        self._listed: tuple[Graph | None, Sequence[TensorRecord]] = (None, ())
        self._large: list[tuple[TensorRecord, int]] = []
        self._candidates: list[TensorRecord] = []

    def of(self, run: Run) -> dict[int, Weight]:
        """By record: the weights that are to be shared, and the views of them."""
        self._list(run)
        found: dict[int, Weight] = {}
        shared = _ByContent()
        for record in self._candidates:
            if _is_stored_as_it_is(array := run.load(record.order)):
                data, axes = _bytes_of(array) or (_flat(np.ascontiguousarray(array)), None)
                if weight := shared.find(data) or self._unchanged(record, data):
                    shared.add(data, weight)
                    found[record.order] = weight._replace(place=(weight.place[0], axes))
        if not found:
            return found
        for record, size in self._large:
            if size in shared.sizes and record.order not in found:
                view = _bytes_of(run.load(record.order))
                if view and (weight := shared.find(view[0])):
                    found[record.order] = weight._replace(place=(weight.place[0], view[1]))
        return found

    def _list(self, run: Run) -> None:
        if self._listed[0] is run.graph and self._listed[1] is run.records:
            return
        self._listed, nodes = (run.graph, run.records), run.graph.nodes
        sized = ((each, each.size_bytes) for each in run.with_values() if each.shape)
        self._large = [(r, size) for r, size in sized if size > SMALL_BYTES and r.dtype != "string"]
        written = {*run.writes, *run.graph.writers}
        self._candidates = [
            record
            for record, _ in self._large
            if nodes[record.node_name].kind in _KINDS
            and not (record.variable or record.node_name in written)
        ]

    def _unchanged(self, record: TensorRecord, data: Array) -> Weight | None:
        key, sample = (record.tensor_name, record.iteration), _sample(data)
        earlier_sample, earlier_digest = self._seen.get(key, (sample, None))
        if sample != earlier_sample:
            self._seen[key] = (sample, None)
            return None
        content = (shared_header(data.size), data.data)
        digest = shared_digest(content)
        self._seen[key] = (sample, digest)
        if earlier_digest not in (None, digest):
            return None
        return Weight((digest, None), layout.content_name(layout.VALUES, digest), content)


def _is_stored_as_it_is(array: Array) -> bool:
    return bool(array.dtype == dtype_named(dtype_name(array.dtype)))


def _bytes_of(array: Array) -> tuple[Array, list[int] | None] | None:
    """Its memory, and the order of its axes there. None if that is not how it is stored."""
    axes = None
    if not array.flags.c_contiguous:
        axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        array = array.transpose(axes)
    if array.flags.c_contiguous and _is_stored_as_it_is(array):
        return _flat(array), axes
    return None


def _flat(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
