"""Open the prompt on a dump, at its latest run."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphdbg.analysis.dumps import first_faulty_run
from graphdbg.analysis.nan.diagnosis import Diagnosis
from graphdbg.analysis.nan.ranks import birthplaces
from graphdbg.analysis.nan.report import Report
from graphdbg.cli.prompting import add_prompt_arguments, serve
from graphdbg.commands.handlers.explaining import report_on
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.run_source import DumpFolder
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.model.errors import DumpError
from graphdbg.model.run import Run
from graphdbg.store.dump import open_dump, rank_folders
from graphdbg.store.history_file import read_history

_MOST_PROBLEMS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="a dump root, or one run in it")
    add_prompt_arguments(parser)


@dataclass(frozen=True)
class Job:
    """A dump, or of a distributed job's dumps the one that matters most."""

    source: DumpFolder
    run: Run | None = None
    remarks: Sequence[str] = ()
    rank: int | None = None
    verdict: Sequence[str] = ()

    def report(self) -> Report:
        return report_on(Context(Stop(Reason.DUMP, self.run), self.source))


def _open_one(folder: str | Path, at_fault: bool) -> Job:
    """At the newest run that can be read, or with `at_fault` at the one where a fault began."""
    dump = open_dump(folder)
    problems = list(dump.problems)
    if not dump.entries and read_history(dump.root, None).tags:
        return Job(DumpFolder(dump))
    current = None
    if at_fault and not dump.chosen:
        try:
            current = first_faulty_run(dump)
        except DumpError as error:
            problems.append(str(error))
    if dump.chosen or not dump.entries:
        current = dump.latest
    current = current or next(dump.readable_runs(problems.append, newest_first=True), None)
    if current is None:
        raise DumpError(problems[-1])
    remarks = list(dict.fromkeys(problems))[:_MOST_PROBLEMS]
    return Job(DumpFolder(dump), current, remarks)


def open_job(folder: str, at_fault: bool) -> Job:
    folders = rank_folders(folder)
    if not folders:
        return _open_one(folder, at_fault)
    diagnoses: dict[int, Diagnosis] = {}
    problems = []
    for rank, path in folders.items():
        try:
            diagnoses[rank] = _open_one(path, at_fault=True).report().diagnosis
        except DumpError as error:
            problems.append(str(error))
    born = birthplaces(diagnoses)
    others = [rank for rank, each in diagnoses.items() if each.origins and rank not in born]
    chosen = next(iter([*born, *others, *diagnoses, *folders]))
    verdict = f"This is rank {chosen}; each rank has a folder of its own in {folder}."
    if born:
        verdict = f"The fault was born on {_ranks(born)}."
        verdict += f" It then reached {_ranks(others)}." * bool(others)
    elif others:
        verdict = f"The fault reached {_ranks(others)}, but was born in no run that was dumped."
    job = _open_one(folders[chosen], at_fault)
    remarks = [*job.remarks, *problems[:_MOST_PROBLEMS]]
    return replace(job, remarks=remarks, rank=chosen, verdict=[verdict])


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def run(arguments: argparse.Namespace) -> int:
    job = open_job(arguments.dir, at_fault=False)
    stop = Stop(Reason.DUMP, job.run, remarks=[*job.verdict, *job.remarks])
    return serve(stop, job.source, arguments)
