"""Open the prompt on TensorBoard event files."""

import argparse
import os

from graphdbg.cli.prompting import add_prompt_arguments, serve
from graphdbg.commands.state.run_source import EventFiles
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.formats.events.reader import LogFolder
from graphdbg.system.notices import Progress, first_problems, notify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument(
        "logdir", nargs="?", metavar="LOGDIR", help="a folder of event files, or one file"
    )
    where.add_argument(
        "--logdir", dest="named", metavar="LOGDIR", help="the same, as TensorBoard spells it"
    )
    add_prompt_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    # A shell leaves the ~ of --logdir=~/logs as it is.
    logs = LogFolder(os.path.expanduser(arguments.logdir or arguments.named or ""))
    source = EventFiles(logs)
    with Progress() as update:
        source.refresh(update)
    waiting = [] if logs.files else [f"{logs.root} holds no event file yet."]
    stop = Stop(Reason.DUMP, remarks=waiting + first_problems(logs.problems))
    told = len(logs.problems)
    try:
        return serve(stop, source, arguments)
    finally:
        # Problems that came up meanwhile are told only now, or they would spoil the screen.
        for problem in first_problems(logs.problems[told:]):
            notify(problem)
