"""The graphs, sources, values and histories that a root's runs share, and which runs use each.

Writers take no lock. One that removes a file first hides it, then looks for new runs, and puts it
back if one of them uses it. One that adds a run then writes again any file of it that has gone.
So whichever acts last sees what the other did.
"""

import os
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from graphdbg.formats import careful
from graphdbg.model.errors import DumpError
from graphdbg.store import layout

_HEAD_BYTES = 1 << 16

Content = Sequence[bytes | memoryview]


class References(msgspec.Struct):
    """What an index or a graph says of other files."""

    uses: list[str] | None = None
    session: str | None = None
    graph: str = ""
    sources: dict[str, str] = {}


def references_in(root: Path, file: str) -> References:
    """A file that is gone or damaged has none. Any other trouble is an OSError, as it may pass."""
    gone = (DumpError, FileNotFoundError, NotADirectoryError, RecursionError, ValueError)
    with suppress(msgspec.DecodeError, *gone), careful.open_inside(root, root / file) as opened:
        data = opened.read(_HEAD_BYTES)
        # An index as graphdbg writes it has them first, so the rest need not be read.
        head, is_cut, _ = data.partition(b',"step":')
        is_whole = is_cut and head.startswith(b'{"uses":') and b'"session":' in head
        data = head + b"}" if is_whole else data + opened.read(layout.MAX_JSON_BYTES)
        return msgspec.json.decode(data, type=References)
    return References()


def session_of(folder: Path) -> str | None:
    """Which program wrote a run, without reading the run. None if that cannot be told."""
    with suppress(OSError):
        return references_in(folder.parent, f"{folder.name}/{layout.INDEX}").session
    return None


def _files_of(root: Path, run: str) -> Collection[str]:
    index = references_in(root, f"{run}/{layout.INDEX}")
    files = index.uses or []
    if index.uses is None:  # format 1
        with suppress(ValueError):
            files = [layout.content_name(layout.GRAPHS, index.graph)]
            sources = references_in(root, files[0]).sources.values()
            files += [layout.content_name(layout.SOURCES, each) for each in sources]
    return tuple(map(sys.intern, {*files, layout.history_name(index.session or "")}))


class SharedFiles:
    """Files are named by their paths in the root."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._sizes: dict[str, int] = {}
        self._uses: dict[str, Collection[str]] = {}
        self._users: Counter[str] = Counter()
        self._has_surveyed = False
        for folder in layout.SHARED_FOLDERS:
            for path in (root / folder).glob("*"):
                if layout.is_content_name(name := f"{folder}/{path.name}"):
                    with suppress(OSError):
                        self._sizes[name] = path.lstat().st_size
        self._inherited = set(self._sizes)

    def size_of(self, files: Iterable[str] | None = None) -> int:
        """The bytes of these files, or of all."""
        return sum(
            self._sizes.values() if files is None else (self._sizes.get(x, 0) for x in files)
        )

    def used_by(self, run: str) -> Collection[str]:
        with suppress(OSError):
            return self._uses.get(run) or _files_of(self._root, run)
        return ()

    def is_there(self, file: str) -> bool:
        return os.access(f"{self._root}/{file}", os.F_OK)

    def needs_writing(self, file: str) -> bool:
        """An earlier program's copy is replaced, since it may be damaged."""
        return file in self._inherited or not self.is_there(file)

    def write(self, file: str, content: Content) -> None:
        path = self._root / file
        path.parent.mkdir(0o700, exist_ok=True)
        layout.write_atomically(path, *content)
        self._inherited.discard(file)

    def note(self, file: str, content: Content) -> None:
        """Counts a file that is there, whoever wrote it, or that is about to be."""
        self._sizes[file] = sum(map(len, content))

    def add_run(self, run: str, files: Collection[str]) -> None:
        self._uses[run] = files
        self._users.update(files)

    def remove_run(self, run: str) -> None:
        self._users.subtract(self._uses.pop(run, ()))

    def unused(self, needed: Collection[str]) -> set[str]:
        """Those that no known run uses. The first call reads every other program's indexes."""
        if not self._has_surveyed:
            self._has_surveyed = self._survey()
        return {file for file in self._sizes if not self._users[file]}.difference(needed)

    def remove_unused(self, needed: Collection[str]) -> bool:
        """Says whether some turned out to be in use, by another writer's runs."""
        expected, hidden, is_sure = self.unused(needed), {}, False
        # A first look, so that a reader seldom meets a file that is hidden but in use.
        if not expected or not self._survey():
            return False
        try:
            # Other roots may use what is in a folder that is a link.
            for file in (
                x for x in self.unused(needed) if not (self._root / x).parent.is_symlink()
            ):
                hidden[file] = layout.unfinished_beside(self._root / file)
                with suppress(FileNotFoundError):
                    (self._root / file).rename(hidden[file])
            is_sure = bool(hidden) and self._survey()
        finally:
            for file, path in hidden.items():
                if is_sure and not self._users[file]:
                    path.unlink(missing_ok=True)
                    del self._sizes[file], self._users[file]
                else:
                    with suppress(FileNotFoundError):
                        path.replace(self._root / file)
        return any(self._users[file] for file in expected)

    def _survey(self) -> bool:
        """Catches up with the runs that are there now. False if one could not be read."""
        names = set(os.listdir(self._root))
        for run in self._uses.keys() - names:
            self.remove_run(run)
        try:
            for run in filter(layout.RUN_FOLDER.fullmatch, names - self._uses.keys()):
                self.add_run(run, _files_of(self._root, run))
        except OSError:
            return False
        return True
