"""The framing of an event file: each record is a length, its checksum, the data and theirs."""

import re
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

import google_crc32c

MAX_RECORD_BYTES = 256 << 20
"""A longer record is skipped, so that a file cannot claim any amount of memory."""

_BLOCK = 1 << 18
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_LIKELY_HEADER = re.compile(rb"(?!\0{4})(?=.{4}\0{4}.{4})", re.DOTALL)


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _FOOTER.pack(_checksum(length)) + data + _FOOTER.pack(_checksum(data))


@lru_cache(1024)
def _length(header: bytes) -> int | None:
    """None if the header is corrupt."""
    length, checksum = _HEADER.unpack(header)
    return int(length) if checksum == _checksum(header[:8]) else None


class RecordReader:
    """Reads a file that may still be growing, each record once."""

    def __init__(self, path: Path, report: Callable[[str], None]) -> None:
        self.path = path
        self.offset = 0
        self._size = 0
        self._report = report

    def batches(self, size: int) -> Iterator[list[bytes]]:
        """The new records in the first `size` bytes. One that is cut short is left for later."""
        if size == self._size:
            return
        if size < self._size:  # another file has taken its name
            self.offset = 0
        with self.path.open("rb") as file:
            wanted = _HEADER.size
            while self.offset + wanted <= size:
                file.seek(self.offset)
                block = file.read(max(wanted, _BLOCK))
                if len(block) < wanted:
                    break
                records, used, wanted = self._split(block)
                self.offset += used
                yield records
        self._size = size

    def _split(self, block: bytes) -> tuple[list[bytes], int, int]:
        """The sound records, the bytes passed, and the bytes that the next record needs."""
        records: list[bytes] = []
        position, size = 0, len(block)
        while (start := position + _HEADER.size) <= size:
            length = _length(block[position:start])
            if length is None:
                self._report("has a corrupt record, which was skipped")
                found = _LIKELY_HEADER.search(block, position + 1)
                position = found.start() if found else size - _HEADER.size + 1
                continue
            end = start + length + _FOOTER.size
            if length > MAX_RECORD_BYTES:
                limit = MAX_RECORD_BYTES >> 20
                self._report(f"has a record over the limit of {limit} MiB, which was skipped")
            elif end > size:
                return records, position, end - position
            elif (
                _checksum(data := block[start : start + length])
                == _FOOTER.unpack_from(block, start + length)[0]
            ):
                records.append(data)
            else:
                self._report("has a corrupt record, which was skipped")
            position = end
        return records, position, _HEADER.size
