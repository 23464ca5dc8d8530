"""Name the cause of a dump's NaN."""

import argparse
import json

from graphdbg.analysis.report import first_faulty_run
from graphdbg.cli.opening import dump_context
from graphdbg.commands.explaining import report_on
from graphdbg.model.errors import DumpError
from graphdbg.text.page import Page
from graphdbg.text.report import full_report
from graphdbg.ui.plain import show, write
from graphdbg.ui.terminal import notify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="a dump root, or one run in it")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object and nothing else"
    )


def run(arguments: argparse.Namespace) -> int:
    context = dump_context(arguments.dir)
    dump = context.open_dump()
    for remark in context.remarks:
        notify(remark)
    if not dump.chosen:
        try:
            context.current = first_faulty_run(dump) or context.current
        except DumpError as error:
            notify(str(error))
    report = report_on(context)
    if arguments.json:
        write([json.dumps(report.as_json()), "\n"])
    else:
        show(Page(full_report(report)))
    return 0
