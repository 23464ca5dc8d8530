"""Finds the weights that stay the same from run to run, so that a root holds each once."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphdbg.model.graph import Graph, Kind
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array
from graphdbg.store import layout
from graphdbg.store.shards import SMALL_BYTES, SharedPlace, shared_header

_KINDS = (Kind.VARIABLE, Kind.CONSTANT)
_FIRST_PAUSE = 4
_LONGEST_PAUSE = 1024
_COMPARED_BYTES = 1 << 18


class Weight(NamedTuple):
    place: SharedPlace
    file: str
    """Its path in the root."""
    content: tuple[bytes, memoryview]
    is_stored: bool
    """The file is there, and was seen to have this content."""


@dataclass
class _Seen:
    digest: str = ""
    pause: int = _FIRST_PAUSE
    waiting: int = 0
    """For how many more runs it is taken to be changing."""


class _ByContent:
    """Addresses alone would not do: an adapter may give each view as a copy."""

    def __init__(self) -> None:
        self.sizes: set[int] = set()
        self._weights: dict[tuple[int, bytes], tuple[Array, Weight]] = {}

    def add(self, data: Array, weight: Weight) -> None:
        self.sizes.add(data.size)
        self._weights[self._sample(data)] = (data, weight)

    def find(self, data: Array) -> Weight | None:
        if not (known := self._weights.get(self._sample(data))):
            return None
        other, weight = known
        pieces = (slice(k, k + _COMPARED_BYTES) for k in range(0, data.size, _COMPARED_BYTES))
        is_same = data.ctypes.data == other.ctypes.data or all(
            np.array_equal(data[piece], other[piece]) for piece in pieces
        )
        return weight if is_same else None

    @staticmethod
    def _sample(data: Array) -> tuple[int, bytes]:
        return data.size, data[:: data.size // 64 | 1].tobytes()


class Weights:
    """Hashes a weight once. After that it is compared with its file, which is quicker."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._seen: dict[tuple[str, int], _Seen] = {}
        self._listed: tuple[Graph | None, Sequence[TensorRecord]] = (None, ())
        self._large: list[tuple[TensorRecord, int]] = []
        self._candidates: list[TensorRecord] = []

    def of(self, run: Run) -> dict[int, Weight]:
        """By record: the weights that are to be shared, and the views of them."""
        self._list(run)
        found: dict[int, Weight] = {}
        shared = _ByContent()
        for record in self._candidates:
            seen = self._seen.setdefault((record.tensor_name, record.iteration), _Seen())
            if seen.waiting:
                seen.waiting -= 1
            elif (array := run.load(record.order)).dtype.isnative:
                data, axes = _bytes_of(array) or (_flat(np.ascontiguousarray(array)), None)
                if weight := shared.find(data) or self._unchanged(data, seen):
                    shared.add(data, weight)
                    found[record.order] = weight._replace(place=(weight.place[0], axes))
        for record, size in self._large if found else ():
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

    def _unchanged(self, data: Array, seen: _Seen) -> Weight | None:
        content = (shared_header(data.size), data.data)
        if seen.digest and self._holds(seen.digest, content):
            is_stored, seen.pause = True, _FIRST_PAUSE
        elif seen.digest and (
            self._path(seen.digest).exists() or layout.digest_of(*content) != seen.digest
        ):
            # It gets another chance, ever more rarely, as it may have been loaded or trained once.
            seen.digest, seen.waiting = "", seen.pause
            seen.pause = min(4 * seen.pause, _LONGEST_PAUSE)
            return None
        else:
            seen.digest = seen.digest or layout.digest_of(*content)
            is_stored = self._holds(seen.digest, content)
        file = layout.content_name(layout.VALUES, seen.digest)
        return Weight((seen.digest, None), file, content, is_stored)

    def _path(self, digest: str) -> Path:
        return layout.content_path(self._root, layout.VALUES, digest)

    def _holds(self, digest: str, content: tuple[bytes, memoryview]) -> bool:
        (header, data), path = content, self._path(digest)
        try:
            if os.lstat(path).st_size != len(header) + len(data):
                return False
            with open(path, "rb", buffering=0) as file:
                # A bytearray compares with memcmp; a memoryview goes item by item.
                piece = bytearray(min(_COMPARED_BYTES, len(data)))
                if file.read(len(header)) != header:
                    return False
                for start in range(0, len(data), len(piece)):
                    del piece[len(data) - start :]
                    if file.readinto(piece) != len(piece) or piece != data[start:][: len(piece)]:
                        return False
                return True
        except OSError:
            return False


def _bytes_of(array: Array) -> tuple[Array, list[int] | None] | None:
    """Its memory, and the order of its axes there. None if it has gaps or is big-endian."""
    axes = None
    if not array.flags.c_contiguous:
        axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        array = array.transpose(axes)
    return (_flat(array), axes) if array.flags.c_contiguous and array.dtype.isnative else None


def _flat(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
