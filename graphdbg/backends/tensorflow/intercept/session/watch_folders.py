"""Where debug watches write their files: on the disk, or in TensorFlow's own memory."""

import itertools
import os
import shutil
import uuid
import weakref
from collections.abc import Iterable, Iterator

import tensorflow as tf

from graphdbg.temporary import temporary_folder

_SPARE_BYTES = 1 << 30
"""A watch that cannot write fails the run."""
_NOTES = frozenset({1, 2})
"""The depths at which TensorFlow writes a small note on each run, and one on each graph."""
_RUNS_PER_SWEEP = 32


class DiskFolder:
    def __init__(self) -> None:
        self.path = str(temporary_folder(self))

    def expect(self, node_names: Iterable[str]) -> None:
        """A scan finds the files of any node."""

    def has_room(self) -> bool:
        try:
            return shutil.disk_usage(self.path).free > _SPARE_BYTES
        except OSError:
            return False

    def files(self) -> Iterator[str]:
        folders = [self.path]
        while folders:
            for entry in os.scandir(folders.pop()):
                if entry.is_dir():
                    folders.append(entry.path)
                else:
                    yield entry.path

    def clear(self) -> None:
        for path in self.files():
            os.unlink(path)


class MemoryFolder:
    """Writing a file on the disk takes about as long as one iteration of a small loop."""

    def __init__(self) -> None:
        self.path = f"ram://graphdbg/{uuid.uuid4().hex}"
        self._depths = set(_NOTES)
        self._value_depths: set[int] = set()
        self._clearings = itertools.count()
        tf.io.gfile.makedirs(self.path)
        weakref.finalize(self, _remove, self.path, self._depths).atexit = False

    def expect(self, node_names: Iterable[str]) -> None:
        """A node's files lie in its device's folder, and there in a folder for each scope."""
        self._value_depths.update(name.count("/") + 2 for name in node_names)
        self._depths |= self._value_depths

    def has_room(self) -> bool:
        return True

    def files(self) -> list[str]:
        """With some folders among them."""
        return _entries(self.path, self._depths)

    def clear(self) -> None:
        """TensorFlow's notes are removed only now and then, since each search takes time."""
        is_a_sweep = next(self._clearings) % _RUNS_PER_SWEEP == 0
        for path in _entries(self.path, self._depths if is_a_sweep else self._value_depths):
            tf.io.gfile.remove(path)
        # A watch crashes the process if it finds no folder at all above its file.
        tf.io.gfile.makedirs(self.path)


def _entries(folder: str, depths: Iterable[int]) -> list[str]:
    """By pattern, since this file system loses `while` from a listing that has `while_1`."""
    return [path for depth in depths for path in tf.io.gfile.glob(folder + "/*" * depth)]


def _remove(folder: str, depths: set[int]) -> None:
    for path in _entries(folder, range(max(depths) + 1)):
        tf.io.gfile.remove(path)
