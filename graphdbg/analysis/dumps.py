"""Searches a dump for the runs that a diagnosis needs."""

from collections.abc import Callable, Collection
from itertools import dropwhile
from pathlib import Path

from graphdbg.analysis.nan.blame.walk import Earlier
from graphdbg.model.errors import DumpError
from graphdbg.model.run import Run
from graphdbg.store.dump import Dump
from graphdbg.store.uses import session_of


def writers_in(open_dump: Callable[[], Dump]) -> Earlier:
    """Looks for a variable's writer among the runs that the same program made before."""

    # So that a search for many variables reads each run only once.
    written: dict[tuple[Path, str], Collection[str]] = {}

    def earlier(run: Run, variable: str) -> Run | None:
        try:
            before = [entry for entry in open_dump().entries if entry.number < run.number]
        except DumpError:
            return None
        for entry in reversed(before):
            key = (entry.path, run.session)
            if key in written and variable not in written[key]:
                continue
            try:
                candidate = entry.read()
            except DumpError:
                continue
            written[key] = set(candidate.writes) if candidate.session == run.session else ()
            if variable in written[key]:
                return candidate
        return None

    return earlier


def first_faulty_run(dump: Dump) -> Run | None:
    """Where the dump's last unbroken stretch of one program's faulty runs begins, if it has one."""
    stretch = dropwhile(lambda entry: not entry.fault, reversed(dump.entries))
    if (found := next(stretch, None)) is None:
        return None
    session = session_of(found.path)
    for entry in stretch:
        if not entry.fault or entry.number >= found.number or session_of(entry.path) != session:
            break
        found = entry
    return found.read()
