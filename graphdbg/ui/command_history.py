"""The commands typed before, kept between sessions and private to the user."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from graphdbg.store.layout import write_atomically

_KEPT = 1000


class CommandHistory:
    """A UTF-8 file of one command a line. If it cannot be used, history lasts for the session."""

    def __init__(self) -> None:
        self._path = Path(platformdirs.user_state_dir("graphdbg"), "history")
        self.entries: list[str] = []
        """Oldest first."""
        with suppress(OSError):
            lines = self._path.read_text("utf-8", "replace").splitlines()
            self.entries = [each for each in lines[-_KEPT:] if each.strip()]
            if len(lines) > 2 * _KEPT:
                write_atomically(self._path, "".join(f"{e}\n" for e in self.entries).encode())

    def add(self, typed: str) -> None:
        typed = " ".join(typed.splitlines()).strip()
        if not typed or self.entries[-1:] == [typed]:
            return
        self.entries.append(typed)
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(self._path, "ab", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.write(typed.encode("utf-8", "replace") + b"\n")
