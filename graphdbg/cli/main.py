"""The `graphdbg` program."""

import argparse
from collections.abc import Sequence

from graphdbg._version import __version__
from graphdbg.cli import attach, board, check, demo, diff, export, opening, repro, run, why
from graphdbg.model.errors import GraphdbgError, describe
from graphdbg.system.notices import notify

_SUBCOMMANDS = {
    "demo": demo,
    "open": opening,
    "why": why,
    "run": run,
    "check": check,
    "repro": repro,
    "attach": attach,
    "diff": diff,
    "board": board,
    "export": export,
}
_TROUBLE = 2
_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="graphdbg", description="A terminal debugger for graph sessions. Try `graphdbg demo`."
    )
    parser.add_argument("--version", action="version", version=f"graphdbg {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(subcommand=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    try:
        arguments = parser.parse_args(argv)
    except GraphdbgError as error:  # from the conversion of an option's value
        notify(str(error))
        return _TROUBLE
    if "subcommand" not in arguments:
        parser.print_help()
        return 0
    try:
        return int(arguments.subcommand(arguments))
    except (GraphdbgError, OSError) as error:
        notify(describe(error))
        return _TROUBLE
    except KeyboardInterrupt:
        if arguments.subcommand is run.run:  # the script ends as it would under Python
            raise
        return _INTERRUPTED
