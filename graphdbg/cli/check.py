"""Find the training bugs that make no NaN, by experiments on a script's own steps."""

import argparse
import json
import os
from pathlib import Path

from graphdbg.analysis.checks.inspection import KINDS, Ignore, Result
from graphdbg.backends.registry import current_rank
from graphdbg.cli.script import add_script_arguments, run_script, script_of
from graphdbg.model.errors import GraphdbgError
from graphdbg.session.check.api import sum_up
from graphdbg.session.check.observer import CheckingGuard
from graphdbg.session.options import Options
from graphdbg.system.notices import notify

_FOUND, _TROUBLE = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="end the script after so many updates")
    add("--json", type=Path, metavar="FILE", help="also write the result to this file")
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="KIND[:REGEX]",
        help=f"accept such findings; may be repeated. The kinds: {', '.join(KINDS)}",
    )
    add_script_arguments(parser)
    parser.epilog = (
        "Status 0: no finding; 1: findings; 2: nothing was checked, or the script failed."
    )


def run(arguments: argparse.Namespace) -> int:
    words, is_module = script_of(arguments, "check")
    if arguments.steps is not None and arguments.steps < 1:
        raise GraphdbgError(f"--steps must be 1 or more, not {arguments.steps}.")
    try:
        ignores = list(map(Ignore.parse, arguments.ignore))
    except ValueError as error:
        raise GraphdbgError(f"--ignore: {error}") from None
    path = arguments.json and arguments.json.absolute()  # the script may change the folder
    if path and not current_rank():
        _write(path, Result())  # so that a bad path shows now, and an old result does not stay
    checker, process = (
        CheckingGuard(Options(guard=True, from_shell=True), ignores, arguments.steps),
        os.getpid(),
    )
    try:
        has_failed = bool(run_script(words, is_module, checker))
    except SystemExit as ending:
        if os.getpid() != process:  # the script has forked
            raise
        has_failed = bool(ending.code)
        if isinstance(ending.code, str):
            notify(f"The script ended with: {ending.code}")
    except KeyboardInterrupt:
        has_failed = True
    if not checker.sums_up:
        return _TROUBLE if has_failed else 0
    result = checker.result
    sum_up(result)
    if path:
        _write(path, result)
    if has_failed or not result.checked:
        return _TROUBLE
    return _FOUND if result.findings else 0


def _write(path: Path, result: Result) -> None:
    findings = [
        {"kind": x.kind, "file": x.file, "line": x.line, "what": x.what, "evidence": x.evidence}
        | {"try": x.advice}
        for x in result.findings
    ]
    unchecked = [{"kind": kind, "reason": reason} for kind, reason in result.unchecked.items()]
    report = {"findings": findings, "checked": result.checked, "unchecked": unchecked}
    try:
        path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise GraphdbgError(f"--json: {path} cannot be written: {error.strerror}.") from None
