"""`inject`."""

import re

from graphdbg.analysis.compare.changes import Change
from graphdbg.analysis.injection import Injection, inject
from graphdbg.analysis.nan.report import Report
from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Command, Operand
from graphdbg.commands.shell.flags import tensor_operand
from graphdbg.commands.shell.references import evaluate
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.stop import Reason
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import is_numeric
from graphdbg.text.page import Line, Page, Span, chained, line, warning_lines
from graphdbg.text.report import short_report
from graphdbg.text.table import Cell, Column, table
from graphdbg.text.tensor import element_text
from graphdbg.text.words import counted, faults_text, number, record_link


def _refuse_one_iteration(run: Run, name: str) -> None:
    chosen = re.fullmatch(r"(.+?)(:\d+)?\[\d+\]", name)
    if chosen and name not in run.graph.nodes and chosen[1] in run.graph.nodes:
        raise GraphdbgError(
            f"inject replaces {chosen[1]} in every iteration, so leave out the number."
        )


def _other_ways(context: Context) -> str:
    if context.stop.is_live:
        return "inject replays the run at which a live session has stopped."
    folder = "DIR"
    if context.stop.reason is Reason.DUMP and context.source.has_dump:
        folder = syntax.unsplit([str(context.source.open_dump().root)])
    return (
        "inject needs a program that waits at this prompt. To try a fix, either:\n"
        f"  `graphdbg repro {folder}`, for a small program that shows a dump's fault; or\n"
        "  run the job with `graphdbg run --guard --prompt`, and inject when it stops."
    )


def _inject(context: Context, arguments: Arguments) -> Page:
    if context.stop.replay is None or context.current is not context.stop.run:
        raise GraphdbgError(_other_ways(context))
    run = context.run
    _refuse_one_iteration(run, arguments.tensor)

    def new_value(record: TensorRecord) -> object:
        return evaluate(context, arguments.expression, record.iteration)

    injection = inject(run, context.stop.replay, arguments.tensor, new_value)
    name, found = injection.tensor_name, injection.changes
    before, after = injection.before, injection.after
    every = " in every iteration" if len(run.by_name[name]) > 1 else ""
    summary = f"With {name} replaced{every}, {counted(len(found), 'tensor')} changed."
    outcome: list[Line] = [
        *warning_lines(after.notes),
        line(Span("This was a replay: the program's state is as it was.", "dim")),
        line(Span(summary, "strong")),
        *_verdict(injection),
    ]
    columns = [Column("Before"), Column("After"), Column("Largest change", True), Column("Tensor")]
    titles, rows = table(columns, len(found), lambda row: _cells(before, after, found[row]))
    heading = [titles] if found else []
    # The verdict goes where it stays in view: a screen pins its heading, and printed text scrolls.
    if context.display.screen and context.display.on_terminal:
        return Page(rows, [*outcome, *heading], subject=name)
    return Page(chained(rows, outcome), heading, subject=name)


def _verdict(injection: Injection) -> list[Line]:
    if error := injection.after.error:
        return [line(Span(f"The replay fails at {error.node}: {error.message}", "error"))]
    if injection.diagnosis.origins:
        headline = line(Span("A NaN or infinity reaches the results:", "error"))
        return [headline, *short_report(Report(injection.diagnosis))[:-1]]
    if injection.cures:
        return [line(Span("Cured: every result that was replayed is finite.", "good"))]
    return []


def _cells(before: Run, after: Run, change: Change) -> list[Cell]:
    def state(run: Run, record: TensorRecord) -> Span:
        if counts := run.non_finite.get(record.order):
            return Span(faults_text(counts) if record.shape else counts.word, "bad")
        value = run.value(record)
        kind = "finite" if is_numeric(value.dtype) else "text"
        return Span(element_text(value.flat[0])[:20] if value.size == 1 else kind)

    name = [span._replace(link=None) for span in record_link(after, change.after)]
    size = number(change.gap.largest) if change.gap else "shape"
    return [state(before, change.before), state(after, change.after), size, name]


INJECT = Command(
    "inject",
    "Replay the run with one tensor replaced, and show what changes.",
    _inject,
    [
        tensor_operand("The tensor to replace."),
        Operand("expression", "Its new value, written as for eval.", free_text=True),
    ],
    examples=["inject Discrim/add_2 1 / (1 + np.exp(-`Discrim/add_2`))"],
    details="In a loop the expression is worked out for each iteration, from the values that "
    "the run had there. The program's variables, data and random numbers are not touched.",
)
