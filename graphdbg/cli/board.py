"""Open the prompt on TensorBoard event files."""

import argparse
import os

from graphdbg.cli.prompting import add_prompt_arguments, serve
from graphdbg.commands.state.run_source import EventFiles
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.formats.events.reader import LogFolder
from graphdbg.system.notices import Progress, notify

_MOST_REMARKS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument(
        "logdir", nargs="?", metavar="LOGDIR", help="a folder of event files, or one file"
    )
    where.add_argument(
        "--logdir", dest="named", metavar="LOGDIR", help="the same, as TensorBoard spells it"
    )
    add_prompt_arguments(parser)


def _shortened(problems: list[str]) -> list[str]:
    if (more := len(problems) - _MOST_REMARKS) > 0:
        return [*problems[:_MOST_REMARKS], f"And {more:,} more like these."]
    return problems


def run(arguments: argparse.Namespace) -> int:
    # A shell leaves the ~ of --logdir=~/logs as it is.
    logs = LogFolder(os.path.expanduser(arguments.logdir or arguments.named or ""))
    source = EventFiles(logs)
    with Progress() as update:
        source.refresh(update)
    waiting = [] if logs.files else [f"{logs.root} holds no event file yet."]
    stop = Stop(Reason.DUMP, remarks=waiting + _shortened(logs.problems))
    told = len(logs.problems)
    try:
        return serve(stop, source, arguments)
    finally:
        # Problems that came up meanwhile are told only now, or they would spoil the screen.
        for problem in _shortened(logs.problems[told:]):
            notify(problem)
