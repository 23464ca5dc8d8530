"""Open the prompt on TensorBoard event files."""

import argparse
from collections.abc import Callable
from functools import partial

from graphdbg.cli.prompting import add_prompt_arguments, serve
from graphdbg.commands.state.context import Context, Stop
from graphdbg.formats.events.reader import LogFolder
from graphdbg.model.run import RunBuilder
from graphdbg.text.words import size_text
from graphdbg.ui.terminal import Progress, notify

_BAR_WIDTH = 24
_MOST_REMARKS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="LOGDIR", help="a folder of event files, or one file")
    add_prompt_arguments(parser)


def _show_bar(update: Callable[[str], None], done: int, total: int) -> None:
    share = done / total if total else 1
    bar = "#" * round(share * _BAR_WIDTH)
    update(f"Reading events [{bar:.<{_BAR_WIDTH}}] {share:.0%} of {size_text(total)}")


def _shortened(problems: list[str]) -> list[str]:
    more = len(problems) - _MOST_REMARKS
    return problems[:_MOST_REMARKS] + [f"And {more:,} more like these."] * (more > 0)


def board_context(logs: LogFolder) -> Context:
    context = Context(Stop.BOARD, history=logs.history)

    def refresh(update: Callable[[str], None]) -> bool:
        gained = logs.refresh(partial(_show_bar, update))
        if logs.graph and not (context.current and context.current.graph is logs.graph):
            context.current = RunBuilder().build(logs.graph, (), {})
        return gained

    with Progress() as update:
        refresh(update)
    context.refresh = lambda: refresh(context.progress)
    waiting = [] if logs.files else [f"{logs.root} holds no event file yet."]
    context.remarks = waiting + _shortened(logs.problems)
    return context


def run(arguments: argparse.Namespace) -> int:
    logs = LogFolder(arguments.logdir)
    context = board_context(logs)
    told = len(logs.problems)
    try:
        return serve(context, arguments)
    finally:
        for problem in _shortened(logs.problems[told:]):  # sooner would write over the screen
            notify(problem)
