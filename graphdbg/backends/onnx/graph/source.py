"""The serialized model of a session, whole or without its weights."""

import os
import weakref
from contextlib import suppress
from pathlib import Path

from graphdbg.formats.protos import read_varint

LARGEST_KEPT_BYTES = 1 << 16
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_HEADER = 20
# By field number, the messages of onnx.proto that can hold a tensor.
_HOLDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}


class ModelSource:
    """A file is held open, so that it can be read after the program has deleted or replaced it."""

    def __init__(self, given: str | bytes | None) -> None:
        # The program may change its directory before the first capture.
        self.given = os.path.abspath(given) if isinstance(given, str) else given
        self._descriptor: int | None = None
        # On Windows the program could no longer delete it.
        if isinstance(self.given, str) and os.name == "posix":
            with suppress(OSError):
                self._descriptor = os.open(self.given, os.O_RDONLY)
                weakref.finalize(self, os.close, self._descriptor)
        self._modified = self._modification_time()

    def has_changed(self) -> bool:
        return self._modification_time() != self._modified

    def whole(self) -> str | bytes | None:
        return self.given if self._descriptor is None else self._read(0, self._size())

    def weightless(self) -> str | bytes | None:
        """Its large tensors have no data, which is never read: that would double its memory."""
        with suppress(OSError, ValueError, KeyError):  # the parser will say what is wrong
            if self.given:
                return self._stripped("model", 0, self._size())
        return self.whole()

    def _stripped(self, message: str, start: int, end: int) -> bytes:
        parts = []
        while start < end:
            header = self._read(start, _LONGEST_HEADER)
            key, after_key = read_varint(header, 0)
            field, wire_type = divmod(key, 8)
            if wire_type in _FIXED_SIZES:
                length, after_header = _FIXED_SIZES[wire_type], after_key
            else:
                number, after_header = read_varint(header, after_key)
                length = number if wire_type == _LENGTH_DELIMITED else 0
            following = start + after_header + length
            if following > end:
                raise ValueError("a field is longer than its message")
            if length > LARGEST_KEPT_BYTES and field in _HOLDS[message]:
                inner = self._stripped(_HOLDS[message][field], start + after_header, following)
                parts += [header[:after_key], _varint(len(inner)), inner]
            elif length <= LARGEST_KEPT_BYTES or message != "tensor":
                parts.append(self._read(start, following - start))
            start = following
        return b"".join(parts)

    def _read(self, offset: int, size: int) -> bytes:
        if self._descriptor is not None:
            # A forked child shares the file's position, which `pread` leaves alone.
            return os.pread(self._descriptor, size, offset)
        if isinstance(self.given, bytes):
            return self.given[offset : offset + size]
        with Path(self.given or "").open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def _size(self) -> int:
        return len(self.given) if isinstance(self.given, bytes) else self._status().st_size

    def _status(self) -> os.stat_result:
        return os.stat(self.given or "" if self._descriptor is None else self._descriptor)

    def _modification_time(self) -> int | None:
        with suppress(OSError):
            return self._status().st_mtime_ns if isinstance(self.given, str) else None
        return None


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        number, low = divmod(number, 0x80)
        digits.append(low | 0x80)
    return bytes([*digits, number])
