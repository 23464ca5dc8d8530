"""Find where two dumped runs first part. The status is 0 if they agree, 1 if not, 2 on trouble."""

import argparse

from graphdbg.analysis.compare.changes import compare
from graphdbg.commands.handlers.comparing import TOLERANCES
from graphdbg.store.dump import open_dump
from graphdbg.text.comparison import comparison_page
from graphdbg.ui.plain import show
from graphdbg.ui.terminal import ticking


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run's folder, or a dump root for its latest run")
    parser.add_argument("b", metavar="B", help="likewise")
    for flag in TOLERANCES:
        parser.add_argument(flag.names, type=flag.convert, metavar=flag.value, help=flag.help)


def run(arguments: argparse.Namespace) -> int:
    with ticking("Comparing"):
        a, b = open_dump(arguments.a).latest, open_dump(arguments.b).latest
        comparison = compare(a, b, arguments.rtol, arguments.atol)
    show(comparison_page(comparison))
    return int(bool(comparison.changes))
