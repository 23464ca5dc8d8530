"""Finds the runs of a dump that matter. Of a job's processes, it takes the one to blame."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

from graphdbg.analysis.nan.blame.walk import Earlier
from graphdbg.analysis.nan.diagnosis import Diagnosis, diagnose
from graphdbg.model.errors import DumpError
from graphdbg.model.graph import Kind
from graphdbg.model.run import Run
from graphdbg.store import dump as stored
from graphdbg.store.dump import Dump
from graphdbg.store.history_file import read_history
from graphdbg.store.processes import ProcessDump, process_dumps
from graphdbg.store.shared_files import session_of


def writers_in(get_dump: Callable[[], Dump]) -> Earlier:
    """Looks for a variable's writer among the runs that the same program made before."""

    # So that a search for many variables reads each run only once.
    written: dict[tuple[Path, str], Collection[str]] = {}

    def earlier(run: Run, variable: str) -> Run | None:
        try:
            before = [entry for entry in get_dump().entries if entry.number < run.number]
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


def _first_faulty_run(dump: Dump) -> Run | None:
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


@dataclass(frozen=True)
class OpenedDump:
    dump: Dump
    run: Run | None = None
    """None if the dump holds only a history."""
    problems: Sequence[str] = ()


def open_dump(path: str | os.PathLike[str]) -> Dump:
    """Opens a dump root, or one run's folder in it, whether graphdbg or tfdbg wrote it.

    If the root holds the dumps of several processes, this is the one in which the fault began.
    Its `rank`, `pid` and `verdict` then say which that is.
    """
    root = Path(path).expanduser().resolve()
    processes = process_dumps(root) if root.is_dir() else []
    if not processes or processes == [ProcessDump(root)]:
        return stored.open_dump(path)
    diagnoses, problems = {}, []
    for each in processes:
        try:
            if diagnosis := _diagnosis_of_first_fault(stored.open_root(each.folder)):
                diagnoses[each] = diagnosis
        except DumpError as error:
            problems.append(str(error))
    chosen, verdict = _to_blame(diagnoses) if diagnoses else (_any_with_runs(processes), "")
    dump = stored.open_root(chosen.folder)
    dump.rank, dump.pid = chosen.rank, chosen.pid
    dump.problems += problems
    if len(processes) == 1 and chosen.rank is None and chosen.pid is None:
        dump.verdict = f"This is the latest job's dump, {chosen.folder}."
    else:
        dump.verdict = verdict or (
            f"This is {_named([chosen])}; each process has a folder of its own in {path}."
        )
    return dump


def open_at_a_run(path: str | os.PathLike[str], at_fault: bool) -> OpenedDump:
    """At the newest run that can be read, or with `at_fault` at the one where a fault began."""
    dump = open_dump(path)
    if not dump.entries and read_history(dump.root, None).tags:
        return OpenedDump(dump)
    problems, run = list(dump.problems), None
    if dump.chosen or not dump.entries:
        run = dump.latest
    elif at_fault:
        try:
            run = _first_faulty_run(dump)
        except DumpError as error:
            problems.append(str(error))
    run = run or next(dump.readable_runs(problems.append, newest_first=True), None)
    if run is None:
        raise DumpError(problems[-1])
    return OpenedDump(dump, run, problems)


def _diagnosis_of_first_fault(dump: Dump) -> Diagnosis | None:
    run = _first_faulty_run(dump)
    return diagnose(run, earlier=writers_in(lambda: dump)) if run else None


def _any_with_runs(processes: Sequence[ProcessDump]) -> ProcessDump:
    return next((each for each in processes if any(each.folder.glob("run_*"))), processes[0])


def _to_blame(diagnoses: Mapping[ProcessDump, Diagnosis]) -> tuple[ProcessDump, str]:
    """Which of the processes that have a fault, and a verdict that says so."""
    with_origins = {each: found for each, found in diagnoses.items() if found.origins}
    if with_origins and all(each.rank is not None for each in with_origins):
        return _rank_to_blame(with_origins)
    # These do not count their runs alike, so only the time tells which was first.
    first, *later = sorted(diagnoses, key=lambda each: diagnoses[each].run.started)
    if not later:
        return first, f"The fault was in {_named([first])}."
    return first, f"The first fault was in {_named([first])}. Later ones were in {_named(later)}."


def _rank_to_blame(diagnoses: Mapping[ProcessDump, Diagnosis]) -> tuple[ProcessDump, str]:
    """A fault is born on the ranks that first made a non-finite value, and did not receive it."""
    made_in = {}
    for each, diagnosis in diagnoses.items():
        own = [x for x in diagnosis.origins if not (x.is_received or x.node.kind is Kind.VARIABLE)]
        if own:
            made_in[each] = min(origin.run.number for origin in own)
    born = [each for each, number in made_in.items() if number == min(made_in.values())]
    reached = [each for each in diagnoses if each not in born]
    if not born:
        verdict = f"The fault reached {_named(reached)}, but was born in no run that was dumped."
        return reached[0], verdict
    verdict = f"The fault was born on {_named(born)}."
    if reached:
        verdict += f" It then reached {_named(reached)}."
    return born[0], verdict


def _named(processes: Sequence[ProcessDump]) -> str:
    ranks = [str(each.rank) for each in processes if each.rank is not None]
    pids = [str(each.pid) for each in processes if each.pid is not None]
    parts = ["the main process"] if len(ranks) + len(pids) < len(processes) else []
    for numbers, one, several in ((ranks, "rank", "ranks"), (pids, "process", "processes")):
        if numbers:
            parts.append(f"{one if len(numbers) == 1 else several} {', '.join(numbers)}")
    return " and ".join(parts)
