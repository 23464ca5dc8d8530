"""Searches a dump for the runs that a diagnosis needs. No other analysis reads the store."""

from collections.abc import Callable

from graphdbg.analysis.nan.blame.walk import Earlier
from graphdbg.model.errors import DumpError
from graphdbg.model.run import Run
from graphdbg.store.dump import Dump

_MOST_RUNS_SEARCHED = 200


def writers_in(open_dump: Callable[[], Dump]) -> Earlier:
    """Looks for a variable's writer among the runs that the same program made before."""

    def earlier(run: Run, variable: str) -> Run | None:
        try:
            before = [entry for entry in open_dump().entries if entry.number < run.number]
        except DumpError:
            return None
        for entry in reversed(before[-_MOST_RUNS_SEARCHED:]):
            try:
                candidate = entry.read()
            except DumpError:
                continue
            if candidate.session == run.session and variable in candidate.writes:
                return candidate
        return None

    return earlier


def first_faulty_run(dump: Dump) -> Run | None:
    """Where the dump's last unbroken stretch of faulty runs begins, if it has one."""
    found = None
    for entry in reversed(dump.entries):
        if entry.fault and (found is None or entry.number < found.number):
            found = entry
        elif found:
            break
    return found.read() if found else None
