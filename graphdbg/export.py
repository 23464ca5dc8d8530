"""Turns a dump into event files."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from graphdbg.formats import protos
from graphdbg.formats.events.summaries import needs_float64
from graphdbg.formats.events.writer import EventWriter, encode_points
from graphdbg.model.errors import DumpError
from graphdbg.model.graph import Graph, Node
from graphdbg.model.history import History, Point, point_of
from graphdbg.model.run import Run, TensorRecord
from graphdbg.store.dump import Dump
from graphdbg.store.history_file import read_history


class Exported(NamedTuple):
    runs: int
    tags: int
    nodes: int
    folders: list[Path]
    has_float64: bool


class _Program:
    """The runs and history of one program. TensorBoard needs each tag's steps to rise."""

    def __init__(self, writer: EventWriter, history: History) -> None:
        self.writer = writer
        self.nodes: dict[str, Node] = {}
        self.is_histogram: dict[str, bool] = {}
        self.has_float64 = False
        self._outputs: dict[str, TensorRecord] = {}
        self._graph: Graph | None = None
        self._wall_time = 0.0
        watched = [
            (tag, point)
            for tag, sources in history.tags.items()
            for series in sources.values()
            for point in series.points
        ]
        watched.sort(key=lambda each: each[1].step, reverse=True)
        self._unwritten = {
            step: dict(group) for step, group in groupby(watched, lambda each: each[1].step)
        }

    def add(self, run: Run, points: dict[str, Point]) -> None:
        self._wall_time = run.started
        self._catch_up(run.number)
        self._write(run.number, self._unwritten.pop(run.number, {}) | points)
        if run.graph is not self._graph:
            self._graph = run.graph
            self._outputs.update((name, records[-1]) for name, records in run.by_name.items())
            for name, node in run.graph.nodes.items():
                # A run that feeds a node lists no inputs for it, so the fuller node is kept.
                if node.inputs or name not in self.nodes:
                    self.nodes[name] = node

    def finish(self) -> None:
        self._catch_up(float("inf"))
        if self.nodes:
            self.writer.add_graph(self.nodes.values(), self._outputs)

    def _catch_up(self, step: float) -> None:
        while self._unwritten and next(reversed(self._unwritten)) < step:
            self._write(*self._unwritten.popitem())

    def _write(self, step: int, points: dict[str, Point]) -> None:
        values = {}
        for tag, point in points.items():
            spread = point.spread
            if spread and spread.non_finite:  # a histogram has no place for them
                values[f"{tag}/non_finite"] = Point(step, spread.non_finite)
            if spread and not any(spread.counts):
                continue
            # TensorBoard shows only one kind for a tag, and a tensor's size can change.
            if self.is_histogram.setdefault(tag, bool(spread)) != bool(spread):
                tag += "/histogram" if spread else "/scalar"
            values[tag] = point
        if values:
            self.has_float64 = self.has_float64 or any(map(needs_float64, values.values()))
            self.writer.add_summary(encode_points(values, widen=True), step, self._wall_time)


def export_dump(
    dump: Dump, folder: Path, report: Callable[[str], None], progress: Callable[[int, int], None]
) -> Exported:
    """Each program after the first gets a subfolder, as its run numbers start again."""
    protos.message_class("Event")  # a missing extra is reported before any work is done
    entries = [dump.chosen] if dump.chosen else dump.entries
    programs: dict[str | None, _Program] = {}
    count = 0
    with ExitStack() as files:

        def program(session: str | None) -> _Program:
            if session not in programs:
                history = History() if dump.chosen else _history(dump, session, report)
                own = folder / f"program_{len(programs) + 1}" if programs else folder
                programs[session] = _Program(
                    files.enter_context(closing(EventWriter(own))), history
                )
            return programs[session]

        for done, entry in enumerate(entries):
            try:
                run = entry.read()
                points = _points(run, report, partial(progress, done, len(entries)))
            except DumpError as error:
                report(str(error))
                continue
            program(run.session).add(run, points)
            count += 1
        if not programs:
            if not _history(dump, None, report).tags:
                raise DumpError(f"{dump.root} holds no readable run and no history to export.")
            program(None)
        for each in programs.values():
            each.finish()
    return Exported(
        count,
        len({tag for each in programs.values() for tag in each.is_histogram}),
        len({name for each in programs.values() for name in each.nodes}),
        [each.writer.path.parent for each in programs.values()],
        any(each.has_float64 for each in programs.values()),
    )


def _history(dump: Dump, session: str | None, report: Callable[[str], None]) -> History:
    try:
        return read_history(dump.root, session)
    except DumpError as error:
        report(str(error))
        return History()


def _points(run: Run, report: Callable[[str], None], tick: Callable[[], None]) -> dict[str, Point]:
    """A tensor in a loop gives its last value."""
    points = {}
    for name, record in {each.tensor_name: each for each in run.with_values()}.items():
        tick()
        try:
            if point := point_of(run.number, run.value(record)):
                points[name] = point
        except DumpError as error:
            report(str(error))
    return points
