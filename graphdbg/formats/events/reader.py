"""Reads a folder of event files into a history, and follows it as it grows."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple

from graphdbg.formats import protos
from graphdbg.formats.events.graphs import decode_graph, traced_graph
from graphdbg.formats.events.records import RecordReader
from graphdbg.formats.events.summaries import Decoder
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Graph
from graphdbg.model.history import MOST_SERIES, History

_STARTED = re.compile(r"tfevents\.(\d+)")
_START = 1  # of SessionLog.SessionStatus


class _File(NamedTuple):
    """Sorts by folder, then by time."""

    source: str
    started: int
    modified: int
    path: Path
    size: int


def _version_in(text: str) -> float:
    try:
        return float(text.removeprefix("brain.Event:"))
    except ValueError:
        return 0


class LogFolder:
    """The event files at any depth under a folder, or one such file. Call `refresh` to read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._event = protos.message_class("Event")
        self.root = Path(path).expanduser()
        if not self.root.exists():
            raise GraphdbgError(f"{path} does not exist. Give a folder of TensorBoard event files.")
        self.history = History()
        self.graph: Graph | None = None
        """The last one that was read."""
        self.problems: list[str] = []
        self.files: dict[Path, RecordReader] = {}
        self._decoders: defaultdict[str, Decoder] = defaultdict(Decoder)
        self._new_graph: tuple[Path, bytes] | None = None
        self._versions: dict[str, float] = {}
        """By source, the last version of the format that a file has stated."""
        self._superseded: set[Path] = set()

    def refresh(self, progress: Callable[[int, int], None] = lambda done, total: None) -> bool:
        """Reads what is new, and says whether there was any. `progress` is told in bytes."""
        files = sorted(file for file in self._list() if file.path not in self._superseded)
        for file in files:
            if file.path not in self.files:
                self.files[file.path] = RecordReader(file.path, partial(self._report, file.path))
        total = sum(max(file.size - self.files[file.path].offset, 0) for file in files)
        done, gained = 0, False
        for file in files:
            if file.path in self._superseded:  # by one that was read just now
                continue
            reader = self.files[file.path]
            before = reader.offset
            try:
                for records in reader.batches(file.size):
                    self._take(file, records)
                    gained = gained or bool(records)
                    done, before = done + max(reader.offset - before, 0), reader.offset
                    progress(min(done, total), total)
            except OSError as error:
                self._report(file.path, f"cannot be read: {error.strerror}")
        if self.history.is_full:
            advice = "Give one of its subfolders to see the rest"
            self._report(self.root, f"has over {MOST_SERIES:,} series of one kind. {advice}")
        if self._new_graph:
            (path, data), self._new_graph = self._new_graph, None
            try:
                self.graph = decode_graph(data)
            except ValueError:
                self._report(path, "has a malformed graph, which was skipped")
        return gained

    def _take(self, file: _File, records: list[bytes]) -> None:
        from google.protobuf.message import DecodeError

        parse, source = self._event.FromString, file.source
        decode, series = self._decoders[source].point, self.history.series
        for record in records:
            try:
                event = parse(record)
            except DecodeError:
                self._report(file.path, "has a record that is no event, which was skipped")
                continue
            values = event.summary.value[:]  # a list is much quicker to go through
            if not values:
                self._take_other(file, event)
            step = event.step
            for value in values:
                try:
                    if point := decode(step, value):
                        series(value.tag, source, point.spread is not None).add(point)
                    elif traced := traced_graph(value):
                        self._new_graph = file.path, traced
                except ValueError:
                    self._report(file.path, "has a malformed summary, which was skipped")

    def _take_other(self, file: _File, event: Any) -> None:
        if event.graph_def:
            self._new_graph = file.path, event.graph_def
        elif event.HasField("file_version"):
            self._versions[file.source] = _version_in(event.file_version)
        # Before version 2, TensorBoard does not take a start for a restart.
        elif event.session_log.status == _START and self._versions.get(file.source, 0) >= 2:
            self._restart(file, event.step)

    def _restart(self, file: _File, step: int) -> None:
        """Forgets the source's points from this step on, whatever their tags."""
        for sources in self.history.tags.values():
            if series := sources.get(file.source):
                series.forget_from(step)
        # What the old program still writes would undo the new one's points.
        earlier = takewhile(lambda path: path != file.path, self.files)
        self._superseded.update(path for path in earlier if path.parent == file.path.parent)

    def _report(self, path: Path, problem: str) -> None:
        if (text := f"{path} {problem}.") not in self.problems:
            self.problems.append(text)

    def _list(self) -> Iterator[_File]:
        for source, path in self._candidates():
            with suppress(OSError):  # it was removed meanwhile, or is a dangling link
                status, started = path.stat(), _STARTED.search(path.name)
                if S_ISREG(status.st_mode):
                    seconds = int(started[1] if started else status.st_mtime)
                    yield _File(source, seconds, status.st_mtime_ns, path, status.st_size)

    def _candidates(self) -> Iterator[tuple[str, Path]]:
        if not self.root.is_dir():
            yield "", self.root
            return

        def unlisted(error: OSError) -> None:
            self._report(error.filename, f"cannot be read: {error.strerror}")

        seen = set()
        for folder, subfolders, names in os.walk(self.root, onerror=unlisted, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:  # links can form a loop
                subfolders.clear()
                continue
            seen.add(real)
            subfolders.sort()
            source = "/".join(Path(folder).relative_to(self.root).parts)
            yield from ((source, Path(folder, name)) for name in names if "tfevents" in name)
