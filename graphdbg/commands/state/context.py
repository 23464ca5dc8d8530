"""What commands act on, and the ways in which they let the program go on."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from graphdbg.analysis.filters import Filters
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.history import History
from graphdbg.model.run import EVERYTHING, Run, Selection
from graphdbg.model.values import Array
from graphdbg.store.dump import Dump, open_dump
from graphdbg.store.history_file import read_history
from graphdbg.store.settings import Settings

if TYPE_CHECKING:
    from graphdbg.commands.shell.command import Command


@dataclass(frozen=True)
class Advance:
    """Go on for `times` runs, or with a filter until it passes and at most that many."""

    times: int | None = 1
    capture: bool = True
    profile: bool = False
    filter_name: str | None = None
    exclude: re.Pattern[str] | None = None
    selection: Selection = EVERYTHING


class Exit:
    """End the program."""


Resume = Advance | Exit


class Stop(Enum):
    """Why the prompt is open."""

    START = "run-start"
    END = "run-end"
    HIT = "filter hit"
    FAULT = "guard"
    ERROR = "error"
    PROFILE = "profile"
    DUMP = "dump"
    BOARD = "board"


@dataclass
class Upcoming:
    """The run that the program is about to make."""

    number: int
    fetches: Sequence[str]
    feeds: Mapping[str, Array]


class Screen(Protocol):
    """What commands can ask of the full-screen UI."""

    def walk(self, steps: int) -> None: ...

    def search(self, pattern: re.Pattern[str] | None) -> None: ...

    def go_to(self, index: Sequence[int]) -> None: ...

    def set_mouse(self, on: bool | None) -> None: ...


@dataclass
class Context:
    stop: Stop
    current: Run | None = None
    upcoming: Upcoming | None = None
    dump: Dump | None = None
    dump_root: Path | None = None
    """Of a live session, whose dump is opened only if a command needs it."""
    filters: Filters = field(default_factory=Filters)
    advance: Advance | None = None
    """What led to this stop."""
    history: History | None = None
    """A live session's or a log folder's; a dump's is read when it is needed."""
    refresh: Callable[[], bool] | None = None
    """Takes in what growing files have gained, and says whether there was any."""
    watches: list[re.Pattern[str]] = field(default_factory=list)
    stopped_at: Run | None = None
    replay: Callable[[Mapping[str, Array]], Run] | None = None
    """Makes the run `stopped_at` again, with some tensors replaced."""
    ignored: Callable[[str], bool] = lambda name: False
    remarks: Sequence[str] = ()
    """Shown first."""
    width: int = 100
    progress: Callable[[str], None] = lambda message: None
    screen: Screen | None = None
    settings: Settings = field(default_factory=Settings)
    commands: Sequence["Command"] = ()

    @property
    def is_live(self) -> bool:
        return self.stop not in (Stop.DUMP, Stop.BOARD)

    @property
    def run(self) -> Run:
        if self.stop is Stop.BOARD:
            raise GraphdbgError("Event files hold no run's tensors. Try `tags`, `plot` or `graph`.")
        return self.run_or_graph

    @property
    def run_or_graph(self) -> Run:
        """For commands that need only the graph, which event files may have too."""
        if self.current is None and not self.is_live:
            raise GraphdbgError("There is no run or graph here, only a history. `tags` lists it.")
        if self.current is None:
            raise GraphdbgError("No run has been captured yet. Type `run` to make this one.")
        return self.current

    def open_dump(self) -> Dump:
        if self.dump is None:
            if self.dump_root is None:
                raise GraphdbgError("No run has been written to a dump yet.")
            self.dump = open_dump(self.dump_root)
        return self.dump

    def open_history(self) -> History:
        if self.refresh:
            self.refresh()
        if self.history is None and self.dump:
            return read_history(self.dump.root, self.current.session if self.current else None)
        return self.history or History()

    @property
    def call(self) -> Run | Upcoming:
        return self.upcoming or self.run


def tensor_names(context: Context) -> list[str]:
    run = context.current
    return [*run.by_name, *run.graph.aliases] if run else []


def node_names(context: Context) -> list[str]:
    return list(context.current.graph.nodes) if context.current else []


def filter_names(context: Context) -> list[str]:
    return list(context.filters)
