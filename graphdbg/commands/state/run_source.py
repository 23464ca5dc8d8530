"""Where other runs and the history come from: a live session, a dump, a job or event files."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from graphdbg.commands.state.display import Progress
from graphdbg.formats.events.reader import LogFolder
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Graph
from graphdbg.model.history import History
from graphdbg.model.run import Run
from graphdbg.store.dump import Dump, open_dump
from graphdbg.store.history_file import read_history
from graphdbg.text.words import size_text

_BAR_WIDTH = 24


class RunSource(ABC):
    has_dump = False
    grows = False
    """Whether `refresh` can bring anything while the prompt is open."""
    has_runs = True
    graph: Graph | None = None
    """Of a source that has no runs."""

    @abstractmethod
    def history(self, run: Run | None) -> History:
        """The history of the program that made this run."""

    def open_dump(self) -> Dump:
        raise GraphdbgError("No run has been written to a dump yet.")

    def fetch(self, times: int, progress: Progress) -> Run:
        """Waits for the step that an attached job makes so many calls from now."""
        raise GraphdbgError("This is a dump, with no program to run.")

    def refresh(self, progress: Progress) -> bool:
        """Takes in what is new, and says whether there was any."""
        return False


class LiveSession(RunSource):
    def __init__(
        self,
        history: History,
        dump_root: Path | None,
        watches: Callable[[], Sequence[re.Pattern[str]]],
        set_watches: Callable[[Sequence[re.Pattern[str]]], None],
    ) -> None:
        """`dump_root` is None until a run has been written."""
        self.has_dump = dump_root is not None
        self.watches = watches
        self.set_watches = set_watches
        self._history = history
        self._dump_root = dump_root
        self._dump: Dump | None = None

    def history(self, run: Run | None) -> History:
        return self._history

    def open_dump(self) -> Dump:
        """Opens the dump on first use, since most stops never need it."""
        if self._dump_root is None:
            return super().open_dump()
        if self._dump is None:
            self._dump = open_dump(self._dump_root)
        return self._dump


class DumpFolder(RunSource):
    has_dump = True

    def __init__(self, dump: Dump) -> None:
        self._dump = dump

    def history(self, run: Run | None) -> History:
        return read_history(self._dump.root, run.session if run else None)

    def open_dump(self) -> Dump:
        return self._dump


class EventFiles(RunSource):
    grows = True
    has_runs = False

    def __init__(self, logs: LogFolder) -> None:
        self._logs = logs

    def history(self, run: Run | None) -> History:
        return self._logs.history

    def refresh(self, progress: Progress) -> bool:
        gained = self._logs.refresh(lambda done, total: progress(_bar(done, total)))
        self.graph = self._logs.graph
        return gained


def _bar(done: int, total: int) -> str:
    share = done / total if total else 1
    bar = "#" * round(share * _BAR_WIDTH)
    return f"Reading events [{bar:.<{_BAR_WIDTH}}] {share:.0%} of {size_text(total)}"
