"""Tensor values in safetensors files.

Small tensors of one dtype share one flat entry, since an entry's cost is per entry and not per
byte. Each value is found by its place: shard, entry and first element.
"""

import json
import math
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from graphdbg.formats import careful
from graphdbg.model.values import Array, dtype_named, is_numeric
from graphdbg.store import layout

Place = tuple[int, str, int, int]
"""Shard, entry, offset in bytes within the entry, and length in bytes."""
SharedPlace = tuple[str, list[int] | None]
"""The digest of a shared file, and the order in which the value's axes lie in it, if not C's."""

SMALL_BYTES = 1 << 14
_SHARED_ENTRY = "value"
_SHARD_BYTES = 1 << 30
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_MAPPED_FROM_BYTES = 1 << 20
_SHARED_MAPPED_FROM_BYTES = 1 << 24
_NATIVE = frozenset(
    np.dtype(name)
    for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: E501, SIM905
)


def write_values(folder: Path, values: Sequence[Array]) -> list[Place]:
    """Stores the arrays and says where each went. The same array object is stored once."""
    shards: list[dict[str, Array]] = [{}]
    filled = 0
    packs: dict[np.dtype[Any], list[Array]] = {}
    pack_bytes: dict[np.dtype[Any], int] = {}
    pack_names = {dtype: f"small-{dtype.name}" for dtype in _NATIVE}
    places: dict[int, Place] = {}
    large: dict[object, Place] = {}
    for value in values:
        if id(value) in places:
            continue
        array = value if value.dtype in _NATIVE else _as_bytes(value)
        size = array.nbytes
        if size <= SMALL_BYTES:
            dtype = array.dtype
            offset = pack_bytes.get(dtype, 0)
            pack_bytes[dtype] = offset + size
            packs.setdefault(dtype, []).append(array)
            places[id(value)] = (0, pack_names[dtype], offset, size)
            continue
        layout_of_a_view = None if array.flags.c_contiguous else (array.shape, array.strides)
        memory = (array.ctypes.data, size, array.dtype, layout_of_a_view)
        if memory in large:  # a reshaped view of an array that is already stored
            places[id(value)] = large[memory]
            continue
        if filled and filled + size > _SHARD_BYTES:
            shards.append({})
            filled = 0
        filled += size
        entry = str(len(places))
        shards[-1][entry] = array
        places[id(value)] = large[memory] = (len(shards) - 1, entry, 0, size)
    for dtype, arrays in packs.items():
        shards[0][pack_names[dtype]] = np.concatenate(arrays, axis=None)
    for number, entries in enumerate(shards):
        path = folder / layout.shard_name(number)
        try:
            # safetensors ignores strides, and would store a transposed array wrong.
            save_file({entry: np.ascontiguousarray(x) for entry, x in entries.items()}, path)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        path.chmod(0o600)
    return [places[id(value)] for value in values]


def shared_header(size: int) -> bytes:
    """Of a shared value's file. It names no dtype or shape, since views differ in those."""
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    text = layout.encode_json({_SHARED_ENTRY: entry}).ljust(120)
    return len(text).to_bytes(8, "little") + text


def _as_bytes(array: Array) -> Array:
    """The bytes of a dtype that safetensors lacks, or that its NumPy loader cannot read."""
    if is_numeric(array.dtype):
        little = (
            array.astype(array.dtype.newbyteorder("<")) if array.dtype.kind in "fciu" else array
        )
        return np.ascontiguousarray(little).reshape(-1).view(np.uint8)
    items = array.reshape(-1).tolist()
    is_text = [not isinstance(item, bytes) for item in items]
    encoded = [
        str(item).encode("utf-8", "surrogatepass") if text else item
        for item, text in zip(items, is_text, strict=True)
    ]
    lengths = np.array([len(item) for item in encoded], "<u8")
    return np.frombuffer(b"".join([lengths.tobytes(), bytes(is_text), *encoded]), np.uint8)


def _strings(data: bytes, count: int) -> Array:
    lengths = np.frombuffer(data, "<u8", count).tolist()
    start = 9 * count
    if start + sum(lengths) != len(data):
        raise ValueError("string lengths do not add up")
    items = np.empty(count, object)
    for position, length in enumerate(lengths):
        item = data[start : start + length]
        is_text = data[8 * count + position]
        items[position] = item.decode("utf-8", "surrogatepass") if is_text else item
        start += length
    return items


class ShardReader:
    """Reads one value at a time, and keeps no file open.

    safetensors' own loader copies a whole entry, so large values are mapped by offset instead.
    """

    def __init__(self, root: Path, folder: Path) -> None:
        self._root = root
        self._folder = folder
        self._headers: dict[Path, tuple[int, Any]] = {}
        self._mapped: WeakValueDictionary[Path, mmap.mmap] = WeakValueDictionary()

    def read(self, place: Sequence[Any], dtype: str, shape: tuple[int, ...]) -> Array:
        with careful.reading(self._folder / layout.INDEX):
            if not isinstance(place[0], str):
                shard, entry, offset, size = place
                path = self._folder / layout.shard_name(shard)
                return self._read(path, entry, offset, size, dtype, shape)
            digest, axes = place
            axes = careful.checked(int, list(range(len(shape))) if axes is None else axes)
            if sorted(axes) != list(range(len(shape))):
                raise ValueError("a value's axes do not match its shape")
            path = layout.content_path(self._root, layout.VALUES, digest)
            size = math.prod(shape) * dtype_named(dtype).itemsize
            stored = self._read(path, _SHARED_ENTRY, 0, size, dtype, tuple(shape[k] for k in axes))
            return stored.transpose([axes.index(k) for k in range(len(axes))])

    def _read(
        self, path: Path, entry: str, offset: int, size: int, dtype: str, shape: tuple[int, ...]
    ) -> Array:
        with careful.reading(path), careful.open_inside(self._root, path) as file:
            if path not in self._headers:
                length = int.from_bytes(file.read(8), "little")
                if length > _MAX_HEADER_BYTES:
                    raise ValueError("its header is too long")
                self._headers[path] = (8 + length, json.loads(file.read(length)))
            base, header = self._headers[path]
            begin, end = header[entry]["data_offsets"]
            start = base + begin + offset
            if min(begin, offset, size) < 0 or start + size > min(base + end, file.seek(0, 2)):
                raise ValueError("a value lies beyond its end")
            data: bytes | memoryview
            # A mapping holds its file open, and each weight has a shared file of its own.
            if size >= (
                _SHARED_MAPPED_FROM_BYTES if entry == _SHARED_ENTRY else _MAPPED_FROM_BYTES
            ):
                mapped = self._mapped.get(path)
                if mapped is None or len(mapped) < start + size:
                    mapped = self._mapped[path] = mmap.mmap(
                        file.fileno(), 0, access=mmap.ACCESS_READ
                    )
                data = memoryview(mapped)[start : start + size]
            else:
                file.seek(start)
                data = file.read(size)
            if dtype == "string":
                return _strings(bytes(data), math.prod(shape)).reshape(shape)
            return np.frombuffer(data, dtype_named(dtype)).reshape(shape)
