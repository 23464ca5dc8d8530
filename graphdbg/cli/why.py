"""Name the cause of a dump's NaN or spike."""

import argparse
import json

from graphdbg.cli.opening import open_job
from graphdbg.model.bulk import collector_paused
from graphdbg.system.notices import notify, ticking
from graphdbg.text.page import Page, line
from graphdbg.text.report import full_report
from graphdbg.text.source import without_highlighting
from graphdbg.ui.plain import show, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="a dump root, or one run in it")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object and nothing else"
    )


@collector_paused()
def run(arguments: argparse.Namespace) -> int:
    with ticking("Following the fault"):
        job = open_job(arguments.dir, at_fault=True)
        report = job.report()
    for remark in job.remarks:
        notify(remark)
    if arguments.json:
        write([json.dumps({**report.as_json(), "rank": job.rank}), "\n"])
    else:
        with without_highlighting():
            show(Page([*(line(each) for each in job.verdict), *full_report(report)]))
    return 0
