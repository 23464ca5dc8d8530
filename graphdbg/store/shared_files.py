"""The graphs, sources, values and histories that a root's runs share, and which runs use each.

Writers take no lock. One that removes a file first hides it, then looks for new runs, and puts it
back if one of them uses it. One that adds a run then writes again any file of it that has gone.
So whichever acts last sees what the other did.
"""

import os
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from graphdbg.store import layout
from graphdbg.store.uses import Uses

Content = Sequence[bytes | memoryview]


class SharedFiles:
    """Files are named by their paths in the root."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._read_uses = Uses(root)
        self._sizes: dict[str, int] = {}
        self._uses: dict[str, Collection[str]] = {}
        self._users: Counter[str] = Counter()
        self._unused: set[str] = set()
        self._is_counting = False
        for folder in layout.SHARED_FOLDERS:
            with suppress(OSError):
                self._scan(folder)
        self.size = sum(self._sizes.values())
        self._inherited = set(self._sizes)

    def _scan(self, folder: str) -> None:
        for entry in list(os.scandir(self._root / folder)):
            if layout.is_content_name(name := f"{folder}/{entry.name}"):
                with suppress(OSError):
                    self._sizes[name] = entry.stat(follow_symlinks=False).st_size

    def size_of(self, files: Iterable[str]) -> int:
        return sum(self._sizes.get(file, 0) for file in files)

    def used_by(self, run: str) -> Collection[str]:
        with suppress(OSError):
            return self._read_uses(run)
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
        size = sum(map(len, content))
        if file not in self._sizes and file not in self._users:
            self._unused.add(file)
        self.size += size - self._sizes.get(file, 0)
        self._sizes[file] = size

    def add_run(self, run: str, files: Collection[str]) -> None:
        self._unused.difference_update(files)
        if self._is_counting and run not in self._uses:
            self._uses[run] = files
            self._users.update(files)

    def remove_run(self, run: str) -> None:
        for file in self._uses.pop(run, ()):
            self._users[file] -= 1
            if not self._users[file]:
                del self._users[file]
                if file in self._sizes:
                    self._unused.add(file)

    def unused(self, needed: Collection[str]) -> set[str]:
        """Those that no known run uses. The first call reads the head of every run's index."""
        if not self._is_counting:
            self._is_counting, self._unused = True, set(self._sizes)
            self._survey()
        return self._unused.difference(needed)

    def remove_unused(self, needed: Collection[str]) -> bool:
        """Says whether some turned out to be in use, by another writer's runs."""
        expected = self.unused(needed)
        if not expected or not self._survey():
            return False
        hidden = {}
        is_sure = False
        try:
            for file in self.unused(needed):
                if (path := self._root / file).parent.is_symlink():
                    continue  # other roots may use what is in that folder
                hidden[file] = path.with_name(layout.UNFINISHED + uuid.uuid4().hex)
                with suppress(FileNotFoundError):
                    path.rename(hidden[file])
            is_sure = bool(hidden) and self._survey()
        finally:
            for file, path in hidden.items():
                if is_sure and file in self._unused:
                    path.unlink(missing_ok=True)
                    self._unused.remove(file)
                    self.size -= self._sizes.pop(file)
                else:
                    with suppress(FileNotFoundError):
                        path.replace(self._root / file)
        return any(file in self._users for file in expected)

    def _survey(self) -> bool:
        """Catches up with the runs that are there now. False if one could not be read."""
        names = set(os.listdir(self._root))
        for run in self._uses.keys() - names:
            self.remove_run(run)
        is_complete = True
        for run in filter(layout.RUN_FOLDER.fullmatch, names - self._uses.keys()):
            try:
                self.add_run(run, self._read_uses(run))
            except OSError:
                is_complete = False
        return is_complete
