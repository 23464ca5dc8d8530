"""Name the cause of a dump's NaN or spike."""

import argparse
import json

from graphdbg.analysis.dumps import open_at_a_run
from graphdbg.analysis.nan.report import Report
from graphdbg.commands.handlers.explaining import report_on
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.run_source import DumpFolder
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.model.bulk import collector_paused
from graphdbg.store.dump import Dump
from graphdbg.system.notices import first_problems, notify, ticking
from graphdbg.text.page import Page, line
from graphdbg.text.report import full_report
from graphdbg.ui.plain import show, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="a dump root, or one run in it")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object and nothing else"
    )


def diagnosed(folder: str) -> tuple[Report, Dump]:
    with ticking("Following the fault"):
        opened = open_at_a_run(folder, at_fault=True)
        report = report_on(Context(Stop(Reason.DUMP, opened.run), DumpFolder(opened.dump)))
    for problem in first_problems(opened.problems):
        notify(problem)
    return report, opened.dump


@collector_paused()
def run(arguments: argparse.Namespace) -> int:
    report, dump = diagnosed(arguments.dir)
    if arguments.json:
        write([json.dumps({**report.as_json(), "rank": dump.rank, "pid": dump.pid}), "\n"])
    else:
        verdict = [line(dump.verdict)] if dump.verdict else []
        show(Page([*verdict, *full_report(report)]))
    return 0
