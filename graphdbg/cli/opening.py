"""Open the prompt on a dump, at its latest run."""

import argparse

from graphdbg.analysis.dumps import open_at_a_run
from graphdbg.cli.prompting import add_prompt_arguments, serve
from graphdbg.commands.state.run_source import DumpFolder
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.system.notices import first_problems


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="a dump root, or one run in it")
    add_prompt_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    opened = open_at_a_run(arguments.dir, at_fault=False)
    remarks = [each for each in (opened.dump.verdict, *first_problems(opened.problems)) if each]
    return serve(Stop(Reason.DUMP, opened.run, remarks=remarks), DumpFolder(opened.dump), arguments)
