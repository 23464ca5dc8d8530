"""The prompt, as the shell commands offer it."""

import argparse

from graphdbg.commands.shell.console import Console
from graphdbg.commands.state.context import Context
from graphdbg.text.page import Page
from graphdbg.ui.choice import UI_NAMES, choose_front_end
from graphdbg.ui.plain import execute, show
from graphdbg.ui.terminal import notify


def add_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        dest="commands",
        action="append",
        metavar="COMMAND",
        help="use this in place of typed commands; may be repeated",
    )
    parser.add_argument("--ui", choices=UI_NAMES, default="auto", help="the front end")


def serve(context: Context, arguments: argparse.Namespace) -> int:
    """Opens the prompt, or prints the output of each -c. The status is 1 if one of them failed."""
    console = Console(context)
    if arguments.commands is None:
        choose_front_end(arguments.ui).interact(console)
        return 0
    for remark in context.remarks:
        notify(remark)
    status = 0
    for typed in arguments.commands:
        answer = execute(console, typed)
        if not isinstance(answer, Page):
            break
        if answer.failed:
            notify(answer.text().removeprefix("Error: ").rstrip())
            status = 1
        else:
            show(answer)
    return status
