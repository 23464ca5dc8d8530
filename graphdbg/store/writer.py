"""Adds runs to a dump root."""

import errno
import os
import shutil
import threading
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path

from graphdbg.model.errors import DumpError
from graphdbg.model.graph import Graph
from graphdbg.model.history import History
from graphdbg.model.run import Run
from graphdbg.store import layout
from graphdbg.store.capping import DEFAULT_MAX_BYTES, Ledger, remove_run, within
from graphdbg.store.graphs import encode_graph
from graphdbg.store.history_file import encode_history, history_path
from graphdbg.store.run_folder import RunEncoder

_ABANDONED_SECONDS = 3600


class DumpWriter:
    """Writes each run whole or not at all. The root may already hold runs, or other files."""

    def __init__(self, root: str | os.PathLike[str], max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._ledger: Ledger | None = None
        self._history_bytes = 0
        # Absolute, so that the program's later chdir does not move the dump.
        self.root = Path(root).expanduser().absolute()
        self._lock = threading.Lock()
        self._graph_digests: weakref.WeakKeyDictionary[Graph, str] = weakref.WeakKeyDictionary()
        self._clock = 0
        self._encoder = RunEncoder()

    def write(self, run: Run, fault: bool = False) -> Path:
        with self._lock:
            unfinished = self.root / (layout.UNFINISHED + uuid.uuid4().hex)
            try:
                ledger = self._prepared()
                digest = self._write_graph(run.graph)
                room = ledger.room(ledger.begins_a_fault(run.number, fault))
                run = within(run, room, self._encoder.size_of(run))
                ledger.make_room(self._encoder.size_of(run), spare_newest=False)
                unfinished.mkdir(0o700)
                self._encoder.write(unfinished, run, digest)
                folder = self._publish(unfinished, run.number, fault)
                ledger.add(folder)
                ledger.make_room(0, spare_newest=True)
                return self.root / folder.name
            except BaseException as error:
                shutil.rmtree(unfinished, ignore_errors=True)
                if isinstance(error, OSError):
                    raise self._failure(error) from None
                raise

    def write_history(self, session: str, history: History) -> None:
        with self._lock:
            try:
                ledger, data = self._prepared(), encode_history(history)
                (self.root / layout.HISTORY).mkdir(0o700, exist_ok=True)
                layout.write_atomically(history_path(self.root, session), data)
                ledger.add_fixed(len(data) - self._history_bytes)
                self._history_bytes = len(data)
            except OSError as error:
                raise self._failure(error) from None

    def _failure(self, error: OSError) -> DumpError:
        return DumpError(
            f"Cannot write to {self.root}: {error.strerror or error}. "
            "Free some space there, lower max_bytes, or choose another folder."
        )

    def _prepared(self) -> Ledger:
        if self._ledger is not None and (self.root / layout.MARKER).exists():
            return self._ledger
        for folder in [*reversed(self.root.parents), self.root]:
            if not folder.exists():
                folder.mkdir(0o700, exist_ok=True)
        if (self.root / layout.MARKER).exists():
            layout.check_version(self.root)
        for name in (layout.GRAPHS, layout.SOURCES):
            (self.root / name).mkdir(0o700, exist_ok=True)
        if not (self.root / layout.MARKER).exists():
            marker = layout.encode_json({"format": layout.FORMAT_VERSION})
            layout.write_atomically(self.root / layout.MARKER, marker)
        self._graph_digests.clear()
        for leftover in self.root.glob(f"{layout.UNFINISHED}*/"):  # from a writer that was killed
            with suppress(OSError):
                if leftover.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    remove_run(leftover)
        self._clock = max((run.microseconds for run in layout.run_folders(self.root)), default=0)
        self._ledger = Ledger(self.root, self._max_bytes)
        return self._ledger

    def _publish(self, unfinished: Path, number: int, fault: bool) -> layout.RunFolder:
        while True:
            self._clock = max(self._clock + 1, time.time_ns() // 1000)  # the clock may step back
            folder = layout.RunFolder(self._clock, number, fault)
            try:
                unfinished.rename(self.root / folder.name)
                return folder
            except OSError as error:
                # Another writer took the name first.
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def _write_graph(self, graph: Graph) -> str:
        if graph not in self._graph_digests:
            sources = {
                file: self._write_content(layout.SOURCES, list(lines))
                for file, lines in graph.sources.items()
            }
            content = encode_graph(graph, sources)
            self._graph_digests[graph] = self._write_content(layout.GRAPHS, content)
        return self._graph_digests[graph]

    def _write_content(self, folder: str, content: object) -> str:
        data = layout.encode_json(content)
        digest = layout.digest_of(data)
        path = layout.content_path(self.root, folder, digest)
        if not path.exists():
            layout.write_atomically(path, data)
            self._prepared().add_fixed(len(data))
        return digest
