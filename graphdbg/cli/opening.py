"""Open the prompt on a dump, at its latest run."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path

from graphdbg.analysis.nan.origin import Diagnosis
from graphdbg.analysis.nan.ranks import birthplaces
from graphdbg.analysis.nan.report import first_faulty_run
from graphdbg.cli.prompting import add_prompt_arguments, serve
from graphdbg.commands.handlers.explaining import report_on
from graphdbg.commands.state.context import Context, Stop
from graphdbg.model.errors import DumpError
from graphdbg.store.dump import open_dump, rank_folders
from graphdbg.store.history_file import read_history

_MOST_PROBLEMS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="a dump root, or one run in it")
    add_prompt_arguments(parser)


def dump_context(folder: str | Path, at_fault: bool = False) -> Context:
    """At the newest run that can be read, or with `at_fault` at the one where a fault began."""
    dump = open_dump(folder)
    problems = list(dump.problems)
    if not dump.entries and read_history(dump.root, None).tags:
        return Context(Stop.DUMP, dump=dump)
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
    return Context(Stop.DUMP, current, dump=dump, remarks=remarks)


@dataclass
class Job:
    """A dump, or of a distributed job's dumps the one that matters most."""

    context: Context
    rank: int | None = None
    verdict: list[str] = field(default_factory=list)


def open_job(folder: str, at_fault: bool) -> Job:
    folders = rank_folders(folder)
    if not folders:
        return Job(dump_context(folder, at_fault))
    diagnoses: dict[int, Diagnosis] = {}
    problems = []
    for rank, path in folders.items():
        try:
            diagnoses[rank] = report_on(dump_context(path, at_fault=True)).diagnosis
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
    context = dump_context(folders[chosen], at_fault)
    context.remarks = [*context.remarks, *problems[:_MOST_PROBLEMS]]
    return Job(context, chosen, [verdict])


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def run(arguments: argparse.Namespace) -> int:
    job = open_job(arguments.dir, at_fault=False)
    job.context.remarks = [*job.verdict, *job.context.remarks]
    return serve(job.context, arguments)
