"""Finds the dumps of a job's processes: its ranks and its children each have a folder."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from graphdbg.formats import careful
from graphdbg.model.errors import DumpError
from graphdbg.store import layout

_FOLDER = re.compile(r"(rank|process)-(\d{1,18})", re.ASCII)


class ProcessDump(NamedTuple):
    folder: Path
    rank: int | None = None
    pid: int | None = None
    """Of a child process that has no rank. The main process has neither."""


def process_dumps(root: Path) -> list[ProcessDump]:
    """The root's own dump, if it is one, and those of its subfolders; but only the latest job's."""
    if root.name == layout.DEFAULT_FOLDER and not layout.is_root(root):
        dumps = [_all_under(job) for job in root.iterdir() if not job.is_symlink()]
        found = max(dumps, key=lambda job: max(map(_last_written, job), default=0), default=[])
    else:
        found = _all_under(root)
    return found if len(found) < 2 else _of_the_latest_job(found)


def _all_under(root: Path) -> list[ProcessDump]:
    names = (_FOLDER.fullmatch(path.name) for path in root.glob("*-*") if not path.is_symlink())
    found = [ProcessDump(root)]
    for name in sorted(filter(None, names), key=lambda name: (name[1] != "rank", int(name[2]))):
        rank, pid = (int(name[2]), None) if name[1] == "rank" else (None, int(name[2]))
        found.append(ProcessDump(root / name[0], rank, pid))
    return [each for each in found if layout.is_root(each.folder)]


def _of_the_latest_job(dumps: list[ProcessDump]) -> list[ProcessDump]:
    """A root may be used again. An earlier job wrote its last before the latest one started."""
    written = {each: _last_written(each) for each in dumps}
    newest = max(dumps, key=written.__getitem__)
    started = min(_job_started(newest), written[newest])
    return [each for each in dumps if written[each] >= started]


def _last_written(dump: ProcessDump) -> float:
    """The time in the name of its last run, since a copy may not keep the times of files."""
    with careful.reading(dump.folder):
        runs = layout.run_folders(dump.folder)
    return runs[-1].microseconds / 1e6 if runs else _job_started(dump)


def _job_started(dump: ProcessDump) -> float:
    """0 if it is not known, as before format 3."""
    marker = dump.folder / layout.MARKER
    with suppress(DumpError), careful.reading(marker):
        return float(layout.read_json(dump.folder, marker)["job_started"])
    return 0.0
