"""Finds the smallest program that shows a report's fault, by running them."""

import io
import runpy
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from graphdbg.analysis.elements import holds_floats
from graphdbg.analysis.nan.report import Report
from graphdbg.model.errors import GraphdbgError, describe
from graphdbg.repro.calls import MISFITS
from graphdbg.repro.cutting import Cut, Depth
from graphdbg.repro.excerpts import Excerpt, Sought, of_a_nan, of_an_error, with_ops
from graphdbg.repro.program import INPUTS, SCRIPT, Program
from graphdbg.repro.writers import WRITERS

_MOST_LINES = 60
_LEAST_SHARED_TEXT = 24


class Trial(NamedTuple):
    program: Program
    shows_the_fault: bool | None  # None if it was not run, or its framework is not installed
    output: str = ""


def reproduce(report: Report, may_run: bool) -> Trial | None:
    """Where none is seen to show the fault, the likeliest. None if its ops cannot be written."""
    fallback = None
    for program in _programs(report):
        trial = _tried(program) if may_run else Trial(program, None)
        is_certain = program.cut.depth is Depth.CERTAIN
        if trial.shows_the_fault or (trial.shows_the_fault is None and is_certain):
            return trial
        fallback = fallback or (trial if is_certain else None)
    return fallback


def _programs(report: Report) -> Iterator[Program]:
    story, ways = list(_story(report)), of_a_nan(report) if report.findings else of_an_error(report)
    if (writer := WRITERS.get(report.diagnosis.run.graph.translation.framework)) is None:
        raise GraphdbgError("The dump names no framework that this release can write for.")
    for excerpt in (each for way in ways for each in with_ops(way, writer)):
        for depth in Depth:
            with suppress(*MISFITS):
                program = Program(excerpt, Cut(excerpt, depth), writer, story)
                if excerpt.has_extras and INPUTS in program.files:
                    break
                if program.files[SCRIPT].count(b"\n") <= _MOST_LINES or len(excerpt.operands) < 2:
                    yield program


def _story(report: Report) -> Iterator[str]:
    if (found := report.findings[0] if report.findings else report.failed) is None:
        raise GraphdbgError("The dump has no NaN, infinity or failed op. Try `graphdbg why`.")
    if (told := report.as_json())["origin"] is None and report.findings:
        raise GraphdbgError(f"No op is to blame, so none can be written: {told['cause']}.")
    yield f"Fault: {found.cause.text if found.cause else 'an op raises an error'}"
    for link in told["because"]:
        place = f"{Path(link['file']).name}:{link['line']}" if link["file"] else link["op_type"]
        yield f"Because: {link['what']} ({place})"
    if found.cause:
        yield f"Try: {found.cause.remedy}"


def _tried(program: Program) -> Trial:
    (status, output), excerpt = _run(program), program.excerpt
    if status is ModuleNotFoundError:
        return Trial(program, None, output)
    shows = status == 1 and f"Found {excerpt.sought}" in output
    # A cut can make an error or a NaN of its own, which is not the one that was to be shown.
    if excerpt.sought is Sought.ERROR and (error := excerpt.run.error):
        shared = SequenceMatcher(None, error.message, output, autojunk=False).find_longest_match()
        shows = shows and shared.size >= min(len(error.message), _LEAST_SHARED_TEXT)
    for each in filter(holds_floats, excerpt.operands.get(excerpt.origin, ())):
        if shows and each in excerpt.operands and each.order not in excerpt.run.non_finite:
            probe = Excerpt(excerpt.run, each, each, operands=excerpt.operands)
            ops = {x: given for x, given in excerpt.operands.items() if x in probe.behind_result}
            probing = Program(replace(probe, operands=ops), program.cut, program.writer, ())
            shows = _run(probing)[0] == 0
    return Trial(program, shows, output)


def _run(program: Program) -> tuple[object, str]:
    """Its status, or the type of the error that ended it; and what it printed."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as output:
        for name, content in program.files.items():
            Path(folder, name).write_bytes(content)
        try:
            with warnings.catch_warnings(action="ignore"):
                runpy.run_path(str(Path(folder, SCRIPT)))
        except SystemExit as end:
            return end.code, output.getvalue()
        except Exception as error:
            return type(error), describe(error)
    return 0, output.getvalue()
