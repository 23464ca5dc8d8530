"""How `graphdbg attach` reaches a job, with no thread, signal or socket in that job.

The job holds a file that lies only in memory. Another process can open it only through the job's
folder in /proc, which Linux allows to the same user alone. `attach` appends a request to it and
sets the first byte, which the job looks at before each call.
"""

import ctypes
import json
import mmap
import os
import re
import shlex
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_NAME = "graphdbg-mailbox-"
_LINK = re.compile(rf"/memfd:{_NAME}(\d*) \(deleted\)")
_CLOSE_ON_EXEC = 1


class Request(NamedTuple):
    folder: str
    """A path through the descriptor that `attach` holds, so it leads nowhere once that has left."""
    serial: int
    times: int
    """How many calls from now."""

    @property
    def dump_root(self) -> Path:
        return Path(self.folder, "dump")

    @property
    def ticket(self) -> Path:
        """It is there while `attach` waits. The job writes any problem in it, and removes it."""
        return Path(self.folder, f"request-{self.serial:d}")


class Mailbox:
    """The job's end."""

    def __init__(self, rank: int | None) -> None:
        self.bell: mmap.mmap | bytearray = bytearray(1)
        """Its one byte is set while there are requests to collect."""
        # Where there is no such file, the bell never rings.
        with suppress(OSError, AttributeError, TypeError):
            name = f"{_NAME}{'' if rank is None else rank}".encode()
            # Some builds of Python have no os.memfd_create.
            self._file = ctypes.CDLL(None).memfd_create(name, _CLOSE_ON_EXEC)
            os.fchmod(self._file, 0o600)
            weakref.finalize(self, os.close, self._file).atexit = False
            os.write(self._file, b"\0")
            self.bell = mmap.mmap(self._file, 1)

    def collect(self) -> list[Request]:
        """The new requests. Anything else that has been written is passed over."""
        self.bell[0], requests = 0, []
        for text in os.read(self._file, os.fstat(self._file).st_size).splitlines():
            with suppress(ValueError, TypeError, OverflowError):
                folder, serial, times = json.loads(text)
                requests.append(Request(str(folder), int(serial), int(times)))
        return requests


class Job(NamedTuple):
    """The end that `attach` holds."""

    pid: int
    rank: str
    command: str
    mailbox: Path

    @property
    def is_watched(self) -> bool:
        return _rank_in(self.mailbox) is not None

    def send(self, request: Request) -> None:
        # Opened before the test, so that nothing is written to a file that has taken its number.
        with suppress(FileNotFoundError, ProcessLookupError), open(self.mailbox, "a+b", 0) as file:
            if _rank_in(Path(f"/proc/self/fd/{file.fileno()}")) is not None:
                file.write(f"{json.dumps(request)}\n".encode())
                mmap.mmap(file.fileno(), 1)[0] = 1


def _rank_in(link: Path) -> str | None:
    """None unless the descriptor is a mailbox."""
    with suppress(OSError):
        return (found := _LINK.fullmatch(os.readlink(link))) and found[1]
    return None


def job_of(pid: int) -> Job | None:
    """None unless the process is this user's, and runs under graphdbg. It is only looked at."""
    process = Path("/proc", str(pid))
    with suppress(OSError):
        for link in (process / "fd").iterdir():
            if (rank := _rank_in(link)) is not None and process.stat().st_uid == os.geteuid():
                words = os.fsdecode((process / "cmdline").read_bytes()).rstrip("\0").split("\0")
                return Job(pid, rank, shlex.join([Path(words[0]).name, *words[1:]]), link)
    return None
