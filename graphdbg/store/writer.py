"""Adds runs to a dump root."""

import errno
import os
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from graphdbg.model.errors import DumpError
from graphdbg.model.history import History
from graphdbg.model.run import Run
from graphdbg.store import layout
from graphdbg.store.capping import DEFAULT_MAX_BYTES, SHARE, DiskUsage, within
from graphdbg.store.graph_files import GraphFiles, StoredGraph
from graphdbg.store.history_file import encode_history
from graphdbg.store.run_folder import RunEncoder
from graphdbg.store.shared_files import Content
from graphdbg.store.weights import StoredWeight, Weights

_MORE_SPACE = "Free some space there, or choose another folder. For a dump, a lower cap also helps."
_PERMISSION = "Choose a folder that you may write to, or change this one's permissions."
_IN_THE_WAY = "A file is in the way of that path. Move it, or choose another folder."
_ADVICE = {
    errno.ENOSPC: _MORE_SPACE,
    errno.EDQUOT: _MORE_SPACE,
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or lower the dump's cap.",
    errno.EACCES: _PERMISSION,
    errno.EPERM: _PERMISSION,
    errno.EROFS: "Choose a folder on a disk that can be written.",
    errno.ENOTDIR: _IN_THE_WAY,
    errno.EEXIST: _IN_THE_WAY,
    errno.ENAMETOOLONG: "Choose a folder with a shorter path.",
    errno.EMFILE: "Close some files, or raise the limit on open ones (ulimit -n).",
}


@contextmanager
def explaining_failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Choose another folder.")
        raise DumpError(f"Cannot write to {folder}: {error.strerror or error}. {advice}") from None


class DumpWriter:
    """Writes each run whole or not at all. The root may already hold runs, or other files."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        max_bytes: int = DEFAULT_MAX_BYTES,
        job_started: float = 0.0,
    ) -> None:
        """`job_started` tells this job's processes from those that used the root before."""
        self._job_started = job_started
        self._max_bytes = max_bytes
        self._ledger: DiskUsage | None = None
        # Absolute, so that the program's later chdir does not move the dump.
        self.root = Path(root).expanduser().absolute()
        self._lock = threading.RLock()  # from Python 3.14 on, a Ctrl-C can leave a lock held
        self._graphs = GraphFiles(max_bytes // SHARE)
        self._weights = Weights()
        self._last_files: frozenset[str] = frozenset()
        self._clock = 0
        self._encoder = RunEncoder()

    def write(self, run: Run, fault: bool = False) -> Path:
        with self._lock, explaining_failures(self.root):
            with suppress(FileNotFoundError):  # another writer removed our unfinished files
                return self._write_whole(run, fault)
            return self._write_whole(run, fault)

    def _write_whole(self, run: Run, fault: bool) -> Path:
        unfinished = layout.unfinished_beside(self.root / layout.MARKER)
        try:
            return self._write(self._prepared(), unfinished, run, fault)
        except BaseException:
            shutil.rmtree(unfinished, ignore_errors=True)
            raise

    def _write(self, ledger: DiskUsage, unfinished: Path, run: Run, fault: bool) -> Path:
        graph, weights, shared = self._graphs.of(run.graph), self._weights.of(run), ledger.shared
        run = self._fitted(ledger, run, fault, graph, weights)
        weights = {k: weight for k, weight in weights.items() if not run.records[k].missing}
        files: dict[str, Content] = {file: [data] for file, data in graph.files.items()}
        files |= {weight.file: weight.content for weight in weights.values()}
        # The last run's files are not looked for here, since the check below covers them.
        absent = [file for file in files.keys() - self._last_files if shared.needs_writing(file)]
        for file, content in files.items():
            shared.note(file, content)
        needed = frozenset([*files, layout.history_name(run.session)])
        needed = self._last_files if needed == self._last_files else needed  # most runs share one
        ledger.make_room(self._encoder.size_of(run, weights), needed, spare_newest=False)
        for file in absent:
            shared.write(file, files[file])
        unfinished.mkdir(0o700)
        self._encoder.write(unfinished, run, graph, weights, files)
        folder = self._publish(unfinished, run.number, fault)
        self._last_files = needed
        shared.add_run(folder.name, needed)
        ledger.add(folder)
        for file, content in files.items():
            if not shared.is_there(file):  # another writer removed it before this run appeared
                shared.write(file, content)
        ledger.make_room(0, needed, spare_newest=True)
        return self.root / folder.name

    def _fitted(
        self,
        ledger: DiskUsage,
        run: Run,
        fault: bool,
        graph: StoredGraph,
        weights: Mapping[int, StoredWeight],
    ) -> Run:
        paid = ledger.lasting
        room = ledger.room(ledger.begins_a_fault(run.number, fault))
        room -= len(graph.attrs) + sum(len(v) for k, v in graph.files.items() if k not in paid)
        sizes = {
            each.file: len(each.content[1]) for each in weights.values() if each.file not in paid
        }
        size = self._encoder.size_of(run, weights) + sum(sizes.values())
        return within(run, room, size, {k: each.file for k, each in weights.items()}, paid)

    def write_history(self, session: str, history: History) -> None:
        file = layout.history_name(session)
        with self._lock, explaining_failures(self.root):
            ledger, content = self._prepared(), [encode_history(history, self._max_bytes // SHARE)]
            ledger.shared.write(file, content)
            ledger.shared.note(file, content)
            ledger.make_room(0, {*self._last_files, file}, spare_newest=True)

    def _prepared(self) -> DiskUsage:
        if self._ledger is not None and (self.root / layout.MARKER).exists():
            return self._ledger
        for folder in [*reversed(self.root.parents), self.root]:
            if not folder.exists():
                folder.mkdir(0o700, exist_ok=True)
        if (self.root / layout.MARKER).exists():
            layout.check_version(self.root)
        for name in (layout.GRAPHS, layout.SOURCES):
            (self.root / name).mkdir(0o700, exist_ok=True)
        marker = {"format": layout.FORMAT_VERSION, "job_started": self._job_started}
        layout.write_atomically(self.root / layout.MARKER, layout.encode_json(marker))
        self._clock = max((run.microseconds for run in layout.run_folders(self.root)), default=0)
        self._last_files = frozenset()
        self._ledger = DiskUsage(self.root, self._max_bytes)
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
