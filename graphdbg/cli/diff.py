"""Find where two dumped runs part. The status is 0 if they agree, 1 if not, 2 if it is unknown."""

import argparse
import json

from graphdbg.analysis.compare.verdict import verdict_on
from graphdbg.analysis.dumps import open_dump
from graphdbg.commands.handlers.runs import TOLERANCES
from graphdbg.system.notices import notify, ticking
from graphdbg.text.verdict import verdict_page
from graphdbg.ui.plain import show, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run's folder, or a dump root for its latest run")
    parser.add_argument("b", metavar="B", help="likewise")
    for flag in TOLERANCES:
        parser.add_argument(flag.names, type=flag.convert, metavar=flag.value, help=flag.help)
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object and nothing else"
    )


def run(arguments: argparse.Namespace) -> int:
    with ticking("Comparing"):
        a, b = open_dump(arguments.a), open_dump(arguments.b)
        verdict = verdict_on(a.latest, b.latest, arguments.rtol, arguments.atol)
    for side, dump in (("A", a), ("B", b)):
        if dump.verdict:
            notify(f"{side}: {dump.verdict}")
    if arguments.json:
        write([json.dumps(verdict.as_json()), "\n"])
    else:
        show(verdict_page(verdict))
    return int(verdict.status)
