"""Opens dumps."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, overload

from graphdbg.backends.registry import translation_for
from graphdbg.formats import careful, protos
from graphdbg.formats.tfdbg import files as tfdbg_files
from graphdbg.formats.tfdbg import reader as tfdbg_reader
from graphdbg.model.errors import DumpError, UnknownNameError
from graphdbg.model.run import Run
from graphdbg.store import layout
from graphdbg.store.graphs import read_graph
from graphdbg.store.run_folder import read_run


class RunEntry(NamedTuple):
    """A run that is known to be there and has not been read."""

    number: int
    path: Path
    read: Callable[[], Run]
    fault: bool = False


class Runs(Sequence[Run]):
    """Runs, oldest first, each read when it is asked for."""

    def __init__(self, entries: Sequence[RunEntry]) -> None:
        self._entries = entries

    @overload
    def __getitem__(self, position: int) -> Run: ...
    @overload
    def __getitem__(self, position: slice) -> "Runs": ...
    def __getitem__(self, position: int | slice) -> "Run | Runs":
        if isinstance(position, slice):
            return Runs(self._entries[position])
        return self._entries[position].read()

    def __len__(self) -> int:
        return len(self._entries)


class Dump:
    """The runs under one folder, as they were when it was opened."""

    def __init__(self, root: Path, entries: Sequence[RunEntry], chosen: Path | None = None) -> None:
        self.root = root
        self.entries = entries
        self.problems: list[str] = []
        """Damage that did not keep it from opening."""
        self.chosen = next((entry for entry in entries if entry.path == chosen), None)
        """The run whose own folder was opened, if one was."""
        self.rank: int | None = None
        self.pid: int | None = None
        self.verdict = ""
        """Why this process's dump was chosen, if a root of several was opened."""

    def __repr__(self) -> str:
        return f"<Dump of {len(self.entries)} runs at {self.root}>"

    @property
    def runs(self) -> Runs:
        return Runs(self.entries)

    @property
    def latest(self) -> Run:
        """The newest run, or the one whose folder was opened."""
        if not self.entries:
            raise DumpError(f"{self.root} holds no finished run.")
        return (self.chosen or self.entries[-1]).read()

    def run(self, number: int) -> Run:
        """The run of that number; the newest, if several programs wrote one."""
        for entry in reversed(self.entries):
            if entry.number == number:
                return entry.read()
        numbers = [entry.number for entry in self.entries]
        held = f"Its runs go from #{min(numbers)} to #{max(numbers)}." if numbers else ""
        raise UnknownNameError(f"The dump has no run #{number}. {held}".strip())

    def readable_runs(
        self, report: Callable[[str], None], newest_first: bool = False
    ) -> Iterator[Run]:
        """The runs that can be read. Each that cannot is reported."""
        for entry in reversed(self.entries) if newest_first else self.entries:
            try:
                yield entry.read()
            except DumpError as error:
                report(str(error))


def open_dump(path: str | os.PathLike[str]) -> Dump:
    """Opens one process's dump, or one run's folder in it, whether graphdbg or tfdbg wrote it."""
    folder = Path(path).expanduser().resolve()
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise DumpError(f"{path} {problem}. Give the folder that `record` or `save` wrote.")
    if (
        folder.name.startswith("run_")
        and layout.is_root(folder.parent)
        and not layout.is_root(folder)
    ):
        return open_root(folder.parent, folder)
    if layout.is_root(folder):
        return open_root(folder)
    if tfdbg_files.is_run(folder) or tfdbg_files.is_root(folder):
        return _open_tfdbg(folder)
    if (folder / layout.INDEX).exists():
        raise DumpError(
            f"{path} is a run without its dump root, which holds its graph. Copy the whole root."
        )
    raise DumpError(
        f"{path} is not a dump: it has no {layout.MARKER}. "
        "Give the folder that `record` or `save` wrote."
    )


def open_root(root: Path, chosen: Path | None = None) -> Dump:
    problems = []
    try:
        layout.check_version(root)
    except layout.NewerFormatError:
        raise
    except DumpError as error:
        problems.append(f"{error} Its runs are read as format {layout.FORMAT_VERSION}.")
    graph_for = lru_cache(8)(partial(read_graph, root))
    read = lru_cache(2)(partial(read_run, root, graph_for=graph_for))
    entries = []
    with careful.reading(root):
        for each in layout.run_folders(root):
            folder = root / each.name
            entries.append(RunEntry(each.number, folder, partial(read, folder), each.fault))
    dump = Dump(root, entries, chosen)
    dump.problems = problems
    return dump


def _open_tfdbg(folder: Path) -> Dump:
    protos.message_class("Event")  # a missing extra is reported once, not for each run
    is_run = tfdbg_files.is_run(folder)
    is_alone = is_run and not tfdbg_files.run_stamp(folder)
    root = folder.parent if is_run and not is_alone else folder
    read = lru_cache(2)(
        partial(tfdbg_reader.read_run, root, translation_for(tfdbg_reader.FRAMEWORK))
    )
    entries = [
        RunEntry(count + 1, path, partial(read, path, count + 1))
        for count, path in ([(0, folder)] if is_alone else tfdbg_files.run_folders(root))
    ]
    return Dump(root, entries, folder)
