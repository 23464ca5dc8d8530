"""The first screen of a stop."""

from graphdbg.commands.handlers.explaining import report_on
from graphdbg.commands.handlers.graph.nodes import INPUT_COLUMNS, input_rows
from graphdbg.commands.handlers.running import run_info
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.stop import Reason
from graphdbg.model.run import Failure, Run
from graphdbg.text.page import Line, Link, Page, Span, labelled, line, paragraph, warning_lines
from graphdbg.text.report import short_report
from graphdbg.text.source import quoted_line
from graphdbg.text.table import Cell, Column, small_table
from graphdbg.text.words import command, node_link

_WAYS_ON = {
    "run": "make this run, and look at its tensors",
    "run -t 10": "the same, ten runs on",
    "run -f has_inf_or_nan": "go on until a tensor holds a NaN or an infinity",
    "run -f spike": "go on until the loss or the gradient norm leaps",
    "help": "all the commands",
}


def opening(context: Context) -> tuple[list[Line], Link | Page]:
    """What must be said first, and the command or page that follows it."""
    run = context.current
    remarks = [*context.stop.remarks, *(run.notes if run else ())]
    remarks += filter(None, [context.settings.problem])
    preface = warning_lines(remarks)
    if not (run or context.stop.upcoming):
        return preface, ("tags",)
    if run is None:
        rows: list[list[Cell]] = [[command(text), meaning] for text, meaning in _WAYS_ON.items()]
        ways = small_table([Column(""), Column("")], rows)
        return preface, Page([*run_info(context).lines, [], *(line("  ", each) for each in ways)])
    if run.error:
        return preface, _error_page(run, run.error, context.stop.is_live, context.display.fit)
    if context.stop.reason is Reason.FAULT:
        return preface[: len(context.stop.remarks)], ("why",)
    if run.timings:
        return preface, ("lp",)
    advance = context.stop.advance
    if context.stop.reason is Reason.HIT and advance and advance.filter_name:
        exclusion = ("-fenn", advance.exclude.pattern) if advance.exclude else ()
        if context.stop.filters.kind(advance.filter_name).needs_non_finite:
            preface += short_report(report_on(context))
        return preface, ("lt", "-f", advance.filter_name, *exclusion)
    return preface, ("lt",)


def _error_page(run: Run, error: Failure, is_live: bool, fit: int | None) -> Page:
    lines: list[Line] = [line(Span(f"Run #{run.number} raised {error.type}", "error"))]
    lines += paragraph(error.message)
    node = run.graph.nodes.get(error.node or "")
    if node:
        lines += [[], *labelled("Node", [line(node_link(node.name), f" ({node.op_type})")])]
        lines += labelled("Line", [quoted_line(run.graph, node)])
        room = fit and fit - len("Input   ")
        for each in small_table(INPUT_COLUMNS, input_rows(run, node), room):
            lines += labelled("Input", [each])
    lines += [[], line(command("why"), " looks for the cause in the values.")]
    lines.append(line(command("lt"), " lists what was computed before the error."))
    if is_live:
        lines.append(line(command("run"), " raises the error in the program."))
    return Page(lines, subject=error.node if node else None)
