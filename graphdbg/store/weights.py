"""Finds the weights that stay the same from run to run, so that a root holds each once."""

from collections.abc import Sequence
from typing import NamedTuple

from graphdbg.model.graph import Graph, Kind
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array
from graphdbg.store import layout
from graphdbg.store.shards import SMALL_BYTES, SharedPlace, as_bytes, header_for, shared_digest

_KINDS = (Kind.VARIABLE, Kind.CONSTANT)


class StoredWeight(NamedTuple):
    place: SharedPlace
    file: str
    """Its path in the root."""
    content: tuple[bytes, memoryview]


class _Bytes:
    """An array's memory, and the order of its axes there if that is not C's."""

    def __init__(self, array: Array) -> None:
        self.axes: list[int] | None = None
        if not array.flags.c_contiguous:
            self.axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            array = array.transpose(self.axes)
        self.data = as_bytes(array)
        self.sample = (self.data.size, self.data[:: self.data.size // 64 | 1].tobytes())
        """Arrays that differ in these few bytes need not be hashed to be told apart."""

    def as_weight(self, digest: str | None = None) -> StoredWeight:
        content = (header_for(self.data.size), self.data.data)
        digest = digest or shared_digest(content)
        return StoredWeight(
            (digest, self.axes), layout.content_name(layout.VALUES, digest), content
        )


class Weights:
    """A weight is shared unless it has changed since the last run that had it."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, int], tuple[object, str | None]] = {}
        """Each weight's last sample, and its file if it was hashed."""
        self._listed: tuple[Graph | None, Sequence[TensorRecord]] = (None, ())
        self._large: list[TensorRecord] = []
        self._candidates: list[TensorRecord] = []

    def of(self, run: Run) -> dict[int, StoredWeight]:
        """By record: the weights that are to be shared, and the views of them."""
        self._list(run)
        found: dict[int, StoredWeight] = {}
        digests: dict[tuple[int, object], str] = {}  # by address and sample
        for record in self._candidates:
            memory = _Bytes(run.load(record.order))
            if weight := self._unchanged(record, memory):
                found[record.order] = weight
                digests[memory.data.ctypes.data, memory.sample] = weight.place[0]
        if not found:
            return found
        files = {weight.file for weight in found.values()}
        sizes = {len(weight.content[1]) for weight in found.values()}
        samples = {sample for _, sample in digests}
        for record in self._large:
            if record.size_bytes in sizes and record.order not in found:
                # A view has its weight's address, unless the adapter gave it as a copy.
                memory = _Bytes(run.load(record.order))
                if memory.sample in samples:
                    view = memory.as_weight(digests.get((memory.data.ctypes.data, memory.sample)))
                    if view.file in files:
                        found[record.order] = view
        return found

    def _list(self, run: Run) -> None:
        if self._listed[0] is run.graph and self._listed[1] is run.records:
            return
        self._listed, nodes = (run.graph, run.records), run.graph.nodes
        numeric = (each for each in run.with_values() if each.shape and each.dtype != "string")
        self._large = [record for record in numeric if record.size_bytes > SMALL_BYTES]
        written = {*run.writes, *run.graph.writers}
        self._candidates = [
            record
            for record in self._large
            if nodes[record.node_name].kind in _KINDS
            and not (record.variable or record.node_name in written)
        ]

    def _unchanged(self, record: TensorRecord, memory: _Bytes) -> StoredWeight | None:
        key = (record.tensor_name, record.iteration)
        sample, file = self._seen.get(key, (memory.sample, None))
        weight = memory.as_weight() if memory.sample == sample else None
        self._seen[key] = (memory.sample, weight.file if weight else None)
        return weight if weight and file in (None, weight.file) else None
