"""Keeps a dump root under its cap: by dropping values from a run, and by removing old runs."""

import os
import re
import shutil
import time
from collections import Counter, deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from graphdbg.model.run import Missing, Run, TensorRecord
from graphdbg.model.values import is_numeric, stored_bytes, summarize
from graphdbg.store import layout
from graphdbg.store.shared_files import SharedFiles, session_of

DEFAULT_MAX_BYTES = 10 * 10**9
SHARE = 10
"""A tenth of the cap is the most that a history or a graph's sources may take, and the least
that the first run of a fault gets."""
_INDEX_BYTES = 1000
_INDEX_BYTES_PER_RECORD = 250  # with room for its statistics
_NEVER_DROPPED_BYTES = 128  # a smaller value takes less room than its statistics
_MOST_FIRST_FAULTS = 50
_OWN_FILE = re.compile(r"index\.json|tensors-\d+\.safetensors|\.tmp\w+")


def within(
    run: Run, budget: int, known_bytes: int, files: Mapping[int, str], paid: Collection[str]
) -> Run:
    """The run, less the values that do not fit. Those keep their statistics.

    `files` has the shared file of each record that has one. Those that are `paid` cost nothing.
    """
    budget -= _INDEX_BYTES + _INDEX_BYTES_PER_RECORD * len(run.records)
    if known_bytes <= budget:
        return run
    kept: set[int | str] = set(paid)
    records, summaries = list(run.records), dict(run.summaries)
    arrays = []  # kept alive, so that no other array gets the same id
    for record in _by_worth(run):
        arrays.append(array := run.load(record.order))
        key = files.get(record.order, id(array))
        if key in kept or (size := stored_bytes(array)) <= _NEVER_DROPPED_BYTES:
            continue
        if size <= budget:
            budget -= size
            kept.add(key)
            continue
        records[record.order] = record._replace(missing=Missing.DROPPED)
        if is_numeric(array.dtype):
            summaries[record.order] = summarize(array)
    feeds = {}
    for name, array in run.feeds.items():
        if id(array) in kept or (size := stored_bytes(array)) <= max(budget, _NEVER_DROPPED_BYTES):
            feeds[name] = array
            budget -= 0 if id(array) in kept else size
    return replace(run, records=records, feeds=feeds, counted=run.non_finite, summaries=summaries)


def _by_worth(run: Run) -> list[TensorRecord]:
    """First what it takes to explain a fault; then early iterations and small tensors."""
    faults = run.non_finite
    bad = (run.records[order] for order in faults)
    first_of_each = {record.tensor_name: record for record in reversed(list(bad))}
    with_inputs = (
        [each, *filter(None, run.inputs_of(each))] for each in sorted(first_of_each.values())
    )
    starts = (group for group in with_inputs if not any(each.order in faults for each in group[1:]))
    needed = {each.order for group in islice(starts, _MOST_FIRST_FAULTS) for each in group}
    return sorted(
        run.with_values(), key=lambda r: (r.order not in needed, r.iteration, r.size_bytes)
    )


def _bytes_of(path: Path) -> int:
    """The size of a file, or of the files in a folder."""
    try:
        if not path.is_dir():
            return path.lstat().st_size
        with os.scandir(path) as entries:
            return sum(entry.stat(follow_symlinks=False).st_size for entry in entries)
    except OSError:
        return 0


def _remove(path: Path) -> bool:
    """Removes a file or a run's folder, but not one that holds anything of someone else's."""
    with suppress(FileNotFoundError):
        if path.is_symlink():
            return False
        if path.is_file():
            path.unlink()
        elif all(map(_OWN_FILE.fullmatch, os.listdir(path))):
            # Renamed first, so that no reader ever meets half a run.
            shutil.rmtree(path.rename(layout.unfinished_beside(path)))
        else:
            return False
    return True


class _Item(NamedTuple):
    """A run, or what a killed writer left."""

    name: str
    """Its path in the root."""
    size: int


class DiskUsage:
    """What takes room in a root, and what goes first when the root is full.

    First go the leftovers of killed writers, then the ordinary runs, and last the runs in which a
    fault began; each kind oldest first. This writer's first fault always stays.
    """

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root = root
        self._max_bytes = max_bytes
        self._share = max_bytes // SHARE
        self._ordinary: deque[_Item] = deque()
        self._faults: deque[_Item] = deque()
        self._ordinary_bytes, self._lasting_bytes = 0, _bytes_of(root / layout.MARKER)
        self._last: layout.RunFolder | None = None
        self._has_first_fault = False
        self.shared = SharedFiles(root)
        self.lasting: Counter[str] = Counter()
        """The shared files of the runs that outlast the ordinary ones."""
        self._add_leftovers()
        self._add_earlier_runs()

    def _add_leftovers(self) -> None:
        for folder in (".", *layout.SHARED_FOLDERS):
            if folder != "." and (self._root / folder).is_symlink():
                continue  # other roots may use that folder
            for path in (self._root / folder).glob(f"{layout.UNFINISHED}*"):
                with suppress(OSError):
                    if path.lstat().st_mtime < time.time() - layout.ABANDONED_SECONDS:
                        _remove(path)
                    else:  # its writer may be alive, and then starts again if this is removed
                        self._add_ordinary(_Item(f"{folder}/{path.name}", _bytes_of(path)))

    def _add_earlier_runs(self) -> None:
        session = None
        for folder in layout.run_folders(self._root):
            before = session
            session = session_of(self._root / folder.name) if folder.fault else None
            if session != before:  # another program's fault is a new one
                self._last = None
            self._add(folder, is_pinned=False)
        self._last = None

    def begins_a_fault(self, number: int, fault: bool) -> bool:
        last = self._last
        return fault and not (last and last.fault and last.number < number)

    def room(self, begins_a_fault: bool) -> int:
        """The bytes that the next run may take, once every ordinary run has gone."""
        left = self._left_by_lasting_runs()
        if not begins_a_fault:
            return left
        # The upper bound leaves a share each to the history and to a later fault.
        return min(max(left, self._share), self._max_bytes - 2 * self._share)

    def _left_by_lasting_runs(self) -> int:
        """Less the history's share."""
        taken = self._lasting_bytes + self.shared.size_of(self.lasting)
        return self._max_bytes - self._share - taken

    def add(self, folder: layout.RunFolder) -> None:
        is_pinned = folder.fault and not self._has_first_fault
        self._has_first_fault |= is_pinned
        self._add(folder, is_pinned)

    def _add(self, folder: layout.RunFolder, is_pinned: bool) -> None:
        item = _Item(folder.name, _bytes_of(self._root / folder.name))
        if self.begins_a_fault(folder.number, folder.fault):
            self._add_lasting(item)
            if not is_pinned:
                self._faults.append(item)
        else:
            self._add_ordinary(item)
        self._last = folder

    def _add_ordinary(self, item: _Item) -> None:
        self._ordinary.append(item)
        self._ordinary_bytes += item.size

    def _add_lasting(self, item: _Item) -> None:
        self._lasting_bytes += item.size
        self.lasting.update(self.shared.used_by(item.name))

    def make_room(self, size: int, needed: Collection[str], spare_newest: bool) -> None:
        """Removes runs until `size` more bytes fit. The shared files that are `needed` stay."""
        spared = self._last.name if spare_newest and self._last else None
        while self._excess(size) > 0:
            while self._excess(size) > self.shared.size_of(self.shared.unused(needed)):
                if not self._remove_next(spared):
                    break
            if not self.shared.remove_unused(needed):
                return

    def _excess(self, size: int) -> int:
        used = self._lasting_bytes + self._ordinary_bytes + self.shared.size_of()
        return used + size - self._max_bytes

    def _remove_next(self, spared: str | None) -> bool:
        """False if nothing more may go."""
        if self._ordinary and self._ordinary[0].name != spared:
            item = self._ordinary.popleft()
            self._ordinary_bytes -= item.size
        elif self._faults and self._faults[0].name != spared and self._left_by_lasting_runs() < 0:
            item = self._faults.popleft()
            self._lasting_bytes -= item.size
            self.lasting -= Counter(self.shared.used_by(item.name))
        else:
            return False
        if _remove(self._root / item.name):
            self.shared.remove_run(item.name)
        else:
            self._add_lasting(item)
        return True
