"""Keeps a dump root under its cap: by dropping values from a run, and by removing old runs."""

import os
import re
import shutil
import uuid
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from graphdbg.model.run import Missing, Run, TensorRecord
from graphdbg.model.values import is_numeric, stored_bytes, summarize
from graphdbg.store import layout
from graphdbg.store.shared_files import SharedFiles

DEFAULT_MAX_BYTES = 10 * 10**9
_INDEX_BYTES_PER_RECORD = 250  # with room for its statistics
_NEVER_DROPPED_BYTES = 128  # its statistics would take as much
_MOST_FIRST_FAULTS = 50
_OWN_FILE = re.compile(r"index\.json|tensors-\d+\.safetensors|\.tmp\w+")


def within(
    run: Run, budget: int, known_bytes: int, files: Mapping[int, str], paid: Collection[str]
) -> Run:
    """The run, less the values that do not fit. Those keep their statistics.

    `files` has the shared file of each record that has one. Those that are `paid` cost nothing.
    """
    budget -= _INDEX_BYTES_PER_RECORD * len(run.records)
    if known_bytes <= budget:
        return run
    kept: set[int | str] = set(paid)
    records, summaries = list(run.records), dict(run.summaries)
    arrays = []  # held, so that their ids stay their own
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


def bytes_under(folder: Path) -> int:
    try:
        with os.scandir(folder) as entries:
            return sum(entry.stat(follow_symlinks=False).st_size for entry in entries)
    except OSError:
        return 0


def remove_run(folder: Path) -> bool:
    """Leaves alone a folder that holds anything of someone else's."""
    try:
        if folder.is_symlink() or not all(map(_OWN_FILE.fullmatch, os.listdir(folder))):
            return False
        # Renamed first, so that no reader ever meets half a run.
        shutil.rmtree(folder.rename(folder.with_name(layout.UNFINISHED + uuid.uuid4().hex)))
    except FileNotFoundError:
        pass
    return True


class Ledger:
    """The sizes of a root's runs. The first run of each stretch of faulty ones is never removed."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root = root
        self._max_bytes = max_bytes
        self._removable: deque[tuple[str, int]] = deque()
        self._removable_bytes = self._fixed_bytes = 0
        self._last: layout.RunFolder | None = None
        self.shared = SharedFiles(root)
        self.lasting: set[str] = set()
        """The shared files of the runs that are never removed."""
        self.add_fixed(bytes_under(root / layout.HISTORY))
        for folder in layout.run_folders(root):
            self.add(folder)

    def add_fixed(self, size: int) -> None:
        self._fixed_bytes += size

    def begins_a_fault(self, number: int, fault: bool) -> bool:
        last = self._last
        return fault and not (last and last.fault and last.number < number)

    def room(self, begins_a_fault: bool, taken: int) -> int:
        """For the next run's values, once every run that may go has gone."""
        left = self._max_bytes - self._fixed_bytes - self.shared.size_of(self.lasting) - taken
        return max(left, self._max_bytes // 10 * begins_a_fault)

    def add(self, folder: layout.RunFolder) -> None:
        size = bytes_under(self._root / folder.name)
        if self.begins_a_fault(folder.number, folder.fault):
            self._keep(folder.name, size)
        else:
            self._removable.append((folder.name, size))
            self._removable_bytes += size
        self._last = folder

    def _keep(self, name: str, size: int) -> None:
        self.add_fixed(size)
        self.lasting.update(self.shared.used_by(name))

    def make_room(self, size: int, needed: Collection[str], spare_newest: bool) -> None:
        """For that many more bytes. The shared files that are `needed` stay."""
        while self._excess(size) > 0:
            while len(self._removable) > spare_newest:
                if self._excess(size) <= self.shared.size_of(self.shared.unused(needed)):
                    break
                self._remove_oldest()
            if not self.shared.remove_unused(needed):
                return

    def _excess(self, size: int) -> int:
        return self._fixed_bytes + self._removable_bytes + self.shared.size + size - self._max_bytes

    def _remove_oldest(self) -> None:
        name, size = self._removable.popleft()
        self._removable_bytes -= size
        if remove_run(self._root / name):
            self.shared.remove_run(name)
        else:
            self._keep(name, size)
