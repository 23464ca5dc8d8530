"""Adds runs to a dump root."""

import errno
import os
import shutil
import threading
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from graphdbg.model.errors import DumpError
from graphdbg.model.history import History
from graphdbg.model.run import Run
from graphdbg.store import layout
from graphdbg.store.capping import DEFAULT_MAX_BYTES, Ledger, remove_run, within
from graphdbg.store.graph_files import GraphFiles, StoredGraph
from graphdbg.store.history_file import encode_history, history_path
from graphdbg.store.run_folder import RunEncoder
from graphdbg.store.shared_files import Content
from graphdbg.store.weights import Weight, Weights


class DumpWriter:
    """Writes each run whole or not at all. The root may already hold runs, or other files."""

    def __init__(self, root: str | os.PathLike[str], max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._ledger: Ledger | None = None
        self._history_bytes = 0
        # Absolute, so that the program's later chdir does not move the dump.
        self.root = Path(root).expanduser().absolute()
        self._lock = threading.Lock()
        self._graphs = GraphFiles()
        self._weights = Weights(self.root)
        self._last_files: frozenset[str] = frozenset()
        self._clock = 0
        self._encoder = RunEncoder()

    def write(self, run: Run, fault: bool = False) -> Path:
        with self._lock:
            unfinished = self.root / (layout.UNFINISHED + uuid.uuid4().hex)
            try:
                return self._write(self._prepared(), unfinished, run, fault)
            except BaseException as error:
                shutil.rmtree(unfinished, ignore_errors=True)
                if isinstance(error, OSError):
                    raise self._failure(error) from None
                raise

    def _write(self, ledger: Ledger, unfinished: Path, run: Run, fault: bool) -> Path:
        graph, weights, shared = self._graphs.of(run.graph), self._weights.of(run), ledger.shared
        run = self._fitted(ledger, run, fault, graph, weights)
        weights = {k: weight for k, weight in weights.items() if not run.records[k].missing}
        files: dict[str, Content] = {file: [data] for file, data in graph.files.items()}
        # The last run's files are all but sure to be there, and are looked for once, below.
        absent = {file for file in files.keys() - self._last_files if not shared.is_there(file)}
        files |= {weight.file: weight.content for weight in weights.values()}
        absent |= {weight.file for weight in weights.values() if not weight.is_stored}
        for file, content in files.items():
            shared.note(file, content)
        ledger.make_room(self._encoder.size_of(run, weights), files, spare_newest=False)
        for file in absent:
            shared.write(file, files[file])
        unfinished.mkdir(0o700)
        self._encoder.write(unfinished, run, graph, weights, files)
        folder = self._publish(unfinished, run.number, fault)
        if files.keys() != self._last_files:  # so that runs share one set
            self._last_files = frozenset(files)
        shared.add_run(folder.name, self._last_files)
        ledger.add(folder)
        for file, content in files.items():
            if not shared.is_there(file):  # another writer found it unused, before this run showed
                shared.write(file, content)
        ledger.make_room(0, files, spare_newest=True)
        return self.root / folder.name

    def _fitted(
        self,
        ledger: Ledger,
        run: Run,
        fault: bool,
        graph: StoredGraph,
        weights: Mapping[int, Weight],
    ) -> Run:
        paid = ledger.lasting
        taken = len(graph.attrs) + sum(len(v) for k, v in graph.files.items() if k not in paid)
        room = ledger.room(ledger.begins_a_fault(run.number, fault), taken)
        sizes = {
            each.file: len(each.content[1]) for each in weights.values() if each.file not in paid
        }
        size = self._encoder.size_of(run, weights) + sum(sizes.values())
        return within(run, room, size, {k: each.file for k, each in weights.items()}, paid)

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
        version = layout.check_version(self.root) if (self.root / layout.MARKER).exists() else 0
        for name in (layout.GRAPHS, layout.SOURCES):
            (self.root / name).mkdir(0o700, exist_ok=True)
        if version < layout.FORMAT_VERSION:
            marker = layout.encode_json({"format": layout.FORMAT_VERSION})
            layout.write_atomically(self.root / layout.MARKER, marker)
        for leftover in self.root.glob(f"{layout.UNFINISHED}*/"):  # from a writer that was killed
            with suppress(OSError):
                if leftover.stat().st_mtime < time.time() - layout.ABANDONED_SECONDS:
                    remove_run(leftover)
        self._clock = max((run.microseconds for run in layout.run_folders(self.root)), default=0)
        self._last_files = frozenset()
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
