"""Open the prompt on a dump, at its latest run."""

import argparse

from graphdbg.cli.prompting import add_prompt_arguments, serve
from graphdbg.commands.context import Context, Stop
from graphdbg.model.errors import DumpError
from graphdbg.store.dump import open_dump
from graphdbg.store.history import read_history


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="a dump root, or one run in it")
    add_prompt_arguments(parser)


def dump_context(folder: str) -> Context:
    """At the newest run that can be read."""
    dump = open_dump(folder)
    problems: list[str] = []
    if not dump.entries and read_history(dump.root, None).tags:
        return Context(Stop.DUMP, dump=dump)
    if dump.chosen or not dump.entries:
        latest = dump.latest
    elif (found := next(dump.readable_runs(problems.append, newest_first=True), None)) is None:
        raise DumpError(problems[0])
    else:
        latest = found
    return Context(Stop.DUMP, latest, dump=dump, remarks=list(dict.fromkeys(problems))[:5])


def run(arguments: argparse.Namespace) -> int:
    return serve(dump_context(arguments.dir), arguments)
