"""Tensor values in safetensors files.

Each file has one flat entry of bytes, since the cost of writing is per entry and not per byte. A
value is found by its place, which also holds its checksum.
"""

import hashlib
import json
import math
import mmap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_128

from graphdbg.formats import careful
from graphdbg.model.errors import DumpError
from graphdbg.model.values import Array, dtype_name, dtype_named, is_numeric
from graphdbg.store import layout

Place = tuple[int, str, int, int, str]
"""Shard, entry, offset in bytes within the entry, length in bytes, and checksum."""
SharedPlace = tuple[str, list[int] | None]
"""The digest of a shared file, and the order in which the value's axes lie in it, if not C's."""

SMALL_BYTES = 1 << 14
_SHARED_ENTRY, _SHARD_ENTRY = "value", "values"
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_MAPPED_FROM_BYTES = 1 << 20
_SHARED_MAPPED_FROM_BYTES = 1 << 24
_PIECE_BYTES = 1 << 18
_NATIVE = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()))  # noqa: SIM905
_HEADER_BYTES = 128
_ALIGNMENT = 64


def write_values(folder: Path, values: Sequence[Array]) -> list[Place]:
    """Stores the arrays and says where each went. What shares its memory is stored once."""
    places: dict[object, Place] = {}
    keys = [id(each) if each.nbytes <= SMALL_BYTES else _memory_of(each) for each in values]
    with layout.create_private(folder / layout.shard_name(0)) as file:
        file.seek(_HEADER_BYTES)
        size = 0
        for key, value in zip(keys, values, strict=True):
            if key in places:
                continue
            if value.dtype in _NATIVE and value.nbytes <= SMALL_BYTES:
                data: Any = value.tobytes()
            else:
                data = as_bytes(value).data
                size += file.write(bytes(-size % _ALIGNMENT))  # it may be read in place
            places[key] = (0, _SHARD_ENTRY, size, len(data), xxh3_64_hexdigest(data))
            size += file.write(data)
        file.seek(0)
        file.write(header_for(size, _SHARD_ENTRY))
    return list(map(places.__getitem__, keys))


def _memory_of(array: Array) -> object:
    """The same for an array and a reshaped view of it."""
    order = None if array.flags.c_contiguous else (array.shape, array.strides)
    return (array.ctypes.data, array.nbytes, array.dtype, order)


def shared_digest(parts: Iterable[bytes | memoryview]) -> str:
    """Names a shared value's file by its content."""
    return _digest(xxh3_128(), parts)


def _digest(hasher: Any, parts: Iterable[bytes | memoryview]) -> str:
    for part in parts:
        hasher.update(part)
    return str(hasher.hexdigest()[:32])


def header_for(size: int, entry: str = _SHARED_ENTRY) -> bytes:
    """A safetensors header for plain bytes, since views differ in dtype and shape."""
    fields = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    text = layout.encode_json({entry: fields}).ljust(_HEADER_BYTES - 8)
    return len(text).to_bytes(8, "little") + text


def as_bytes(array: Array) -> Array:
    """Little-endian and in C order. An array that is so already is not copied."""
    if is_numeric(array.dtype):
        little = np.ascontiguousarray(array, dtype_named(dtype_name(array.dtype)))
        return little.reshape(-1).view(np.uint8)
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
    """Reads one value at a time, tests its checksum the first time, and keeps no file open.

    safetensors' own loader copies a whole entry, so large values are mapped by offset instead.
    """

    def __init__(self, root: Path, folder: Path) -> None:
        self._root = root
        self._folder = folder
        self._headers: dict[Path, tuple[int, Any]] = {}
        self._mapped: WeakValueDictionary[Path, mmap.mmap] = WeakValueDictionary()
        self._intact: set[tuple[Path, int, int]] = set()

    def read(self, name: str, place: Sequence[Any], dtype: str, shape: tuple[int, ...]) -> Array:
        with careful.reading(self._folder / layout.INDEX):
            if not isinstance(place[0], str):
                shard, *where = place
                path = self._folder / layout.shard_name(shard)
                return self._read(name, path, dtype, shape, *where)
            digest, axes = place
            axes = list(range(len(shape))) if axes is None else careful.checked(list[int], axes)
            if sorted(axes) != list(range(len(shape))):
                raise ValueError("a value's axes do not match its shape")
            path = self._root / layout.content_name(layout.VALUES, digest)
            where = [_SHARED_ENTRY, 0, math.prod(shape) * dtype_named(dtype).itemsize, digest]
            stored = self._read(name, path, dtype, tuple(shape[k] for k in axes), *where)
            return stored.transpose([axes.index(k) for k in range(len(axes))])

    def _read(
        self,
        name: str,
        path: Path,
        dtype: str,
        shape: tuple[int, ...],
        entry: str,
        offset: int,
        size: int,
        checksum: str | None = None,  # shards have none before format 3
    ) -> Array:
        is_shared = entry == _SHARED_ENTRY
        with careful.reading(path), careful.open_inside(self._root, path) as file:
            start = self._start(file, path, entry, offset, size)
            if checksum is not None and (path, start, size) not in self._intact:
                if checksum not in _checksums(file, start, size, is_shared):
                    raise DumpError(
                        f"{path} is damaged: {name} does not match its checksum, so it is not "
                        "what the program computed. If this dump is a copy, copy it again."
                    )
                self._intact.add((path, start, size))
            data: bytes | memoryview
            # A mapping holds its file open, and each weight has a shared file of its own.
            if size >= (_SHARED_MAPPED_FROM_BYTES if is_shared else _MAPPED_FROM_BYTES):
                data = memoryview(self._mapping(file, path, start + size))[start : start + size]
            else:
                file.seek(start)
                data = file.read(size)
            if dtype == "string":
                return _strings(bytes(data), math.prod(shape)).reshape(shape)
            return np.frombuffer(data, dtype_named(dtype)).reshape(shape)

    def _start(self, file: BinaryIO, path: Path, entry: str, offset: int, size: int) -> int:
        if path not in self._headers:
            length = int.from_bytes(file.read(8), "little")
            if length > _MAX_HEADER_BYTES:
                raise ValueError("its header is too long")
            self._headers[path] = (8 + length, json.loads(file.read(length)))
        base, header = self._headers[path]
        begin, end = header[entry]["data_offsets"]
        start: int = base + begin + offset
        if min(begin, offset, size) < 0 or start + size > min(base + end, file.seek(0, 2)):
            raise ValueError("a value lies beyond its end")
        return start

    def _mapping(self, file: BinaryIO, path: Path, end: int) -> mmap.mmap:
        mapped = self._mapped.get(path)
        if mapped is None or len(mapped) < end:
            mapped = self._mapped[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return mapped


def _checksums(file: BinaryIO, start: int, size: int, is_shared: bool) -> Iterator[str]:
    """A shared file's name is the digest of all of it, which in format 2 was SHA-256."""
    if is_shared:
        yield shared_digest(_pieces(file, 0, start + size))
        yield _digest(hashlib.sha256(), _pieces(file, 0, start + size))
    else:
        yield _digest(xxh3_64(), _pieces(file, start, size))


def _pieces(file: BinaryIO, start: int, size: int) -> Iterator[bytes]:
    file.seek(start)
    for done in range(0, size, _PIECE_BYTES):
        yield file.read(min(_PIECE_BYTES, size - done))
