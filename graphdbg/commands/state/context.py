"""All that a handler is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from graphdbg.commands.state.display import Display
from graphdbg.commands.state.run_source import RunSource
from graphdbg.commands.state.settings import Settings
from graphdbg.commands.state.stop import Stop, Upcoming
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.history import History
from graphdbg.model.modules import dotted
from graphdbg.model.run import Run, RunBuilder


@dataclass
class Focus:
    """The console's own state, which only commands change."""

    run: Run | None = None
    """The run that the user has turned to, away from the stop's."""


@dataclass(frozen=True)
class Context:
    stop: Stop
    source: RunSource
    settings: Settings = field(default_factory=Settings)
    frameworks: Mapping[str, str] = field(default_factory=dict)
    """The version of each that the program has imported, by name."""
    display: Display = field(default_factory=Display)
    focus: Focus = field(default_factory=Focus)

    @property
    def current(self) -> Run | None:
        """The run on show."""
        return self.focus.run or self.stop.run

    @property
    def run(self) -> Run:
        if not self.source.has_runs:
            raise GraphdbgError("Event files hold no run's tensors. Try `tags`, `plot` or `graph`.")
        return self.run_or_graph

    @property
    def run_or_graph(self) -> Run:
        """For commands that need only the graph. That of event files comes with no tensors."""
        if self.source.graph:
            return RunBuilder().build(self.source.graph, (), {})
        if self.current is None and not self.stop.is_live:
            raise GraphdbgError("There is no run or graph here, only a history. `tags` lists it.")
        if self.current is None:
            raise GraphdbgError("No run has been captured yet. Type `run` to make this one.")
        return self.current

    def open_history(self) -> History:
        self.source.refresh(self.display.progress)
        return self.source.history(self.current)

    @property
    def call(self) -> Run | Upcoming:
        return self.stop.upcoming or self.run


def tensor_names(context: Context) -> list[str]:
    run = context.current
    if run is None:
        return []
    gradients = (f"{name}.grad" for name in run.gradients)
    return [*run.by_name, *run.graph.aliases, *map(dotted, run.module_outputs), *gradients]


def node_names(context: Context) -> list[str]:
    graph = context.current.graph if context.current else context.source.graph
    return list(graph.nodes) if graph else []


def filter_names(context: Context) -> list[str]:
    return list(context.stop.filters)
