"""Hands a step of this process over to each `graphdbg attach` that has asked for one.

That takes no thread, signal or socket. The job holds a mailbox, a file that lies only in memory.
Another process can open it only through /proc, which Linux allows to the same user alone. `attach`
appends a request to it and sets the first byte, which the job looks at before each call.
"""

import ctypes
import json
import mmap
import os
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary, finalize

from graphdbg.backends.needs import Needs
from graphdbg.backends.registry import current_rank
from graphdbg.model.errors import describe
from graphdbg.model.history import History
from graphdbg.model.run import Run
from graphdbg.store.writer import DumpWriter

# A replay after the call, since keeping the tensors as they are made could change the results.
REPLAYABLE = Needs(replayable=True, exact=True, gradient_norms=True)
MAILBOX = "graphdbg-mailbox-"  # and the rank
_CLOSE_ON_EXEC = 1
_MOST_REPLAYS = 16
_SEARCH_SECONDS = 5.0
_by_process: WeakValueDictionary[int, "Handover"] = WeakValueDictionary()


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


@dataclass
class Search:
    """For a call that trains, as a loop may make others too. If none comes, the largest will do."""

    request: Request
    first_runs: dict[str, int] = field(default_factory=dict)
    """For each observer's session, the number of the first run that is wanted."""
    kinds: set[Hashable] = field(default_factory=set)
    """Of the calls that have been looked at, each only once."""
    most_tensors: int = -1
    deadline: float = 0.0

    def offer(self, kind: Hashable, replay: Callable[[], Run], history: History, cap: int) -> None:
        """A failure goes to `attach`, and not to the job."""
        with suppress(OSError), self.request.ticket.open("r+", encoding="utf-8") as ticket:
            try:
                if kind not in self.kinds:
                    self.kinds.add(kind)
                    self._take(replay(), history, cap)
            except Exception as error:
                self.deadline = 0.0
                print(describe(error), file=ticket, flush=True)
            if time.monotonic() >= self.deadline:
                self.request.ticket.unlink()

    def _take(self, run: Run, history: History, cap: int) -> None:
        trains = bool(run.graph.gradient_nodes)
        if trains or len(run.records) > self.most_tensors:
            self.most_tensors, writer = len(run.records), DumpWriter(self.request.dump_root, cap)
            writer.write(run)
            writer.write_history(run.session, history)
        is_over = trains or _is_the_only_kind(run, history) or len(self.kinds) >= _MOST_REPLAYS
        self.deadline = 0.0 if is_over else time.monotonic() + _SEARCH_SECONDS


class Handover:
    """A process is listed as a job for as long as one of its observers holds this."""

    def __init__(self) -> None:
        self._searches: dict[Request, Search] = {}
        self._bell: mmap.mmap | bytearray = bytearray(1)  # with no mailbox, it never rings
        name = f"{MAILBOX}{'' if (rank := current_rank()) is None else rank}".encode()
        with suppress(OSError, AttributeError, TypeError):
            # Some builds of Python have no os.memfd_create.
            self._mailbox = ctypes.CDLL(None).memfd_create(name, _CLOSE_ON_EXEC)
            os.fchmod(self._mailbox, 0o600)
            finalize(self, os.close, self._mailbox).atexit = False
            os.write(self._mailbox, b"\0")
            self._bell = mmap.mmap(self._mailbox, 1)

    @classmethod
    def of_this_process(cls) -> "Handover":
        return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), cls())

    @property
    def is_asked(self) -> bool:
        return bool(self._searches or self._bell[0])

    def due_for(self, session: str, number: int) -> list[Search]:
        """The searches that want this run."""
        self._bell[0], due = 0, []
        for text in os.read(self._mailbox, os.fstat(self._mailbox).st_size).splitlines():
            with suppress(ValueError, TypeError, OverflowError):  # anything else is passed over
                folder, serial, times = json.loads(text)
                request = Request(str(folder), int(serial), int(times))
                self._searches[request] = Search(request)
        for request, search in list(self._searches.items()):
            if not os.path.exists(request.ticket):
                self._searches.pop(request, None)
            elif number >= search.first_runs.setdefault(session, number + request.times - 1):
                due.append(search)
        return due


def _is_the_only_kind(run: Run, history: History) -> bool:
    """Whether nothing in the history is from another kind of call."""
    latest = [each for each in (run.number - 1, run.number) if each]
    series = [each for sources in list(history.tags.values()) for each in sources.values()]
    return all([point.step for point in each.points[-2:]] == latest for each in series)
