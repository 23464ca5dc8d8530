"""Adds runs to a dump root."""

import errno
import hashlib
import os
import shutil
import threading
import time
import uuid
import weakref
from pathlib import Path

from graphdbg.model.errors import DumpError
from graphdbg.model.graph import Graph
from graphdbg.model.history import History
from graphdbg.model.run import Run
from graphdbg.store import layout
from graphdbg.store.graphs import encode_graph
from graphdbg.store.history import encode_history, history_path
from graphdbg.store.runs import RunEncoder


class DumpWriter:
    """Writes each run whole or not at all. The root may already hold runs, or other files."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        # Absolute, so that the program's later chdir does not move the dump.
        self.root = Path(root).expanduser().absolute()
        self._lock = threading.Lock()
        self._graph_digests: weakref.WeakKeyDictionary[Graph, str] = weakref.WeakKeyDictionary()
        self._prepared = False
        self._clock = 0
        self._encoder = RunEncoder()

    def write(self, run: Run, fault: bool = False) -> Path:
        with self._lock:
            unfinished = self.root / (layout.UNFINISHED + uuid.uuid4().hex)
            try:
                if not self._prepared or not (self.root / layout.MARKER).exists():
                    self._prepare()
                digest = self._write_graph(run.graph)
                unfinished.mkdir(0o700)
                self._encoder.write(unfinished, run, digest)
                return self._publish(unfinished, run.number, fault)
            except BaseException as error:
                shutil.rmtree(unfinished, ignore_errors=True)
                if isinstance(error, OSError):
                    raise self._failure(error) from None
                raise

    def write_history(self, session: str, history: History) -> None:
        with self._lock:
            try:
                if not self._prepared:
                    self._prepare()
                (self.root / layout.HISTORY).mkdir(0o700, exist_ok=True)
                layout.write_atomically(history_path(self.root, session), encode_history(history))
            except OSError as error:
                raise self._failure(error) from None

    def _failure(self, error: OSError) -> DumpError:
        return DumpError(
            f"Cannot write to {self.root}: {error.strerror or error}. "
            "Free some space there, or choose another folder."
        )

    def _prepare(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        if (self.root / layout.MARKER).exists():
            layout.check_version(self.root)
        for folder in (layout.GRAPHS, layout.SOURCES):
            (self.root / folder).mkdir(0o700, exist_ok=True)
        if not (self.root / layout.MARKER).exists():
            marker = layout.encode_json({"format": layout.FORMAT_VERSION})
            layout.write_atomically(self.root / layout.MARKER, marker)
        self._graph_digests.clear()
        self._prepared = True
        self._clock = max((run.microseconds for run in layout.run_folders(self.root)), default=0)

    def _publish(self, unfinished: Path, number: int, fault: bool) -> Path:
        while True:
            self._clock = max(self._clock + 1, time.time_ns() // 1000)  # the clock may step back
            target = unfinished.with_name(layout.RunFolder(self._clock, number, fault).name)
            try:
                return unfinished.rename(target)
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
        digest = hashlib.sha256(data).hexdigest()[:32]
        path = layout.content_path(self.root, folder, digest)
        if not path.exists():
            layout.write_atomically(path, data)
        return digest
