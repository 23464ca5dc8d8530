"""`why` and `inject`."""

import re

import numpy as np

from graphdbg.analysis.compare.changes import Change, compare
from graphdbg.analysis.dumps import writers_in
from graphdbg.analysis.nan.diagnosis import diagnose
from graphdbg.analysis.nan.report import Report
from graphdbg.commands.handlers.printing import evaluate
from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Command, Flag, Operand
from graphdbg.commands.state.context import Context, tensor_names
from graphdbg.model.errors import DumpError, GraphdbgError
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, as_array, dtype_named, is_numeric
from graphdbg.text.page import Line, Page, Span, line, paragraph
from graphdbg.text.report import full_report, short_report
from graphdbg.text.table import Cell, Column, table
from graphdbg.text.tensor import element_text
from graphdbg.text.words import counted, faults_text, number, record_link


def report_on(context: Context, start: TensorRecord | None = None) -> Report:
    earlier = writers_in(context.source.open_dump) if context.source.has_dump else None
    try:
        history = context.open_history()
    except DumpError:  # it only adds a trend, and `tags` tells what is wrong with it
        history = None
    return Report(diagnose(context.run, start, earlier, context.stop.ignored), history)


def _why(context: Context, arguments: Arguments) -> Page:
    run, start = context.run, None
    if arguments.tensor is not None:
        records = run.executions(arguments.tensor)
        if arguments.number is not None:
            records = [run.record(arguments.tensor, arguments.number)]
        start = next((record for record in records if record.order in run.non_finite), None)
        if start is None:
            state = records[0].missing and f"has no value here: {records[0].missing}"
            return Page([line(f"{records[0].tensor_name} {state or 'is finite'}.")])
    report = report_on(context, start)
    if start:
        report.diagnosis.harmful.update(run.non_finite)  # the others were not asked about
    origins = report.diagnosis.origins
    subject = origins[0].node.name if origins and origins[0].run is run else None
    return Page(full_report(report), subject=subject)


WHY = Command(
    "why",
    "Name the node that made the run's NaN or infinity, and the cause; or explain a spike.",
    _why,
    [
        Operand(
            "tensor", "Start from this tensor, not from the results.", "?", candidates=tensor_names
        )
    ],
    [
        Flag(
            "-n --number",
            "Which execution; by default the first bad one.",
            "K",
            syntax.whole_number,
        )
    ],
    ["why", "why g_loss/Neg"],
)


def _fitted(value: object, record: TensorRecord) -> Array:
    try:
        dtype = object if record.dtype == "string" else dtype_named(record.dtype)
        with np.errstate(all="ignore"):
            return np.broadcast_to(as_array(value).astype(dtype), record.shape or ()).copy()
    except (TypeError, ValueError):
        raise GraphdbgError(
            f"{record.tensor_name} is {record.dtype} {record.shape}, and the expression gives "
            f"{type(value).__name__} of a shape or type that does not fit."
        ) from None


def _refuse_one_iteration(run: Run, name: str) -> None:
    chosen = re.fullmatch(r"(.+?)(:\d+)?\[\d+\]", name)
    if chosen and name not in run.graph.nodes and chosen[1] in run.graph.nodes:
        raise GraphdbgError(
            f"inject replaces {chosen[1]} in every iteration, so leave out the number."
        )


def _inject(context: Context, arguments: Arguments) -> Page:
    if context.stop.replay is None or context.current is not context.stop.run:
        raise GraphdbgError("inject replays the run at which a live session has stopped.")
    run = context.run
    _refuse_one_iteration(run, arguments.tensor)
    record = run.executions(arguments.tensor)[0]
    name = record.tensor_name
    if record.variable:
        raise GraphdbgError(
            f"{name} is an update's result. Inject one of its inputs, or {record.variable}."
        )
    run.value(record)  # raises if there is none to replace
    values = [
        _fitted(evaluate(context, arguments.expression, each.iteration), each)
        for each in run.executions(name)
    ]
    # Two replays are compared, so that rounding and rewrites in the real run show no change.
    before, after = context.stop.replay({}), context.stop.replay({name: values})
    after.number = run.number
    found = compare(before, after, rtol=0, atol=0).changes
    results = {*run.fetches, *(run.graph.aliases.get(each) for each in run.fetches)}
    found.sort(key=lambda change: change.after.tensor_name not in results)
    every = " in every iteration" * (len(run.by_name[name]) > 1)
    heading: list[Line] = [
        line(
            Span(f"With {name} replaced{every}, {counted(len(found), 'tensor')} changed.", "strong")
        ),
        *_verdict(run, before, after),
        *(each for note in after.notes for each in paragraph(note, "warning")),
        line(Span("This was a replay: the program's state is as it was.", "dim")),
    ]
    columns = [Column("Before"), Column("After"), Column("Largest change", True), Column("Tensor")]
    titles, rows = table(columns, len(found), lambda row: _cells(before, after, found[row]))
    return Page(rows, [*heading, *[titles] * bool(found)], subject=name)


def _verdict(run: Run, before: Run, after: Run) -> list[Line]:
    if after.error:
        return [
            line(Span(f"The replay fails at {after.error.node}: {after.error.message}", "error"))
        ]
    report = Report(diagnose(after))
    if report.findings:
        return [
            line(Span("A NaN or infinity reaches the results:", "error")),
            *short_report(report)[:-1],
        ]
    was_bad = before.error or diagnose(run).origins
    return (
        [line(Span("Cured: every result that was replayed is finite.", "good"))] if was_bad else []
    )


def _plainly(value: Array) -> str:
    return "finite" if is_numeric(value.dtype) else "text"


def _cells(before: Run, after: Run, change: Change) -> list[Cell]:
    def state(run: Run, record: TensorRecord) -> Span:
        if counts := run.non_finite.get(record.order):
            return Span(faults_text(counts) if record.shape else counts.word, "bad")
        value = run.value(record)
        return Span(element_text(value.flat[0])[:20] if value.size == 1 else _plainly(value))

    name = [span._replace(link=None) for span in record_link(after, change.after)]
    size = number(change.gap.largest) if change.gap else "shape"
    return [state(before, change.before), state(after, change.after), size, name]


INJECT = Command(
    "inject",
    "Replay the run with one tensor replaced, and show what changes.",
    _inject,
    [
        Operand("tensor", "The tensor to replace.", candidates=tensor_names),
        Operand("expression", "Its new value, written as for eval.", free_text=True),
    ],
    examples=["inject Discrim/add_2 1 / (1 + np.exp(-`Discrim/add_2`))"],
    details="In a loop the expression is worked out for each iteration, from the values that "
    "the run had there. The program's variables, data and random numbers are not touched.",
)
